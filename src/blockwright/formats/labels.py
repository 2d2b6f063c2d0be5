"""Turning a file's labels, as names or numbers, into a classifier's own."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from blockwright.core.errors import FormatError
from blockwright.formats.texts import Texts

Label = TypeVar("Label")


def _number(cell: Any) -> float:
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


def _class(cell: Any, names: Sequence[str]) -> int:
    text, folded = str(cell).strip().casefold(), [name.casefold() for name in names]
    if text in folded:
        return folded.index(text)
    try:
        number = _number(cell)
    except ValueError:
        number = math.nan
    # If the names are numbers themselves, a number is a name and never a position.
    if all(name.isdecimal() for name in names):
        places = [float(name) for name in names]
    else:
        places = list(range(len(names)))
    if number not in places:
        listed = ", ".join(map(repr, names[:20]))
        raise ValueError(f"the label {cell!r} is none of the model's, {listed}, nor their numbers")
    return places.index(number)


def _each(texts: Texts, convert: Callable[[list[Any]], Label]) -> list[Label]:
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


def classes(texts: Texts, names: Sequence[str]) -> list[int]:
    _check_one_column(texts)
    return _each(texts, lambda cells: _class(cells[0], names))


def scores(texts: Texts) -> list[float]:
    _check_one_column(texts)
    return _each(texts, lambda cells: _number(cells[0]))


def class_sets(texts: Texts, names: Sequence[str]) -> list[list[bool]]:
    """From a column of 0 or 1 for each class, or one column of lists: of classes, or of 0 and 1."""

    def flags(cells: Sequence[Any]) -> list[bool]:
        numbers = [0 if cell in (None, "") else _number(cell) for cell in cells]
        if not set(numbers) <= {0, 1}:
            raise ValueError(f"a class's column must hold 0 or 1, got {list(cells)}")
        return [bool(number) for number in numbers]

    if len(texts.label_names) > 1:
        if len(texts.label_names) != len(names):
            raise ValueError(f"give one --label-column, or one for each of {list(names)}")
        folded = [name.casefold() for name in texts.label_names]
        by_name = sorted(folded) == sorted(name.casefold() for name in names)
        order = [folded.index(name.casefold()) if by_name else i for i, name in enumerate(names)]
        return _each(texts, lambda cells: flags([cells[i] for i in order]))

    def items(cell: Any) -> list[Any]:
        if isinstance(cell, list):
            return cell
        parts = re.split("[,;|]", "" if cell is None else str(cell).strip().strip("[]"))
        return [part.strip(" '\"") for part in parts if part.strip()]

    lists = _each(texts, lambda cells: items(cells[0]))
    is_multi_hot = all(
        len(own) == len(names) and all(re.fullmatch(r"[01](\.0)?", str(item)) for item in own)
        for own in lists
    )

    def present(cells: list[Any]) -> list[bool]:
        if is_multi_hot:
            return flags(items(cells[0]))
        found = {_class(item, names) for item in items(cells[0])}
        return [i in found for i in range(len(names))]

    return _each(texts, present)
