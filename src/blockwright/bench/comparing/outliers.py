"""The machines of a fleet, or the GPUs of a machine, that differ from the rest."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from blockwright.bench.comparing.levels import level_of
from blockwright.bench.results import MachineResults, Result, kind_of

LEAST_MACHINES = 3

_DEVIATIONS = 3.5
_SIBLING_THRESHOLD = 0.1


class Outlier(NamedTuple):
    host: str
    result: Result
    typical: float
    slowdown: float


@dataclass(frozen=True)
class Fleet:
    machines: Sequence[MachineResults]
    outliers: list[Outlier]
    missing: dict[str, list[str]]
    """What each host lacks, of the results that most have."""

    @property
    def has_passed(self) -> bool:
        is_slow = any(own.slowdown > 0 for own in self.outliers)
        return not (is_slow or any(own.faults for own in self.machines))


def _among(members: Sequence[tuple[str, Result]], threshold: float) -> Iterator[Outlier]:
    """Beyond the threshold, the others' scatter and its own. Of two, the slower is the odd one."""
    levels = [level_of(own) for _, own in members]
    centres = [own.centre for own in levels]
    middle = statistics.median(centres) if len(members) > 2 else min(centres)
    scatter = 1.4826 * statistics.median_low(abs(own - middle) for own in centres)
    for (host, result), level in zip(members, levels, strict=True):
        noise = max(scatter, math.sqrt(level.within or 0))
        if abs(shift := level.centre - middle) > max(math.log1p(threshold), _DEVIATIONS * noise):
            typical = math.exp(-middle if result.direction == "higher" else middle)
            yield Outlier(host, result, typical, math.expm1(shift))


def _kind(own: Result) -> Hashable:
    # The links from each GPU to the others should all be alike.
    is_link = own.name.startswith(("transfer/device_to_device", "nvbandwidth/"))
    return own.name, "" if is_link else own.variant, kind_of(own.device), own.size, own.unit


def _outliers(members: Sequence[tuple[str, Result]], threshold: float, least: int) -> list[Outlier]:
    groups: dict[Hashable, list[tuple[str, Result]]] = {}
    for host, own in members:
        if own.direction != "neither":
            groups.setdefault(_kind(own), []).append((host, own))
    found = [
        own for group in groups.values() if len(group) >= least for own in _among(group, threshold)
    ]
    return sorted(found, key=lambda own: -own.slowdown)


def lagging_siblings(results: Sequence[Result]) -> Iterator[str]:
    members = [(own.device, own) for own in results if own.device.startswith("cuda:")]
    lags = [own for own in _outliers(members, _SIBLING_THRESHOLD, 2) if own.slowdown > 0]
    for device, count in Counter(own.host for own in lags).items():
        worst = next(own for own in lags if own.host == device)
        others = f", and in {count - 1} more" if count > 1 else ""
        yield f"{device} lags its siblings by {worst.slowdown:.0%} in {worst.result.title}{others}."


def survey(machines: Sequence[MachineResults], threshold: float) -> Fleet:
    members = [(run.host, own) for run in machines for own in run.results]
    counts, titles = Counter(own.key for _, own in members), {own.key: own for _, own in members}
    if max(counts.values(), default=0) < LEAST_MACHINES:
        raise ValueError(
            f"outliers need {LEAST_MACHINES} machines with a result in common; "
            "give two files or folders to compare one with the other"
        )
    usual = [key for key, count in counts.items() if 2 * count > len(machines)]
    missing = {}
    for run in machines:
        present = {own.key for own in run.results}
        if lacking := [f"{titles[k].title} on {k.device}" for k in usual if k not in present]:
            missing[run.host] = lacking
    return Fleet(machines, _outliers(members, threshold, LEAST_MACHINES), missing)
