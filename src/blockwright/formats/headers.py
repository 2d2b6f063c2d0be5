"""The usual names of columns, and telling a table's header from a record."""

import re
from collections.abc import Collection, Sequence

TEXT_NAMES = (
    "text",
    "sentence",
    "review",
    "content",
    "document",
    "comment",
    "commenttext",
    "tweet",
)
PAIRS = (
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "context"),
    ("query", "passage"),
)
IN_PAIRS = {name for pair in PAIRS for name in pair}
LABEL_NAMES = ("label", "labels", "class", "target", "score", "sentiment", "category", "rating")
NUMBERING = ("", "id", "idx", "index", "unnamed0")
TEXT_HEADING = re.compile(
    "(customer|user|full|raw|input|review|comment|tweet|message)?"
    "(text|sentence|review|content|document|comment|tweet|body|message|feedback)s?"
)
"""Folded names that are less usual than `TEXT_NAMES`, such as that of "Review Text"."""

_NAMES = {*IN_PAIRS, *LABEL_NAMES, *NUMBERING} - {""}
_MOST_TITLE_ROWS = 20
_NEAR_TOP_ROWS = 5  # fewer, since in one column nothing else tells a title from a record
_SAMPLE_ROWS = 200

Rows = Sequence[Sequence[str]]


def fold_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _count_names(cells: Sequence[str], given: Collection[str]) -> int:
    """A name that the user gave counts twice, which is enough to make a header."""
    keys = [fold_name(cell[:200]) for cell in cells]
    return sum(
        2 if key in given else key in _NAMES or bool(TEXT_HEADING.fullmatch(key)) for key in keys
    )


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[.,]?\d[-+.,:/ \deE]*", cell))


def _is_sentence(cell: str) -> bool:
    """A survey heads a column with its question, so what addresses the reader does not count."""
    if re.search(r"[?:]$|\b(you|your|please)\b", cell, re.I):
        return False
    is_marked = re.search(r"^(an?|i|it|this) |[.!]$", cell, re.I)
    return len(cell.split()) > (2 if is_marked else 4 if cell[0].islower() else 8)


def find_names(rows: Rows, given: Collection[str]) -> int | None:
    """The index of the first row at the top with two known names, or with one and nothing else."""
    for index, cells in enumerate(rows[:_NEAR_TOP_ROWS]):
        if _count_names(cells, given) >= min(2, sum(bool(cell.strip()) for cell in cells)) > 0:
            return index
    return None


def is_header(rows: Rows, given: Collection[str]) -> bool | None:
    """Whether the first row names the columns. None if there are signs of both, or of neither."""
    if (index := find_names(rows, given)) is not None:
        return index == 0 or None  # what is above them may be titles, or records
    first = [cell.strip() for cell in rows[0]]
    if all(_is_number(cell) for cell in first if cell):  # as pandas heads unnamed columns
        return None
    later = [cells for cells in rows[1:_SAMPLE_ROWS] if cells != rows[0]]
    has_name, has_value = _count_names(first, given) > 0, False
    for column, cell in enumerate(first):
        below = {cells[column].strip() for cells in later if len(cells) > column} - {""}
        if not cell or cell.casefold() in ("na", "n/a", "nan", "null", "none", "-", "?"):
            continue
        is_serial = re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", other) for other in below}
        if is_serial or _is_number(cell) or _is_sentence(cell):
            has_value = True
        elif len(first) > 1 and below and all(map(_is_number, below)):
            # Beside a phrase, it may be a record's word for a missing number.
            has_name |= not any(" " in other for other in first if other != cell)
    return None if has_name == has_value else has_name


def find_header(rows: Rows, given: Collection[str]) -> int | None:
    """The index of a header of several cells with a known name. Titles above it are narrower."""
    widest = 0
    for index, cells in enumerate(rows[:_MOST_TITLE_ROWS]):
        filled, names = sum(bool(cell.strip()) for cell in cells), _count_names(cells, given)
        # A space follows the commas of a sentence, which may well hold a word such as "score".
        is_prose = any(cell.startswith(" ") for cell in cells) and (
            names < 2 or any(len(cell.split()) > 1 > _count_names([cell], given) for cell in cells)
        )
        is_candidate = len(cells) > 1 and filled > widest and names and not is_prose
        is_title = filled == 1 and any(sum(map(bool, row)) > 1 for row in rows[index + 1 :][:2])
        if is_candidate and not is_title and is_header(rows[index:], given):
            return index
        widest = max(widest, filled)
    return None
