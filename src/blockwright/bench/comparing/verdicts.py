"""Comparisons, outliers and acceptance, as tables and as data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from blockwright.bench.comparing.acceptance import Acceptance
from blockwright.bench.comparing.changes import CONFIDENCE, Change, Comparison, Sweep
from blockwright.bench.comparing.outliers import Fleet
from blockwright.bench.report.tables import Sheet
from blockwright.bench.results import MachineResults, Result, format_count
from blockwright.core.units import format_quantity

Verdict = Comparison | Fleet | Acceptance

_MOST_NAMED = 8


def _either(old: str, new: str) -> str:
    return old if old == new else f"{old or '-'} / {new or '-'}"


def _change_row(own: Change, binary: bool) -> Sequence[str]:
    base, new = own.base, own.new
    return (
        base.name,
        _either(base.device, new.device),
        _either(base.variant, new.variant),
        base.size_text,
        *(format_quantity(side.value, side.unit, binary=binary) for side in (base, new)),
        f"{own.slowdown:+.1%}" + ("*" if own.is_normalised else ""),
        "{:+.1%} to {:+.1%}".format(*own.interval) if own.interval else "",
        own.verdict,
    )


def _sweep_row(own: Sweep, binary: bool) -> Sequence[str]:
    def cell(pair: tuple[float, float] | None, unit: str) -> str:
        if pair is None:
            return ""
        old, new = (format_quantity(value, unit, binary=binary) for value in pair)
        return f"{old} to {new} ({pair[1] / pair[0] - 1:+.1%})"

    like, area = own.like, f"{own.area[1] / own.area[0] - 1:+.1%}"
    figures = cell(own.latency, "s"), cell(own.peak, like.unit), area
    return like.name, like.device, like.variant, str(own.sizes), *figures


def _left_over(side: MachineResults, results: Sequence[Result]) -> Iterator[Sheet]:
    sizes: dict[tuple[str, str, str], list[str]] = {}
    for own in results:
        sizes.setdefault((own.name, own.device, own.variant), []).append(own.size_text)
    if rows := [(*key, _some(own)) for key, own in sizes.items()]:
        headings = "benchmark", "device", "variant", "sizes"
        yield Sheet(f"Only in {side.source}", headings, [*rows], range(4)).without_empty_columns()


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return "; ".join(names[:_MOST_NAMED]) + (f"; and {rest} more" if rest > 0 else "")


def _troubles(run: MachineResults, label: str) -> Iterator[str]:
    return (f"{label}: {own}" for own in run.faults)


def _comparison(own: Comparison, binary: bool) -> Iterator[Sheet | str]:
    headings = "benchmark", "device", "variant", "size", "base", "new", "time taken"
    yield Sheet(
        f"{own.new.source} against {own.base.source}",
        (*headings, f"{CONFIDENCE:.0%} interval", "verdict"),
        [_change_row(change, binary) for change in own.changes],
        (0, 1, 2, 8),
    ).without_empty_columns()
    if own.sweeps:
        yield Sheet(
            "Sweeps of size",
            (*headings[:3], "sizes", "time at the smallest", "peak", "area"),
            [_sweep_row(sweep, binary) for sweep in own.sweeps],
            (0, 1, 2),
        ).without_empty_columns()
    yield from _left_over(own.base, own.only_in_base)
    yield from _left_over(own.new, own.only_in_new)
    if any(change.is_normalised for change in own.changes):
        yield "* Relative to the reference kernel, timed in between. --raw turns this off."
    variants = ((change.base.variant, change.new.variant) for change in own.changes)
    for old, new in dict.fromkeys(pair for pair in variants if all(pair) and pair[0] != pair[1]):
        yield f"The settings differ: {new!r} was compared with {old!r}."
    if any(change.interval is None for change in own.changes):
        yield "Lone samples have no interval, and are judged by the threshold alone."
    for run in (own.base, own.new):
        yield from _troubles(run, run.source)
    counts = Counter(change.verdict for change in own.changes)
    yield ", ".join(f"{counts[n]} {n}" for n in ("slower", "faster", "same", "too noisy")) + "."


def _fleet(own: Fleet, binary: bool) -> Iterator[Sheet | str]:
    rows: list[Sequence[str]] = [
        (
            host,
            result.device,
            result.title,
            *(format_quantity(v, result.unit, binary=binary) for v in (result.value, typical)),
            f"{slowdown:+.0%}",
        )
        for host, result, typical, slowdown in own.outliers
    ]
    if rows:
        headings = "host", "device", "benchmark", "result", "median", "time taken"
        yield Sheet("Outliers", headings, rows, (0, 1, 2))
    yield from (f"{host} lacks: {_some(names)}" for host, names in own.missing.items())
    for run in own.machines:
        yield from _troubles(run, run.host)
    slow = list(dict.fromkeys(found.host for found in own.outliers if found.slowdown > 0))
    if broken := [run.host for run in own.machines if run.faults]:
        yield f"Wrong or failed: {', '.join(broken)}."
    yield f"Slower than the rest of {len(own.machines)} machines: {', '.join(slow) or 'none'}."


def _acceptance(own: Acceptance) -> Iterator[Sheet | str]:
    if own.failures:
        yield Sheet("Not met", ("host", "device", "benchmark", "why"), [*own.failures], range(4))
        yield f"Rejected: {', '.join(dict.fromkeys(found.host for found in own.failures))}."
    else:
        yield f"Accepted: {_some(own.hosts)}, on {format_count(own.checks, 'result')}."


def parts(own: Verdict, *, binary: bool) -> Iterator[Sheet | str]:
    if isinstance(own, Comparison):
        return _comparison(own, binary)
    return _fleet(own, binary) if isinstance(own, Fleet) else _acceptance(own)


def _named(own: Result) -> dict[str, Any]:
    return own.key._asdict() | {"unit": own.unit}


def as_data(own: Verdict) -> dict[str, Any]:
    if isinstance(own, Acceptance):
        failures = [found._asdict() for found in own.failures]
        return {
            "kind": "acceptance",
            "passed": own.has_passed,
            "hosts": own.hosts,
            "failures": failures,
        }
    if isinstance(own, Fleet):
        return {
            "kind": "outliers",
            "passed": own.has_passed,
            "outliers": [
                _named(result)
                | {"host": host, "value": result.value, "median": typical, "slowdown": by}
                for host, result, typical, by in own.outliers
            ],
            "missing": own.missing,
            "faults": [{"host": run.host, **asdict(p)} for run in own.machines for p in run.faults],
        }
    return {
        "kind": "comparison",
        "passed": own.has_passed,
        "base": own.base.source,
        "new": own.new.source,
        "changes": [
            _named(c.base) | c._asdict() | {"base": c.base.value, "new": c.new.value}
            for c in own.changes
        ],
        "sweeps": [
            {"name": s.like.name, "variant": s.like.variant, "device": s.like.device}
            | {name: getattr(s, name) for name in Sweep._fields[1:]}
            for s in own.sweeps
        ],
        "only_in_base": [*map(_named, own.only_in_base)],
        "only_in_new": [*map(_named, own.only_in_new)],
        "faults": [asdict(problem) for problem in own.new.faults],
    }
