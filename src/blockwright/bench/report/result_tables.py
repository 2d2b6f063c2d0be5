"""Results as tables: for a terminal, as Markdown and as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from blockwright.bench.machine import environment
from blockwright.bench.report.tables import Sheet, as_markdown, for_spreadsheet
from blockwright.bench.results import MachineResults, Result
from blockwright.core.units import format_quantity, format_seconds

_HEADINGS = "benchmark", "device", "variant", "size", "result", "time", "spread", "remarks"
_CSV_TEXT = "name", "variant", "device", "size_unit", "unit", "direction"
_SENSORS = {"clock": "Hz", "temperature": "\N{DEGREE SIGN}C", "power": "W"}


def numbers_in(own: Result, fact: str) -> list[float]:
    """A fact that should be a number, or a list of them. A file may hold anything there."""
    found = own.facts.get(fact)
    values: list[Any] = found if isinstance(found, list) else [found]
    return [float(v) for v in values if type(v) in (int, float) and abs(v) < 1e100]


def _remarks(own: Result, binary: bool) -> Iterator[str]:
    if own.wrong:
        yield f"{own.wrong} WRONG"
    if own.is_noisy:
        yield "noisy"
    for size in numbers_in(own, "algorithm_bytes") if own.seconds else ():
        yield f"algbw {format_quantity(size / (own.seconds or 1), 'B/s', binary=binary)}"
    for gain in numbers_in(own, "gain"):
        yield f"{gain:.2f}x {own.facts.get('peer', '')}"
    for name, unit in _SENSORS.items():
        if values := numbers_in(own, name):
            ends = dict.fromkeys(format_quantity(pick(values), unit) for pick in (min, max))
            yield " to ".join(ends)


def sheets(results: Sequence[Result], *, binary: bool) -> list[Sheet]:
    found: dict[str, Sheet] = {}
    for own in results:
        family, _, rest = own.name.partition("/")
        found.setdefault(family, Sheet(family, _HEADINGS, [], left=(0, 1, 2, 7))).rows.append(
            (
                rest or family,
                own.device,
                own.variant,
                own.size_text,
                format_quantity(own.value, own.unit, binary=binary),
                format_seconds(own.seconds) if own.work and own.seconds else "",
                "" if own.spread is None else f"{own.spread:.0%}",
                ", ".join(_remarks(own, binary)),
            )
        )
    return [sheet.without_empty_columns() for sheet in found.values()]


def parts(run: MachineResults, *, binary: bool) -> Iterator[Sheet | str]:
    if facts := environment.summary(run.machine):
        yield Sheet(run.host or "Machine", ("part", "what it is"), list(facts), left=(0, 1))
    yield from sheets(run.results, binary=binary)
    yield from map(str, run.problems)
    yield from run.notes


def to_markdown(run: MachineResults, *, binary: bool) -> str:
    return as_markdown(parts(run, binary=binary))


def to_csv(run: MachineResults) -> str:
    """In base units, with a row for each problem too."""
    figures = "value", "seconds", "spread", "status", "reason", "samples"
    writer = csv.DictWriter(
        text := io.StringIO(),
        ["host", *_CSV_TEXT[:3], "size", *_CSV_TEXT[3:], *figures],
    )
    writer.writeheader()
    for own in run.results:
        words = {name: for_spreadsheet(getattr(own, name)) for name in _CSV_TEXT}
        numbers = {name: getattr(own, name) for name in ("size", "value", "seconds", "spread")}
        status = "wrong" if own.wrong else "noisy" if own.is_noisy else "ok"
        rest = {"host": for_spreadsheet(run.host), "status": status, "samples": len(own.samples)}
        writer.writerow(words | numbers | rest)
    for problem in run.problems:
        row = {"host": run.host, "name": problem.name, "device": problem.device}
        row |= {"status": problem.kind, "reason": problem.reason}
        writer.writerow({name: for_spreadsheet(cell) for name, cell in row.items()})
    return text.getvalue()
