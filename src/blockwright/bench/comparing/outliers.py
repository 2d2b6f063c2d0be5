"""The machines of a fleet, or the GPUs of a machine, that differ from the rest."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from blockwright.bench.comparing.levels import level_of
from blockwright.bench.results import MachineResults, Result, device_class, group_by

_MIN_MACHINES = 3

_DEVIATIONS = 3.5
_SIBLING_THRESHOLD = 0.1


class Outlier(NamedTuple):
    host: str
    result: Result
    typical: float
    slowdown: float


@dataclass(frozen=True)
class FleetComparison:
    machines: Sequence[MachineResults]
    outliers: list[Outlier]
    missing: dict[str, list[str]]
    """What each host lacks, of the results that most have."""
    fail_on_missing: bool = False

    @property
    def has_passed(self) -> bool:
        is_slow = any(outlier.slowdown > 0 for outlier in self.outliers)
        is_broken = any(machine.faults for machine in self.machines)
        return not (is_slow or is_broken or (self.fail_on_missing and self.missing))


def _find_in_group(members: Sequence[tuple[str, Result]], threshold: float) -> Iterator[Outlier]:
    """An outlier is beyond the threshold and beyond the noise. Of two, it is the slower."""
    levels = [level_of(result) for _, result in members]
    centres = [level.centre for level in levels]
    middle = statistics.median(centres) if len(members) > 2 else min(centres)
    scatter = 1.4826 * statistics.median_low(abs(centre - middle) for centre in centres)
    for (host, result), level in zip(members, levels, strict=True):
        noise = max(scatter, math.sqrt(level.within or 0))
        if abs(shift := level.centre - middle) > max(math.log1p(threshold), _DEVIATIONS * noise):
            typical = math.exp(-middle if result.direction == "higher" else middle)
            yield Outlier(host, result, typical, math.expm1(shift))


def is_link(result: Result) -> bool:
    """The links from each GPU to the others should all be alike."""
    return result.name.startswith(
        ("transfer/device_to_device", "transfer/device_both", "nvbandwidth/")
    )


def comparable_key(result: Result) -> Hashable:
    # TransferBench's matrices mix links of several kinds, so each cell stands alone.
    is_alone = result.name.startswith("transferbench/")
    variant = "" if is_link(result) else result.variant + result.device * is_alone
    return result.name, variant, device_class(result.device), result.size, result.unit


def _find_outliers(
    members: Sequence[tuple[str, Result]], threshold: float, least: int
) -> list[Outlier]:
    directed = [(host, result) for host, result in members if result.direction != "neither"]
    outliers: list[Outlier] = []
    for group in group_by(directed, lambda member: comparable_key(member[1])).values():
        if len(group) >= least:
            outliers += _find_in_group(group, threshold)
    return sorted(outliers, key=lambda outlier: -outlier.slowdown)


def report_lagging_gpus(results: Sequence[Result]) -> Iterator[str]:
    members = [(result.device, result) for result in results if result.device.startswith("cuda:")]
    lags = [lag for lag in _find_outliers(members, _SIBLING_THRESHOLD, 2) if lag.slowdown > 0]
    for device, (worst, *rest) in group_by(lags, lambda lag: lag.host).items():
        others = f", and in {len(rest)} more" if rest else ""
        yield f"{device} lags its siblings by {worst.slowdown:.0%} in {worst.result.title}{others}."


def compare_fleet(
    machines: Sequence[MachineResults], threshold: float, *, fail_on_missing: bool = False
) -> FleetComparison:
    members = [(machine.host, result) for machine in machines for result in machine.results]
    counts = Counter(result.key for _, result in members)
    titles = {result.key: f"{result.title} on {result.device}" for _, result in members}
    if max(counts.values(), default=0) < _MIN_MACHINES:
        raise ValueError(
            f"outliers need {_MIN_MACHINES} machines with a result in common; "
            "give two files or folders to compare one with the other"
        )
    usual = [key for key, count in counts.items() if 2 * count > len(machines)]
    missing = {}
    for machine in machines:
        present = {result.key for result in machine.results}
        if lacking := [titles[key] for key in usual if key not in present]:
            missing[machine.host] = lacking
    outliers = _find_outliers(members, threshold, _MIN_MACHINES)
    return FleetComparison(machines, outliers, missing, fail_on_missing)
