"""Turning a file's labels, as names or numbers, into the numbers that a model uses."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from blockwright.core.errors import FormatError
from blockwright.formats.texts import Texts

Converted = TypeVar("Converted")


def _parse_number(cell: Any) -> float:
    text = str(cell).strip().replace("\N{MINUS SIGN}", "-").casefold()
    text = {"true": "1", "false": "0"}.get(text, text)
    try:
        # A decimal comma, unless it may be setting off thousands.
        number = float(
            text if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) else text.replace(",", ".")
        )
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{cell!r} is not a plain number")
    return number


@functools.lru_cache(4)
def _classes_by_name(names: tuple[str, ...]) -> dict[str, list[int]]:
    """ImageNet's names list synonyms, and each of those counts unless it is a whole name."""
    whole, synonyms = dict[str, list[int]](), dict[str, list[int]]()
    for number, name in enumerate(names):
        whole.setdefault(name.casefold(), []).append(number)
        for synonym in set(name.casefold().split(", ")):
            synonyms.setdefault(synonym, []).append(number)
    return synonyms | whole


def parse_class(cell: Any, names: Sequence[str]) -> int:
    text, classes = str(cell).strip(), _classes_by_name(tuple(names))
    if names.count(text) == 1:
        return names.index(text)
    if found := classes.get(text.casefold()) or classes.get(text.casefold().replace("_", " ")):
        if len(found) > 1:
            raise ValueError(f"the label {cell!r} may be class {found[0]} or {found[1]}")
        return found[0]
    try:
        number = _parse_number(cell)
    except ValueError:
        number = math.nan
    # If the names are numbers themselves, a number is a name and never a position.
    if all(name.isdecimal() for name in names):
        numbers = [float(name) for name in names]
    else:
        numbers = list(range(len(names)))
    if number not in numbers:
        listed = ", ".join(map(repr, names[:20]))
        raise ValueError(f"the label {cell!r} is none of the model's, {listed}, nor their numbers")
    return numbers.index(number)


def convert_rows(texts: Texts, convert: Callable[[list[Any]], Converted]) -> list[Converted]:
    converted = []
    for line, cells in zip(texts.lines, texts.labels or (), strict=True):
        try:
            converted.append(convert(cells))
        except ValueError as error:
            raise FormatError(f"{texts.path}, line {line}: {error}") from None
    return converted


def _check_one_column(texts: Texts) -> None:
    if len(texts.label_names) != 1:
        raise ValueError(f"this model takes one --label-column, got {texts.label_names}")


def read_classes(texts: Texts, names: Sequence[str]) -> list[int]:
    _check_one_column(texts)
    return convert_rows(texts, lambda cells: parse_class(cells[0], names))


def are_mostly_numbers(texts: Texts) -> bool:
    cells = [str(cell).strip() for cell, *_ in texts.labels or ()]
    return 2 * sum(cell[-1:].isdigit() and not cell[:1].isalpha() for cell in cells) > len(cells)


def read_scores(texts: Texts) -> list[float]:
    _check_one_column(texts)
    return convert_rows(texts, lambda cells: _parse_number(cells[0]))


def read_class_sets(texts: Texts, names: Sequence[str]) -> list[list[bool]]:
    """From a column of 0 or 1 for each class, or one column of lists: of classes, or of 0 and 1."""

    def parse_flags(cells: Sequence[Any]) -> list[bool]:
        numbers = [0 if cell in (None, "") else _parse_number(cell) for cell in cells]
        if not set(numbers) <= {0, 1}:
            raise ValueError(f"a class's column must hold 0 or 1, got {list(cells)}")
        return [bool(number) for number in numbers]

    if len(texts.label_names) > 1:
        if len(texts.label_names) != len(names):
            raise ValueError(f"give one --label-column, or one for each of {list(names)}")
        folded = [name.casefold() for name in texts.label_names]
        by_name = sorted(folded) == sorted(name.casefold() for name in names)
        order = [folded.index(name.casefold()) if by_name else i for i, name in enumerate(names)]
        return convert_rows(texts, lambda cells: parse_flags([cells[i] for i in order]))

    def split_list(cell: Any) -> list[Any]:
        if isinstance(cell, list):
            return cell
        parts = re.split("[,;|]", "" if cell is None else str(cell).strip().strip("[]"))
        return [part.strip(" '\"") for part in parts if part.strip()]

    lists = convert_rows(texts, lambda cells: split_list(cells[0]))
    is_multi_hot = all(
        len(row) == len(names) and all(re.fullmatch(r"[01](\.0)?", str(flag)) for flag in row)
        for row in lists
    )

    def parse_classes(cells: list[Any]) -> list[bool]:
        if is_multi_hot:
            return parse_flags(split_list(cells[0]))
        present = {parse_class(member, names) for member in split_list(cells[0])}
        return [i in present for i in range(len(names))]

    return convert_rows(texts, parse_classes)
