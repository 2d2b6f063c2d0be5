"""From a Hugging Face model and a file of text to a smaller, faster model in a folder."""

import copy
import hashlib
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blockwright.core.errors import CheckFailedError
from blockwright.formats.texts import Columns, TextFile, Texts, read_texts
from blockwright.interop.ranks import Ranks
from blockwright.layout.geometry import Pair
from blockwright.nn.io.saving import FILE_IN_FOLDER, save
from blockwright.prune.oneshot import prunable_layers, prune_once
from blockwright.prune.report import sparsity_report
from blockwright.prune.second_order import SparsityTarget
from blockwright.workflows import costs
from blockwright.workflows.examples import Examples, examples_of
from blockwright.workflows.launching import launched
from blockwright.workflows.output_folder import OutputFolder, SharedProgress
from blockwright.workflows.pretrained import TextModel, load_text_model
from blockwright.workflows.quality import Judge
from blockwright.workflows.recovery import Recovery, training_step

Progress = Callable[[str, float], object]
"""Is told a task and the share of it that is done."""

_CALIBRATION_BATCH_TOKENS = 768
_HELD_OUT_TOKENS = 8192
_HELD_OUT_SHARE = 0.1
_DENSITY_BEFORE_RECOVERY = 1.25  # times the final one
_SEARCH_STEP = 0.05


@dataclass(frozen=True)
class PruneSettings:
    model: str
    data: Path
    sparsity: float
    block: Pair
    calibration_tokens: int
    recover_seconds: float = 0.0
    eval: Path | None = None
    max_drop: float | None = None
    max_length: int | None = None
    columns: Columns = Columns()  # noqa: RUF009 (it is frozen)
    device: str = "cpu"


def prepared(name: str, max_length: int | None) -> TextModel:
    model = load_text_model(name, max_length)
    prunable_layers(model.module)
    return model


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]


def _settings(job: PruneSettings, data: Texts, evaluation: TextFile | None) -> dict[str, Any]:
    """Files count by what they hold, so that a moved one resumes and an edited one does not."""
    folder = Path(job.model).expanduser()
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    stamps = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if file.is_file()
    ]
    return {
        "model": _digest(stamps) if stamps else job.model,
        "--data": _digest(data.texts),
        "--eval": evaluation and _digest([cells for _, cells in evaluation.rows]),
        "--text-column": list(job.columns.texts),
        "--label-column": list(job.columns.labels),
        "--sparsity": job.sparsity,
        "--block": job.block,
        "--calibration-tokens": job.calibration_tokens,
        "--recover": job.recover_seconds,
        "--max-drop": job.max_drop,
        "--max-length": job.max_length,
    }


def run_prune(job: PruneSettings, output: Path, progress: Progress) -> dict[str, Any] | None:
    """The result as data. Under torchrun only the first rank has it, and tells of its progress."""
    with launched(job.device) as (ranks, device):
        return _on_ranks(job, output, (lambda *_: None) if ranks.rank else progress, ranks, device)


def _check_same_job(settings: dict[str, Any], ranks: Ranks) -> None:
    """A model's folder may have been copied to each machine, so its weights are compared later."""
    first, *others = ranks.each(settings)
    for rank, other in enumerate(others, 1):
        if changed := [key for key in first if key != "model" and first[key] != other[key]]:
            raise ValueError(f"rank {rank} has another {' and '.join(changed)} than rank 0")


def _on_ranks(
    job: PruneSettings, output: Path, progress: Progress, ranks: Ranks, device: torch.device
) -> dict[str, Any] | None:
    """Everything that can be refused is, before any long work."""
    data = read_texts(job.data, job.columns, wants_labels=False)
    evaluation = TextFile(job.eval, job.columns, may_differ=True) if job.eval else None
    settings = _settings(job, data, evaluation)
    _check_same_job(settings, ranks)
    folder = ranks.first(lambda: OutputFolder(output, settings))
    if folder.result is not None:
        ranks.first(folder.clear_progress)
        return None if ranks.rank else folder.result

    progress(f"Loading {job.model}", 0)
    model = prepared(job.model, job.max_length)
    training = examples_of(data, model).shuffled(0)
    if evaluation is not None:
        wants_labels = model.output in ("label", "labels", "score")
        judged = examples_of(evaluation.texts(wants_labels=wants_labels), model)
    elif len(training) < 2:
        raise ValueError(f"{job.data} makes one example; without --eval, one more is held out")
    else:
        most = max(int(_HELD_OUT_SHARE * len(training)), 1)
        judged = training.pick(range(most)).first_tokens(_HELD_OUT_TOKENS)
        training = training.pick(range(len(judged), len(training)))
    progress(f"Loading {job.model}", 1)

    with ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(folder.claimed()))
        run = _Run(job, model, training, judged, SharedProgress(folder, ranks), device, progress)
        sparse, recovery = run.pruned()
        if ranks.rank:
            return None
        result = run.finish(sparse, recovery, folder.path)
        folder.finish(result)
    return result


def _sparsity_of(module: nn.Module) -> float:
    layers = [layer for layer in sparsity_report(module).layers if layer.block is not None]
    return 1 - sum(layer.kept_weights for layer in layers) / sum(layer.weights for layer in layers)


