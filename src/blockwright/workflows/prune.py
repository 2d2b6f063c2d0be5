"""From a Hugging Face model and its data to a smaller, faster model in a folder."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blockwright.core.errors import CheckFailedError
from blockwright.formats.sentence_setup import SentenceSetup
from blockwright.formats.texts import Columns
from blockwright.interop.ranks import Ranks
from blockwright.layout.geometry import Pair
from blockwright.nn.hf.loading import ModelLoader, architecture_of, find_task
from blockwright.nn.io.saving import FILE_IN_FOLDER, save
from blockwright.prune.oneshot import prune_once
from blockwright.prune.report import sparsity_report
from blockwright.prune.second_order import SparsityTarget
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.workflows import costs
from blockwright.workflows.digests import digest, digest_dataset, digest_model
from blockwright.workflows.examples import Examples, make_examples
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.launching import join_ranks
from blockwright.workflows.output_folder import COMMIT, STRUCTURED, OutputFolder, SharedCheckpoints
from blockwright.workflows.prunable import PrunableModel, prunes_convolutions
from blockwright.workflows.quality import QualityEvaluator
from blockwright.workflows.recovery import Recovery, time_training_step
from blockwright.workflows.text_model import TextModel

Progress = Callable[[str, float], object]
"""Is told a stage and the share of it that is done."""

_CALIBRATION_BATCH_TOKENS = 768
_HELD_OUT_TOKENS = 8192
_HELD_OUT_SHARE = 0.1
_DENSITY_BEFORE_RECOVERY = 1.25  # times the final one
_SEARCH_STEP = 0.05
_SETUP = "sentence-transformers set-up"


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
    revision: str | None = None
    is_structured: bool = False


def _identify_job(
    settings: PruneSettings,
    loader: ModelLoader,
    setup: SentenceSetup,
    data: Dataset,
    evaluation: Dataset | None,
) -> dict[str, Any]:
    return {
        "model": digest_model(loader),
        COMMIT: loader.commit,
        _SETUP: digest([(name, file.read_bytes()) for name, file in sorted(setup.files.items())]),
        "--data": digest_dataset(data, with_labels=False),
        "--eval": evaluation and digest_dataset(evaluation, with_labels=True),
        "--text-column": list(settings.columns.texts),
        "--label-column": list(settings.columns.labels),
        "--sparsity": settings.sparsity,
        "--block": settings.block,
        STRUCTURED: settings.is_structured,
        "--calibration-tokens": settings.calibration_tokens,
        "--recover": settings.recover_seconds,
        "--max-drop": settings.max_drop,
        "--max-length": settings.max_length,
    }


def run_prune(
    settings: PruneSettings,
    output: Path,
    progress: Progress,
    announce: Callable[[str], object] = lambda line: None,
) -> dict[str, Any] | None:
    """The result as data. Under torchrun only the first rank has it, and tells of its progress."""
    with join_ranks(settings.device) as (ranks, device):
        if ranks.rank:
            progress, announce = lambda stage, share: None, lambda line: None
        return _prune_on_ranks(settings, output, progress, announce, ranks, device)


def _check_same_job(identity: dict[str, Any], ranks: Ranks) -> None:
    """A model's folder may have been copied to each machine, so its weights are compared later."""
    first, *others = ranks.from_each(identity)
    for rank, other in enumerate(others, 1):
        if changed := [key for key in first if key != "model" and first[key] != other[key]]:
            raise ValueError(f"rank {rank} has another {' and '.join(changed)} than rank 0")


