"""CSV, TSV, JSON Lines and plain text, as people and spreadsheets save them."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockwright.core.errors import FormatError
from blockwright.formats import delimited, headers
from blockwright.formats.delimited import NO_DELIMITER, BadLineError, NumberedRow

LARGEST_FILE = 1 << 30

_BINARY_MAGICS = {
    b"PK\x03\x04": "a spreadsheet or archive",
    b"PAR1": "Parquet",
    b"\x1f\x8b": "gzip",
}


@dataclass(frozen=True)
class Dialect:
    """What the user said of a file, as the flags of these names take it. None leaves it open."""

    encoding: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    quotes: bool | None = None


@dataclass(frozen=True)
class TextTable:
    columns: list[str] | None
    """None if the file has no header."""
    rows: list[NumberedRow]
    form: str = "JSON"
    """How it was read, in words."""
    skipped: Sequence[int] = ()
    """The lines that are neither header nor record. Blank ones at the end do not count."""
    is_plain: bool = False

    @property
    def width(self) -> int:
        return len(self.rows[0][1])


def read_table(
    path: Path, dialect: Dialect, given: Collection[str] = (), lines: int | None = None
) -> TextTable:
    """`given` are the folded names of the columns that the user asked for.

    With `lines`, only that many are read.
    """
    delimiter = None if dialect.delimiter is None else delimited.parse_delimiter(dialect.delimiter)
    text, suffix = read_text(path, dialect.encoding, lines), path.suffix.lower()
    last_line = text.find("\n", len(text.rstrip()))
    first = text.lstrip().partition("\n")[0]
    is_json = delimiter is None and re.match(r'\{\s*".*\}\s*$', first)
    if not first:
        table = TextTable(None, [])
    elif suffix in (".jsonl", ".ndjson", ".json") or is_json:
        table = _parse_json(path, text)
    else:
        try:
            body = text if last_line < 0 else text[:last_line]
            table = _parse_lines(body, suffix, delimiter, dialect, given)
        except BadLineError as error:
            raise BadLineError(f"{path}, {error}", error.line) from None
        except FormatError as error:
            raise FormatError(f"{path}: {error}") from None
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
        if not isinstance(value, dict | str | None):
            raise FormatError(f"{path}, line {line}: expected an object or a string, got {value!r}")
        records.append((line, value if isinstance(value, dict) else {"text": value}))
    columns = list({key: None for _, record in records for key in record})
    return TextTable(columns, [(line, list(map(record.get, columns))) for line, record in records])


def _width_of(cells: Sequence[str]) -> int:
    """The number of cells up to the last that holds anything."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _parse_lines(
    text: str, suffix: str, delimiter: str | None, dialect: Dialect, given: Collection[str]
) -> TextTable:
    is_plain = suffix not in (".csv", ".tsv", ".tab")
    if not is_plain and (declared := re.match(r'"?sep=(.)"?(?=\n)', text)):
        delimiter, text = delimiter or declared[1], text[declared.end() :]
    elif delimiter is None and is_plain:  # Excel's "Unicode Text" is TSV in a .txt file
        is_tabbed = "\t" in delimited.find_header_delimiters(text, given)
        delimiter = "\t" if is_tabbed else NO_DELIMITER
    elif delimiter is None:
        delimiter = delimited.find_delimiter(text, given, is_tsv=suffix != ".csv")
    is_plain &= delimiter == NO_DELIMITER
    quotes, header = dialect.quotes, bool(dialect.header) if is_plain else dialect.header
    if quotes is None:
        quotes = not is_plain and delimited.are_quotes_syntax(text, delimiter)
    rows = delimited.split_rows(text, delimiter, quotes=quotes)
    names, records = _separate_header(rows, delimiter, header, given)
    if delimiter != NO_DELIMITER and records:
        records = _check_widths(records, names, delimiter)

    form = ["plain text" if is_plain else f"delimiter {delimited.describe_delimiter(delimiter)}"]
    form += ["quotation marks as typed"] * (not quotes and not is_plain and '"' in text)
    form += [f"header on line {names[0]}" if names else "no header"]
    used = {line for line, _ in [*records, names or (0, [])]}
    columns = names and [name.strip() for name in names[1][: max(_width_of(names[1]), 1)]]
    skipped = [line for line, _ in rows if line not in used]
    return TextTable(columns, records, ", ".join(form), skipped, is_plain)


def _separate_header(
    rows: list[NumberedRow], delimiter: str, has_header: bool | None, given: Collection[str]
) -> tuple[NumberedRow | None, list[NumberedRow]]:
    """In a single column a blank line is an empty cell, and so a record. Elsewhere it is not."""
    filled = [row for row in rows if _width_of(row[1])]
    if not filled:
        return None, []
    top = [cells for _, cells in filled[:1000]]
    index = None if has_header is False else headers.find_header(top, given)
    if has_header is None:
        has_header = index is not None or headers.is_header(top, given)
    if has_header is None:
        (line, cells), below = filled[0], headers.find_names(top, given)
        hint = f" (--header takes line {filled[below][0]} for the header)" if below else ""
        raise FormatError(
            f"it is not clear whether line {line}, {delimiter.join(cells)[:60]!r}, names the "
            f"columns or is a record; give --header or --no-header{hint}"
        )
    if not has_header:
        return None, rows if delimiter == NO_DELIMITER else filled
    if index is None:
        index = headers.find_names(top, given)
    line, names = header = filled[index or 0]
    if delimiter == NO_DELIMITER:
        return header, [row for row in rows if row[0] > line]
    # Files that were joined end to end repeat their header.
    return header, [row for row in filled if row[0] > line and row[1] != names]


def _check_widths(
    records: list[NumberedRow], header: NumberedRow | None, delimiter: str
) -> list[NumberedRow]:
    """The records, without the empty columns that spreadsheets leave at the right."""
    first_line, first = header or records[0]
    if header:
        width = _width_of(first)
    else:
        width = min(max(_width_of(cells) for _, cells in records), len(first))
    longest = max(len(first), min(len(cells) for _, cells in records))
    for line, cells in records:
        if not width <= len(cells) <= longest or _width_of(cells) > width:
            culprit = "a line break" if len(cells) < width else repr(delimiter)
            raise BadLineError(
                f"line {line} has {len(cells)} cell{'s' * (len(cells) > 1)}, but line "
                f"{first_line} has {width}; give every record as many, and put quotation marks "
                f"round a cell that holds {culprit}",
                line,
            )
    return [(line, cells[:width]) for line, cells in records]
