"""What changed between two runs, and how sure that is."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from blockwright.bench.comparing import levels
from blockwright.bench.comparing.matching import ResultPair, match
from blockwright.bench.results import MachineResults, Result, group_by

CONFIDENCE = 0.95
_MIN_SWEEP_SIZES = 3

ChangeVerdict = Literal["faster", "slower", "same", "too noisy"]


class Change(NamedTuple):
    base: Result
    new: Result
    slowdown: float
    """0.3 if the same work takes 30% longer, whichever direction is better for its unit."""
    interval: tuple[float, float] | None
    verdict: ChangeVerdict
    is_normalised: bool


class SweepChange(NamedTuple):
    """Each figure is the base's and then the new run's, over the sizes that both have."""

    first_result: Result
    sizes: int
    latency: tuple[float, float] | None
    peak: tuple[float, float]
    area: tuple[float, float]
    """Under the rate, against log2 of the size."""


@dataclass(frozen=True)
class BaselineComparison:
    base: MachineResults
    new: MachineResults
    changes: list[Change]
    sweeps: list[SweepChange]
    only_in_base: list[Result]
    only_in_new: list[Result]
    fail_on_missing: bool = False

    @property
    def has_passed(self) -> bool:
        is_slower = any(change.verdict == "slower" for change in self.changes)
        return not (is_slower or self.new.faults or (self.fail_on_missing and self.only_in_base))


def _judge_change(slowdown: float, margin: float, threshold: float) -> ChangeVerdict:
    """All are logarithms."""
    threshold += 1e-9  # for rounding
    if abs(slowdown) > max(threshold, margin):
        return "slower" if slowdown > 0 else "faster"
    return "same" if abs(slowdown) + margin <= threshold else "too noisy"


def _can_normalise(base: MachineResults, new: MachineResults) -> bool:
    """On another CPU, the reference kernel's change is part of what is being asked."""
    facts = "cpu", "target", "threads", "reference_kernel"
    is_known = bool(base.machine.get("reference_kernel"))
    return is_known and all(base.machine.get(fact) == new.machine.get(fact) for fact in facts)


def _find_changes(pairs: Sequence[ResultPair], threshold: float, normalise: bool) -> list[Change]:
    compared, families = [], dict[str, list[levels.TimeLevel]]()
    for base, new in pairs:
        is_normalised = normalise and bool(base.reference and new.reference)
        both = [levels.level_of(result, normalised=is_normalised) for result in (base, new)]
        family = f"{base.name.partition('/')[0]} {base.device} {is_normalised}"
        families.setdefault(family, []).extend(both)
        compared.append((base, new, both, family, is_normalised))
    usual = {family: levels.usual_variance(members) for family, members in families.items()}
    # All the intervals hold at once, or a large suite would always show some regression.
    width = statistics.NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / 2 / max(len(pairs), 1))
    changes = []
    for base, new, (old, now), family, is_normalised in compared:
        error, shift = levels.error_of_change(old, now, usual[family]), now.centre - old.centre
        margin = width * (error or 0)
        bounds = shift - margin, shift, shift + margin
        low, middle, high = (math.expm1(min(bound, 700)) for bound in bounds)
        verdict = _judge_change(shift, margin, math.log1p(threshold))
        interval = None if error is None else (low, high)
        changes.append(Change(base, new, middle, interval, verdict, is_normalised))
    return changes


def _area(curve: Sequence[Result]) -> float:
    steps = pairwise((math.log2(result.size or 1), result.value) for result in curve)
    return sum((right - left) * (low + high) / 2 for (left, low), (right, high) in steps)


def _compare_sweeps(pairs: Sequence[ResultPair]) -> list[SweepChange]:
    rates = [pair for pair in pairs if pair[0].size and pair[0].direction == "higher"]
    sweeps = []
    for group in group_by(rates, lambda pair: pair[0].key[:3]).values():
        if len(group) >= _MIN_SWEEP_SIZES:
            old, new = zip(*sorted(group, key=lambda pair: pair[0].size or 0), strict=True)
            is_one_call = old[0].is_one_call and new[0].is_one_call
            latency = (old[0].seconds, new[0].seconds) if is_one_call else None
            peak = max(result.value for result in old), max(result.value for result in new)
            sweeps.append(SweepChange(old[0], len(group), latency, peak, (_area(old), _area(new))))
    return sweeps


def compare(
    base: MachineResults,
    new: MachineResults,
    threshold: float = 0.1,
    *,
    normalise: bool = True,
    fail_on_missing: bool = False,
) -> BaselineComparison:
    pairs, only_in_base, only_in_new = match(base.results, new.results)
    pairs = [pair for pair in pairs if all(result.direction != "neither" for result in pair)]
    changes = _find_changes(pairs, threshold, normalise and _can_normalise(base, new))
    sweeps = _compare_sweeps(pairs)
    return BaselineComparison(
        base, new, changes, sweeps, only_in_base, only_in_new, fail_on_missing
    )
