"""Weights that are packed once, in a weight format, and multiplied with fp32 inputs often.

A dense weight becomes a layout with every block present, so it runs on the sparse kernels.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from blockwright.core.dtypes import cast_without_overflow, numpy_type
from blockwright.cpu import tuned
from blockwright.cpu.common import checks
from blockwright.cpu.common.backend import ArrayBackend, contiguous_copy
from blockwright.cpu.common.dtypes import aligned_empty, narrow_scalar_of, scalar_of
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.view import View
from blockwright.cpu.dense.launch import DenseLaunch, Epilogue
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit import target
from blockwright.jit.scalars import f32
from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import MAX_BLOCK
from blockwright.weights.base import WeightFormat
from blockwright.weights.blocks import widest_block
from blockwright.weights.table import parse_storage

_ROWS_TO_STREAM = 48  # with few outputs and this many rows, the inputs are the larger operand
_LAUNCHES_KEPT = 256
# Pickles of the first release hold an index into this, in place of the format's name.
_RELEASE_1_STORAGES = "float32", "float16", "bfloat16", "int8"


def dense_layout(outs: int, ins: int) -> Layout:
    # Strips one tile wide are read in order. On Zen 3, twice that was 7% slower.
    strip = max(2 * target.current().lanes(f32), 16)
    height = strip if outs > MAX_BLOCK else max(outs, 1)
    return patterns.dense((outs, ins), (height, widest_block(ins)))


def streams_inputs(layout: Layout, rows: int) -> bool:
    """Whether the dense kernel runs it. A single full strip is a plain [ins, outs] matrix."""
    (outs, ins), (height, width) = layout.shape, layout.block
    is_matrix = height == outs > 1 and layout.nnz * width == ins > 0
    return is_matrix and layout.density == 1 and rows >= _ROWS_TO_STREAM


class PackedWeight:
    """What a `PackedLinear` holds. See `WeightFormat.pack` for `read_strips`."""

    def __init__(
        self,
        layout: Layout,
        read_strips: Callable[[int, int], np.ndarray],
        storage: WeightFormat,
        bias: np.ndarray | None,
        activation: str | None,
    ) -> None:
        checks.check_activation(activation)
        checks.check_bias(None if bias is None else bias.shape, layout.shape)
        self.layout, self.storage, self.activation = layout, storage, activation
        self.bias = None if bias is None else cast_without_overflow(bias, "float32", "bias")
        self.values, self.scales = storage.pack(layout, read_strips, aligned_empty)
        self._launches: dict[object, Callable[[int, int], None]] = {}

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
            rows = view.as_one_matrix() if view is not None and view.by_rows else None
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
            stored = scalar_of(self.storage)
            choice = tuned.streamed_case(stored, rows, outs, ins, machine).choice()
            w, y = View(stored, (ins, outs), (outs, 1)), View(f32, (rows, outs), (outs, 1))
            dense = DenseLaunch(x, w, y, machine, choice, Epilogue(self.activation))
            return lambda x_at, y_at: dense.run(x_at, values, y_at, 1.0, 0.0, bias, scales)
        storage = narrow_scalar_of(self.storage)
        call = SparseCall(layout, f32, rows, x.strides[0], outs, storage=storage)
        sparse = tuned.forward(call, self.activation, machine)
        return lambda x_at, y_at: sparse.run(x_at, values, y_at, bias, 0, scales)

    def __getstate__(self) -> dict[str, Any]:
        # Launches hold addresses.
        return self.__dict__ | {"_launches": {}, "storage": self.storage.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        storage = state["storage"]
        name = _RELEASE_1_STORAGES[storage] if isinstance(storage, int) else storage
        self.__dict__.update(state, storage=parse_storage(name))
        self.values = aligned_empty(state["values"].shape, numpy_type(self.storage.dtype))
        self.values[...] = state["values"]
