"""CSV, TSV, JSON Lines and plain text, as people and spreadsheets save them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockwright.core.errors import FormatError

LARGEST_FILE = 1 << 30

_DELIMITERS = "\t,;|"
_SAMPLE_CHARACTERS = 1 << 16
_MOST_TITLE_ROWS = 20
_BINARY_MAGICS = {
    b"PK\x03\x04": "a spreadsheet or archive",
    b"PAR1": "Parquet",
    b"\x1f\x8b": "gzip",
}

NumberedRow = tuple[int, list[Any]]
"""A line number and the cells."""


class BadLineError(FormatError):
    """A fault that leaves the lines before it readable."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class TextTable:
    columns: list[str] | None
    """None if the file has no header."""
    rows: list[NumberedRow]
    is_plain: bool = False

    @property
    def width(self) -> int:
        return len(self.rows[0][1])


def read_table(
    path: Path,
    is_name: Callable[[str], bool],
    encoding: str | None = None,
    lines: int | None = None,
) -> TextTable:
    """`is_name` says whether a cell is surely a column's name, which helps to find the header.

    With `lines`, only that many are read.
    """
    text, suffix = read_text(path, encoding, lines), path.suffix.lower()
    first = text.lstrip().partition("\n")[0]
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\{\s*".*\}\s*$', first):
        table = _parse_json(path, text)
    elif suffix in (".csv", ".tsv", ".tab") or _has_tabbed_header(text, is_name):
        table = _parse_delimited(path, text, is_name)
    else:
        numbered = enumerate(text.split("\n"), 1)
        table = TextTable(
            None, [(number, [line]) for number, line in numbered if line.strip()], True
        )
    if not table.rows:
        raise FormatError(f"{path} is empty: it holds no rows of text")
    return table


def read_text(path: Path, encoding: str | None, lines: int | None = None) -> str:
    if path.is_file() and path.stat().st_size > LARGEST_FILE:
        raise FormatError(f"{path} is over {LARGEST_FILE} bytes; a sample of it is enough")
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE)
    for magic, description in _BINARY_MAGICS.items():
        if data.startswith(magic):
            raise FormatError(
                f"{path} is {description}; save it as CSV, TSV, JSON Lines or plain text"
            )
    try:
        text = data.decode(encoding or json.detect_encoding(data), "replace" if lines else "strict")
    except LookupError:
        raise ValueError(f"there is no text encoding called {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadLineError(
            f"{path}, line {line}, is not {error.encoding}; name its encoding, "
            "such as --encoding cp1252",
            line,
        ) from None
    if "\0" in text:
        raise FormatError(f"{path} is not text: it holds NUL characters")
    text = re.sub("\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    return "\n".join(text.split("\n", lines)[:lines]) if lines else text


def _has_tabbed_header(text: str, is_name: Callable[[str], bool]) -> bool:
    lines = text[:_SAMPLE_CHARACTERS].split("\n")[:_MOST_TITLE_ROWS]
    return any("\t" in line and any(map(is_name, line.split("\t"))) for line in lines)


def parse_json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Values one after another, on a line each or not. A single list stands for its items."""
    decoder, at, line, gap = json.JSONDecoder(strict=False), 0, 1, re.compile(r"[\s\ufeff]*")
    while (start := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise FormatError(f"{path}, line {where}, is not JSON: {cause}") from None
        is_whole = line == 1 and isinstance(value, list) and not text[at:].strip()
        yield from ((line, record) for record in (value if is_whole else [value]))
        line += text.count("\n", start, at)


def _parse_json(path: Path, text: str) -> TextTable:
    records = []
    for line, value in parse_json_values(path, text):
        if not isinstance(value, dict | str):
            raise FormatError(f"{path}, line {line}: expected an object or a string, got {value!r}")
        records.append((line, value if isinstance(value, dict) else {"text": value}))
    columns = list({key: None for _, record in records for key in record})
    return TextTable(columns, [(line, list(map(record.get, columns))) for line, record in records])


def _split_quoted(
    text: str, delimiter: str, *, strict: bool, trims: bool = True
) -> Iterator[NumberedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, strict=strict, skipinitialspace=trims
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadLineError(
            f"line {line}: a quotation is not closed properly ({error})", line
        ) from None


def _width_of(cells: Sequence[str]) -> int:
    """The number of cells up to the last that holds anything."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _split_rows(text: str, delimiter: str) -> list[NumberedRow]:
    """Tools that write TSV seldom quote, so there a quotation mark is text unless all is well."""
    if delimiter != "\t":
        try:
            return list(_split_quoted(text, delimiter, strict=True))
        except FormatError:
            padded = re.sub(f'(?<=[^"]") +(?=[{re.escape(delimiter)}]|$)', "", text, flags=re.M)
            return list(_split_quoted(padded, delimiter, strict=True))
    try:
        rows = list(_split_quoted(text, delimiter, strict=True))
        if not any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells):
            return rows
    except FormatError:
        pass
    return [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1)]


