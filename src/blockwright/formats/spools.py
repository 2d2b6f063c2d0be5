"""Tensors that wait on disk while their rows arrive, so that memory does not grow with them."""

import json
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import numpy as np

from blockwright.formats import columns

_CHUNK_BYTES = 1 << 20


class Chunked(NamedTuple):
    """A tensor that is read in parts along its first axis, as often as needed."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[], Iterable[np.ndarray]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Tensor = np.ndarray | Chunked


def chunks_of(tensor: Tensor) -> Iterable[np.ndarray]:
    """Each is contiguous."""
    return tensor.read() if isinstance(tensor, Chunked) else [np.require(tensor, requirements="C")]


def write_bytes(file: IO[bytes], tensor: Tensor) -> None:
    for chunk in chunks_of(tensor):
        file.write(chunk.reshape(-1).view(np.uint8).data)


def _from_rows(dtype: Any, shape: tuple[int, ...], rows: Callable[[], Iterator[Any]]) -> Chunked:
    count = max(_CHUNK_BYTES // (max(math.prod(shape[1:]) * np.dtype(dtype).itemsize, 64)), 1)

    def read() -> Iterator[np.ndarray]:
        stream = rows()
        while chunk := list(islice(stream, count)):
            yield np.array(chunk, dtype)

    return Chunked(np.dtype(dtype), shape, read)


class _Spool:
    def __init__(self, file: IO[bytes]) -> None:
        """`file` is new and private, which makes pickle safe."""
        self._file, self.count = file, 0

    def _append(self, row: Any) -> None:
        pickle.dump(row, self._file, pickle.HIGHEST_PROTOCOL)
        self.count += 1

    def rows(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self.count))


class ArraySpool(_Spool):
    """Arrays of one dtype and rank. Those of different shapes are padded with zeros."""

    def append(self, array: np.ndarray) -> None:
        if not self.count:
            self._dtype, self._shape, self.is_ragged = array.dtype, array.shape, False
        elif array.shape != self._shape:
            rank, self.is_ragged = max(array.ndim, len(self._shape)), True
            self._shape = tuple(
                map(max, _with_rank(array.shape, rank), _with_rank(self._shape, rank))
            )
        self._append((array.shape, array.tobytes()))

    def _pad(self, shape: tuple[int, ...], data: bytes) -> np.ndarray:
        array = np.frombuffer(data, self._dtype).reshape(_with_rank(shape, len(self._shape)))
        if array.shape == self._shape:
            return array
        return np.pad(
            array, [(0, n - size) for n, size in zip(self._shape, array.shape, strict=True)]
        )

    def stack(self) -> Chunked:
        shape = self.count, *self._shape
        return _from_rows(self._dtype, shape, lambda: (self._pad(*row) for row in self.rows()))

    def stack_shapes(self) -> Chunked:
        rank = len(self._shape)
        return _from_rows(
            np.int64,
            (self.count, rank),
            lambda: (_with_rank(shape, rank) for shape, _ in self.rows()),
        )


def _with_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + shape


class ColumnSpool(_Spool):
    """Any values that JSON has."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._types = set[type | None]()

    def append(self, value: Any) -> None:
        is_number = columns.is_int64(value) or type(value) in (float, bool)
        self._types.add(type(value) if is_number else None)
        self._append(value)

    def as_numbers(self) -> Chunked | None:
        """None unless all are of one type that a tensor holds exactly."""
        number, *others = self._types
        return None if others or number is None else _from_rows(number, (self.count,), self.rows)

    def as_strings(self) -> Chunked:
        longest = max(map(len, map(columns.as_text, self.rows())))
        dtype = f"U{max(longest, 1)}"
        return _from_rows(dtype, (self.count,), lambda: map(columns.as_text, self.rows()))

    def _spell(self) -> Iterator[str]:
        values = ((", " if i else "") + json.dumps(value) for i, value in enumerate(self.rows()))
        return chain("[", values, "]")

    def as_json_bytes(self) -> Chunked:
        return _from_text(self._spell)


def join_as_json_bytes(spools: Mapping[str, ColumnSpool]) -> Chunked:
    """An object with a list for each."""

    def spell() -> Iterator[str]:
        for number, (name, spool) in enumerate(spools.items()):
            yield f"{', ' if number else '{'}{json.dumps(name)}: "
            yield from spool._spell()
        yield "}"

    return _from_text(spell)


def _from_text(spell: Callable[[], Iterator[str]]) -> Chunked:
    """The text is ASCII."""

    def read() -> Iterator[np.ndarray]:
        pieces = spell()
        while text := "".join(islice(pieces, 4096)):
            yield np.frombuffer(text.encode(), np.uint8)

    return Chunked(np.dtype(np.uint8), (sum(map(len, spell())),), read)
