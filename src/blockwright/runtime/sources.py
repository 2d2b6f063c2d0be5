"""A user's file as items for `Program.map`."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats import records, tensors, texts
from blockwright.formats.tables import BadLineError
from blockwright.formats.texts import Columns
from blockwright.program.definition import Definition
from blockwright.program.graph import Type
from blockwright.runtime import arguments
from blockwright.runtime.text import is_text

TENSOR_KINDS = "npz", "safetensors", "btf"
_KINDS = {
    **dict.fromkeys(("npz", "npy"), "npz"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("tfrecord", "tfrecords", "tfrec"), "tfrecord"),
    **{own: own for own in ("safetensors", "btf")},
}


def kind_of(path: Path) -> str | None:
    """By its ending. A TFRecord's may go on, as in `.tfrecord.gz` or `.tfrecord-00001-of-00008`."""
    name = path.name.lower()
    return _KINDS.get(name.rpartition(".")[2]) or ("tfrecord" if ".tfrecord" in name else None)


def _unflattened(array: np.ndarray, kind: Type) -> np.ndarray:
    """A tf.Example's feature is flat, so it takes the shape that one item must have."""
    first, *shape = kind.shape or (0,)
    shape = shape if kind.shape and (first == 1 or not isinstance(first, int)) else list(kind.shape)
    known = [size if isinstance(size, int) else -1 for size in shape]
    fits = known.count(-1) == 1 or (-1 not in known and array.size == math.prod(known))
    return array.reshape(known) if array.ndim == 1 and fits else array


def _converted(found: Iterator[Any], convert: Callable[[Any], Any]) -> Iterator[Any]:
    for number, record in enumerate(found, 1):
        try:
            item = convert(record)
        except ValueError as error:
            raise FormatError(f"record {number}: {error}") from None
        yield item


class Source:
    """`lines` holds each item's line in a table, where rows without text are left out."""

    def __init__(self, definition: Definition, given: Path | list[Any], columns: Columns) -> None:
        """`given` is a file, or texts."""
        self._definition, self._columns, self._keys = definition, columns, list[str]()
        self.name, self.is_one_request = str(given) if isinstance(given, Path) else "--text", False
        self.lines: list[int] | None = None
        self.items: Iterator[Any]
        if isinstance(given, list):
            if definition.tokenizer is None:
                raise ValueError(f"this program takes no text, but {definition.signature}")
            self.items = iter(given)
            return
        self._path = path = given
        self._kind = kind_of(path)
        if self._kind in TENSOR_KINDS:
            try:
                self.items = self._rows(tensors.read(path, self._kind))
            except FormatError as error:
                raise FormatError(f"{path}: {error}") from None
        elif self._kind is not None:
            path.stat()
            self.items = self._records()
        elif definition.tokenizer is not None:
            self.items = self._texts()
        else:
            raise ValueError(
                f"{path} must end in .npz, .npy, .safetensors, .btf, .jsonl or .tfrecord, "
                "since this program takes no text"
            )

    def _texts(self) -> Iterator[Any]:
        fault = None
        try:
            file = texts.TextFile(self._path, self._columns)
        except BadLineError as error:
            try:
                fault, file = (
                    error,
                    texts.TextFile(self._path, self._columns, lines=max(error.line - 1, 1)),
                )
            except ValueError:
                raise error from None
            if error.line == 1:
                raise
        found = file.texts(wants_labels=False)
        self.lines = found.lines
        yield from found.texts
        if fault is not None:
            raise fault

    def _arrays(self, given: list[Any]) -> tuple[np.ndarray, ...]:
        inputs = zip(given, self._definition.inputs.items(), strict=True)
        try:
            return tuple(
                arguments.as_array(own, name, kind.dtype, is_lenient=True)
                for own, (name, kind) in inputs
            )
        except (TypeError, ValueError) as error:
            raise arguments.signature_error(ValueError, error, self._definition) from None

    def _ordered(self, given: dict[str, Any] | list[Any]) -> list[Any]:
        names = self._definition.input_names
        if isinstance(given, dict) and list(given) == ["output_0"]:  # another program's, unnamed
            given = list(given.values())
        try:
            if isinstance(given, list):
                return arguments.order_arguments(self._definition, given, {})
            known = {name: own for name, own in given.items() if name in names}
            return arguments.order_arguments(self._definition, (), known or given)
        except TypeError as error:
            raise ValueError(str(error)) from None

    def _rows(self, found: dict[str, np.ndarray] | list[np.ndarray]) -> Iterator[Any]:
        values = list(found.values() if isinstance(found, dict) else found)
        if len(values) == 1 and values[0].ndim == 1 and is_text(values[0]):
            return map(str, values[0])
        arrays, kinds = self._ordered(found), self._definition.inputs.values()
        has_rows = [own.ndim for own in arrays] == [own.rank for own in kinds]
        if self._definition.notes.batches and has_rows and len({len(own) for own in arrays}) == 1:
            return _converted(zip(*arrays, strict=True), self._arrays)
        self.is_one_request = True
        return iter([self._arrays(arrays)])

    def _records(self) -> Iterator[Any]:
        if self._kind == "jsonl":
            return _converted(records.json_records(self._path, self._columns.encoding), self._item)
        return _converted(records.example_records(self._path), self._item)

    def _item(self, record: Any) -> Any:
        definition = self._definition
        if is_text(record):
            return record
        if definition.tokenizer is not None and not isinstance(record, dict | list):
            raise ValueError(f"it is {record!r}, and not a text")
        if not isinstance(record, dict):
            is_single = len(definition.input_names) == 1 or not isinstance(record, list)
            return self._arrays(self._ordered([record] if is_single else record))
        if definition.tokenizer is not None and not record.keys() & definition.inputs.keys():
            self._keys = self._keys or texts.text_keys(self._path, record, self._columns)
            if not all(isinstance(record.get(key), str) for key in self._keys):
                raise ValueError(f"it has no text under {' and '.join(map(repr, self._keys))}")
            return tuple(record[key] for key in self._keys)
        arrays = self._arrays(self._ordered(record))
        if self._kind == "tfrecord":
            return tuple(map(_unflattened, arrays, definition.inputs.values()))
        return arrays