class _Run:
    def __init__(
        self,
        job: PruneSettings,
        model: TextModel,
        training: Examples,
        judged: Examples,
        stored: SharedProgress,
        device: torch.device,
        report: Progress,
    ) -> None:
        self.job, self.model, self.training, self.judged = job, model, training, judged
        self.stored, self.device, self.report = stored, device, report
        self.judge, self.remember = Judge(model, judged), stored.remember
        self.began = time.monotonic()
        self.calibration = training.first_tokens(job.calibration_tokens).by_length()

    def progress(self, task: str, done: int, total: int) -> None:
        self.report(task, done / max(total, 1))

    def _one_shot(self, sparsity: float) -> nn.Module:
        name, ranks = f"one-shot {sparsity!r}", self.stored.ranks
        if (module := self.stored.recall_model(name)) is not None:
            return module
        module = copy.deepcopy(self.model.module).to(self.device)
        every = list(self.calibration.batches(_CALIBRATION_BATCH_TOKENS))
        batches = [
            {name: tensor.to(self.device) for name, tensor in batch.items()}
            for batch in every[ranks.rank :: ranks.size] or every[-1:]
        ]
        goal = SparsityTarget(sparsity, self.job.block, False)
        prune_once(module, goal, batches, None, None, None, self, ranks=ranks)
        self.stored.store_model(name, module.cpu())
        return module

    def _is_acceptable(self, module: nn.Module) -> bool:
        """With --max-drop, a model that is acceptable is stored as the best so far."""
        if self.job.max_drop is None:
            return True
        drop = self.stored.ranks.first(lambda: self.judge.scores(module)[0].drop)
        if drop > self.job.max_drop + 1e-9:
            return False
        self.stored.store_model("best", module)
        return True

    def _best(self) -> nn.Module | None:
        return self.stored.recall_model("best")

    def _search(self, highest: float) -> nn.Module | None:
        """The sparsest acceptable one-shot model: at `highest`, or by bisection below it."""
        if self._is_acceptable(module := self._one_shot(highest)):
            return module
        del module
        passes, fails = 0, math.ceil(highest / _SEARCH_STEP - 1e-9)
        while fails - passes > 1:
            middle = (passes + fails) // 2
            is_acceptable = self._is_acceptable(self._one_shot(round(middle * _SEARCH_STEP, 2)))
            passes, fails = (middle, fails) if is_acceptable else (passes, middle)
        return self._best()

    def _recover(self) -> tuple[nn.Module | None, dict[str, Any]]:
        job = self.job
        # With --max-drop the checkpoints are the candidates, so they span more sparsities.
        factor = _DENSITY_BEFORE_RECOVERY if job.max_drop is None else 2
        first = round(max(1 - factor * (1 - job.sparsity), 0.75 * job.sparsity), 4)
        student, is_on_cpu = self._one_shot(first).to(self.device), self.device.type == "cpu"
        recovery = Recovery(student, job.sparsity, job.recover_seconds, self.stored)
        recovery.run(
            self.model,
            self.training,
            self.device,
            lambda share: self.report("Recovering", share),
            lambda: self._is_acceptable(student if is_on_cpu else copy.deepcopy(student).cpu()),
        )
        counts = {"steps": recovery.steps, "tokens": recovery.tokens, "seconds": recovery.elapsed}
        if job.max_drop is None:
            return student.cpu(), counts
        return self._best() or self._search(first), counts

    def pruned(self) -> tuple[nn.Module, dict[str, Any] | None]:
        job, recovers = self.job, self.job.recover_seconds > 0
        sparse, recovery = self._recover() if recovers else (self._search(job.sparsity), None)
        if sparse is None:
            raise CheckFailedError(
                f"no model of {_SEARCH_STEP:.0%} sparsity or more stays within --max-drop "
                f"{job.max_drop:g}; allow a larger drop, or a longer --recover, in a new folder"
            )
        return sparse, recovery

    def finish(
        self, sparse: nn.Module, recovery: dict[str, Any] | None, folder: Path
    ) -> dict[str, Any]:
        job, dense = self.job, self.model.module
        save(sparse, folder / FILE_IN_FOLDER)
        # It remembers its last call's truncation, which is not a setting of the model's.
        if backend := getattr(self.model.tokenizer, "backend_tokenizer", None):
            backend.no_truncation()
        self.model.tokenizer.save_pretrained(folder)
        self.model.sentences.copy_to(folder)
        config: Any = dense.config
        config.save_pretrained(folder)

        self.report("Measuring", 0)
        scores = self.judge.scores(sparse)
        self.report("Measuring", 0.5)
        timings = costs.latencies(dense, sparse, self.judged)
        if recovery is not None:
            timings.append(training_step(dense, sparse, self.judged))
        self.report("Measuring", 1)
        return {
            "model": job.model,
            "sparsity": _sparsity_of(sparse),
            "asked_sparsity": job.sparsity,
            "block": list(job.block),
            "calibration_tokens": sum(self.calibration.lengths),
            "recovery": recovery,
            "seconds": time.monotonic() - self.began,
            "threads": torch.get_num_threads(),
            "judged_on": {"examples": len(self.judged), "held_out_of_data": job.eval is None},
            "quality": [asdict(score) for score in scores],
            "timings": [asdict(timing) for timing in timings],
            "size": {
                "dense_bytes": costs.stored_bytes(dense),
                "sparse_bytes": costs.stored_bytes(sparse),
            },
            "layers": sparsity_report(sparse).to_dict()["layers"],
        }
