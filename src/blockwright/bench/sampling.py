"""The harness of every benchmark: contenders take turns until their times settle."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self, TypeVar

from blockwright.bench.results import Result
from blockwright.core import timing
from blockwright.tuning import background

Name = TypeVar("Name", bound=Hashable)
Call = Callable[[], object]

_SETTLED_ERROR = 0.01
_MAX_TIME_FACTOR = 2
_REFERENCE_SECONDS = 0.004
_AFTER_REFERENCE_SECONDS = 0.02  # for its threads to stop spinning


class MedianSeconds(float):
    """A median, which remembers its samples."""

    samples: Sequence[float]
    reference: Sequence[float]

    def __new__(cls, samples: Sequence[float], reference: Sequence[float] = ()) -> Self:
        median = super().__new__(cls, statistics.median(samples))
        median.samples, median.reference = samples, reference
        return median


def as_result(
    name: str, seconds: float, work: float | None = None, unit: str = "s", **details: Any
) -> Result:
    """With `work`, a rate in `unit`."""
    median = seconds if isinstance(seconds, MedianSeconds) else MedianSeconds([seconds])
    return Result(name, unit, median.samples, work, reference=median.reference, **details)


def error_of_median(samples: Sequence[float]) -> float:
    """Its standard error, from a measure of spread that a few stray samples do not move."""
    if len(samples) < 2:
        return 0.0
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return 1.2533 * (high - low) / 1.349 / math.sqrt(len(samples))


def _has_settled(samples: Sequence[float]) -> bool:
    limit = _SETTLED_ERROR * statistics.median(samples)
    return len(samples) != 2 and error_of_median(samples) <= limit


def measure(
    contenders: Mapping[Name, Call],
    *,
    rounds: int,
    seconds: float = 0.02,
    pauses: Mapping[Name, float] | None = None,
    timer: timing.Timer = timing.time_turn,
    reference: Call | None = None,
) -> dict[Name, MedianSeconds]:
    """Take `rounds` turns each, and more until every median is known to 1% or the time has doubled.

    A contender's pause comes before its turn, and lets another library's threads go to sleep.
    Only what `timer` returns decides when to stop, so ranks that share their times stop together.
    """
    background.finish()
    for run in (*contenders.values(), *filter(None, [reference])):
        run()  # The very first call may compile.
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    reference_samples: dict[Name, list[float]] = {name: [] for name in contenders}
    spent, allowed, done = 0.0, math.inf, 0
    while done < rounds or (spent < allowed and not all(map(_has_settled, samples.values()))):
        for name, run in contenders.items():
            if pause := (pauses or {}).get(name, 0):
                time.sleep(pause)
            if reference is not None:
                reference_samples[name].append(timer(reference, _REFERENCE_SECONDS))
                if pause:
                    time.sleep(_AFTER_REFERENCE_SECONDS)
            samples[name].append(timer(run, seconds))
            spent += pause + max(samples[name][-1], seconds)
        done += 1
        if done == rounds:
            allowed = _MAX_TIME_FACTOR * spent
    return {name: MedianSeconds(samples[name], reference_samples[name]) for name in contenders}
