"""The look of the benchmarks' tables. What a cell holds stays text in each form."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.table import Table


def make_table(title: str, *headings: str) -> Table:
    made = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in headings:
        made.add_column(heading, justify="right", no_wrap=True)
    return made


class Sheet(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: list[Sequence[str]]
    left: Sequence[int] = (0,)
    """The columns of words. The others hold figures."""

    def without_empty_columns(self) -> "Sheet":
        kept = [i for i in range(len(self.headings)) if any(row[i] for row in self.rows)]
        return Sheet(
            self.title,
            [self.headings[i] for i in kept],
            [[row[i] for i in kept] for row in self.rows],
            [place for place, i in enumerate(kept) if i in self.left],
        )


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def as_lines(parts: Iterable[Sheet | str]) -> Iterator[str]:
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


def _escaped(text: str) -> str:
    # The last two alternatives keep an address from becoming a link.
    return re.sub(r"[][\\`*_<>|&#~!$@]|^[-+=]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))


def as_markdown(parts: Iterable[Sheet | str]) -> str:
    lines = []
    for part in parts:
        if isinstance(part, str):
            lines += [_escaped(part), ""]
            continue
        rule = ["---" if i in part.left else "--:" for i in range(len(part.headings))]
        rows = [part.headings, rule, *([*map(_escaped, row)] for row in part.rows)]
        lines += [f"## {_escaped(part.title)}", "", *(f"| {' | '.join(r)} |" for r in rows), ""]
    return "\n".join(lines)
