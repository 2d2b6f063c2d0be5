"""The candidate files: each is exported, measured and stored, and the best is the output."""

import copy
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from blockwright.core.files import atomic_path
from blockwright.finishing.calibration import MAX_ITEMS
from blockwright.finishing.precision import Precision
from blockwright.nn.io import saving
from blockwright.program import file
from blockwright.runtime import load
from blockwright.runtime.cascade import join_stages
from blockwright.tasks.programs import ProgramModel
from blockwright.tasks.scores import Score
from blockwright.workflows.export import ExportSource
from blockwright.workflows.optimizing.data import UserData
from blockwright.workflows.optimizing.quality import QualityMeter, drop_with_margin
from blockwright.workflows.optimizing.report import Candidate, Cascade, describe_candidate
from blockwright.workflows.optimizing.settings import OptimizeSettings
from blockwright.workflows.optimizing.speed import Speed, SpeedMeter, seconds_for_each
from blockwright.workflows.optimizing.work_folder import WorkFolder

Progress = Callable[[str, float], object]
"""Is told a stage, and the share of the whole time that has passed."""

FLOAT32, INT8 = 0, 1
"""The numbers of the first two candidates."""
# The most that the original may take on the validation set.
_VALIDATION_SHARE, _VALIDATION_SECONDS = 0.04, 45
_INT8 = Precision.parse(None, None, "int8")
_LEAST_HELD_OUT, _MOST_STRETCH = 8, 3
_LEAST_GAIN = 1.03  # timings differ by so much by chance
LEAST_CASCADE_GAIN = 1.1  # less does not pay for a larger file


def name_precision(precision: Precision) -> str:
    name = precision.linear_format.name
    return name + f" with {precision.wider_share:.1%} int8" * precision.has_nibbles


