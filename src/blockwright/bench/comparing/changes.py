"""What changed between two runs, and how sure that is."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from blockwright.bench.comparing import levels
from blockwright.bench.comparing.matching import Pair, match
from blockwright.bench.results import MachineResults, Result

CONFIDENCE = 0.95
_LEAST_SWEEP = 3

Verdict = Literal["faster", "slower", "same", "too noisy"]


class Change(NamedTuple):
    base: Result
    new: Result
    slowdown: float
    """0.3 if the same work takes 30% longer, whichever direction is better for its unit."""
    interval: tuple[float, float] | None
    verdict: Verdict
    is_normalised: bool


class Sweep(NamedTuple):
    """Each figure is the base's and then the new run's, over the sizes that both have."""

    like: Result
    sizes: int
    latency: tuple[float, float] | None
    peak: tuple[float, float]
    area: tuple[float, float]
    """Under the rate, against log2 of the size."""


@dataclass(frozen=True)
class Comparison:
    base: MachineResults
    new: MachineResults
    changes: list[Change]
    sweeps: list[Sweep]
    only_in_base: list[Result]
    only_in_new: list[Result]

    @property
    def has_passed(self) -> bool:
        return not (self.new.faults or any(own.verdict == "slower" for own in self.changes))


def _verdict(slowdown: float, margin: float, threshold: float) -> Verdict:
    """All are logarithms."""
    threshold += 1e-9  # for rounding
    if abs(slowdown) > max(threshold, margin):
        return "slower" if slowdown > 0 else "faster"
    return "same" if abs(slowdown) + margin <= threshold else "too noisy"


def _can_normalise(base: MachineResults, new: MachineResults) -> bool:
    """On another CPU, the reference kernel's change is part of what is being asked."""
    facts = "cpu", "target", "threads", "reference_kernel"
    is_known = bool(base.machine.get("reference_kernel"))
    return is_known and all(base.machine.get(own) == new.machine.get(own) for own in facts)


def _changes(pairs: Sequence[Pair], threshold: float, normalise: bool) -> list[Change]:
    found, kinds = [], dict[str, list[levels.Level]]()
    for base, new in pairs:
        is_normalised = normalise and bool(base.reference and new.reference)
        both = [levels.level_of(own, normalised=is_normalised) for own in (base, new)]
        kind = f"{base.name.partition('/')[0]} {base.device} {is_normalised}"
        kinds.setdefault(kind, []).extend(both)
        found.append((base, new, both, kind, is_normalised))
    usual = {kind: levels.usual_variance(own) for kind, own in kinds.items()}
    # All the intervals hold at once, or a large suite would always show some regression.
    width = statistics.NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / 2 / max(len(pairs), 1))
    changes = []
    for base, new, (old, now), kind, is_normalised in found:
        error, shift = levels.error_of_change(old, now, usual[kind]), now.centre - old.centre
        margin = width * (error or 0)
        low, middle, high = (math.expm1(min(shift + own, 700)) for own in (-margin, 0, margin))
        verdict = _verdict(shift, margin, math.log1p(threshold))
        interval = None if error is None else (low, high)
        changes.append(Change(base, new, middle, interval, verdict, is_normalised))
    return changes


def _area(curve: Sequence[Result]) -> float:
    steps = pairwise((math.log2(own.size or 1), own.value) for own in curve)
    return sum((right - left) * (low + high) / 2 for (left, low), (right, high) in steps)


def _sweeps(pairs: Sequence[Pair]) -> list[Sweep]:
    groups: dict[tuple[str, ...], list[Pair]] = {}
    for pair in pairs:
        if pair[0].size and pair[0].direction == "higher":
            groups.setdefault(pair[0].key[:3], []).append(pair)
    sweeps = []
    for group in groups.values():
        if len(group) >= _LEAST_SWEEP:
            old, new = zip(*sorted(group, key=lambda pair: pair[0].size or 0), strict=True)
            # A sample of memory is of many passes, so its time is no latency.
            is_one_call = (
                old[0].seconds and new[0].seconds and not old[0].name.startswith("memory/")
            )
            latency = (old[0].seconds, new[0].seconds) if is_one_call else None
            peak = max(own.value for own in old), max(own.value for own in new)
            sweeps.append(Sweep(old[0], len(group), latency, peak, (_area(old), _area(new))))
    return sweeps


def compare(
    base: MachineResults, new: MachineResults, threshold: float = 0.1, *, normalise: bool = True
) -> Comparison:
    pairs, only_in_base, only_in_new = match(base.results, new.results)
    pairs = [pair for pair in pairs if all(own.direction != "neither" for own in pair)]
    changes = _changes(pairs, threshold, normalise and _can_normalise(base, new))
    return Comparison(base, new, changes, _sweeps(pairs), only_in_base, only_in_new)
