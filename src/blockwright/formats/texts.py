"""Finding the texts, and their labels, among a table's columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockwright.core.errors import FormatError
from blockwright.formats.tables import TextTable, read_table

_TEXT_NAMES = (
    "text",
    "sentence",
    "review",
    "content",
    "document",
    "comment",
    "commenttext",
    "tweet",
)
_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("query", "passage"),
)
_LABEL_NAMES = ("label", "labels", "class", "target", "score", "sentiment", "category", "rating")
_NUMBERING = ("", "id", "idx", "index", "unnamed0")
_IN_PAIRS = {name for pair in _PAIRS for name in pair}
_KNOWN = {*_TEXT_NAMES, *_LABEL_NAMES, *_IN_PAIRS}
_LABEL_FLAG = "--label-column, which may be none"


@dataclass(frozen=True)
class Columns:
    """What the user said of the file. A column is given by its name, or its number from 1."""

    texts: Sequence[str] = ()
    labels: Sequence[str] = ()
    encoding: str | None = None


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


def _fold_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


class _ColumnChooser:
    def __init__(self, path: Path, table: TextTable) -> None:
        self.path, self.table = path, table
        self.names = table.columns or [str(number + 1) for number in range(table.width)]
        self.keys = list(map(_fold_name, self.names))

    def make_error(self, problem: str, flag: str) -> ValueError:
        listed = ", ".join(map(repr, self.names))
        return ValueError(f"{self.path}: {problem}; its columns are {listed}; choose with {flag}")

    def find_named(self, given: Sequence[str], flag: str) -> list[int]:
        columns = []
        for name in given:
            matches = [i for i, header in enumerate(self.names) if header == name]
            matches = matches or [i for i, key in enumerate(self.keys) if key == _fold_name(name)]
            if not matches and name.isdecimal() and 1 <= int(name) <= len(self.names):
                matches = [int(name) - 1]
            if not matches:
                raise self.make_error(f"it has no column {name!r}", flag)
            if len(matches) > 1:
                raise self.make_error(f"{len(matches)} columns are called {name!r}", flag)
            columns += matches
        return columns

    def _is_prose(self, column: int) -> bool:
        cells = [row[column] for _, row in self.table.rows[:200] if not _is_blank(row[column])]
        words = [len(cell.split()) for cell in cells if isinstance(cell, str)]
        return len(words) == len(cells) > 0 and sum(words) > 2 * len(words)

    def guess_texts(self) -> list[int]:
        keys = self.keys
        pairs = [[*map(keys.index, pair)] for pair in _PAIRS if {*pair} <= {*keys}]
        paired = {column for pair in pairs for column in pair}
        known = pairs + [
            [i] for i, key in enumerate(keys) if key in _TEXT_NAMES and i not in paired
        ]
        candidates = known or [[i] for i in range(len(keys)) if len(keys) == 1 or self._is_prose(i)]
        # Half of a pair beside a text, as with query and document, may be a pair too.
        halves = [
            i for i, key in enumerate(keys) if key in _IN_PAIRS - {*_TEXT_NAMES} and i not in paired
        ]
        if len(candidates) != 1 or (known and len(known[0]) == 1 and halves):
            raise self.make_error("it is not clear which column holds the text", "--text-column")
        return candidates[0]

    def guess_labels(self, texts: Sequence[int]) -> list[int]:
        others = [i for i, key in enumerate(self.keys) if i not in texts and key not in _NUMBERING]
        candidates = [i for i in others if self.keys[i] in _LABEL_NAMES] or others
        if len(candidates) > 1:
            raise self.make_error("it is not clear which column holds the label", _LABEL_FLAG)
        return candidates


class TextFile:
    """A file read once, which a pipe needs, before it is known whether its labels are wanted."""

    def __init__(
        self, path: Path, columns: Columns, *, may_differ: bool = False, lines: int | None = None
    ) -> None:
        """With `may_differ`, the text's columns may have been named for another file.

        With `lines`, only that many are read.
        """
        given = {
            _fold_name(name) for name in (*columns.texts, *columns.labels) if not name.isdecimal()
        }
        table = read_table(
            path, lambda cell: _fold_name(cell[:80]) in _KNOWN | given, columns.encoding, lines
        )
        self._chooser = chooser = _ColumnChooser(path, table)
        if len(columns.texts) > 2:
            raise ValueError(
                f"--text-column takes one column, or two for pairs, got {columns.texts}"
            )
        # A file of one column leaves no choice, whatever the flags say of another file.
        self._columns = columns if table.width > 1 else Columns()
        named = self._columns.texts
        is_here = any(name.isdecimal() or _fold_name(name) in chooser.keys for name in named)
        if may_differ and not is_here:
            named = ()
        self._texts = texts = chooser.find_named(named, "--text-column") or chooser.guess_texts()
        if not named and len(texts) != (len(self._columns.texts) or len(texts)):
            raise chooser.make_error("it is not clear which columns hold the text", "--text-column")
        self.rows = [row for row in table.rows if not all(_is_blank(row[1][i]) for i in texts)]
        if not self.rows:
            name = chooser.names[texts[0]]
            raise FormatError(f"{path} is empty: the column {name!r} holds no text")
        for line, cells in self.rows:
            if any(isinstance(cells[i], list | dict) for i in texts):
                raise FormatError(f"{path}, line {line}: the text must be a string")

    def extract_texts(self, *, wants_labels: bool) -> Texts:
        chooser, rows = self._chooser, self.rows
        labels: list[int] = []
        is_declined = [*map(_fold_name, self._columns.labels)] == [
            "none"
        ] and "none" not in chooser.keys
        if wants_labels and not is_declined:
            labels = chooser.find_named(self._columns.labels, "--label-column")
            labels = labels or chooser.guess_labels(self._texts)
        has_labels = any(not _is_blank(cells[i]) for _, cells in rows for i in labels)
        return Texts(
            chooser.path,
            [
                tuple("" if cells[i] is None else str(cells[i]).strip() for i in self._texts)
                for _, cells in rows
            ],
            [line for line, _ in rows],
            [[cells[i] for i in labels] for _, cells in rows] if has_labels else None,
            [chooser.names[i] for i in labels],
            chooser.table.is_plain,
        )


def read_texts(path: Path, columns: Columns, *, wants_labels: bool) -> Texts:
    """Rows without text are left out. A file with nothing but text has no labels."""
    return TextFile(path, columns).extract_texts(wants_labels=wants_labels)


def find_text_keys(path: Path, record: dict[str, Any], columns: Columns) -> list[str]:
    """Which of a record's keys hold its text."""
    strings = {key: cell for key, cell in record.items() if isinstance(cell, str)}
    if not strings:
        raise ValueError(f"it holds no text, only {', '.join(map(repr, record)) or 'nothing'}")
    chooser = _ColumnChooser(path, TextTable(list(strings), [(1, list(strings.values()))]))
    chosen = chooser.find_named(columns.texts, "--text-column") or chooser.guess_texts()
    return [chooser.names[column] for column in chosen]
