"""CSV, TSV, JSON Lines and plain text, as people and spreadsheets save them."""

import codecs
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from blockwright.core.errors import FormatError
from blockwright.formats import delimited, headers
from blockwright.formats.delimited import NO_DELIMITER, BadLineError, NumberedRow

LARGEST_FILE = 1 << 30
"""Of one that is read whole."""

_PAGE_BYTES = 1 << 20
_LONGEST_PAGE = 1 << 23  # characters; past this, an open quotation mark is taken for a stray one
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


def read_table(path: Path, dialect: Dialect, given: Collection[str] = ()) -> TextTable:
    """`given` are the folded names of the columns that the user asked for."""
    return _PageParser(path, dialect, given).parse_first(read_text(path, dialect.encoding))


def read_pages(path: Path, dialect: Dialect, given: Collection[str] = ()) -> Iterator[TextTable]:
    """A table of any length, a few thousand rows at a time. The first page settles its form.

    The rows before a bad line come first, and then its error.
    """
    parser, lines_before = _PageParser(path, dialect, given), 0
    for text in _cut_into_pages(_decode(path, dialect.encoding)):
        try:
            yield parser.parse(text, lines_before)
        except BadLineError as error:
            sound = text.split("\n")[: max(error.line - lines_before - 1, 0)]
            with suppress(ValueError):
                yield parser.parse("\n".join(sound), lines_before)
            raise
        lines_before += text.count("\n") + 1


def _decode(path: Path, encoding: str | None) -> Iterator[str]:
    """The text in pieces, with plain line ends. All before an undecodable byte comes first."""
    with path.open("rb") as file:
        data, held, line = file.read(_PAGE_BYTES), "", 1
        for magic, description in _BINARY_MAGICS.items():
            if data.startswith(magic):
                raise FormatError(
                    f"{path} is {description}; save it as CSV, TSV, JSON Lines or plain text"
                )
        try:
            encoding = encoding or json.detect_encoding(data)
            b" ".decode(encoding, "ignore")  # refuses codecs that are not of text
            decoder = codecs.getincrementaldecoder(encoding)()
        except LookupError:
            raise ValueError(f"there is no text encoding called {encoding!r}") from None
        while True:
            following, fault, state = file.read(_PAGE_BYTES), None, decoder.getstate()
            try:
                text = decoder.decode(data, final=not following)
            except UnicodeDecodeError as error:
                decoder.setstate(state)
                sound = max(len(data) - (len(error.object) - error.start), 0)
                text, fault = decoder.decode(data[:sound]), error.encoding
            if "\0" in text:
                raise FormatError(f"{path} is not text: it holds NUL characters")
            text = held + (text.lstrip("\ufeff") if line == 1 else text)
            whole = text.rstrip("\r") if following and not fault else text.rstrip("\x1a")
            text, held = re.sub("\r+\n|\r", "\n", whole), text[len(whole) :]
            line += text.count("\n")
            yield text[: text.rfind("\n") + 1] if fault else text
            if fault:
                raise BadLineError(
                    f"{path}, line {line}, is not {fault}; name its encoding, "
                    "such as --encoding cp1252",
                    line,
                )
            if not (data := following):
                return


def _find_page_end(text: str) -> int:
    """The last line end that follows a record, and that no quotation spans. It may be -1."""
    end = text.rfind("\n", 0, len(text.rstrip()))
    quotes = text.count('"', 0, max(end, 0)) if len(text) < _LONGEST_PAGE else 0
    while end > 0 and (quotes % 2 or not text[text.rfind("\n", 0, end) + 1 : end].strip()):
        earlier = text.rfind("\n", 0, end)
        quotes -= text.count('"', max(earlier, 0), end) * (len(text) < _LONGEST_PAGE)
        end = earlier
    return end


def _cut_into_pages(pieces: Iterator[str]) -> Iterator[str]:
    """Each is without its last line end. JSON may span lines, so it is one page."""
    text = ""
    try:
        for piece in pieces:
            if text and not _looks_like_json(text) and (end := _find_page_end(text)) > 0:
                yield text[:end]
                text = text[end + 1 :]
            if len(text := text + piece) > LARGEST_FILE:
                raise FormatError(f"a record has over {LARGEST_FILE:,} characters")
    except BadLineError as error:
        if text.strip():
            yield text
        raise error from None
    yield text


