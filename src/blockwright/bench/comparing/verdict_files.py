"""Writing what `blockwright compare` found: as Markdown, as CSV, or as a page."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from blockwright.bench.comparing.changes import BaselineComparison
from blockwright.bench.comparing.verdicts import Verdict, as_parts, describe_unjudged
from blockwright.bench.report.tables import as_markdown, for_spreadsheet
from blockwright.bench.results import Result
from blockwright.core.files import write_bytes

SUFFIXES = ".md", ".csv", ".html"
_COLUMNS = (
    *("base_source", "new_source", "name", "variant", "device", "size", "figure", "unit"),
    *("base", "new", "slowdown", "verdict", "new_variant", "new_device"),
)


def _as_rows(comparison: BaselineComparison) -> Iterator[list[Any]]:
    """A row for each result, and three for each sweep. All is in base units."""

    def row(result: Result, *rest: Any) -> list[Any]:
        cells = [comparison.base.source, comparison.new.source, *result.key[:3], *rest]
        return cells + [None] * (len(_COLUMNS) - len(cells))

    for base, new, slowdown, _, verdict, _ in comparison.changes:
        figures = base.unit, base.value, new.value, slowdown, verdict
        yield row(base, base.size, "value", *figures, new.variant, new.device)
    for one in comparison.only_in_base:
        yield row(one, one.size, "value", one.unit, one.value, None, None, "only in base")
    for one in comparison.only_in_new:
        yield row(one, one.size, "value", one.unit, None, one.value, None, "only in new")
    for first, _, latency, peak, area in comparison.sweeps:
        if latency:
            yield row(first, None, "latency", "s", *latency, latency[1] / latency[0] - 1, None)
        for figure, (old, now) in {"peak": peak, "area": area}.items():
            yield row(first, None, figure, first.unit, old, now, old / now - 1, None)


def _to_csv(comparisons: Sequence[BaselineComparison]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_COLUMNS)
    for row in (row for comparison in comparisons for row in _as_rows(comparison)):
        writer.writerow([for_spreadsheet(cell) if isinstance(cell, str) else cell for cell in row])
    return text.getvalue()


def write(verdicts: Sequence[Verdict], path: Path, *, binary: bool) -> None:
    comparisons = [one for one in verdicts if isinstance(one, BaselineComparison)]
    has_passed = all(verdict.has_passed for verdict in verdicts)
    failed = ", ".join(Path(one.new.source).name for one in comparisons if not one.has_passed)
    outcome = f"The check {'passed' if has_passed else 'FAILED'}{f' for {failed}' * bool(failed)}."
    if (suffix := path.suffix.lower()) == ".html":
        from blockwright.bench.report import page

        sides = [comparisons[0].base, *(comparison.new for comparison in comparisons)]
        page.write(sides, path, None, binary=binary, comparisons=comparisons, outcome=outcome)
        return
    parts: list[Any] = [outcome]
    for verdict in verdicts:
        parts += [*as_parts(verdict, binary=binary), *describe_unjudged(verdict)]
    text = _to_csv(comparisons) if suffix == ".csv" else as_markdown(parts)
    write_bytes(path, text.encode(errors="replace"))
