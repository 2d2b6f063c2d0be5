"""Records' results in the form of each output format, with the columns that they keep."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.formats import columns, records, tensors
from blockwright.runtime.program import Outputs, Program
from blockwright.tasks.files.inputs import TENSOR_FORMATS, ItemReader, Origin, format_of

LARGEST_TEXT_ARRAY = 1 << 32
"""In bytes. NumPy gives every text the room of the longest."""


class Result(NamedTuple):
    origin: Origin
    outputs: Outputs
    fields: dict[str, Any]


def _merge(kept: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """A user's column keeps its name, as in `map_dataset`."""
    return {**kept, **{_free_name(name, kept, fields): value for name, value in fields.items()}}


def _free_name(
    name: str, kept: Collection[str], others: Collection[str], prefix: str = "predicted_"
) -> str:
    free = name
    while free in kept or free + records.SHAPE_SUFFIX in kept or (free != name and free in others):
        free = prefix + free
    return free


def _with_line(line: Any, fields: dict[str, Any]) -> dict[str, Any]:
    return fields if line is None else {_free_name("line", fields, (), "input_"): line, **fields}


def _stack_results(name: str, parts: list[np.ndarray]) -> Outputs:
    """Results of different shapes are padded with zeros, and their shapes are given too."""
    if len({part.shape for part in parts}) == 1:
        return {name: np.stack(parts)}
    rank = max(part.ndim for part in parts)
    shapes = np.array([(1,) * (rank - part.ndim) + part.shape for part in parts], np.int64)
    padded = np.zeros((len(parts), *shapes.max(0)), parts[0].dtype)
    for row, part, shape in zip(padded, parts, shapes, strict=True):
        row[tuple(map(slice, shape))] = part
    return {name: padded, name + records.SHAPE_SUFFIX: shapes}


class ResultFile:
    """Where results go. A `path` of None stands for JSON Lines on standard output."""

    def __init__(self, path: Path | None, as_coo: bool = False) -> None:
        suffix = "" if path is None else path.suffix.lower()
        file_format = "jsonl" if path is None else "csv" if suffix == ".csv" else format_of(path)
        if file_format is None or suffix in (".npy", ".json"):
            raise ValueError(
                f"the output, {path}, must end in .jsonl, .csv, .npz, .safetensors, .btf, "
                ".tfrecord or .tfrecord.gz"
            )
        if as_coo and file_format != "btf":
            raise ValueError("--coo applies only to a .btf output")
        self.path, self.format, self.as_coo = path, file_format, as_coo
        self.is_gzip = suffix == ".gz"
        self._first_names: Collection[str] = ()
        self._longest = 0

    def check_fits(self, kept: Mapping[str, Any], number: int) -> None:
        """Refuse a record that the file could not hold, while those before it can be written."""
        if number == 1:
            self._first_names = kept.keys()
        if self.format == "csv" and (late := kept.keys() - self._first_names):
            raise ValueError(
                f"record {number} has {min(late)!r}, but the first has none, so the CSV has no "
                f"such column; give --keep {min(late)}"
            )
        if self.format == "safetensors" and "__metadata__" in kept:
            raise ValueError("safetensors cannot hold a column called '__metadata__'")
        if self.format == "npz" and kept:
            self._longest = max(self._longest, *(len(columns.as_text(v)) for v in kept.values()))
            if 4 * self._longest * number > LARGEST_TEXT_ARRAY:
                raise ValueError(
                    f"record {number}: a kept text of {self._longest:,} characters would make an "
                    f"array of over {LARGEST_TEXT_ARRAY:,} bytes; write .jsonl or .safetensors"
                )

    def encode(self, program: Program, results: Iterable[Result]) -> Iterator[bytes]:
        """For a format of records: each one's line, kept columns, answer and outputs."""
        is_csv = self.format == "csv"
        if self.format == "tfrecord":
            results = map(_spell_kept_reals, results)
        rows = (_as_record(program, result, is_flat=is_csv) for result in results)
        if is_csv:
            return records.encode_csv(rows)
        return map(records.encode_json if self.format == "jsonl" else records.encode_example, rows)

    def write(
        self, path: Path, program: Program, reader: ItemReader, results: Iterable[Result]
    ) -> None:
        if self.format not in TENSOR_FORMATS:
            records.write(path, self.encode(program, results), as_gzip=self.is_gzip)
            return
        if not (results := list(results)):
            return
        origins, output_names = [result.origin for result in results], list(results[0].outputs)
        names = {name: None for origin in origins for name in origin.kept}
        kept: dict[str, Any]
        kept = {name: [origin.kept.get(name) for origin in origins] for name in names}
        if reader.is_one_request:
            kept = {name: values for name, (values,) in kept.items()}
        if reader.has_gaps:
            kept = _with_line([origin.line for origin in origins], kept)
        stacked: Outputs = {}
        for name in output_names:
            parts = [result.outputs.pop(name) for result in results]  # popped, to free them early
            free = _free_name(name, kept, output_names)
            stacked |= {free: parts[0]} if reader.is_one_request else _stack_results(free, parts)
        tensors.write(path, self.format, stacked, kept, as_coo=self.as_coo)


def _spell_kept_reals(result: Result) -> Result:
    """A tf.Example would round them to float32."""
    kept = {k: repr(v) if type(v) is float else v for k, v in result.origin.kept.items()}
    return result._replace(origin=result.origin._replace(kept=kept))


def _as_record(program: Program, result: Result, *, is_flat: bool) -> dict[str, Any]:
    """With `is_flat`, a vector whose length is fixed has a field for each of its numbers."""
    (origin, outputs, answer), types = result, program.outputs
    fields = dict.fromkeys(answer) if origin.has_no_tokens else dict(answer)
    for name, array in outputs.items():
        is_vector = is_flat and array.ndim == 1
        if is_vector and (name not in types or isinstance(types[name].shape[-1], int)):
            fields |= {f"{name}_{index}": number for index, number in enumerate(array.tolist())}
        else:
            fields[name] = array
    return _with_line(origin.line, _merge(origin.kept, fields) if origin.kept else fields)