def _guess_delimiter(text: str, is_name: Callable[[str], bool], usual: str) -> str:
    def merit(delimiter: str) -> tuple[bool, float, bool]:
        rows = _split_quoted(text[:_SAMPLE_CHARACTERS], delimiter, strict=False)
        sample = [cells[: _width_of(cells)] for _, cells in rows if _width_of(cells)]
        named = any(len(row) > 1 and any(map(is_name, row)) for row in sample[:_MOST_TITLE_ROWS])
        width, count = Counter(map(len, sample)).most_common(1)[0] if sample else (1, 0)
        share = count / len(sample) if width > 1 else 0
        return named, share if named or share > 0.8 else 0, delimiter == usual

    return max(_DELIMITERS, key=merit)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+.,\d]+", cell.strip()))


def _find_header(rows: Sequence[NumberedRow], is_name: Callable[[str], bool]) -> tuple[int, bool]:
    """The first row of the table proper, below any title, and whether it names the columns."""
    sample = [cells for _, cells in rows[:1000]]
    width = Counter(map(_width_of, sample)).most_common(1)[0][0]
    top = sample[:_MOST_TITLE_ROWS]

    def below(row: int, column: int) -> list[str]:
        later = sample[row + 1 :]
        return [cells[column] for cells in later if len(cells) > column and cells != top[row]]

    def is_data(row: int) -> bool:
        """A name is short, is no number, and does not come again in its column."""
        return any(
            _is_number(cell) or len(cell.split()) > 4 or (cell.strip() and cell in below(row, i))
            for i, cell in enumerate(top[row])
        )

    def is_label(row: int) -> bool:
        """Whether a usual name, such as "comment", is only a value in a table with no header."""
        above = sum(_width_of(cells) >= width for cells in top[:row])
        repeats = max(below(row, i).count(cell) for i, cell in enumerate(top[row]) if is_name(cell))
        is_all_names = all(is_name(cell) for cell in top[row] if cell.strip())
        return not is_all_names and (repeats > 1 or (above > 0 and is_data(row)))

    named = [i for i, cells in enumerate(top) if any(map(is_name, cells)) and not is_label(i)]
    for candidates in ([i for i in named if _width_of(top[i]) >= width], named):
        if candidates:
            return candidates[0], True
    first = next((i for i, cells in enumerate(top) if _width_of(cells) >= width), 0)
    if width == 1:
        return first, False
    # A title can hold the delimiter. Then the next row has a word above a column of numbers.
    second = first + 1
    if second < len(top) and not any(map(_is_number, top[first])) and not is_data(second):
        columns = [below(second, i) for i, cell in enumerate(top[second]) if cell.strip()]
        if any(column and all(map(_is_number, column)) for column in columns):
            return second, True
    return first, not is_data(first)


def _parse_delimited(path: Path, text: str, is_name: Callable[[str], bool]) -> TextTable:
    if declared := re.match(r'"?sep=(.)"?(?=\n)', text):
        delimiter, text = declared[1], text[declared.end() :]
    else:
        delimiter = _guess_delimiter(text, is_name, "," if path.suffix.lower() == ".csv" else "\t")
    try:
        rows = [row for row in _split_rows(text, delimiter) if _width_of(row[1])]
    except BadLineError as error:
        raise BadLineError(f"{path}, {error}", error.line) from None
    if not rows:
        return TextTable(None, [])
    first, is_header = _find_header(rows, is_name)
    header = rows[first][1]
    width, body = _width_of(header), []
    if width == 1 and delimiter != "\t":  # the spaces after a delimiter are text too
        untrimmed = _split_quoted(text, delimiter, strict=False, trims=False)
        rows = [row for row in untrimmed if _width_of(row[1])]
    for line, cells in rows[first + is_header :]:
        if width == 1:  # nothing needed quoting, so the delimiter is part of the text
            cells = [delimiter.join(cells[: _width_of(cells)])]
        if _width_of(cells) > width:
            raise BadLineError(
                f"{path}, line {line}, has {_width_of(cells)} cells, but line {rows[first][0]} has "
                f"{width}; put quotation marks round a cell that holds {delimiter!r}",
                line,
            )
        if not (is_header and cells == header):
            body.append((line, [*cells, *[""] * width][:width]))
    return TextTable([name.strip() for name in header[:width]] if is_header else None, body)
