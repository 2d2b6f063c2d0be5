"""Finding the texts, and their labels, among a table's columns."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockwright.core.errors import FormatError
from blockwright.formats.delimited import NumberedRow
from blockwright.formats.headers import (
    IN_PAIRS,
    LABEL_NAMES,
    NUMBERING,
    PAIRS,
    TEXT_HEADING,
    TEXT_NAMES,
    fold_name,
)
from blockwright.formats.tables import Dialect, TextTable, read_pages, read_table

_LABEL_FLAG = "--label-column, which may be none"
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,3}$")
_BETWEEN_WORDS = re.compile(r"[ \u0e00-\u109f\u1780-\u17ff\u2e80-\U0003ffff]")
"""A space, or a letter of a script that has none, such as Thai or Chinese."""
SAMPLE_RECORDS = 200


@dataclass(frozen=True)
class Columns:
    """What the user said of the file. A column is given by its name, or its number from 1."""

    texts: Sequence[str] = ()
    labels: Sequence[str] = ()
    encoding: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    quotes: bool | None = None

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.encoding, self.header, self.delimiter, self.quotes)


@dataclass(frozen=True)
class Texts:
    """A file's texts, with the line and the labels of each."""

    path: Path
    texts: list[tuple[str, ...]]
    """One text in each, or two."""
    lines: list[int]
    labels: list[list[Any]] | None
    """For each text, its cell in each of `label_names`."""
    label_names: list[str]
    is_plain: bool
    """Whether the file is lines of plain text, and no table."""
    summary: str = ""
    """One line for the user, on how the file was read."""
    cells: Sequence[Sequence[Any]] = ()
    """Each text's whole row."""


