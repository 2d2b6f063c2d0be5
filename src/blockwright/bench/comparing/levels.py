"""How slow a result is, as a logarithm, and how well that is known.

Samples from one process share its memory's placement and the machine's mood, so their scatter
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


class Level(NamedTuple):
    by_process: list[float]
    within: float | None
    """The variance that a process's own scatter explains. None for a lone sample."""

    @property
    def centre(self) -> float:
        return statistics.fmean(self.by_process)

    @property
    def squares(self) -> float:
        return sum((own - self.centre) ** 2 for own in self.by_process)


def level_of(own: Result, *, normalised: bool = False) -> Level:
    sign = -1 if own.work is None and own.direction == "higher" else 1
    logs = [sign * math.log(sample / (own.work or 1)) for sample in own.samples]
    if normalised:
        logs = [x - math.log(beside) for x, beside in zip(logs, own.reference, strict=True)]
    ends = accumulate(own.processes or [len(logs)], initial=0)
    parts = [logs[start:end] for start, end in pairwise(ends)]
    errors = [error_of_median(part) ** 2 for part in parts if len(part) > 1]
    return Level(
        [statistics.median(part) for part in parts], statistics.fmean(errors) if errors else None
    )


def usual_variance(levels: Sequence[Level]) -> float | None:
    """Between the processes of one result, pooled over these results."""
    degrees = sum(len(own.by_process) - 1 for own in levels)
    return sum(own.squares for own in levels) / degrees if degrees else None


def error_of_change(old: Level, new: Level, usual: float | None) -> float | None:
    """The standard error. A result's few processes are helped out by what is usual for its kind."""
    degrees = len(old.by_process) + len(new.by_process) - 2
    scatters = [own.within for own in (old, new) if own.within is not None]
    if usual is None and not scatters:
        return None
    variance = statistics.fmean(scatters or [0])
    if usual is not None:
        pooled = (old.squares + new.squares + _PRIOR_PROCESSES * usual) / (
            degrees + _PRIOR_PROCESSES
        )
        variance = max(variance, pooled)
    return math.sqrt(variance * sum(1 / len(own.by_process) for own in (old, new)))
