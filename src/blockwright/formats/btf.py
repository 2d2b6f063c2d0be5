"""TFRT's binary tensor format: unnamed tensors, dense or as coordinates (COO)."""

import math
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats.spools import Tensor, chunks_of

LARGEST_COO = 1 << 31
"""In bytes, once it is dense."""

_DTYPES = [np.dtype(f"<{code}") for code in "i1 i2 i4 i8 f4 f8 u1 u2 u4 u8".split()]  # noqa: SIM905
_DENSE, _COO, _COO_AS_DOCUMENTED = range(3)
_MOST_AXES = 32


class _ByteReader:
    def __init__(self, data: bytes, at: int) -> None:
        self._data, self.at = data, at

    def read_array(self, dtype: Any, shape: Sequence[int]) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self.at + size > len(self._data):
            raise FormatError("it reaches past the end of the file")
        if math.prod(filter(None, shape)) > 1 << 56:
            raise FormatError(f"its shape, {list(shape)}, is too large")
        self.at += size
        return np.frombuffer(self._data, dtype, math.prod(shape), self.at - size).reshape(shape)

    def read_counts(self, count: int) -> list[int]:
        return self.read_array("<u8", [count]).tolist()  # type: ignore[no-any-return]


def _read_coo(reader: _ByteReader, dtype: np.dtype[Any], shape: list[int]) -> np.ndarray:
    count, rank = reader.read_counts(2)
    indices = reader.read_array("<i8", [count, rank])
    values = reader.read_array(dtype, reader.read_counts(1))
    if rank != len(shape) or len(values) != count:
        raise FormatError("its indices and values do not match its shape")
    if ((indices < 0) | (indices >= shape)).any():
        raise FormatError(f"an index is outside its shape, {shape}")
    flat_indices = indices @ np.array(
        [math.prod(shape[axis + 1 :]) for axis in range(rank)], np.int64
    )
    if len(np.unique(flat_indices)) < count:
        raise FormatError("an index comes twice")
    dense = np.zeros(math.prod(shape), dtype)
    dense[flat_indices] = values
    return dense.reshape(shape)


def decode(data: bytes) -> list[np.ndarray]:
    """COO tensors come out dense."""
    try:
        header = _ByteReader(data, 0)
        offsets = header.read_counts(*header.read_counts(1))
    except FormatError:
        raise FormatError(
            "it is not BTF, or is truncated: its table of tensors is cut short"
        ) from None
    tensors, bytes_left = [], LARGEST_COO
    for number, offset in enumerate(offsets, 1):
        try:
            reader = _ByteReader(data, offset)
            (rank,) = reader.read_counts(1)
            dtype, layout, *spare = reader.read_array("u1", [8]).tolist()
            if offset < header.at or rank > _MOST_AXES or any(spare):
                raise FormatError("its header is damaged")
            if dtype >= len(_DTYPES) or layout > _COO_AS_DOCUMENTED:
                raise FormatError(f"it has the unknown dtype {dtype} or layout {layout}")
            shape = reader.read_counts(rank)
            if layout == _DENSE:
                tensors.append(reader.read_array(_DTYPES[dtype], shape))
                continue
            bytes_left -= math.prod(filter(None, shape)) * _DTYPES[dtype].itemsize
            if bytes_left < 0:
                raise FormatError(f"COO tensors may fill at most {LARGEST_COO:,} bytes")
            tensors.append(_read_coo(reader, _DTYPES[dtype], shape))
        except FormatError as error:
            raise FormatError(f"tensor {number}: {error}") from None
    return tensors


def _plan_tensor(tensor: Tensor, as_coo: bool) -> tuple[int, Iterator[bytes]]:
    """Its record's size, and then its bytes."""
    dtype = np.dtype(np.uint8) if tensor.dtype == bool else tensor.dtype
    if dtype not in _DTYPES:
        raise ValueError(f"BTF cannot hold {dtype}")
    rank, codes = len(tensor.shape), (_DTYPES.index(dtype), _COO if as_coo else _DENSE)
    header = struct.pack(f"<Q2B6x{rank}Q", rank, *codes, *tensor.shape)
    count = sum(map(np.count_nonzero, chunks_of(tensor))) if as_coo else math.prod(tensor.shape)
    size = len(header) + int(count) * dtype.itemsize + (24 + 8 * rank * int(count)) * as_coo

    def spell() -> Iterator[bytes]:
        yield header
        if as_coo:
            yield struct.pack("<2Q", count, rank)
            first_row = 0
            for chunk in chunks_of(tensor):
                indices = np.argwhere(chunk).astype("<i8")
                indices[:, :1] += first_row
                first_row += len(np.atleast_1d(chunk))
                yield indices.tobytes()
            yield struct.pack("<Q", count)
        yield from (
            (chunk[chunk != 0] if as_coo else chunk).tobytes() for chunk in chunks_of(tensor)
        )
        yield bytes(-size % 8)

    return size + -size % 8, spell()


def encode_in_parts(tensors: Sequence[Tensor], *, as_coo: bool = False) -> Iterator[bytes]:
    """Booleans become uint8."""
    records = [_plan_tensor(tensor, as_coo) for tensor in tensors]
    *offsets, _ = accumulate((size for size, _ in records), initial=8 + 8 * len(records))
    yield struct.pack(f"<{1 + len(offsets)}Q", len(offsets), *offsets)
    for _, parts in records:
        yield from parts
