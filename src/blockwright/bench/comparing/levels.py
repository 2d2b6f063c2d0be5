"""How slow a result is, as a logarithm, and how well that is known.

Samples from one process share its memory's placement and the machine's state, so their scatter
says too little. What counts is how far processes differ.
"""

import math
import statistics
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from blockwright.bench.results import Result
from blockwright.bench.sampling import error_of_median

_PRIOR_PROCESSES = 4
_FENCED_REPEATS = 4


class TimeLevel(NamedTuple):
    by_process: list[float]
    within: float | None
    """The variance that the scatter within a process explains. None for a lone sample."""

    @property
    def centre(self) -> float:
        return statistics.fmean(self.by_process)

    @property
    def squares(self) -> float:
        return sum((median - self.centre) ** 2 for median in self.by_process)


def level_of(result: Result, *, normalised: bool = False) -> TimeLevel:
    sign = -1 if result.work is None and result.direction == "higher" else 1
    logs = [sign * math.log(sample / (result.work or 1)) for sample in result.samples]
    if normalised:
        logs = [x - math.log(t) for x, t in zip(logs, result.reference, strict=True)]
    ends = accumulate(result.processes or [len(logs)], initial=0)
    parts = [logs[start:end] for start, end in pairwise(ends)]
    errors = [error_of_median(part) ** 2 for part in parts if len(part) > 1]
    medians = [statistics.median(part) for part in parts]
    if (
        len(medians) >= _FENCED_REPEATS and not errors
    ):  # another tool's logs, as rocSHMEM reads them
        low, _, high = statistics.quantiles(medians, method="inclusive")
        reach = 1.5 * (high - low)
        medians = [median for median in medians if low - reach <= median <= high + reach]
    return TimeLevel(medians, statistics.fmean(errors) if errors else None)


def usual_variance(levels: Sequence[TimeLevel]) -> float | None:
    """Between the processes of one result, pooled over these results."""
    degrees = sum(len(level.by_process) - 1 for level in levels)
    return sum(level.squares for level in levels) / degrees if degrees else None


def error_of_change(old: TimeLevel, new: TimeLevel, usual: float | None) -> float | None:
    """The standard error. A result's few processes are pooled with the usual variance."""
    degrees = len(old.by_process) + len(new.by_process) - 2
    scatters = [level.within for level in (old, new) if level.within is not None]
    if usual is None and not scatters:
        return None
    variance = statistics.fmean(scatters or [0])
    if usual is not None:
        pooled = (old.squares + new.squares + _PRIOR_PROCESSES * usual) / (
            degrees + _PRIOR_PROCESSES
        )
        variance = max(variance, pooled)
    return math.sqrt(variance * sum(1 / len(level.by_process) for level in (old, new)))