def _prune_on_ranks(
    settings: PruneSettings,
    output: Path,
    progress: Progress,
    announce: Callable[[str], object],
    ranks: Ranks,
    device: torch.device,
) -> dict[str, Any] | None:
    """All bad input is refused before any long work starts."""
    settings.data.stat()
    source = PrunableModel(ModelLoader(settings.model, settings.revision))
    loader, setup, config = source.loader, source.setup, source.config
    data = source.read_dataset(settings.data, DataOptions(settings.columns, wants_labels=False))
    options = DataOptions(settings.columns, may_differ=True, window=settings.max_length or 1 << 20)
    evaluation = source.read_dataset(settings.eval, options) if settings.eval else None
    identity = _identify_job(settings, loader, setup, data, evaluation)
    _check_same_job(identity, ranks)
    folder = ranks.on_first(lambda: OutputFolder(output, identity))
    was_mistaken = setup.is_embedder and find_task(architecture_of(config), config)
    if was_mistaken and _SETUP in folder.unrecorded:
        raise ValueError(
            f"{output} holds a run that took this embedding model for a "
            f"{architecture_of(config)}; give a new folder"
        )
    if folder.result is not None:
        ranks.on_first(folder.clear_checkpoints)
        return None if ranks.rank else folder.result

    progress(f"Loading {settings.model}", 0)
    model = source.load(settings.max_length)
    announce(data.summary)
    training = make_examples(data, model).shuffle(0)
    if evaluation is not None:
        announce(evaluation.summary)
        held_out = make_examples(evaluation, model)
    elif len(training) < 2:
        raise ValueError(f"{settings.data} makes one example; without --eval, one more is held out")
    else:
        most = max(int(_HELD_OUT_SHARE * len(training)), 1)
        held_out = training.select(range(most)).take_tokens(_HELD_OUT_TOKENS)
        training = training.select(range(len(held_out), len(training)))
        evaluation = model.task.make_dataset(held_out.items)
    progress(f"Loading {settings.model}", 1)

    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(folder.lock()))
        checkpoints = SharedCheckpoints(output, ranks)
        examples = training, held_out, evaluation
        job = _PruningJob(settings, model, *examples, checkpoints, device, progress)
        sparse, recovery = job.prune()
        if ranks.rank:
            return None
        result = job.finish(sparse, recovery, folder.path)
        folder.finish(result)
    return result


