"""A user's file as items for `Program.map`."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats import conll, listings, picture_sets, records, sound, squad, tensors
from blockwright.formats.pictures import Picture
from blockwright.formats.preprocessing import PIXEL_VALUES
from blockwright.formats.texts import (
    SAMPLE_RECORDS,
    Columns,
    TextFile,
    find_id,
    find_text_keys,
    is_null,
    needs_sample,
    summarize_reading,
)
from blockwright.program.graph import Type
from blockwright.runtime import Program, arguments
from blockwright.runtime.text import as_texts, is_text

_STAND_IN = "a"
"""Runs in place of a blank text that makes no tokens, to give its result a shape and a place."""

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


def _as_plain(value: Any) -> Any:
    """A tf.Example's feature as JSON has it. A single number is a list of one there."""
    if isinstance(value, np.ndarray):
        return value.item() if value.size == 1 else value.tolist()
    if isinstance(value, list):
        return list(map(_as_plain, value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


class Origin(NamedTuple):
    """What a result tells of its record."""

    kept: Mapping[str, Any]
    line: int | None = None
    has_no_tokens: bool = False


class ItemReader:
    """The `items` of a file, or of a list of texts. Each adds its record to `origins`."""

    def __init__(
        self,
        program: Program,
        source: Path | list[Any],
        columns: Columns,
        keep: Sequence[str] = (),
        announce: Callable[[str], object] = lambda line: None,
    ) -> None:
        """`announce` is told how a file of texts was read: at once, or at the end of a stream."""
        self._program, self._columns, self._keep = program, columns, keep
        self._definition, self._announce = program._definition, announce
        self._text_keys, self._count, self._blank_count = list[str](), 0, 0
        self._sample: list[Any] = []
        self._takes_pictures = self._definition.notes.preprocessing is not None
        self._takes_sound = (
            bool(self._definition.notes.generation) and sound.FEATURES in program.inputs
        )
        self._kind = sound.RECORDINGS if self._takes_sound else picture_sets.PICTURES
        self._as_file: Callable[[Path], Any] = Path if self._takes_sound else picture_sets.from_path
        self._picture_key: str | None = None
        self.name = str(source) if isinstance(source, Path) else "--text"
        self.is_one_request = False
        """Whether the file's tensors are a single request's inputs, and not rows of them."""
        self.is_of_files = False
        self.has_gaps = False
        """Whether lines were skipped before a record, so that a result's place is not enough."""
        self.tokenless_count = 0
        self.origins: deque[Origin] = deque()
        self.items: Iterator[Any]
        if isinstance(source, list):
            if self._definition.tokenizer is None or self._takes_sound:
                advice = "; for text, export it with its config.json and tokenizer.json beside it"
                raise ValueError(
                    f"this program takes no text, but {self._definition.signature}"
                    + advice * ("input_ids" in program.inputs)
                )
            self.origins.extend([Origin({})] * len(source))
            self.items = iter(source)
            return
        self._path, self._format = source, format_of(source)
        if self._format and (columns.header, columns.delimiter, columns.quotes) != (None,) * 3:
            raise ValueError(
                f"--header, --delimiter and --quotes are for CSV, TSV or plain text, not {source}"
            )
        if source.is_dir() or source.name.lower().endswith(self._kind.endings):
            self.items = self._read_files()
        elif source.name.lower().endswith(sound.RECORDINGS.endings):
            raise ValueError(f"{source} is a recording, but this program is no speech model")
        elif self._takes_sound and source.suffix.lower() not in (".csv", ".tsv", ".txt"):
            endings = ", ".join(self._kind.endings)
            raise ValueError(
                f"{source} must be a recording ({endings}), a folder, or a table of paths"
            )
        elif self._format in TENSOR_FORMATS:
            try:
                self.items = self._read_tensors(tensors.read(source, self._format))
            except FormatError as error:
                raise FormatError(f"{source}: {error}") from None
        elif self._format is not None:
            source.stat()
            self.items = self._read_records()
        elif self._takes_pictures or self._takes_sound:
            self.items = self._read_listing()
        elif self._definition.tokenizer is not None and conll.has_tagged_ending(source):
            sentences = conll.read_tagged(source, columns.encoding) or ()
            self.items = (self._admit(" ".join(words), {}, line) for words, _, line in sentences)
        elif self._definition.tokenizer is not None:
            self.items = self._read_table()
        else:
            raise ValueError(
                f"{source} must end in .npz, .npy, .safetensors, .btf, .jsonl or .tfrecord, "
                "since this program takes no text"
            )

    @property
    def is_one_recording(self) -> bool:
        return self._takes_sound and self.name.lower().endswith(self._kind.endings)

    def _admit(self, item: Any, kept: Mapping[str, Any], line: int | None = None) -> Any:
        has_no_tokens = False
        if is_text(item) and not any(map(str.strip, parts := as_texts(item))):
            self._blank_count += 1
            tokenizer = self._program._tokenizer
            try:
                tokenizer.encode(*parts[:2])
            except ValueError:
                item, has_no_tokens = _STAND_IN, True
        self._count += 1
        self.tokenless_count += has_no_tokens
        self.origins.append(Origin(kept, line, has_no_tokens))
        return item

    def _read_table(self) -> Iterator[Any]:
        """The texts before a bad line come first, and then its error."""
        file = TextFile(self._path, self._columns, in_pages=True)
        kept = file.find_kept(self._keep)
        for line, cells in file.stream_rows(self._announce):
            self.has_gaps = file.has_skipped_before(line)
            values = {name: cells[column] for name, column in kept.items()}
            yield self._admit(file.texts_in(cells), values, line)

    def _check_takes_pictures(self) -> None:
        if not self._takes_pictures:
            is_of_images = self._definition.input_names == (PIXEL_VALUES,)
            cause = (
                "this file does not say how to prepare them; write it again with blockwright export"
                if is_of_images
                else f"this program takes {self._definition.signature}"
            )
            raise ValueError(f"{self._path} is read as pictures, but {cause}")

    def _read_files(self) -> Iterator[Any]:
        if not self._takes_sound:
            self._check_takes_pictures()
        if self._keep or self._columns != Columns():
            raise ValueError(f"the options for columns are for tables, and not for {self._path}")
        self.is_of_files, paths = True, [self._path]
        if self._path.is_dir():
            paths, summary = listings.find_files(self._path, self._kind)
            self._announce(summary)
        return (self._admit(self._as_file(path), {"file": str(path)}) for path in paths)

    def _read_listing(self) -> Iterator[Any]:
        file = listings.open_listing(self._path, self._columns)
        self._announce(file.summarize())
        kept, self.is_of_files = file.find_kept(self._keep), True
        for line, cells in file.rows:
            name, values = file.texts_in(cells)[0], {k: cells[i] for k, i in kept.items()}
            yield self._admit(
                self._as_file(self._path.parent / name), {"file": name, **values}, line
            )

    def _find_kept(self, names: Sequence[str]) -> list[str]:
        ids = [name for name in find_id(names) if name not in self._definition.inputs]
        return list(dict.fromkeys([*ids, *self._keep]))

    def _check_kept(self, names: Sequence[str]) -> None:
        """Ids may be asked for although the first record has none."""
        if missing := [name for name in self._keep if name not in names and not find_id([name])]:
            listed = ", ".join(map(repr, names)) or "none"
            raise FormatError(f"it has no {missing[0]!r} to --keep; its names are {listed}")

    def _take_sample(self, stream: Iterator[Any]) -> Iterator[Any]:
        """The same records. Those before a bad one still come first, and then its error."""
        sample = self._sample
        try:
            sample.extend(itertools.islice(stream, 1))
            if sample and needs_sample(sample[0], self._columns):
                sample.extend(itertools.islice(stream, SAMPLE_RECORDS - 1))
        except ValueError:
            yield from sample
            raise
        yield from itertools.chain(sample, stream)

    def _read_records(self) -> Iterator[Any]:
        def convert(record: Any) -> Any:
            fields = record if isinstance(record, dict) else {}
            if not self._count:
                self._check_kept(list(fields))
            kept = {name: _as_plain(fields.get(name)) for name in self._find_kept(list(fields))}
            return self._admit(self._as_item(record), kept)

        if is_json := self._format == "jsonl":
            stream = squad.flatten(records.read_json_records(self._path, self._columns.encoding))
        else:
            stream = records.read_example_records(self._path)
        item = None
        for item in _convert_records(self._take_sample(stream), convert):
            yield item
        if is_text(item):
            keys = " and ".join(map(repr, self._text_keys))
            parts = ["JSON" if is_json else "TFRecord", *[f"text under {keys}"] * bool(keys)]
            self._announce(summarize_reading(self._path, parts, self._count, self._blank_count))

    def _read_tensors(self, stored: dict[str, np.ndarray] | list[np.ndarray]) -> Iterator[Any]:
        names = list(stored) if isinstance(stored, dict) else []
        stored, found = tensors.split_columns(stored, self._find_kept(names))
        self._check_kept(names or list(found))
        kept = {name: found[name] for name in self._find_kept(list(found)) if name in found}
        count, items = self._split_rows(stored)
        if self.is_one_request:
            return (self._admit(item, kept) for item in items)
        for name in [name for name, values in kept.items() if len(values) != count]:
            if name in self._keep:
                raise FormatError(f"it has {count} records, but {name!r} has {len(kept[name])}")
            del kept[name]
        return (
            self._admit(item, {name: values[row] for name, values in kept.items()})
            for row, item in enumerate(items)
        )

    def _as_arrays(self, values: Sequence[Any]) -> tuple[np.ndarray, ...] | Picture:
        if self._takes_pictures and arguments.are_raw_pixels(self._definition, values):
            return Picture(f"in record {self._count + 1}", np.asarray(values[0]))
        try:
            return arguments.record_as_arrays(self._definition, values)
        except (TypeError, ValueError) as error:
            raise arguments.signature_error(ValueError, error, self._definition) from None

    def _order_inputs(self, values: dict[str, Any] | list[Any]) -> list[Any]:
        if isinstance(values, dict):
            names = values.keys() & {
                "output_0",
                "output_0.shape",
                "output_1",
                *self._program.inputs,
            }
            if names == {"output_0"}:  # another program's only output, beside the columns it kept
                values = [values["output_0"]]
        try:
            if isinstance(values, list):
                return arguments.order_arguments(self._definition, values, {})
            return arguments.order_record(self._definition, values)
        except TypeError as error:
            raise ValueError(str(error)) from None

    def _split_rows(
        self, stored: dict[str, np.ndarray] | list[np.ndarray]
    ) -> tuple[int, Iterator[Any]]:
        """The number of items, and the items."""
        if isinstance(stored, dict):
            kept = self._find_kept(list(stored)) if len(stored) > 1 else []
            values = [tensor for name, tensor in stored.items() if name not in kept]
        else:
            values = stored
        if len(values) == 1 and values[0].ndim == 1 and is_text(values[0]):
            return len(values[0]), map(str, values[0])
        arrays = self._order_inputs(stored)
        ranks = [input_type.rank for input_type in self._definition.inputs.values()]
        has_rows = [array.ndim for array in arrays] == ranks
        if self._definition.notes.batches and has_rows and len(set(map(len, arrays))) == 1:
            return len(arrays[0]), _convert_records(zip(*arrays, strict=True), self._as_arrays)
        self.is_one_request = True
        return 1, iter([self._as_arrays(arrays)])

    def _as_item(self, record: Any) -> Any:
        definition = self._definition
        is_example = self._format == "tfrecord" and not record.keys() & definition.inputs.keys()
        if is_example and definition.tokenizer is None:
            self._picture_key = self._picture_key or picture_sets.find_feature(
                record, self._columns
            )
            if self._picture_key:
                self._check_takes_pictures()
                name = f"in record {self._count + 1}"
                return picture_sets.from_feature(record, self._picture_key, name)
        if is_text(record):
            return record
        if isinstance(record, dict) and not self._columns.texts and conll.is_sentence(record):
            return " ".join(record["tokens"])
        if definition.tokenizer is not None and is_null(record):
            return ""
        if definition.tokenizer is not None and not isinstance(record, dict | list):
            raise ValueError(f"it is {record!r}, and not a text")
        if not isinstance(record, dict):
            is_single = len(definition.input_names) == 1 or not isinstance(record, list)
            return self._as_arrays(self._order_inputs([record] if is_single else record))
        if definition.tokenizer is not None and not record.keys() & definition.inputs.keys():
            keys = self._text_keys = self._text_keys or find_text_keys(
                self._path, record, self._sample, self._columns
            )
            texts = tuple(
                "" if is_null(record[key]) else record[key] for key in keys if key in record
            )
            if len(texts) < len(keys) or not is_text(texts):
                raise ValueError(f"it has no text under {' and '.join(map(repr, keys))}")
            return texts
        arrays = self._as_arrays(self._order_inputs(record))
        if self._format == "tfrecord" and not isinstance(arrays, Picture):
            return tuple(map(_unflatten_feature, arrays, definition.inputs.values()))
        return arrays
