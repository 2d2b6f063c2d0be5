"""Sentences whose words are tagged: CoNLL's columns, or JSON with a list of each."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from blockwright.core.errors import FormatError
from blockwright.formats import tables

_ENDINGS = ".conll", ".iob", ".iob2", ".bio"
_WORD_KEYS, _TAG_KEYS = ("tokens", "words"), ("ner_tags", "tags", "labels", "ner")
_TAGGED_LINE = re.compile(r"^\S+[ \t]+(?:\S+[ \t]+)*(?:O|[BIESLU]-\S+)[ \t]*$", re.MULTILINE)
_COMMENT = re.compile(r"# \S.* = |# (newdoc|newpar)")
_SAMPLE_CHARACTERS = 1 << 14


class TaggedSentence(NamedTuple):
    words: list[str]
    tags: list[str]
    """Empty if the file has none."""
    line: int


def _is_header(cells: list[str]) -> bool:
    names = [f"{cell.lower().removesuffix('s')}s" for cell in cells]
    return bool({*names[:-1]} & {*_WORD_KEYS}) and names[-1] in (*_TAG_KEYS, "ners")


def _split_columns(path: Path, text: str) -> Iterator[TaggedSentence]:
    """The word is in the first column, unless that numbers the words. Its tag is in the last."""
    rows: list[list[str]] = []
    width = 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if line.startswith("-DOCSTART-") or (not rows and _COMMENT.match(line)):
            line = ""
        if cells := re.findall(r"[^ \t]+", line):
            if not width and _is_header(cells):
                width = len(cells)
                continue
            if len(cells) != (width := width or len(cells)):
                raise FormatError(
                    f"{path}, line {number}, has {len(cells)} columns, but the first has {width}"
                )
            rows.append(cells)
        elif rows:
            tags = [cells[-1] for cells in rows] if width > 1 else []
            numbers = [str(n) for n in range(1, len(rows) + 1)]
            column = int(width > 2 and [cells[0] for cells in rows] == numbers)
            yield TaggedSentence([cells[column] for cells in rows], tags, number - len(rows))
            rows = []


def _find_list(record: Any, keys: tuple[str, ...]) -> list[Any] | None:
    found = (record.get(key) for key in keys) if isinstance(record, dict) else ()
    return next((cell for cell in found if isinstance(cell, list)), None)


def _from_record(path: Path, line: int, record: Any) -> TaggedSentence:
    words, tags = _find_list(record, _WORD_KEYS), _find_list(record, _TAG_KEYS) or []
    if words is None or not all(isinstance(word, str) for word in words):
        raise FormatError(f"{path}, line {line}: it has no list of words under 'tokens'")
    if len(tags) not in (0, len(words)):
        raise FormatError(f"{path}, line {line}: it has {len(words)} words, but {len(tags)} tags")
    return TaggedSentence(words, list(map(str, tags)), line)


def read_tagged(path: Path, encoding: str | None) -> list[TaggedSentence] | None:
    """None if the file holds ordinary texts."""
    suffix = path.suffix.lower()
    if not path.is_file() and suffix not in _ENDINGS:  # a pipe can be read only once
        return None
    text = tables.read_text(path, encoding)
    if suffix in (".json", ".jsonl", ".ndjson"):
        values = list(tables.parse_json_values(path, text))
        if not values or _find_list(values[0][1], _WORD_KEYS) is None:
            return None
        sentences = [_from_record(path, *value) for value in values]
    else:
        sample = text[:_SAMPLE_CHARACTERS]
        lines = sum(bool(line.strip()) for line in sample.split("\n"))
        if suffix not in _ENDINGS and 2 * len(_TAGGED_LINE.findall(sample)) <= lines:
            return None
        sentences = list(_split_columns(path, text))
    if not (sentences := [sentence for sentence in sentences if sentence.words]):
        raise FormatError(f"{path} is empty: it holds no words")
    return sentences


def has_tagged_ending(path: Path) -> bool:
    return path.suffix.lower() in _ENDINGS


def is_sentence(record: dict[str, Any]) -> bool:
    """Whether a JSON record has words, and no other text."""
    words = _find_list(record, ("tokens",))
    has_text = any(isinstance(cell, str) for key, cell in record.items() if "id" not in key.lower())
    return bool(words) and all(isinstance(word, str) for word in words or ()) and not has_text
