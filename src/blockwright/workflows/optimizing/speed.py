"""Measuring a candidate file's speed on the user's items, and where its time goes."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.bench.models.generating import OurGenerator
from blockwright.core.timing import interleave
from blockwright.prune.branches import Branch
from blockwright.runtime import Program, load
from blockwright.tasks.programs import ProgramModel

_SAMPLE_SECONDS = 0.3
_DECODED_TOKENS = 64
_ROUNDS = 7


class Speed(NamedTuple):
    """For a language model, each is of decoding one sequence, and counts tokens and not items."""

    latency: float
    throughput: float


def _run_items(model: ProgramModel, items: Sequence[Any]) -> None:
    if model.task.generates:
        model.task.make_dataset(items).predict(model)
    else:
        deque(model.map(items), 0)


def seconds_for_each(prepare: Callable[[int], Callable[[], object]], most: int) -> float:
    """A rough figure. `prepare` makes a call on so many items, which is run twice."""
    count = 2
    while True:
        call = prepare(count := min(count, most))
        call()
        began = time.perf_counter()
        call()
        if (seconds := time.perf_counter() - began) > _SAMPLE_SECONDS or count == most:
            return seconds / count
        count *= 4


def _take_sample(model: ProgramModel, items: Sequence[Any]) -> Sequence[Any]:
    each = seconds_for_each(lambda n: partial(_run_items, model, items[:n]), len(items))
    return items[: math.ceil(_SAMPLE_SECONDS / each)]


def _time_gain(*calls: Callable[[], object]) -> float:
    """How many times as fast the second is as the first."""
    base, new = interleave(dict(enumerate(calls)), rounds=_ROUNDS, pause=0.01).values()
    return float(np.median(np.divide(base, new)))


def compare_throughput(baseline: Path, file: Path, items: Sequence[Any]) -> float:
    """How many times as fast `file` is on the first of these items."""
    models = [ProgramModel(load(path)) for path in (baseline, file)]
    sample = _take_sample(models[0], items)
    return _time_gain(*(partial(_run_items, model, sample) for model in models))


class SpeedMeter:
    """The machine's speed drifts, so every file is timed in turns with one and the same."""

    def __init__(self, baseline: Path, items: Sequence[Any], speed: Speed | None) -> None:
        """`speed` is the baseline's, if an interrupted run has measured it."""
        model = ProgramModel(load(baseline))
        self.decodes = model.task.reads_running_text and model.can_generate
        self.unit = "tokens" if self.decodes else "items"
        self._items, self._singles = items[:1], items[:1]
        if not self.decodes:
            self._items = _take_sample(model, items)
            self._singles = self._items[: math.ceil(len(self._items) / 4)]
        self._baseline = self._make_calls(baseline)
        self.speed = speed or self._as_speed(
            statistics.median(interleave({0: call}, rounds=_ROUNDS)[0]) for call in self._baseline
        )

    def _make_calls(self, file: Path) -> list[Callable[[], object]]:
        if self.decodes:
            return [partial(OurGenerator(file).time, 0, _DECODED_TOKENS - 1, 0)]
        model = ProgramModel(load(file))

        def run_each_alone() -> None:
            for item in self._singles:
                _run_items(model, [item])

        return [run_each_alone, partial(_run_items, model, self._items)]

    def _as_speed(self, seconds: Iterable[float]) -> Speed:
        first, *others = seconds
        if self.decodes:
            return Speed(first / _DECODED_TOKENS, _DECODED_TOKENS / first)
        return Speed(first / len(self._singles), len(self._items) / others[0])

    def measure(self, file: Path) -> Speed:
        gains = list(map(_time_gain, self._baseline, self._make_calls(file)))
        return Speed(self.speed.latency / gains[0], self.speed.throughput * gains[-1])


def time_branches(
    program: Program, branches: Sequence[Branch], batches: Iterable[Mapping[str, np.ndarray]]
) -> list[float]:
    """Each branch's share of the program's time on these batches, by its kernels' own times."""

    def find(layer: str, is_reader: bool) -> int | None:
        name = "." + layer.partition("+")[0]  # merged layers are named for all, joined so
        for number, branch in enumerate(branches):
            if name.endswith(
                tuple(f".{n}" for n in ([branch.reader] if is_reader else branch.writers))
            ):
                return number
        return None

    seconds = np.zeros(len(branches) + 1)
    for batch in batches:
        inputs = {name: batch[name] for name in program.inputs}
        profiles = [program.profile(**inputs).kernels for _ in range(3)]
        current = None
        for kernels in zip(*profiles, strict=True):
            layer = kernels[0].layer
            current = writer if (writer := find(layer, False)) is not None else current
            seconds[-1 if current is None else current] += min(k.ended - k.started for k in kernels)
            current = current if find(layer, True) is None else None
    return list(seconds[:-1] / seconds.sum())
