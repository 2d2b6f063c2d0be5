"""Weights that are packed once, in a type of their own, and multiplied with fp32 inputs often.

A dense weight becomes a layout with every block present, so it runs on the sparse kernels.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from blockwright.cpu import tuned
from blockwright.cpu.common import checks
from blockwright.cpu.common.backend import ArrayBackend, contiguous_copy
from blockwright.cpu.common.dtypes import aligned_empty, dtype_of
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.dense.launch import DenseLaunch, Epilogue, View
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit import target
from blockwright.jit.scalars import Scalar, bf16, f16, f32, q8
from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import MAX_BLOCK

STORAGE_TYPES = f32, f16, bf16, q8

_ROWS_TO_STREAM = 48  # with few outputs and this many rows, the inputs are the larger operand
_ELEMENTS_AT_ONCE = 1 << 20  # while packing
_LAUNCHES_KEPT = 256


def dense_layout(outs: int, ins: int) -> Layout:
    width = next(n for n in range(MAX_BLOCK, 0, -1) if ins % n == 0)
    # Strips one tile wide are read in order. On Zen 3, twice that was 7% slower.
    strip = max(2 * target.current().lanes(f32), 16)
    return patterns.dense((outs, ins), (strip if outs > MAX_BLOCK else max(outs, 1), width))


def streams_inputs(layout: Layout, rows: int) -> bool:
    """Whether the dense kernel runs it. A single full strip is a plain [ins, outs] matrix."""
    (outs, ins), (height, width) = layout.shape, layout.block
    is_matrix = height == outs > 1 and layout.nnz * width == ins > 0
    return is_matrix and layout.density == 1 and rows >= _ROWS_TO_STREAM


def _narrowed(array: np.ndarray, dtype: np.dtype[Any], name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype, order="C")
    if (np.isinf(narrow) & np.isfinite(array)).any():
        largest = np.abs(array[np.isfinite(array)]).max()
        raise ValueError(f"a {name} of {largest:g} is too large for {dtype}")
    return narrow


class PackedWeight:
    """`blocks_of(first, end)` gives the blocks of those strips as [block, column, row]."""

    def __init__(
        self,
        layout: Layout,
        blocks_of: Callable[[int, int], np.ndarray],
        storage: Scalar,
        bias: np.ndarray | None,
        activation: str | None,
    ) -> None:
        checks.check_activation(activation)
        checks.check_bias(None if bias is None else bias.shape, layout.shape)
        (strips, _), (height, width) = layout.grid, layout.block
        self.layout, self.storage, self.activation = layout, storage, activation
        self.bias = None if bias is None else _narrowed(bias, np.dtype(np.float32), "bias")
        self.values = aligned_empty((layout.nnz, width, height), dtype_of(storage))
        self.scales = np.zeros((strips, height), np.float32) if storage is q8 else None
        self._launches: dict[object, Callable[[int, int], None]] = {}
        step = max(_ELEMENTS_AT_ONCE * strips // max(self.values.size, 1), 1)
        for first in range(0, strips, step):
            end = min(first + step, strips)
            self._store(first, end, blocks_of(first, end))

    def _store(self, first: int, end: int, given: np.ndarray) -> None:
        blocks = np.array(given, np.promote_types(given.dtype, np.float32), order="C")
        layout, (height, width) = self.layout, self.layout.block
        starts = layout.row_starts[first : end + 1]
        own = slice(starts[0], starts[-1])
        strips = np.repeat(np.arange(first, end), np.diff(starts))
        blocks[layout.block_cols[own, None] * width + np.arange(width) >= layout.shape[1]] = 0
        blocks.mT[strips[:, None] * height + np.arange(height) >= layout.shape[0]] = 0
        if self.scales is None:
            self.values[own] = _narrowed(blocks, self.values.dtype, "weight")
            return
        blocks = _narrowed(blocks, np.dtype(np.float32), "weight")
        if not np.isfinite(blocks).all():
            raise ValueError("the weight holds NaN or infinity, which int8 cannot store")
        np.maximum.at(self.scales, strips, np.abs(blocks).max(axis=1) / 127)
        scales = self.scales[strips][:, None]
        self.values[own] = np.rint(blocks / np.where(scales > 0, scales, 1)).clip(-127, 127)

    def stored_values(self) -> np.ndarray:
        """What the kernels multiply by, in fp32, as [block, row, column]."""
        values = self.values.astype(np.float32)
        if self.scales is not None:
            values *= self.scales[self.layout.block_rows][:, None]
        return values.mT

    @property
    def nbytes(self) -> int:
        layout = self.layout
        arrays = self.values, self.scales, self.bias, layout.row_starts, layout.block_cols
        return sum(array.nbytes for array in arrays if array is not None)

    def multiply(self, backend: ArrayBackend, x: Any) -> Any:
        if backend.common_type(x=x) is not f32:
            raise TypeError(f"x has dtype {x.dtype}, but a packed weight takes float32")
        checks.check_features("x", x.shape, self.layout.shape, 1)
        y = backend.empty((*x.shape[:-1], self.layout.shape[0]), x)
        if 0 in y.shape:
            return y
        if x.shape[-1] == 0:  # an empty array's strides say nothing of its rows
            x = x.reshape(math.prod(x.shape[:-1]), 0)
        view = backend.view(x)
        key = view, backend.machine(), os.getpid()
        run = self._launches.get(key)
        if run is None:
            rows = view.stacked() if view is not None and view.by_rows else None
            if rows is None:
                return self.multiply(backend, contiguous_copy(backend, x))
            if len(self._launches) >= _LAUNCHES_KEPT:
                self._launches.clear()
            run = self._launches[key] = self._prepare(rows, key[1])
        run(backend.address(x), backend.address(y))
        return y

    def _prepare(self, x: View, machine: Machine) -> Callable[[int, int], None]:
        layout, (outs, ins), rows = self.layout, self.layout.shape, x.shape[0]
        values, bias, scales = (
            0 if array is None else array.ctypes.data
            for array in (self.values, self.bias, self.scales)
        )
        if streams_inputs(layout, rows):
            choice = tuned.streamed_case(self.storage, rows, outs, ins, machine).choice()
            w, y = View(self.storage, (ins, outs), (outs, 1)), View(f32, (rows, outs), (outs, 1))
            dense = DenseLaunch(x, w, y, machine, choice, Epilogue(self.activation))
            return lambda x_at, y_at: dense.run(x_at, values, y_at, 1.0, 0.0, bias, scales)
        storage = None if self.storage is f32 else self.storage
        call = SparseCall(layout, f32, rows, x.strides[0], outs, storage=storage)
        sparse = tuned.forward(call, self.activation, machine)
        return lambda x_at, y_at: sparse.run(x_at, values, y_at, bias, 0, scales)

    def __getstate__(self) -> dict[str, Any]:
        # Launches hold addresses, and a Scalar is known by its identity.
        return self.__dict__ | {"_launches": {}, "storage": STORAGE_TYPES.index(self.storage)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, storage=STORAGE_TYPES[state["storage"]])
        self.values = aligned_empty(state["values"].shape, dtype_of(self.storage))
        self.values[...] = state["values"]
