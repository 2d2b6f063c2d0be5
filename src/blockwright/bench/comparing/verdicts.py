"""Comparisons, outliers and acceptance, as tables and as data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from blockwright.bench.comparing.acceptance import Acceptance
from blockwright.bench.comparing.changes import CONFIDENCE, BaselineComparison, Change, SweepChange
from blockwright.bench.comparing.outliers import FleetComparison
from blockwright.bench.comparing.settings import find_differences, format_settings
from blockwright.bench.report.tables import ReportTable, compact_table
from blockwright.bench.results import (
    MachineResults,
    Result,
    format_count,
    group_by,
    join_first,
    join_labels,
)
from blockwright.core.units import format_quantity

Verdict = BaselineComparison | FleetComparison | Acceptance


def _show_both(old: str, new: str) -> str:
    return old if old == new else f"{old or '-'} / {new or '-'}"


def _change_row(change: Change, binary: bool) -> Sequence[str]:
    base, new = change.base, change.new
    return (
        base.name,
        _show_both(base.device, new.device),
        _show_both(base.variant, new.variant),
        base.size_text,
        *(format_quantity(side.value, side.unit, binary=binary) for side in (base, new)),
        f"{change.slowdown:+.1%}" + ("*" if change.is_normalised else ""),
        "{:+.1%} to {:+.1%}".format(*change.interval) if change.interval else "",
        change.verdict,
    )


def _differs_from_medians(change: Change) -> bool:
    ratio = change.new.value / change.base.value
    ratio = 1 / ratio if change.base.direction == "higher" else ratio
    return not change.is_normalised and abs(ratio / (1 + change.slowdown) - 1) > 0.05


def _sweep_row(sweep: SweepChange, binary: bool) -> Sequence[str]:
    def cell(pair: tuple[float, float] | None, unit: str) -> str:
        if pair is None:
            return ""
        old, new = (format_quantity(value, unit, binary=binary) for value in pair)
        return f"{old} to {new} ({pair[1] / pair[0] - 1:+.1%})"

    result, area = sweep.first_result, f"{sweep.area[1] / sweep.area[0] - 1:+.1%}"
    figures = cell(sweep.latency, "s"), cell(sweep.peak, result.unit), area
    return result.name, result.device, result.variant, str(sweep.sizes), *figures


def _unmatched_table(side: MachineResults, results: Sequence[Result]) -> Iterator[ReportTable]:
    groups = group_by(results, lambda result: (result.name, result.device, result.variant))
    if rows := [(*key, join_first([r.size_text for r in group])) for key, group in groups.items()]:
        headings = "benchmark", "device", "variant", "sizes"
        yield compact_table(f"Only in {side.source}", headings, rows, range(4))


def _describe_differences(change: Change) -> Iterator[tuple[str, str]]:
    """A side that does not state its variant, or its settings, differs from none."""
    base, new = change.base, change.new
    if base.variant and new.variant and base.variant != new.variant:
        yield base.variant, new.variant
    if "settings" in base.facts and "settings" in new.facts and base.settings != new.settings:
        names = find_differences([base, new])
        yield format_settings(base, names) or "defaults", format_settings(new, names) or "defaults"


def _comparison_parts(comparison: BaselineComparison, binary: bool) -> Iterator[ReportTable | str]:
    title = f"{comparison.new.source} against {comparison.base.source}"
    names = "benchmark", "device", "variant"
    figures = "size", "base", "new", "time taken", f"{CONFIDENCE:.0%} interval", "verdict"
    rows = [_change_row(change, binary) for change in comparison.changes]
    yield compact_table(title, names + figures, rows, (0, 1, 2, 8))
    if rows := [_sweep_row(sweep, binary) for sweep in comparison.sweeps]:
        headings = *names, "sizes", "time at the smallest", "peak", "area"
        yield compact_table("Sweeps of size", headings, rows, (0, 1, 2))
    yield from _unmatched_table(comparison.base, comparison.only_in_base)
    yield from _unmatched_table(comparison.new, comparison.only_in_new)
    if any(change.is_normalised for change in comparison.changes):
        yield "* Relative to the reference kernel, timed in between. --raw turns this off."
    if any(map(_differs_from_medians, comparison.changes)):
        yield (
            "Base and new are medians of all samples. The change counts each process alike, so "
            "in noise it differs from their ratio."
        )
    differences = (pair for change in comparison.changes for pair in _describe_differences(change))
    for old, new in dict.fromkeys(differences):
        yield f"The settings differ: {new!r} was compared with {old!r}."
    if any(change.interval is None for change in comparison.changes):
        yield "Lone samples have no interval, and are judged by the threshold alone."
    for side in (comparison.base, comparison.new):
        yield from (f"{side.source}: {fault}" for fault in side.faults)
    counts = Counter(change.verdict for change in comparison.changes)
    yield ", ".join(f"{counts[n]} {n}" for n in ("slower", "faster", "same", "too noisy")) + "."


def _fleet_parts(fleet: FleetComparison, binary: bool) -> Iterator[ReportTable | str]:
    rows = []
    for host, result, typical, slowdown in fleet.outliers:
        figures = (format_quantity(v, result.unit, binary=binary) for v in (result.value, typical))
        rows.append((host, result.device, result.title, *figures, f"{slowdown:+.0%}"))
    if rows:
        headings = "host", "device", "benchmark", "result", "median", "time taken"
        yield ReportTable("Outliers", headings, rows, (0, 1, 2))
    yield from (f"{host} lacks: {join_first(names)}" for host, names in fleet.missing.items())
    for machine in fleet.machines:
        yield from (f"{machine.host}: {fault}" for fault in machine.faults)
    slow = list(dict.fromkeys(outlier.host for outlier in fleet.outliers if outlier.slowdown > 0))
    if broken := [machine.host for machine in fleet.machines if machine.faults]:
        yield f"Wrong or failed: {', '.join(broken)}."
    yield f"Slower than the rest of {len(fleet.machines)} machines: {', '.join(slow) or 'none'}."


def _acceptance_parts(acceptance: Acceptance) -> Iterator[ReportTable | str]:
    hosts, checks, failures = acceptance
    if failures:
        yield ReportTable("Not met", ("host", "device", "benchmark", "why"), failures, range(4))
        yield f"Rejected: {', '.join(dict.fromkeys(failure.host for failure in failures))}."
    else:
        yield f"Accepted: {join_first(hosts)}, on {format_count(checks, 'result')}."


def as_parts(verdict: Verdict, *, binary: bool) -> Iterator[ReportTable | str]:
    if isinstance(verdict, BaselineComparison):
        return _comparison_parts(verdict, binary)
    if isinstance(verdict, FleetComparison):
        return _fleet_parts(verdict, binary)
    return _acceptance_parts(verdict)


def describe_unjudged(verdict: Verdict) -> Iterator[str]:
    """Warnings for the end of the output, where they are not lost among the tables."""
    changes = verdict.changes if isinstance(verdict, BaselineComparison) else []
    if 2 * (noisy := sum(change.verdict == "too noisy" for change in changes)) > len(changes):
        yield (
            f"{noisy} of {format_count(len(changes), 'result')} could not be judged, so a "
            "regression may have passed. Run on a quieter machine, or with more processes."
        )
    if isinstance(verdict, BaselineComparison) and (lacking := verdict.only_in_base):
        names = list(dict.fromkeys(join_labels(result.name, result.variant) for result in lacking))
        text = (
            f"{verdict.new.source} lacks {len(lacking)} of the "
            f"{format_count(len(verdict.base.results), 'result')} in {verdict.base.source}: "
            f"{join_first(names)}"
        )
    elif isinstance(verdict, FleetComparison) and verdict.missing:
        text = f"results that most machines have are missing on {join_first([*verdict.missing])}"
    else:
        return
    outcome = (
        "This fails the check"
        if verdict.fail_on_missing
        else "Give --fail-on-missing to fail on this"
    )
    yield f"{text}. {outcome}."


def _identify(result: Result) -> dict[str, Any]:
    return result.key._asdict() | {"unit": result.unit}


def as_data(verdict: Verdict) -> dict[str, Any]:
    if isinstance(verdict, Acceptance):
        return {
            "kind": "acceptance",
            "passed": verdict.has_passed,
            "hosts": verdict.hosts,
            "failures": [failure._asdict() for failure in verdict.failures],
        }
    if isinstance(verdict, FleetComparison):
        return {
            "kind": "outliers",
            "passed": verdict.has_passed,
            "outliers": [
                _identify(result)
                | {"host": host, "value": result.value, "median": typical, "slowdown": slowdown}
                for host, result, typical, slowdown in verdict.outliers
            ],
            "missing": verdict.missing,
            "faults": [
                {"host": machine.host, **asdict(fault)}
                for machine in verdict.machines
                for fault in machine.faults
            ],
        }
    return {
        "kind": "comparison",
        "passed": verdict.has_passed,
        "base": verdict.base.source,
        "new": verdict.new.source,
        "changes": [
            _identify(change.base)
            | change._asdict()
            | {"base": change.base.value, "new": change.new.value}
            for change in verdict.changes
        ],
        "sweeps": [
            {name: getattr(sweep.first_result, name) for name in ("name", "variant", "device")}
            | {name: getattr(sweep, name) for name in SweepChange._fields[1:]}
            for sweep in verdict.sweeps
        ],
        "only_in_base": [*map(_identify, verdict.only_in_base)],
        "only_in_new": [*map(_identify, verdict.only_in_new)],
        "faults": [asdict(problem) for problem in verdict.new.faults],
    }
