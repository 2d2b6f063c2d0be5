"""Pruning a pretrained model, and measuring it beside its dense self."""

import copy
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import resources
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.core.timing import medians
from blockwright.prune.oneshot import sparsify
from blockwright.prune.report import sparsity_report
from blockwright.runtime import Program, load
from blockwright.workflows.costs import stored_bytes
from blockwright.workflows.demo_result import Agreement, DemoResult, Exported, Latency, Size
from blockwright.workflows.export import export_text_model
from blockwright.workflows.pretrained import TextModel, load_text_model

SPARSITY = 0.5
BLOCK = (16, 1)
_BATCH_SIZE = 16
_TIMED_BATCH_SIZES = (1, 8, 32)


def run_demo(
    name: str, output: Path | None = None, *, progress: Callable[[str], object] = lambda _: None
) -> DemoResult:
    """Load the model `name` from the hub or a folder, prune a copy, and compare the two."""
    progress(f"Loading {name}")
    text_model = load_text_model(name)
    dense = text_model.module
    calibration, unseen = read_sentences("calibration.txt"), read_sentences("comparison.txt")

    progress(f"Pruning, and refitting on {len(calibration)} sentences")
    sparse = copy.deepcopy(dense)
    start = time.perf_counter()
    sparsify(
        sparse,
        SPARSITY,
        block=BLOCK,
        calibration=text_model.batches(calibration, _BATCH_SIZE),
        method="least_squares",
    )
    pruning_seconds = time.perf_counter() - start
    layers = sparsity_report(sparse).layers
    pruned = [layer for layer in layers if layer.block is not None]
    pruned_names = [layer.name for layer in pruned]

    with torch.inference_mode():
        progress(f"Comparing outputs on {len(unseen)} other sentences")
        agreement = _agreement(text_model, sparse, unseen)
    progress("Exporting the sparse model")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.no_grad():
        path = output or Path(folder, "demo.bwx")
        report = export_text_model(name, sparse, text_model.tokenizer, text_model.sentences, path)
        program = load(path, threads=torch.get_num_threads())
        progress("Timing the dense, the sparse and the exported model in turns")
        batches = (text_model.encode(unseen[:size]) for size in _TIMED_BATCH_SIZES)
        latencies = [_latency(dense, sparse, program, batch) for batch in batches]
        item = {key: own[0] for key, own in text_model.encode(unseen[:1]).items()}
        answer = program.answer(next(program.map([item])))
    return DemoResult(
        model=name,
        block=BLOCK,
        sparsity=1 - sum(p.kept_weights for p in pruned) / sum(p.weights for p in pruned),
        pruned_layers=len(pruned),
        dense_layers=len(layers) - len(pruned),
        calibration_sentences=len(calibration),
        pruning_seconds=pruning_seconds,
        threads=torch.get_num_threads(),
        latencies=latencies,
        model_size=Size(stored_bytes(dense), stored_bytes(sparse)),
        pruned_layers_size=Size(
            *(
                sum(stored_bytes(model.get_submodule(name)) for name in pruned_names)
                for model in (dense, sparse)
            )
        ),
        agreement=agreement,
        exported=Exported(report.file_bytes, report.error, unseen[0], answer),
    )


def read_sentences(file: str) -> list[str]:
    return resources.files(__package__).joinpath(file).read_text(encoding="utf-8").splitlines()


def _latency(
    dense: nn.Module, sparse: nn.Module, program: Program, batch: Mapping[str, Tensor]
) -> Latency:
    arrays = {name: batch[name].numpy() for name in program.inputs}
    contenders = {"dense": partial(dense, **batch), "sparse": partial(sparse, **batch)}
    with torch.inference_mode():
        seconds = medians(
            contenders | {"exported": partial(program, **arrays)}, seconds=0.1, pause=0.02
        )
    sentences, tokens = batch["input_ids"].shape
    return Latency(sentences, tokens, *seconds.values())


def _agreement(text_model: TextModel, sparse: nn.Module, sentences: Sequence[str]) -> Agreement:
    scores = []
    for batch in text_model.batches(sentences, _BATCH_SIZE):
        real = batch["attention_mask"].bool()
        expected, actual = text_model.module(**batch)[0], sparse(**batch)[0]
        if text_model.output == "embedding":
            # Sums over the tokens point the same way as means.
            pooled = [(hidden * real[..., None]).sum(dim=1) for hidden in (expected, actual)]
            scores.append(F.cosine_similarity(*pooled))
        elif text_model.output == "score":
            scores.append((expected - actual).abs().flatten())
        else:
            same = expected.argmax(dim=-1) == actual.argmax(dim=-1)
            scores.append(same[real] if text_model.output == "next_token" else same)
    measure = {
        "label": "same_label",
        "labels": "same_label",
        "score": "mean_score_difference",
        "next_token": "same_next_token",
        "embedding": "mean_cosine_similarity",
    }[text_model.output]
    return Agreement(measure, float(torch.cat(scores).double().mean()), len(sentences))