class _PruningJob:
    """It is also the `PruningMonitor` of the one-shot step, by `progress` and `remember`."""

    def __init__(
        self,
        settings: PruneSettings,
        model: TextModel | ImageModel,
        training: Examples,
        held_out: Examples,
        evaluation: Dataset,
        checkpoints: SharedCheckpoints,
        device: torch.device,
        on_progress: Progress,
    ) -> None:
        self.settings, self.model = settings, model
        self.training, self.held_out = training, held_out
        self.checkpoints, self.device, self.on_progress = checkpoints, device, on_progress
        self.evaluator, self.remember = QualityEvaluator(model, evaluation), checkpoints.remember
        self.tried: list[str] = []
        self.began, self.convolutions = time.monotonic(), prunes_convolutions(model)
        self.calibration = training.take_tokens(settings.calibration_tokens).sort_by_length()

    def progress(self, stage: str, done: int, total: int) -> None:
        self.on_progress(stage, done / max(total, 1))

    def _prune_one_shot(self, sparsity: float) -> nn.Module:
        name, ranks = f"one-shot {sparsity!r}", self.checkpoints.ranks
        if (module := self.checkpoints.load_model(name)) is not None:
            return module
        module = copy.deepcopy(self.model.module).to(self.device)
        all_batches = list(self.calibration.batches(_CALIBRATION_BATCH_TOKENS))
        batches = [
            {name: tensor.to(self.device) for name, tensor in batch.items()}
            for batch in all_batches[ranks.rank :: ranks.size] or all_batches[-1:]
        ]
        goal = SparsityTarget(sparsity, self.settings.block, False)
        options: Any = {"convolutions": self.convolutions, "ranks": ranks}
        method = "structured" if self.settings.is_structured else None
        prune_once(module, goal, batches, method, None, None, self, **options)
        self.checkpoints.store_model(name, module.cpu())
        return module

    def _keep_if_acceptable(self, module: nn.Module) -> bool:
        """With --max-drop, a model that is acceptable is stored as the best so far."""
        if self.settings.max_drop is None:
            return True
        drop = self.checkpoints.ranks.on_first(lambda: self.evaluator.score(module)[0].drop)
        if drop > self.settings.max_drop + 1e-9:
            self.tried.append(f"{costs.sparsity_of_pruned_layers(module):.0%} lost {drop:.3g}")
            return False
        self.checkpoints.store_model("best", module)
        return True

    def _load_best(self) -> nn.Module | None:
        return self.checkpoints.load_model("best")

    def _search_sparsity(self, highest: float) -> nn.Module | None:
        """The sparsest acceptable one-shot model: at `highest`, or by bisection below it."""
        if self._keep_if_acceptable(module := self._prune_one_shot(highest)):
            return module
        del module
        passes, fails = 0, math.ceil(highest / _SEARCH_STEP - 1e-9)
        while fails - passes > 1:
            middle = (passes + fails) // 2
            sparsity = round(middle * _SEARCH_STEP, 2)
            is_acceptable = self._keep_if_acceptable(self._prune_one_shot(sparsity))
            passes, fails = (middle, fails) if is_acceptable else (passes, middle)
        return self._load_best()

    def _recover(self) -> tuple[nn.Module | None, dict[str, Any]]:
        settings = self.settings
        # With --max-drop the checkpoints are the candidates, so they span more sparsities.
        factor = _DENSITY_BEFORE_RECOVERY if settings.max_drop is None else 2
        first = round(max(1 - factor * (1 - settings.sparsity), 0.75 * settings.sparsity), 4)
        if self.convolutions or settings.is_structured:  # these only train
            first = settings.sparsity
        student = self._prune_one_shot(first).to(self.device)

        def offer_checkpoint() -> None:
            is_on_cpu = self.device.type == "cpu"
            self._keep_if_acceptable(student if is_on_cpu else copy.deepcopy(student).cpu())

        report = partial(self.on_progress, "Recovering")
        recovery = Recovery(student, settings.sparsity, settings.recover_seconds, self.checkpoints)
        recovery.run(self.model, self.training, self.device, report, offer_checkpoint)
        counts = {"steps": recovery.steps, "tokens": recovery.tokens, "seconds": recovery.elapsed}
        if settings.max_drop is None:
            return student.cpu(), counts
        return self._load_best() or self._search_sparsity(first), counts

    def prune(self) -> tuple[nn.Module, dict[str, Any] | None]:
        settings, recovery = self.settings, None
        if settings.recover_seconds > 0:
            sparse, recovery = self._recover()
        else:
            sparse = self._search_sparsity(settings.sparsity)
        if sparse is None:
            raise CheckFailedError(
                f"no model of {_SEARCH_STEP:.0%} sparsity or more stays within --max-drop "
                f"{settings.max_drop:g} ({', '.join(self.tried)}); allow a larger drop or a longer "
                "--recover, in a new folder, or let blockwright optimize choose"
            )
        return sparse, recovery

    def finish(
        self, sparse: nn.Module, recovery: dict[str, Any] | None, folder: Path
    ) -> dict[str, Any]:
        settings, dense = self.settings, self.model.module
        save(sparse, folder / FILE_IN_FOLDER)
        self.model.save_settings(folder)

        self.on_progress("Measuring", 0)
        scores = self.evaluator.score(sparse)
        self.on_progress("Measuring", 0.5)
        timings = costs.time_inference(dense, sparse, self.held_out)
        if recovery is not None:
            timings.append(time_training_step(dense, sparse, self.held_out))
        self.on_progress("Measuring", 1)
        return {
            "model": settings.model,
            "commit": self.model.loader.commit,
            "sparsity": costs.sparsity_of_pruned_layers(sparse),
            "asked_sparsity": settings.sparsity,
            "block": None if settings.is_structured else list(settings.block),
            "calibration_tokens": sum(self.calibration.lengths),
            "recovery": recovery,
            "seconds": time.monotonic() - self.began,
            "threads": torch.get_num_threads(),
            "judged_on": {
                "examples": self.evaluator.examples,
                "held_out_of_data": not settings.eval,
            },
            "max_length": self.model.max_tokens,
            "truncated_texts": {
                "--data": self.training.truncated_texts,
                "--eval": self.held_out.truncated_texts if settings.eval else 0,
            },
            "quality": [asdict(score) for score in scores],
            "timings": [asdict(timing) for timing in timings],
            "size": {
                "dense_bytes": costs.stored_bytes(dense),
                "sparse_bytes": costs.stored_bytes(sparse),
            },
            **{
                key: value
                for key, value in sparsity_report(sparse).to_dict().items()
                if key != "sparsity"
            },
        }
