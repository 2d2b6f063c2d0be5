"""The figures of `bench llm FILE`, as a table."""

from collections.abc import Iterator, Sequence

from rich.markup import escape

from blockwright.bench.models.generating import SEQUENCES
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Finding, Result, format_count
from blockwright.core.units import format_bytes
from blockwright.jit.target import cpu_model

_HEADINGS = {
    "deep": "decoding, deep",
    "batch": f"{SEQUENCES} at once",
    "memory": "memory beyond file and cache",
    "items": "items/s",
}


def _format(figure: str, result: Result | None) -> str:
    if result is None:
        return ""
    if result.unit == "B":
        return format_bytes(result.value)
    if not result.unit:
        return f"{result.value:.3f}" if figure == "perplexity" else f"{result.value:.2%}"
    text = f"{result.value:,.0f}" if result.value >= 100 else f"{result.value:.3g}"
    if share := result.facts.get("share_of_bandwidth"):
        text += f" ({share:.0%} of bandwidth)"
    if gain := result.facts.get("over_one_sequence"):
        text += f" ({gain:.1f}x one)"
    return text + " noisy" * result.is_noisy


def as_tables(findings: Sequence[Finding], threads: int) -> Iterator[object]:
    rows: dict[str, dict[str, Result]] = {}
    for result in findings:
        if isinstance(result, Result):
            _, name, figure = result.name.split("/")
            rows.setdefault(name, {})[figure] = result
    figures = list(dict.fromkeys(figure for row in rows.values() for figure in row))
    rates = "" if "items" in figures else ". Rates are tokens/s."
    title = f"On {cpu_model()}, with {format_count(threads, 'thread')} each{rates}"
    table = make_table(escape(title), "", *(_HEADINGS.get(figure, figure) for figure in figures))
    for name, row in rows.items():
        table.add_row(escape(name), *(_format(figure, row.get(figure)) for figure in figures))
    yield table
    yield from (str(finding) for finding in findings if not isinstance(finding, Result))