def is_null(cell: Any) -> bool:
    """pandas marks a missing text as NaN."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def find_id(names: Sequence[str]) -> list[str]:
    """The name of the column of ids, such as `id`, `ID` or `_id`, if there is one."""
    return ["id"] if "id" in names else [name for name in names if fold_name(name) == "id"][:1]


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def summarize_reading(path: Path, parts: Sequence[str], records: int, blank: int) -> str:
    without = f" ({blank:,} without text)" * (blank > 0)
    return f"Read {path}: {', '.join(parts)}, {count_of(records, 'record')}{without}"


class _ColumnChooser:
    def __init__(self, path: Path, table: TextTable) -> None:
        self.path, self.table = path, table
        self.names = table.columns or [str(number + 1) for number in range(table.width)]
        self.keys = list(map(fold_name, self.names))

    def make_error(self, problem: str, flag: str) -> ValueError:
        listed = ", ".join(map(repr, self.names))
        return ValueError(f"{self.path}: {problem}; its columns are {listed}; choose with {flag}")

    def find_named(self, given: Sequence[str], flag: str) -> list[int]:
        columns = []
        for name in given:
            matches = [i for i, header in enumerate(self.names) if header == name]
            matches = matches or [i for i, key in enumerate(self.keys) if key == fold_name(name)]
            if not matches and name.isdecimal() and 1 <= int(name) <= len(self.names):
                matches = [int(name) - 1]
            if not matches:
                raise self.make_error(f"it has no column {name!r}", flag)
            if len(matches) > 1:
                raise self.make_error(f"{len(matches)} columns are called {name!r}", flag)
            columns += matches
        return columns

    def _sample_texts(self, column: int) -> list[str]:
        """Its first cells that are not blank, or none unless they are strings with letters."""
        cells = [row[column] for _, row in self.table.rows[:SAMPLE_RECORDS]]
        cells = [cell for cell in cells if not _is_blank(cell)]
        are_texts = all(isinstance(cell, str) for cell in cells)
        return cells if are_texts and any(any(map(str.isalpha, cell)) for cell in cells) else []

    def _guess_one_text(self, known: list[int]) -> list[int]:
        """Every column that may be the text. Those in `known` have its usual names."""
        keys = self.keys
        if [keys[i] for i in known] in (["text"], ["sentence"]) and self._sample_texts(known[0]):
            return known
        free = [i for i, key in enumerate(keys) if key not in (*NUMBERING[1:], *LABEL_NAMES)]
        samples = {i: self._sample_texts(i) for i in free}
        with_letters = [i for i in free if samples[i]]
        with_words = [i for i in free if any(_BETWEEN_WORDS.search(c.strip()) for c in samples[i])]
        length = {i: sum(map(len, samples[i])) / max(len(samples[i]), 1) for i in free}
        if named := [i for i in free if TEXT_HEADING.fullmatch(keys[i])]:
            # A column called "review" may hold only stars, and "document" the names of files.
            first = named[0]
            is_text = first in with_words and not all(map(_FILE_NAME.search, samples[first]))
            rivals = with_words if samples[first] else with_letters
            least = length[first] if is_text else 0
            return [i for i in free if i in named or (i in rivals and length[i] > least)]
        longest = max((length[i] for i in with_words), default=0)
        prose = [i for i in with_words if len(" ".join(samples[i]).split()) > 2 * len(samples[i])]
        # Two words may be a person's name, so then single words may be the text.
        rivals = with_letters if with_words and not prose else with_words
        return [i for i in rivals if i in prose or 2 * length[i] >= longest]

    def guess_texts(self) -> list[int]:
        keys = self.keys
        pairs = [[*map(keys.index, pair)] for pair in PAIRS if {*pair} <= {*keys}]
        single = [i for i in range(len(keys)) if not any(i in pair for pair in pairs)]
        known = [i for i in single if keys[i] in TEXT_NAMES]
        # Half of a pair beside a text, as with query and document, may be a pair too.
        halves = [i for i in single if keys[i] in IN_PAIRS and i not in known]
        if pairs:
            candidates = pairs + [[i] for i in known]
        elif known and halves:
            candidates = []
        else:
            candidates = [[i] for i in (single if len(keys) == 1 else self._guess_one_text(known))]
        if len(candidates) != 1:
            raise self.make_error("it is not clear which column holds the text", "--text-column")
        return candidates[0]

    def guess_labels(self, texts: Sequence[int]) -> list[int]:
        others = [i for i, key in enumerate(self.keys) if i not in texts and key not in NUMBERING]
        candidates = [i for i in others if self.keys[i] in LABEL_NAMES] or others
        if len(candidates) > 1:
            raise self.make_error("it is not clear which column holds the label", _LABEL_FLAG)
        return candidates


class TextFile:
    """A file read once, which a pipe needs, before it is known whether its labels are wanted."""

    def __init__(
        self,
        path: Path,
        columns: Columns,
        *,
        may_differ: bool = False,
        in_pages: bool = False,
        usual_names: Sequence[str] = (),
    ) -> None:
        """With `may_differ`, the text's columns may have been named for another file.

        With `in_pages`, only the start is read, and `stream_rows` gives the rest. A column with one
        of the folded `usual_names` is the text, unless the user named another.
        """
        named: Sequence[str] = (*columns.texts, *columns.labels, *usual_names)
        given = {fold_name(name) for name in named if not name.isdecimal()} - {"", "none"}
        self._pages = read_pages(path, columns.dialect, given) if in_pages else iter(())
        self.table = table = next(self._pages, None) or read_table(path, columns.dialect, given)
        self._chooser = chooser = _ColumnChooser(path, table)
        if len(columns.texts) > 2:
            raise ValueError(
                f"--text-column takes one column, or two for pairs, got {columns.texts}"
            )
        # A file of one column leaves no choice, whatever the flags say of another file.
        self._columns = columns if table.width > 1 else Columns()
        named = self._columns.texts
        is_here = any(name.isdecimal() or fold_name(name) in chooser.keys for name in named)
        if may_differ and not is_here:
            named = ()
        named = named or [name for name in usual_names if name in chooser.keys][:1]
        self._texts = texts = chooser.find_named(named, "--text-column") or chooser.guess_texts()
        if not named and len(texts) != (len(self._columns.texts) or len(texts)):
            raise chooser.make_error("it is not clear which columns hold the text", "--text-column")
        for line, cells in table.rows:
            if any(isinstance(cells[i], list | dict) for i in texts):
                raise FormatError(f"{path}, line {line}: the text must be a string")
        self.rows = [row for row in table.rows if any(self.texts_in(row[1]))]
        """Those with text. Pruning resumes by their digest, so their form must not change."""
        if not self.rows:
            name = chooser.names[texts[0]]
            raise FormatError(f"{path} is empty: the column {name!r} holds no text")
        self._records, self._blank = len(table.rows), len(table.rows) - len(self.rows)
        self._skipped, self._first_skipped = len(table.skipped), list(table.skipped[:5])

    def stream_rows(self, announce: Callable[[str], object]) -> Iterator[NumberedRow]:
        """Every record. `announce` gets the summary as soon as the last page has been read."""
        rows, fault = self.table.rows, None
        try:
            for page in self._pages:
                yield from rows
                rows, self._records = page.rows, self._records + len(page.rows)
                self._blank += sum(not any(self.texts_in(cells)) for _, cells in rows)
                self._skipped += len(page.skipped)
                self._first_skipped = [*self._first_skipped, *page.skipped][:5]
            announce(self.summarize())
        except FormatError as error:
            fault = error
        yield from rows
        if fault is not None:
            raise fault

    def has_skipped_before(self, line: int) -> bool:
        return bool(self._first_skipped) and self._first_skipped[0] < line

    def texts_in(self, cells: Sequence[Any]) -> tuple[str, ...]:
        return tuple("" if is_null(cells[i]) else str(cells[i]).strip() for i in self._texts)

    def find_kept(self, keep: Sequence[str]) -> dict[str, int]:
        """The column of ids and those in `keep`, by name. One with no name has its number."""
        chooser = self._chooser
        ids = map(chooser.names.index, find_id(chooser.names))
        columns = list(dict.fromkeys([*ids, *chooser.find_named(keep, "--keep")]))
        kept = {chooser.names[i] or str(i + 1): i for i in columns}
        if len(kept) < len(columns):
            raise chooser.make_error("two of the columns to keep have one name", "--keep")
        return kept

    def summarize(self, labels: Sequence[int] = ()) -> str:
        table, names = self.table, self._chooser.names
        parts = [table.form]
        for what, columns in ("text", self._texts), ("labels", labels):
            listed = " and ".join(repr(names[i]) if table.columns else names[i] for i in columns)
            if listed and not table.is_plain:
                parts.append(f"{what} in column{'s' * (len(columns) > 1)} {listed}")
        summary = summarize_reading(self._chooser.path, parts, self._records, self._blank)
        skipped = ", ".join(map(str, self._first_skipped)) + ", ..." * (self._skipped > 5)
        listed = f" ({skipped})" if skipped else ""
        return f"{summary}, {count_of(self._skipped, 'line')} skipped{listed}"

    def extract_texts(self, *, wants_labels: bool, label_names: Sequence[str] = ()) -> Texts:
        """With `label_names`, no column is guessed to hold labels unless it has one of those."""
        chooser, rows = self._chooser, self.rows
        labels: list[int] = []
        asked = [*map(fold_name, self._columns.labels)]
        is_declined = asked == ["none"] and "none" not in chooser.keys
        if wants_labels and not is_declined:
            labels = chooser.find_named(self._columns.labels, "--label-column")
            if label_names:
                labels = labels or [i for i, key in enumerate(chooser.keys) if key in label_names]
            else:
                labels = labels or chooser.guess_labels(self._texts)
        has_labels = any(not _is_blank(cells[i]) for _, cells in rows for i in labels)
        return Texts(
            chooser.path,
            [self.texts_in(cells) for _, cells in rows],
            [line for line, _ in rows],
            [[cells[i] for i in labels] for _, cells in rows] if has_labels else None,
            [chooser.names[i] for i in labels],
            chooser.table.is_plain,
            self.summarize(labels if has_labels else ()),
            [cells for _, cells in rows],
        )


def read_texts(path: Path, columns: Columns, *, wants_labels: bool) -> Texts:
    """Rows without text are left out. A file with nothing but text has no labels."""
    return TextFile(path, columns).extract_texts(wants_labels=wants_labels)


def _string_keys(record: dict[str, Any], columns: Columns) -> list[str]:
    keys = [key for key, cell in record.items() if isinstance(cell, str) or is_null(cell)]
    return keys if columns.texts else [key for key in keys if fold_name(key) != "id"]


def needs_sample(record: Any, columns: Columns) -> bool:
    """Whether the text's key is told by what several records hold, and not by its name."""
    keys = _string_keys(record, columns) if isinstance(record, dict) else []
    return len(keys) > 1 and not columns.texts and not record.get("text")


def find_text_keys(
    path: Path, record: dict[str, Any], sample: Sequence[Any], columns: Columns
) -> list[str]:
    """Which of a record's keys hold its text. `sample` is the file's first records."""
    if not (keys := _string_keys(record, columns)):
        raise ValueError(f"it holds no text, only {', '.join(map(repr, record)) or 'nothing'}")
    objects = [other for other in sample if isinstance(other, dict)] or [record]
    rows = [[None if is_null(one.get(key)) else one[key] for key in keys] for one in objects]
    chooser = _ColumnChooser(path, TextTable(keys, list(enumerate(rows, 1))))
    chosen = chooser.find_named(columns.texts, "--text-column") or chooser.guess_texts()
    return [chooser.names[column] for column in chosen]
