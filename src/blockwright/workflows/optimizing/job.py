"""From a model and its data to the fastest file within a quality budget."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from blockwright.core.units import format_seconds
from blockwright.finishing.precision import Precision
from blockwright.nn.io import saving
from blockwright.runtime import load
from blockwright.tasks.files.evaluation import predict_finite
from blockwright.tasks.programs import ProgramModel
from blockwright.tasks.search_proxy import EmbeddedSearch
from blockwright.workflows.digests import digest_dataset, digest_items, digest_model
from blockwright.workflows.export import ExportSettings, ExportSource, load_source
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.launching import select_device
from blockwright.workflows.optimizing.block_rounds import BlockRounds, has_convolutions_to_prune
from blockwright.workflows.optimizing.candidates import (
    FLOAT32,
    INT8,
    CandidatePool,
    Progress,
    name_precision,
)
from blockwright.workflows.optimizing.cascades import describe_cascade
from blockwright.workflows.optimizing.data import UserData, fit_evaluation, read_data
from blockwright.workflows.optimizing.quality import QualityMeter, drop_with_margin
from blockwright.workflows.optimizing.report import OptimizeReport, Quality
from blockwright.workflows.optimizing.rounds import PruningRounds
from blockwright.workflows.optimizing.settings import OptimizeSettings
from blockwright.workflows.optimizing.speed import seconds_for_each
from blockwright.workflows.optimizing.work_folder import open_work_folder

_TEST_SHARE, _MOST_TEST_SHARE = 0.12, 0.6  # of the time, for the original on --eval
_WIDER_SHARES = 0.015, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7
_LEARNT_BY_HEART = 0.98
_UNSEEN_CHANGES = 3  # the rule of three: the 95% bound when none was seen
_FEW_EXAMPLES = 20
_CASCADE_SECONDS = 10  # for timing one on the test set


def _identify_job(
    settings: OptimizeSettings, source: ExportSource, data: UserData
) -> dict[str, Any]:
    return {
        "model": [digest_model(source.loader), source.loader.commit],
        "--data": digest_items([*data.items, *data.siblings, *data.extra], data.labels),
        "--eval": data.evaluation and digest_dataset(data.evaluation, with_labels=True),
        "--max-drop": settings.max_drop,
        "--max-length": settings.max_length,
        "--prompt": settings.prompts,
        "choice of --no-cascade or --keep": settings.allows_cascade
        and (source.task.has_exclusive_labels or source.task.pools_tokens),
    }


class _OptimizeJob:
    def __init__(self, pool: CandidatePool, data: UserData, device: torch.device) -> None:
        self._pool, self._data, self._device = pool, data, device
        self._settings, self._source = pool.settings, pool.source
        self._notes: list[str] = []
        self._reserve = 0.0

    def _seconds_left(self) -> float:
        return self._settings.seconds - self._pool.elapsed - self._reserve

    def _prepare_report(self) -> QualityMeter:
        """The original goes first, so that it is known how much time the end needs."""
        pool, settings, dataset = self._pool, self._settings, self._pool.parts.test
        pool.show("Measuring the original on the test set")
        if self._data.evaluation is not None:
            items, model = self._source.items_of(dataset), ProgramModel(pool.original)
            make = self._source.task.make_dataset

            def prepare(count: int) -> Callable[[], object]:
                return partial(make(items[:: len(items) // count][:count]).predict, model)

            affordable = settings.seconds / seconds_for_each(prepare, len(items))
            dataset = fit_evaluation(self._source, settings, dataset, _TEST_SHARE * affordable)
            if dataset is not pool.parts.test:
                self._notes.append(
                    "Only a sample of --eval was scored. blockwright evaluate scores all."
                )
            elif len(items) > _MOST_TEST_SHARE * affordable:
                needed = format_seconds(len(items) / affordable * settings.seconds)
                raise ValueError(
                    f"the original alone would take {needed} on --eval; give a longer --time, or "
                    f"delete {pool.folder.path} and give a smaller --eval"
                )
        began = pool.elapsed
        quality_meter = QualityMeter(dataset, pool.original)
        gain = pool.candidates[pool.find_best()].throughput / pool.candidates[0].throughput
        is_mixed = isinstance(pool.quality_meter.original_predictions, EmbeddedSearch)
        self._reserve = (pool.elapsed - began) / gain * (1.2 + 0.5 * is_mixed) + 3
        self._reserve += _CASCADE_SECONDS * self._source.task.has_exclusive_labels
        return quality_meter

    def _try_dense(self, precision: Precision) -> bool:
        """Whether it is within the budget. An interrupted run may have found that out."""
        pool, name = self._pool, name_precision(precision)
        known = (one for one in pool.candidates if one.precision == name and not one.layers)
        return (next(known, None) or pool.add(self._source.module, precision)).is_within_budget

    def _search_int4(self) -> None:
        """For the least share of its weights that must keep eight bits, by bisection."""
        int4 = Precision.parse("int4", None, "int8")
        failing, passing, cost = -1, len(_WIDER_SHARES), 0.0
        while passing - failing > 1:
            if self._seconds_left() < (cost or 3 * self._pool.dense_seconds):
                self._notes.append("With more --time, it could search further in int4.")
                return
            middle, began = (failing + passing) // 2 if failing >= 0 else 0, monotonic()
            is_within = self._try_dense(int4._replace(wider_share=_WIDER_SHARES[middle]))
            failing, passing = (failing, middle) if is_within else (middle, passing)
            cost = max(cost, 1.3 * (monotonic() - began))

    def _prune_or_explain(self, precision: Precision) -> str:
        """Why it did not, if so."""
        pool, model, budget = self._pool, self._source.model, self._settings.max_drop
        examples = len(pool.quality_meter.original.examples)
        if self._data.is_built_in:
            return "that needs --data"
        if not budget:
            return "--max-drop is 0"
        if examples * budget < 1:
            cure = (
                "more --data" if pool.folder.held_out == self._data.most_held_out else "more --time"
            )
            return f"{examples:,} held-out examples cannot show a drop so small; give {cure}"
        if model is not None and (rounds := PruningRounds(pool, model, self._device)).branches:
            rounds.run(precision, self._seconds_left)
        elif isinstance(model, ImageModel) and has_convolutions_to_prune(model.module):
            BlockRounds(pool, model, self._device).run(precision, self._seconds_left)
        else:
            return "the model has no heads, neurons or convolutions that can be pruned"
        return "" if any(one.layers for one in pool.candidates) else "--time was too short"

    def _choose_precision(self) -> Precision:
        """That of the fastest dense file within the budget, which pruned ones then have too."""
        pool, bfloat16 = self._pool, Precision.parse(None, None, "bfloat16")
        if pool.candidates[INT8].is_within_budget:
            return Precision.parse(None, None, "int8")
        self._try_dense(bfloat16)
        return Precision() if pool.find_best(is_dense=True) == FLOAT32 else bfloat16

    def _search(self, precision: Precision) -> None:
        if self._source.task.generates:
            if precision.rounds_inputs and not self._data.is_built_in:
                self._search_int4()
        elif cause := self._prune_or_explain(precision):
            self._notes.append(f"Nothing was pruned: {cause}.")

    def _can_mix_vectors(self) -> bool | None:
        meter, best = self._pool.quality_meter, self._pool.find_best()
        old = meter.original_predictions
        if not isinstance(old, EmbeddedSearch) or len(old.documents) < _FEW_EXAMPLES:
            return None
        new = predict_finite(load(self._pool.folder.program_file(best)), meter.dataset)
        drops = (drop_with_margin(meter.compare(mixture)) for mixture in new.mix_with(old))
        return max(drops) <= self._settings.max_drop

    def _keep_model(self, folder: Path) -> None:
        pool, model = self._pool, self._source.model
        assert model is not None
        # A folder that is half written would stop the same command from resuming.
        shutil.rmtree(written := pool.folder.path / "kept", ignore_errors=True)
        saving.save(pool.load_module(pool.find_best()), f"{written}{os.sep}")
        model.save_settings(written)
        move = partial(shutil.copytree, copy_function=shutil.move, dirs_exist_ok=True)
        try:
            move(written, folder)
        except KeyboardInterrupt:
            move(written, folder)
            raise
        if self._settings.prompts or self._settings.max_length:
            self._notes.append(f"When you export {folder}, give --prompt and --max-length again.")

    def _remark(self, reported: Quality) -> Iterator[str]:
        pool, quality_meter = self._pool, self._pool.quality_meter
        if (count := min(reported.examples, pool.candidates[0].quality.examples)) < _FEW_EXAMPLES:
            yield f"A figure from so few examples ({count}) says little, whatever its interval."
        elif reported.interval[0] == reported.interval[1] and pool.find_best() != FLOAT32:
            yield (
                "No test example changed, so the interval has no width. Up to "
                f"{_UNSEEN_CHANGES / reported.examples:.1%} of other examples still may."
            )
        if pool.original.truncated_texts:
            limit = ProgramModel(pool.original).max_tokens
            yield f"Texts are cut at {limit:,} tokens, and some of these were."
        if self._data.is_built_in:
            yield "Without --data, it was judged on a few English sentences of our own."
        if self._data.labels is not None and quality_meter.dataset.labels is None:
            yield (
                "The validation set has too few labels to choose by, so the candidates were "
                f"judged by {quality_meter.measure.name}, which needs none."
            )
        is_labelled = (
            quality_meter.dataset.labels is not None and not quality_meter.measure.lower_is_better
        )
        if is_labelled and quality_meter.original.value >= _LEARNT_BY_HEART:
            yield (
                "The original is nearly always right on --data, as if it had been trained on it. "
                "That overstates each drop, so data that it has not seen would let it go further."
            )
        if pool.elapsed > 1.02 * self._settings.seconds:
            yield f"It took {format_seconds(pool.elapsed)}, which is more than --time."

    def run(self) -> OptimizeReport:
        pool, settings = self._pool, self._settings
        precision = self._choose_precision()
        quality_meter = self._prepare_report()
        self._search(precision)
        pool.show("Measuring the result")
        quality = quality_meter.measure_program(load(pool.folder.program_file(pool.find_best())))
        can_mix = self._can_mix_vectors()
        self._notes[:0] = describe_cascade(pool, quality_meter.dataset.items)
        if settings.keep:
            self._keep_model(settings.keep)
        return OptimizeReport(
            settings.model,
            str(settings.output),
            settings.max_drop,
            pool.elapsed,
            pool.original.threads,
            pool.speed_meter.unit,
            tuple(pool.candidates),
            pool.candidates[pool.find_best()],
            quality,
            can_mix,
            (*self._notes, *self._remark(quality)),
        )


def run_optimize(
    settings: OptimizeSettings,
    began: float,
    progress: Progress = lambda stage, share: None,
    announce: Callable[[str], object] = lambda line: None,
) -> OptimizeReport:
    """`began` is on the clock of `time.monotonic`. Bad input is refused before any long work."""
    settings.check()
    device = select_device(
        settings.device or ("cuda" if torch.cuda.is_available() else "cpu"), None
    )
    progress(f"Loading {settings.model}", 0)
    first = settings.data[0] if settings.data else None
    source = load_source(
        ExportSettings(
            settings.model,
            Precision(),
            settings.max_length,
            settings.revision,
            first,
            prompts=settings.prompts,
        ),
        announce,
    )
    if settings.keep and (source.model is None or source.task.generates):
        raise ValueError("--keep saves a pruned model, and this kind is only given narrower types")
    if (data := read_data(source, settings, announce)) is None:
        if settings.keep or settings.eval:
            raise ValueError("for this kind of model, --keep and --eval need --data")
        source.write(source.module, settings.output, Precision(), None)
        note = f"Wrote {settings.output} in float32. To measure anything narrower, give --data."
        seconds, threads = monotonic() - began, torch.get_num_threads()
        return OptimizeReport(
            settings.model, str(settings.output), settings.max_drop, seconds, threads, notes=(note,)
        )
    with open_work_folder(settings.output, _identify_job(settings, source, data)) as folder:
        pool = CandidatePool(settings, source, data, folder, began, progress, announce)
        return _OptimizeJob(pool, data, device).run()
