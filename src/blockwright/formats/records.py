"""Files of records, read and written one at a time: JSON Lines and TFRecord, and CSV results."""

import codecs
import csv
import gzip
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats import columns, pictures, tables, tf_example, tfrecord

LONGEST_LINE = 1 << 28
SHAPE_SUFFIX = ".shape"
"""Follows the name of an array that was flattened or padded, for a second array of its shape."""

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def read_json_records(path: Path, encoding: str | None) -> Iterator[Any]:
    """A value on each line. A .json file, or one that starts with a lone bracket, is read whole."""
    with path.open("rb") as raw:
        chosen = encoding or json.detect_encoding(raw.peek(4)[:4])
        try:
            lines = io.TextIOWrapper(raw, chosen, errors="surrogateescape")
        except LookupError:
            raise ValueError(f"there is no text encoding called {encoding!r}") from None
        count = 0
        for number, line in _read_lines(lines, chosen):
            where = f"record {count + 1}, on line {number}"
            try:
                line.encode()
                value = json.loads(line, strict=False)
            except UnicodeError:
                raise FormatError(f"{where}: it is not {chosen}; name its --encoding") from None
            except (ValueError, RecursionError) as error:
                is_document = line in "[{" or path.suffix.lower() == ".json"
                if count or not (is_document and path.is_file()):
                    raise FormatError(
                        f"{where}: it is not JSON ({getattr(error, 'msg', error)})"
                    ) from None
                break
            if not count and path.suffix.lower() == ".json":
                break
            count += 1  # noqa: SIM113
            yield value
        else:
            return
    text = tables.read_text(path, encoding)
    yield from (value for _, value in tables.parse_json_values(path, text))


def _read_lines(file: IO[str], encoding: str) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            if len(line) == LONGEST_LINE:
                raise FormatError(f"line {number} has over {LONGEST_LINE:,} characters")
            if line := line.strip("\ufeff\x1a \t\r\n"):
                yield number, line
    except UnicodeError:
        raise FormatError(f"after line {number}, it is not {encoding}") from None


def read_example_records(path: Path) -> Iterator[dict[str, Any]]:
    """A single string becomes text, unless it is a picture's bytes.

    An array with a shape beside it takes that shape.
    """
    with path.open("rb") as file:
        for number, payload in enumerate(tfrecord.read_payloads(file), 1):
            try:
                record = tf_example.decode(payload)
            except FormatError as error:
                raise FormatError(f"record {number}: {error}") from None
            for name, feature in record.items():
                shape = record.get(name + SHAPE_SUFFIX)
                if isinstance(feature, np.ndarray) and isinstance(shape, np.ndarray):
                    try:
                        record[name] = feature.reshape(shape.tolist())
                    except (ValueError, TypeError):
                        raise FormatError(
                            f"record {number}: {name} does not fit {name}{SHAPE_SUFFIX}"
                        ) from None
                elif (
                    isinstance(feature, list)
                    and len(feature) == 1
                    and isinstance(feature[0], bytes)
                ):
                    is_picture = pictures.has_signature(data := feature[0])
                    record[name] = data if is_picture else data.decode(errors="replace")
            shapes = {name + SHAPE_SUFFIX for name in record}
            yield {name: feature for name, feature in record.items() if name not in shapes}


def as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, np.ndarray):
        return value.tolist() if np.isfinite(value).all() else as_json(value.tolist())
    if isinstance(value, dict):
        return {name: as_json(member) for name, member in value.items()}
    if isinstance(value, list):
        return list(map(as_json, value))
    is_special = isinstance(value, float) and not math.isfinite(value)
    return _NOT_FINITE[repr(value)] if is_special else value


def encode_json(record: Mapping[str, Any]) -> bytes:
    return json.dumps(as_json(dict(record))).encode() + b"\n"


def encode_example(record: Mapping[str, Any]) -> bytes:
    features: dict[str, tf_example.Feature] = {}
    for name, value in record.items():
        if isinstance(value, np.ndarray | float) or columns.is_int64(value):
            features[name] = array = np.asarray(value)
            if array.ndim > 1:
                features[name + SHAPE_SUFFIX] = np.array(array.shape)
        else:
            listed = value if isinstance(value, list) else [] if value is None else [value]
            features[name] = [columns.as_text(part).encode(errors="replace") for part in listed]
    return tfrecord.frame_payload(tf_example.encode(features))


def _as_cell(value: Any) -> Any:
    value = as_json(value)
    return value if type(value) in (int, float) else columns.escape_formula(columns.as_text(value))


def encode_csv(rows: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    """The first row gives the header. Text is quoted, whatever delimiter a spreadsheet expects."""
    names = None
    for row in rows:
        writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
        if names is None:
            yield codecs.BOM_UTF8  # without it, Excel garbles all but ASCII
            names = list(row)
            writer.writerow(map(_as_cell, names))
        writer.writerow(_as_cell(row.get(name)) for name in names)
        yield text.getvalue().encode(errors="replace")


def write(path: Path, encoded: Iterable[bytes], *, as_gzip: bool) -> None:
    with (
        path.open("wb") as file,
        gzip.GzipFile("", "wb", fileobj=file, mtime=0) if as_gzip else nullcontext(file) as sink,
    ):
        sink.writelines(encoded)
