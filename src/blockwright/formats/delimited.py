"""Splitting CSV and TSV into cells. If there are two ways to, the error names the flag to give."""

import csv
import io
import re
from collections.abc import Collection
from typing import Any

from blockwright.core.errors import FormatError
from blockwright.formats.headers import find_header

NO_DELIMITER = "\0"
"""That of a single column. No text holds it."""

_DELIMITERS = "\t,;|"
_SAMPLE_LINES = 200
_MOST_CHANCE_PAIRS = 3
"""Of stray quotation marks that would each enclose some lines, with none left over."""

NumberedRow = tuple[int, list[Any]]
"""A line number and the cells."""


class BadLineError(FormatError):
    """A fault that leaves the lines before it readable."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


def parse_delimiter(given: str) -> str:
    delimiter = {"tab": "\t", r"\t": "\t", "none": NO_DELIMITER}.get(given.lower(), given)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError(f"--delimiter takes one character, tab or none, got {given!r}")
    return delimiter


def describe_delimiter(delimiter: str) -> str:
    """As --delimiter takes it."""
    return {"\t": "tab", NO_DELIMITER: "none"}.get(delimiter, repr(delimiter))


def _quoted_cells(delimiters: str) -> re.Pattern[str]:
    inside = f"[^\n{re.escape(delimiters)}]"
    padding = "" if " " in delimiters else " *+"
    return re.compile(f'(?<!{inside}){padding}("(?:[^"]++|"")*+"){padding}(?!{inside})')


def _sample_lines(text: str) -> list[str]:
    """The first that are not blank, without the delimiters and line ends in quoted cells."""
    start = "\n".join(text.split("\n", 10 * _SAMPLE_LINES)[: 10 * _SAMPLE_LINES])
    bare = _quoted_cells(_DELIMITERS).sub(
        lambda cell: re.sub(f'["\n{_DELIMITERS}]', "", cell[1]).strip() or "_", start
    )
    return [line for line in bare.split("\n") if line.strip(f" {_DELIMITERS}")][:_SAMPLE_LINES]


def _separates(line: str, delimiter: str) -> bool:
    """Whether it holds the delimiter other than as prose does: before a space, or in 1,000."""
    if delimiter == "\t":
        return delimiter in line
    return bool(re.search(f"{re.escape(delimiter)}(?! )", re.sub(r"\d,\d{3}\b", "", line)))


def find_header_delimiters(text: str, given: Collection[str]) -> list[str]:
    """Those that split a header with a known name."""
    lines = _sample_lines(text)
    return [d for d in _DELIMITERS if find_header([x.split(d) for x in lines], given) is not None]


def _may_be_prose(lines: list[str], delimiter: str) -> bool:
    """Whether what seems a title, a header and records may all be texts, some with commas."""
    return delimiter not in lines[0] and not any(_separates(line, delimiter) for line in lines)


def find_delimiter(text: str, given: Collection[str], *, is_tsv: bool) -> str:
    lines = _sample_lines(text) or [""]
    if is_tsv and "\t" in lines[0]:
        return "\t"
    fitting = find_header_delimiters(text, given) or [
        delimiter
        for delimiter in _DELIMITERS
        if len({line.count(delimiter) for line in lines}) == 1
        and all(_separates(line, delimiter) for line in lines)
    ]
    if len(fitting) == 1 and not _may_be_prose(lines, fitting[0]):
        return fitting[0]
    possible = fitting or [
        delimiter
        for delimiter in _DELIMITERS
        if _separates(lines[0], delimiter)
        or 2 * sum(_separates(line, delimiter) for line in lines) >= len(lines)
        or (not is_tsv and all(delimiter in line for line in lines))
    ]
    if possible:
        flags = " or ".join(f"--delimiter {describe_delimiter(one)}" for one in possible)
        raise FormatError(
            f"it is not clear what separates its columns; give {flags}, "
            "or --delimiter none if each line is one text"
        )
    return NO_DELIMITER


def _split_quoted(text: str, delimiter: str, lines_before: int) -> list[NumberedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    unpadded = io.StringIO(_quoted_cells(delimiter).sub(r"\1", text) if '" ' in text else text)
    reader = csv.reader(unpadded, delimiter=delimiter, strict=True, skipinitialspace=True)
    rows, line = [], lines_before + 1
    try:
        for cells in reader:
            rows.append((line, cells or [""]))
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise BadLineError(
            f"line {line}: a quotation is not closed properly ({error}); "
            "give --no-quotes if quotation marks are part of the text",
            line,
        ) from None
    return rows


def are_quotes_syntax(text: str, delimiter: str, lines_before: int = 0) -> bool:
    """Whether quotation marks enclose cells, as a CSV writer's do, or are part of the text.

    TSV and single columns are often written with no quoting, so only they are taken as typed.
    """
    pattern, is_often_bare = _quoted_cells(delimiter), delimiter in ("\t", NO_DELIMITER)
    if '"' not in text or not (quoted := list(pattern.finditer(text))):
        return not is_often_bare
    rest = pattern.sub("", text)
    # Two stray marks would seem to enclose one cell, and swallow the records between them.
    swallowing = {cell for cell in quoted if _spans_records(text, cell, delimiter)}
    # A writer quotes a cell that needs it, or else every cell of words below the header.
    needs = re.compile(f'["\n{re.escape(_DELIMITERS + delimiter)}]')
    has_writer = (len(quoted) > 1 and not re.search(r"[^\W\d]", rest.partition("\n")[2])) or any(
        '""' in cell[1][1:-1] if cell in swallowing else needs.search(cell[1][1:-1])
        for cell in quoted
    )
    if '"' not in rest and (has_writer or len(swallowing) > _MOST_CHANCE_PAIRS):
        return True
    if is_often_bare:
        starts_cell = re.search('(?m)(^|\t) *"', rest)
        if starts_cell or ('"' in rest and not has_writer):
            return False
    elif not swallowing and (has_writer or '"' not in rest):
        return True
    line = (
        text.count("\n", 0, min(cell.start() for cell in swallowing or quoted)) + lines_before + 1
    )
    raise FormatError(
        f"it is not clear whether the quotation marks on line {line} enclose a cell or are part "
        "of the text; give --quotes or --no-quotes"
    )


def _spans_records(text: str, cell: re.Match[str], delimiter: str) -> bool:
    """Whether it touches several lines, each of which would be a record without it."""
    if "\n" not in cell[1] or delimiter == NO_DELIMITER:
        return "\n" in cell[1]
    end = text.find("\n", cell.end())
    record = text[text.rfind("\n", 0, cell.start()) + 1 : end if end > 0 else None]
    least = record.count(delimiter) - cell[1].count(delimiter)
    lines = filter(str.strip, record.split("\n"))
    return all(_separates(line, delimiter) and line.count(delimiter) >= least for line in lines)


def split_rows(text: str, delimiter: str, lines_before: int, *, quotes: bool) -> list[NumberedRow]:
    """A blank line is a row of one cell."""
    if quotes:
        return _split_quoted(text, delimiter, lines_before)
    return [
        (number, line.split(delimiter))
        for number, line in enumerate(text.split("\n"), lines_before + 1)
    ]
