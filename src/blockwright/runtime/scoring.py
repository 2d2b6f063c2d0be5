"""Running a program over a file, and keeping the results that come before any bad record."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.core.files import atomic_path
from blockwright.formats import records, tensors
from blockwright.runtime.profile import Profile
from blockwright.runtime.program import Program
from blockwright.runtime.sources import TENSOR_KINDS, Source, kind_of
from blockwright.runtime.text import is_text

Outputs = dict[str, np.ndarray]
Mapper = Callable[[Iterator[Any]], Iterator[Outputs]]
"""`Program.map`, here or on Ray."""


@dataclass(frozen=True)
class Sink:
    path: Path | None
    """None for JSON Lines on standard output."""
    as_coo: bool = False

    def __post_init__(self) -> None:
        if self.path is not None and (
            self.kind is None or self.path.suffix.lower() in (".npy", ".json")
        ):
            raise ValueError(
                f"the output, {self.path}, must end in .npz, .safetensors, .btf, .jsonl, "
                ".tfrecord or .tfrecord.gz"
            )
        if self.as_coo and self.kind != "btf":
            raise ValueError("--coo applies only to a .btf output")

    @property
    def kind(self) -> str | None:
        return "jsonl" if self.path is None else kind_of(self.path)


def _stacked(name: str, parts: list[np.ndarray]) -> Outputs:
    """Results of different shapes are padded with zeros, and their shapes are given too."""
    if len({own.shape for own in parts}) == 1:
        return {name: np.stack(parts)}
    rank = max(own.ndim for own in parts)
    shapes = np.array([(1,) * (rank - own.ndim) + own.shape for own in parts], np.int64)
    whole = np.zeros((len(parts), *shapes.max(0)), parts[0].dtype)
    for row, own, shape in zip(whole, parts, shapes, strict=True):
        row[tuple(map(slice, shape))] = own
    return {name: whole, name + records.SHAPE: shapes}


class _Run:
    def __init__(
        self, program: Program, source: Source, mapper: Mapper, on_result: Callable[[int], object]
    ) -> None:
        self._program, self._source, self._mapper = program, source, mapper
        self._on_result, self.count = on_result, 0
        self.failure: BaseException | None = None

    def results(self) -> Iterator[Outputs]:
        """They end quietly at a failure."""
        try:
            for outputs in self._mapper(self._source.items):
                self.count += 1
                self._on_result(self.count)
                yield outputs
        except (ValueError, TypeError, OSError, MemoryError, KeyboardInterrupt) as error:
            self.failure = error

    def records(self) -> Iterator[dict[str, Any]]:
        for outputs in self.results():
            line = (
                {} if self._source.lines is None else {"line": self._source.lines[self.count - 1]}
            )
            is_one = all(
                own.ndim < kind.rank
                for own, kind in zip(outputs.values(), self._program.outputs.values(), strict=True)
            )
            yield line | (self._program.answer(outputs) if is_one else {}) | outputs

    def write(self, sink: Sink, to: Path) -> None:
        assert sink.path is not None and sink.kind is not None  # noqa: PT018
        if sink.kind not in TENSOR_KINDS:
            encode = records.json_line if sink.kind == "jsonl" else records.example_record
            with records.appending(to, compresses=sink.path.suffix.lower() == ".gz") as append:
                for record in self.records():
                    append(encode(record))
        elif results := list(self.results()):
            found: Outputs = {}
            for name in results[0]:
                parts = [own.pop(name) if own is not results[0] else own[name] for own in results]
                found |= {name: parts[0]} if self._source.is_one_request else _stacked(name, parts)
            tensors.write(to, sink.kind, found, as_coo=sink.as_coo)


def profile(program: Program, source: Source) -> Profile:
    """Of the first record."""
    item = next(source.items, None)
    if item is None:
        raise FormatError(f"{source.name} is empty: it holds no records")
    if is_text(item):
        return program.profile(*([item] if isinstance(item, str) else item))
    pairs = zip(item, program.inputs.values(), strict=True)
    return program.profile(
        *(np.asarray(own)[None] if np.ndim(own) < kind.rank else own for own, kind in pairs)
    )


class _NothingToKeepError(Exception):
    pass


def _beside(path: Path) -> Path:
    names = (f"partial{f'-{number}' * (number > 1)}-{path.name}" for number in range(1, 10**6))
    return next(own for own in map(path.with_name, names) if not own.exists())


def score(
    program: Program,
    source: Source,
    sink: Sink,
    mapper: Mapper,
    on_result: Callable[[int], object],
    printed: TextIO,
) -> int:
    """The number of results. After a failure, those before it never replace an existing file."""
    run, kept = _Run(program, source, mapper, on_result), sink.path
    if sink.path is None:
        for record in run.records():
            printed.write(records.json_line(record).decode())
    else:
        with suppress(_NothingToKeepError), atomic_path(sink.path) as temporary:
            run.write(sink, temporary)
            if run.count and run.failure and sink.path.exists():
                kept = temporary.rename(_beside(sink.path))
            if not run.count or kept != sink.path:
                raise _NothingToKeepError
    if run.failure is None and run.count:
        return run.count
    if run.failure is None:
        raise FormatError(f"{source.name} is empty: it holds no records")
    cause = str(run.failure).replace(f"item {run.count + 1}", f"record {run.count + 1}", 1)
    where = f"; the results of the first {run.count} are in {kept}" if run.count and kept else ""
    if isinstance(run.failure, KeyboardInterrupt):
        print(f"Interrupted{where}", file=sys.stderr)
        raise run.failure
    raise FormatError(f"{source.name}: " * (source.name not in cause) + cause + where)
