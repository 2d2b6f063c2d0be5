"""Requirements from the results of machines that are known to be good."""

import glob
import json
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from blockwright.bench.comparing.acceptance import check_requirements, parse_requirement
from blockwright.bench.comparing.outliers import comparable_key, is_link
from blockwright.bench.report.tables import printable
from blockwright.bench.results import MachineResults, Result, format_count, group_by, join_first
from blockwright.core.units import format_quantity


def _make_table(alike: Sequence[Result], threshold: float) -> dict[str, Any]:
    first, typical = alike[0], statistics.median(result.value for result in alike)
    devices = {result.device for result in alike}
    table: dict[str, Any] = {
        "name": glob.escape(first.name),
        "device": "cuda:*" if len(devices) > 1 else glob.escape(first.device),
        "variant": "*" if is_link(first) else glob.escape(first.variant),
    }
    table |= {"size": first.size} if first.size else {}
    is_rate = first.direction == "higher"
    limit = typical / (1 + threshold) if is_rate else typical * (1 + threshold)
    table["min" if is_rate else "max"] = format_quantity(limit, first.unit) if first.unit else limit
    return table


def _is_met_by_most(table: dict[str, Any], machines: Sequence[MachineResults]) -> bool:
    with suppress(ValueError):  # a unit that limits cannot be given in
        verdict = check_requirements(machines, [parse_requirement(table)])
        return 2 * len({failure.host for failure in verdict.failures}) < len(machines)
    return False


def _select_family(machine: MachineResults, name: str) -> MachineResults:
    return replace(machine, results=[one for one in machine.results if one.name.startswith(name)])


def format_requirements(machines: Sequence[MachineResults], threshold: float) -> tuple[str, str]:
    """The text of a file for --require, and what it has and lacks.

    Each limit allows the threshold's share more time than the median. One that most of the machines
    would fail is left out.
    """
    good = [machine for machine in machines if not machine.faults]
    if 2 * len(good) <= len(machines):
        broken = next(machine for machine in machines if machine.faults)
        raise ValueError(f"{broken.host} is not known to be good: {broken.faults[0]}")
    results = [one for machine in good for one in machine.results if one.direction != "neither"]
    lines, left_out = (
        [f"# The median of {format_count(len(good), 'machine')}, within {100 * threshold:g}%."],
        [],
    )
    for name, named in group_by(results, lambda result: result.name).items():
        related = [_select_family(machine, name) for machine in good]
        for alike in group_by(named, comparable_key).values():
            if _is_met_by_most(table := _make_table(alike, threshold), related):
                values = (json.dumps(value, ensure_ascii=False) for value in table.values())
                lines += ["", "[[require]]", *map(printable, map("{} = {}".format, table, values))]
            else:
                left_out.append(alike[0].title)
    if not (count := lines.count("[[require]]")):
        raise ValueError("no result is steady enough to be required")
    reason = "These have no limit, since they were noisy, skipped or not alike"
    lacking = f" {reason}: {join_first(left_out)}." * bool(left_out)
    return "\n".join(lines) + "\n", f"It has {format_count(count, 'requirement')}.{lacking}"
