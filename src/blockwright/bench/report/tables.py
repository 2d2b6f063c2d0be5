"""Tables for a terminal, Markdown or a spreadsheet. What a cell holds stays text in each."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.table import Table


def make_table(title: str, *headings: str) -> Table:
    """An empty table of Rich's, for the few rows of one benchmark."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


class ReportTable(NamedTuple):
    """A table of any length, which prints as plain columns, Markdown or HTML."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[int] = (0,)
    """The columns of words. The others hold figures."""


def compact_table(
    title: str, headings: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[int]
) -> ReportTable:
    """A table without the columns that are empty in every row."""
    kept = [i for i in range(len(headings)) if any(row[i] for row in rows)]
    left = [position for position, i in enumerate(kept) if i in left]
    rows = [[row[i] for i in kept] for row in rows]
    return ReportTable(title, [headings[i] for i in kept], rows, left)


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def as_lines(parts: Iterable[ReportTable | str]) -> Iterator[str]:
    """Plain columns, since a log may give a million rows."""
    for part in parts:
        if isinstance(part, str):
            yield printable(part)
            continue
        rows = [[*map(printable, row)] for row in (part.headings, *part.rows)]
        widths = [min(max(map(len, column)), 72) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        yield printable(part.title)
        for row in rows:
            cells = (
                cell.ljust(width) if i in part.left else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            yield f"  {'  '.join(cells)}".rstrip()
        yield ""


def for_spreadsheet(text: str) -> str:
    """A leading quote keeps it from being run as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escape_markdown(text: str) -> str:
    # The last two alternatives keep an address from becoming a link.
    return re.sub(r"[][\\`*_<>|&#~!$@]|^[-+=]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))


def as_markdown(parts: Iterable[ReportTable | str]) -> str:
    lines = []
    for part in parts:
        if isinstance(part, str):
            lines += [_escape_markdown(part), ""]
            continue
        rule = ["---" if i in part.left else "--:" for i in range(len(part.headings))]
        rows = [part.headings, rule, *([*map(_escape_markdown, row)] for row in part.rows)]
        lines += [f"## {_escape_markdown(part.title)}", ""]
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join(lines)