def read_text(path: Path, encoding: str | None) -> str:
    if path.is_file() and path.stat().st_size > LARGEST_FILE:
        raise FormatError(f"{path} is over {LARGEST_FILE} bytes; a sample of it is enough")
    return "".join(itertools.islice(_decode(path, encoding), -(-LARGEST_FILE // _PAGE_BYTES)))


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


def _looks_like_json(text: str) -> bool:
    return bool(re.match(r'\s*\{[^\S\n]*".*\}[^\S\n]*$', text, re.MULTILINE))


class _PageParser:
    """Parses a table's text, whole or a page at a time."""

    def __init__(self, path: Path, dialect: Dialect, given: Collection[str]) -> None:
        self._path, self._dialect, self._given = path, dialect, given
        self._delimiter = (
            None if dialect.delimiter is None else delimited.parse_delimiter(dialect.delimiter)
        )
        self._quotes = dialect.quotes
        """It stays open until a page has a quotation mark."""
        self._first: TextTable | None = None
        self._header: NumberedRow | None = None

    @contextmanager
    def _naming_file(self) -> Iterator[None]:
        try:
            yield
        except BadLineError as error:
            raise BadLineError(f"{self._path}, {error}", error.line) from None
        except FormatError as error:
            raise FormatError(f"{self._path}: {error}") from None

    def parse(self, text: str, lines_before: int) -> TextTable:
        if self._first is None:
            self._first = self.parse_first(text)
            return self._first
        with self._naming_file():
            return self._parse_later(self._first, _without_blank_end(text), lines_before)

    def parse_first(self, text: str) -> TextTable:
        suffix = self._path.suffix.lower()
        is_json = self._dialect.delimiter is None and _looks_like_json(text)
        if not text.strip():
            table = TextTable(None, [])
        elif suffix in (".jsonl", ".ndjson", ".json") or is_json:
            table = _parse_json(self._path, text)
        else:
            with self._naming_file():
                table = self._parse_lines(_without_blank_end(text), suffix)
        if not table.rows:
            raise FormatError(f"{self._path} is empty: it holds no rows of text")
        return table

    def _split(
        self, text: str, is_plain: bool, lines_before: int = 0
    ) -> tuple[list[NumberedRow], bool]:
        """The rows, and whether quotation marks were taken to enclose cells."""
        delimiter, quotes = str(self._delimiter), self._quotes
        if self._dialect.quotes is None and (quotes is None or (quotes and '"' in text)):
            found = not is_plain and delimited.are_quotes_syntax(text, delimiter, lines_before)
            if quotes and not found:
                raise FormatError(
                    f"its quotation marks enclose cells up to line {lines_before}, but not after "
                    "it; give --quotes or --no-quotes"
                )
            quotes = found
        rows = delimited.split_rows(text, delimiter, lines_before, quotes=bool(quotes))
        return rows, bool(quotes)

    def _parse_lines(self, text: str, suffix: str) -> TextTable:
        dialect, given = self._dialect, self._given
        is_plain = suffix not in (".csv", ".tsv", ".tab")
        delimiter = None if dialect.delimiter is None else self._delimiter
        if not is_plain and (declared := re.match(r'"?sep=(.)"?(?=\n)', text)):
            delimiter, text = delimiter or declared[1], text[declared.end() :]
        elif delimiter is None and is_plain:  # Excel's "Unicode Text" is TSV in a .txt file
            is_tabbed = "\t" in delimited.find_header_delimiters(text, given)
            delimiter = "\t" if is_tabbed else NO_DELIMITER
        elif delimiter is None:
            delimiter = delimited.find_delimiter(text, given, is_tsv=suffix != ".csv")
        is_plain, self._delimiter = is_plain and delimiter == NO_DELIMITER, delimiter
        rows, quotes = self._split(text, is_plain)
        has_header = bool(dialect.header) if is_plain else dialect.header
        names, records = _separate_header(rows, delimiter, has_header, given)
        if delimiter != NO_DELIMITER and records:
            records = _check_widths(records, names, delimiter)
        self._header, self._quotes = names, quotes if '"' in text else self._quotes

        form = [
            "plain text" if is_plain else f"delimiter {delimited.describe_delimiter(delimiter)}"
        ]
        form += ["quotation marks as typed"] * (not quotes and not is_plain and '"' in text)
        form += [f"header on line {names[0]}" if names else "no header"]
        used = {line for line, _ in [*records, names or (0, [])]}
        columns = names and [name.strip() for name in names[1][: max(_width_of(names[1]), 1)]]
        skipped = [line for line, _ in rows if line not in used]
        return TextTable(columns, records, ", ".join(form), skipped, is_plain)

    def _parse_later(self, first: TextTable, text: str, lines_before: int) -> TextTable:
        rows, quotes = self._split(text, first.is_plain, lines_before)
        records, header = rows if text.strip() else [], self._header
        if self._delimiter != NO_DELIMITER:
            records = [
                row for row in rows if _width_of(row[1]) and row[1] != (header or (0, []))[1]
            ]
            like = header or (first.rows[0][0], ["x"] * first.width)
            records = records and _check_widths(records, like, str(self._delimiter))
        self._quotes, used = quotes if '"' in text else self._quotes, {line for line, _ in records}
        skipped = [line for line, _ in rows if line not in used] if records else []
        return replace(first, rows=records, skipped=skipped)


def _without_blank_end(text: str) -> str:
    last_line_end = text.find("\n", len(text.rstrip()))
    return text if last_line_end < 0 else text[:last_line_end]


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
