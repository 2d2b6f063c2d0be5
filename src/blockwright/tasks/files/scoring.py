"""Running a program over a file, and keeping the results that come before any bad record."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.core.files import atomic_path
from blockwright.formats import records, tensors
from blockwright.runtime.profile import Profile
from blockwright.runtime.program import Outputs, Program
from blockwright.runtime.text import is_text
from blockwright.tasks.files.inputs import TENSOR_FORMATS, ItemReader, format_of


class ResultFile:
    """Where results go. A `path` of None stands for JSON Lines on standard output."""

    def __init__(self, path: Path | None, as_coo: bool = False) -> None:
        file_format = "jsonl" if path is None else format_of(path)
        if file_format is None or (path and path.suffix.lower() in (".npy", ".json")):
            raise ValueError(
                f"the output, {path}, must end in .npz, .safetensors, .btf, .jsonl, "
                ".tfrecord or .tfrecord.gz"
            )
        if as_coo and file_format != "btf":
            raise ValueError("--coo applies only to a .btf output")
        self.path, self.format, self.as_coo = path, file_format, as_coo
        self.is_gzip = path is not None and path.suffix.lower() == ".gz"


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


class _ResultStream:
    """It ends quietly at a failure, and keeps that in `failure`."""

    def __init__(
        self,
        program: Program,
        reader: ItemReader,
        results: Iterator[Outputs],
        on_result: Callable[[int], object],
    ) -> None:
        self._program, self._reader, self._results = program, reader, results
        self._on_result, self.count = on_result, 0
        self.failure: BaseException | None = None

    def __iter__(self) -> Iterator[Outputs]:
        try:
            for outputs in self._results:
                self.count += 1
                self._on_result(self.count)
                yield outputs
        except (ValueError, TypeError, OSError, MemoryError, KeyboardInterrupt) as error:
            self.failure = error

    def as_records(self) -> Iterator[dict[str, Any]]:
        """Each item's line, answer and outputs."""
        ranks = {name: output_type.rank for name, output_type in self._program.outputs.items()}
        for outputs in self:
            lines = self._reader.lines
            line = {} if lines is None else {"line": lines[self.count - 1]}
            is_one_item = all(array.ndim < ranks[name] for name, array in outputs.items())
            yield line | (self._program.answer(outputs) if is_one_item else {}) | outputs

    def write(self, output: ResultFile, temporary: Path) -> None:
        if output.format not in TENSOR_FORMATS:
            encode = records.encode_json if output.format == "jsonl" else records.encode_example
            records.write(temporary, map(encode, self.as_records()), as_gzip=output.is_gzip)
        elif results := list(self):
            stacked: Outputs = {}
            for name in self._program.outputs:
                parts = [outputs.pop(name) for outputs in results]  # popped, to free them early
                is_whole = self._reader.is_one_request
                stacked |= {name: parts[0]} if is_whole else _stack_results(name, parts)
            tensors.write(temporary, output.format, stacked, as_coo=output.as_coo)


def profile_first_item(program: Program, reader: ItemReader) -> Profile:
    item = next(reader.items, None)
    if item is None:
        raise FormatError(f"{reader.name} is empty: it holds no records")
    if is_text(item):
        return program.profile(*([item] if isinstance(item, str) else item))
    batch = (
        np.asarray(array)[None] if np.ndim(array) < input_type.rank else array
        for array, input_type in zip(item, program.inputs.values(), strict=True)
    )
    return program.profile(*batch)


class _NothingToKeepError(Exception):
    """Leaves `atomic_path` without replacing the file."""


def _unused_partial_path(path: Path) -> Path:
    names = (f"partial{f'-{number}' * (number > 1)}-{path.name}" for number in range(1, 10**6))
    return next(candidate for candidate in map(path.with_name, names) if not candidate.exists())


def write_results(
    program: Program,
    reader: ItemReader,
    results: Iterator[Outputs],
    output: ResultFile,
    on_result: Callable[[int], object],
    stdout: TextIO,
) -> int:
    """Write the `results` of the reader's items as they come, and return their number.

    After a failure, those before it are kept, but never replace an existing file.
    """
    stream, kept = _ResultStream(program, reader, results, on_result), output.path
    if output.path is None:
        for record in stream.as_records():
            stdout.write(records.encode_json(record).decode())
    else:
        with suppress(_NothingToKeepError), atomic_path(output.path) as temporary:
            stream.write(output, temporary)
            if stream.count and stream.failure and output.path.exists():
                kept = temporary.rename(_unused_partial_path(output.path))
            if not stream.count or kept != output.path:
                raise _NothingToKeepError
    count, failure = stream.count, stream.failure
    if failure is None and count:
        return count
    if failure is None:
        raise FormatError(f"{reader.name} is empty: it holds no records")
    cause = str(failure).replace(f"item {count + 1}", f"record {count + 1}", 1)
    where = f"; the results of the first {count} are in {kept}" if count and kept else ""
    if isinstance(failure, KeyboardInterrupt):
        print(f"Interrupted{where}", file=sys.stderr)
        raise failure
    raise FormatError(f"{reader.name}: " * (reader.name not in cause) + cause + where)
