"""Results as tables: for a terminal, as Markdown and as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from blockwright.bench.machine import environment
from blockwright.bench.report.tables import ReportTable, compact_table, for_spreadsheet
from blockwright.bench.results import MachineResults, Result, group_by
from blockwright.core.units import format_quantity, format_seconds

_HEADINGS = "benchmark", "device", "variant", "size", "result", "time", "spread", "remarks"
_CSV_TEXT = "name", "variant", "device", "size_unit", "unit", "direction"
_SENSORS = {"clock": "Hz", "temperature": "\N{DEGREE SIGN}C", "power": "W"}


def numbers_in(result: Result, fact: str) -> list[float]:
    """A fact that should be a number, or a list of them. A file may hold anything there."""
    stored = result.facts.get(fact)
    values: list[Any] = stored if isinstance(stored, list) else [stored]
    return [float(v) for v in values if type(v) in (int, float) and abs(v) < 1e100]


def _remarks(result: Result, binary: bool) -> Iterator[str]:
    if result.wrong:
        yield f"{result.wrong} WRONG"
    if result.is_noisy:
        yield "noisy"
    for size in numbers_in(result, "algorithm_bytes") if result.seconds else ():
        yield f"algbw {format_quantity(size / (result.seconds or 1), 'B/s', binary=binary)}"
    for gain in numbers_in(result, "gain"):
        yield f"{gain:.2f}x {result.facts.get('peer', '')}"
    for name, unit in _SENSORS.items():
        if values := numbers_in(result, name):
            ends = dict.fromkeys(format_quantity(pick(values), unit) for pick in (min, max))
            yield " to ".join(ends)


def _result_row(result: Result, binary: bool) -> Sequence[str]:
    family, _, rest = result.name.partition("/")
    return (
        rest or family,
        result.device,
        result.variant,
        result.size_text,
        format_quantity(result.value, result.unit, binary=binary),
        format_seconds(result.seconds) if result.work and result.seconds else "",
        "" if result.spread is None else f"{result.spread:.0%}",
        ", ".join(_remarks(result, binary)),
    )


def tabulate_results(results: Sequence[Result], *, binary: bool) -> list[ReportTable]:
    """One table for each family of benchmarks."""
    tables = []
    for family, group in group_by(results, lambda result: result.name.partition("/")[0]).items():
        rows = [_result_row(result, binary) for result in group]
        tables.append(compact_table(family, _HEADINGS, rows, left=(0, 1, 2, 7)))
    return tables


def as_parts(machine_results: MachineResults, *, binary: bool) -> Iterator[ReportTable | str]:
    if facts := environment.stored_machine_as_rows(machine_results.machine):
        title = machine_results.host or "Machine"
        yield ReportTable(title, ("part", "what it is"), facts, left=(0, 1))
    yield from tabulate_results(machine_results.results, binary=binary)
    yield from map(str, machine_results.problems)
    yield from machine_results.notes


def to_csv(machine_results: MachineResults) -> str:
    """In base units, with a row for each problem too."""
    figures = "value", "seconds", "spread", "status", "reason", "samples"
    columns = ["host", *_CSV_TEXT[:3], "size", *_CSV_TEXT[3:], *figures]
    writer = csv.DictWriter(text := io.StringIO(), columns)
    host = for_spreadsheet(machine_results.host)
    writer.writeheader()
    for result in machine_results.results:
        words = {name: for_spreadsheet(getattr(result, name)) for name in _CSV_TEXT}
        numbers = {name: getattr(result, name) for name in ("size", "value", "seconds", "spread")}
        status = "wrong" if result.wrong else "noisy" if result.is_noisy else "ok"
        rest = {"host": host, "status": status, "samples": len(result.samples)}
        writer.writerow(words | numbers | rest)
    for problem in machine_results.problems:
        row = {"host": machine_results.host, "name": problem.name, "device": problem.device}
        row |= {"status": problem.kind, "reason": problem.reason}
        writer.writerow({name: for_spreadsheet(cell) for name, cell in row.items()})
    return text.getvalue()