class CandidatePool:
    def __init__(
        self,
        settings: OptimizeSettings,
        source: ExportSource,
        data: UserData,
        folder: WorkFolder,
        began: float,
        progress: Progress,
        announce: Callable[[str], object],
    ) -> None:
        """It leaves a valid output: the first two candidates are made here, unless they exist."""
        self.settings, self.source, self.folder = settings, source, folder
        self.candidates, self._began = folder.candidates, began - folder.seconds
        self._progress, self._announce, started = progress, announce, time.monotonic()
        self._has_earlier_output = settings.output.exists() and not self.candidates
        if self.candidates:
            announce(f"Resuming after {len(self.candidates)} candidates")
            self._deliver(self.find_best())
        else:
            self._export(FLOAT32, source.module, Precision())
        self.original = load(folder.program_file(FLOAT32))
        self.show("Measuring the original")
        folder.held_out = folder.held_out or self._count_held_out(data)
        self.parts = data.split(folder.held_out, settings.max_drop)
        self.quality_meter = QualityMeter(self.parts.validation, self.original)
        self._scores: dict[int, Score | None] = {FLOAT32: self.quality_meter.original}
        known, items = None, self.parts.validation.items
        if self.candidates:
            known = Speed(self.candidates[INT8].latency, self.candidates[INT8].throughput)
        else:
            if not self._has_earlier_output:
                self._deliver(FLOAT32)
            self._export(INT8, source.module, _INT8)
        self.speed_meter = SpeedMeter(folder.program_file(INT8), items, known)
        if not self.candidates:
            self._record(self._measure(FLOAT32, Precision()), self._measure(INT8, _INT8))
        self.dense_seconds = time.monotonic() - started
        """About what two candidates take to export and to measure."""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def show(self, stage: str) -> None:
        self._progress(stage, min(self.elapsed / self.settings.seconds, 1))

    def find_best(self, *, is_dense: bool = False) -> int:
        """The fastest within the budget. Of two with the same layers, the more accurate."""
        best = FLOAT32
        for number, new in enumerate(self.candidates):
            old = self.candidates[best]
            least = _LEAST_GAIN
            if bool(new.cascade) != bool(old.cascade):
                least = LEAST_CASCADE_GAIN if new.cascade else 1 / LEAST_CASCADE_GAIN
            is_better = new.throughput > least * old.throughput
            if new.layers and new.layers == old.layers:
                is_better = new.quality.drop < old.quality.drop
            if (
                new.is_within_budget
                and is_better
                and not (is_dense and (new.layers or new.cascade))
            ):
                best = number
        return best

    def score(self, number: int) -> Score | None:
        """On the validation set. None if the candidate's outputs are not finite."""
        if number not in self._scores:
            program = load(self.folder.program_file(number))
            self._scores[number] = self.quality_meter.score_program(program)
        return self._scores[number]

    def load_module(self, number: int) -> nn.Module:
        """A candidate's PyTorch model, to change at will."""
        if self.candidates[number].layers:
            return saving.load(self.folder.model_file(number))
        return copy.deepcopy(self.source.module)  # type: ignore[no-any-return]

    def _count_held_out(self, data: UserData) -> int:
        def prepare(count: int) -> Callable[[], object]:
            held_out = data.select(0, count, self.settings.max_drop)
            return partial(held_out.predict, ProgramModel(self.original))

        seconds = min(_VALIDATION_SHARE * self.settings.seconds, _VALIDATION_SECONDS)
        count = round(seconds / seconds_for_each(prepare, data.most_held_out))
        # With fewer than this nothing is pruned, so they are worth some more time.
        needed = math.ceil(1 / self.settings.max_drop) if self.settings.max_drop else 0
        count = needed if count < needed <= _MOST_STRETCH * count else count
        return min(max(count, _LEAST_HELD_OUT), data.most_held_out)

    def _export(self, number: int, module: Any, precision: Precision) -> None:
        self.show(f"Exporting candidate {number + 1}, in {name_precision(precision)}")
        items = None
        if precision.rounds_inputs:
            items = [*self.parts.training[:MAX_ITEMS], *self.parts.extra[:MAX_ITEMS]][:MAX_ITEMS]
        self.source.write(module, self.folder.program_file(number), precision, items)

    def _measure(self, number: int, precision: Precision) -> Candidate:
        self.show(f"Measuring candidate {number + 1}")
        path = self.folder.program_file(number)
        quality = self.quality_meter.compare_score(self.score(number))
        speed = self.speed_meter.speed if number == INT8 else self.speed_meter.measure(path)
        is_within = drop_with_margin(quality) <= self.settings.max_drop
        name, size = name_precision(precision), path.stat().st_size
        return Candidate(name, (), quality, is_within, *speed, size)

    def _deliver(self, number: int) -> None:
        with atomic_path(self.settings.output) as temporary:
            shutil.copyfile(self.folder.program_file(number), temporary)

    def _keep_earlier_output(self) -> None:
        """It may well be better than this run's first candidates."""
        kept = self.settings.output.with_suffix(".previous.bwx")
        with atomic_path(kept) as temporary:
            shutil.copyfile(self.settings.output, temporary)
        self._announce(f"What {self.settings.output} held before is kept as {kept}")

    def _record(self, *candidates: Candidate) -> None:
        before = self.find_best() if self.candidates else None
        if self._has_earlier_output and before is None:
            self._keep_earlier_output()
        self.candidates.extend(candidates)
        self.folder.seconds = self.elapsed
        self.folder.store()
        if self.find_best() != before:
            self._deliver(self.find_best())
        for number, new in enumerate(candidates, len(self.candidates) - len(candidates) + 1):
            self._announce(f"{number}. {describe_candidate(new, self.speed_meter.unit)}")

    def add(
        self, module: nn.Module, precision: Precision, layers: Any = (), trained: float = 0.0
    ) -> Candidate:
        """`layers` and the seconds `trained` are those of a pruned model."""
        number = len(self.candidates)
        if layers:
            saving.save(module, self.folder.model_file(number))
        self._export(number, module, precision)
        self._record(
            replace(self._measure(number, precision), layers=layers, training_seconds=trained)
        )
        return self.candidates[number]

    def add_cascade(self, cascade: Cascade, precision: Precision) -> None:
        number, path_of = len(self.candidates), self.folder.program_file
        first, second = (file.read(path_of(stage)) for stage in (cascade.first, cascade.second))
        joined = join_stages(first, second, cascade.defers_below, cascade.defers_shorter_than)
        file.write(joined, path_of(number))
        self._record(replace(self._measure(number, precision), cascade=cascade))
