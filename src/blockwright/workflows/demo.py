"""Pruning a pretrained model, and measuring it beside its dense self."""

import copy
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from torch import nn

from blockwright.nn.hf.loading import ModelLoader
from blockwright.prune.oneshot import sparsify
from blockwright.prune.report import sparsity_report
from blockwright.runtime import Program, load
from blockwright.workflows.costs import sparsity_of_pruned_layers, stored_bytes, time_in_turns
from blockwright.workflows.demo_result import (
    Agreement,
    DemoResult,
    ExportSummary,
    Latency,
    StoredSize,
)
from blockwright.workflows.export import export_text_model
from blockwright.workflows.module_model import ModuleModel
from blockwright.workflows.text_model import Batch, TextModel, load_text_model

SPARSITY = 0.5
BLOCK = (16, 1)
_BATCH_SIZE = 16
_TIMED_BATCH_SIZES = (1, 8, 32)


def run_demo(
    name: str, output: Path | None = None, *, progress: Callable[[str], object] = lambda _: None
) -> DemoResult:
    """Load the model `name` from the hub or a folder, prune a copy, and compare the two."""
    progress(f"Loading {name}")
    text_model = load_text_model(ModelLoader(name))
    if text_model.task.demo_agreement is None:
        raise ValueError(f"the demo has no data for the task of model {name!r}; use prune")
    dense = text_model.module
    calibration, unseen = read_sentences("calibration.txt"), read_sentences("comparison.txt")

    progress(f"Pruning, and refitting on {len(calibration)} sentences")
    sparse = copy.deepcopy(dense)
    start = time.perf_counter()
    sparsify(
        sparse,
        SPARSITY,
        block=BLOCK,
        calibration=text_model.encode_batches(calibration, _BATCH_SIZE),
        method="least_squares",
    )
    pruning_seconds = time.perf_counter() - start
    layers = sparsity_report(sparse).layers
    pruned = [layer.name for layer in layers if layer.block is not None]
    pruned_bytes = [
        sum(stored_bytes(model.get_submodule(layer)) for layer in pruned)
        for model in (dense, sparse)
    ]

    progress(f"Comparing outputs on {len(unseen)} other sentences")
    agreement = _measure_agreement(text_model, sparse, unseen)
    progress("Exporting the sparse model")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.no_grad():
        path = output or Path(folder, "demo.bwx")
        pruned_model = replace(text_model, module=sparse, max_tokens=text_model.length_limit)
        report = export_text_model(pruned_model, path)
        program = load(path, threads=torch.get_num_threads())
        progress("Timing the dense, the sparse and the exported model in turns")
        batches = (text_model.encode(unseen[:size]) for size in _TIMED_BATCH_SIZES)
        latencies = [_measure_latency(text_model, sparse, program, batch) for batch in batches]
        first = text_model.add_pooling_mask(text_model.encode(unseen[:1]))
        item = {key: tensor[0] for key, tensor in first.items()}
        answer = program.answer(next(program.map([item])))
    return DemoResult(
        model=name,
        block=BLOCK,
        sparsity=sparsity_of_pruned_layers(sparse),
        pruned_layers=len(pruned),
        dense_layers=len(layers) - len(pruned),
        calibration_sentences=len(calibration),
        pruning_seconds=pruning_seconds,
        threads=torch.get_num_threads(),
        latencies=latencies,
        model_size=StoredSize(stored_bytes(dense), stored_bytes(sparse)),
        pruned_layers_size=StoredSize(*pruned_bytes),
        agreement=agreement,
        exported=ExportSummary(report.file_bytes, report.error, unseen[0], answer),
    )


def read_sentences(file: str) -> list[str]:
    return resources.files(__package__).joinpath(file).read_text(encoding="utf-8").splitlines()


@torch.inference_mode()
def _measure_latency(
    model: TextModel, sparse: nn.Module, program: Program, batch: Batch
) -> Latency:
    dense, inputs = model.module, model.add_pooling_mask(batch)
    arrays = {name: inputs[name].numpy() for name in program.inputs}
    calls = partial(dense, **batch), partial(sparse, **batch), partial(program, **arrays)
    return Latency(*time_in_turns(batch, *calls, seconds=0.1, pause=0.02))


def _measure_agreement(model: TextModel, sparse: nn.Module, sentences: Sequence[str]) -> Agreement:
    measure = model.task.demo_agreement
    assert measure is not None

    def predict(module: nn.Module) -> np.ndarray:
        outputs = map(np.atleast_2d, ModuleModel(model, module).first_outputs(sentences))
        return np.concatenate(list(map(model.task.predict, outputs)))

    value = measure.compute(predict(sparse), predict(model.module))
    return Agreement(measure.name, value, len(sentences))
