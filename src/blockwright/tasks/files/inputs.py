"""A user's file as items for `Program.map`."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats import records, tensors
from blockwright.formats.tables import BadLineError
from blockwright.formats.texts import Columns, TextFile, find_text_keys
from blockwright.program.definition import Definition
from blockwright.program.graph import Type
from blockwright.runtime import arguments
from blockwright.runtime.text import is_text

TENSOR_FORMATS = "npz", "safetensors", "btf"
_FORMATS_BY_ENDING = {
    **{name: name for name in TENSOR_FORMATS},
    "npy": "npz",
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("tfrecord", "tfrecords", "tfrec"), "tfrecord"),
}


def format_of(path: Path) -> str | None:
    """By its ending. A TFRecord's may go on, as in `.tfrecord.gz` or `.tfrecord-00001-of-00008`."""
    name = path.name.lower()
    fallback = "tfrecord" if ".tfrecord" in name else None
    return _FORMATS_BY_ENDING.get(name.rpartition(".")[2], fallback)


def _unflatten_feature(array: np.ndarray, input_type: Type) -> np.ndarray:
    """A tf.Example's feature is flat, so it takes the shape that one item must have."""
    shape = input_type.shape
    if shape and (shape[0] == 1 or not isinstance(shape[0], int)):
        shape = shape[1:]
    known = [size if isinstance(size, int) else -1 for size in shape]
    fits = known.count(-1) == 1 or (-1 not in known and array.size == math.prod(known))
    return array.reshape(known) if array.ndim == 1 and fits else array


def _convert_records(stream: Iterator[Any], convert: Callable[[Any], Any]) -> Iterator[Any]:
    for number, record in enumerate(stream, 1):
        try:
            item = convert(record)
        except ValueError as error:
            raise FormatError(f"record {number}: {error}") from None
        yield item


class ItemReader:
    """The `items` of a file, or of a list of texts."""

    def __init__(self, definition: Definition, source: Path | list[Any], columns: Columns) -> None:
        self._definition, self._columns, self._text_keys = definition, columns, list[str]()
        self.name = str(source) if isinstance(source, Path) else "--text"
        self.is_one_request = False
        """Whether the file's tensors are a single request's inputs, and not rows of them."""
        self.lines: list[int] | None = None
        """Each item's line in a table, where rows without text are left out."""
        self.items: Iterator[Any]
        if isinstance(source, list):
            if definition.tokenizer is None:
                raise ValueError(f"this program takes no text, but {definition.signature}")
            self.items = iter(source)
            return
        self._path, self._format = source, format_of(source)
        if self._format in TENSOR_FORMATS:
            try:
                self.items = self._split_rows(tensors.read(source, self._format))
            except FormatError as error:
                raise FormatError(f"{source}: {error}") from None
        elif self._format is not None:
            source.stat()
            stream = (
                records.read_json_records(source, columns.encoding)
                if self._format == "jsonl"
                else records.read_example_records(source)
            )
            self.items = _convert_records(stream, self._as_item)
        elif definition.tokenizer is not None:
            self.items = self._read_table()
        else:
            raise ValueError(
                f"{source} must end in .npz, .npy, .safetensors, .btf, .jsonl or .tfrecord, "
                "since this program takes no text"
            )

    def _read_table(self) -> Iterator[Any]:
        """The texts before a bad line come first, and then its error."""
        fault = None
        try:
            file = TextFile(self._path, self._columns)
        except BadLineError as error:
            if error.line == 1:
                raise
            fault = error
            try:
                file = TextFile(self._path, self._columns, lines=max(error.line - 1, 1))
            except ValueError:
                raise error from None
        texts = file.extract_texts(wants_labels=False)
        self.lines = texts.lines
        yield from texts.texts
        if fault is not None:
            raise fault

    def _as_arrays(self, values: list[Any]) -> tuple[np.ndarray, ...]:
        try:
            return arguments.record_as_arrays(self._definition, values)
        except (TypeError, ValueError) as error:
            raise arguments.signature_error(ValueError, error, self._definition) from None

    def _order_inputs(self, values: dict[str, Any] | list[Any]) -> list[Any]:
        if isinstance(values, dict) and list(values) == ["output_0"]:  # another program's, unnamed
            values = list(values.values())
        try:
            if isinstance(values, list):
                return arguments.order_arguments(self._definition, values, {})
            return arguments.order_record(self._definition, values)
        except TypeError as error:
            raise ValueError(str(error)) from None

    def _split_rows(self, stored: dict[str, np.ndarray] | list[np.ndarray]) -> Iterator[Any]:
        values = list(stored.values() if isinstance(stored, dict) else stored)
        if len(values) == 1 and values[0].ndim == 1 and is_text(values[0]):
            return map(str, values[0])
        arrays = self._order_inputs(stored)
        ranks = [input_type.rank for input_type in self._definition.inputs.values()]
        has_rows = [array.ndim for array in arrays] == ranks
        if self._definition.notes.batches and has_rows and len(set(map(len, arrays))) == 1:
            return _convert_records(zip(*arrays, strict=True), self._as_arrays)
        self.is_one_request = True
        return iter([self._as_arrays(arrays)])

    def _as_item(self, record: Any) -> Any:
        definition = self._definition
        if is_text(record):
            return record
        if definition.tokenizer is not None and not isinstance(record, dict | list):
            raise ValueError(f"it is {record!r}, and not a text")
        if not isinstance(record, dict):
            is_single = len(definition.input_names) == 1 or not isinstance(record, list)
            return self._as_arrays(self._order_inputs([record] if is_single else record))
        if definition.tokenizer is not None and not record.keys() & definition.inputs.keys():
            keys = self._text_keys = self._text_keys or find_text_keys(
                self._path, record, self._columns
            )
            if not all(isinstance(record.get(key), str) for key in keys):
                raise ValueError(f"it has no text under {' and '.join(map(repr, keys))}")
            return tuple(record[key] for key in keys)
        arrays = self._as_arrays(self._order_inputs(record))
        if self._format == "tfrecord":
            return tuple(map(_unflatten_feature, arrays, definition.inputs.values()))
        return arrays
