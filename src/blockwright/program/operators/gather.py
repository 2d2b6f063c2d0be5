"""Looking up rows of a table: embeddings, and every other kind of indexing."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.dtypes import scalar_of
from blockwright.cpu.fused.gather import GatherCall, GatherRows
from blockwright.cpu.integer import rotation
from blockwright.jit.call import Argument, Call
from blockwright.jit.streams import STEP
from blockwright.layout import Layout
from blockwright.program.graph import INTEGERS, VALUE_TYPES, Type, Value, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.operators.weights import WeightOperands, WeightOperator, check_rotation
from blockwright.program.sizes import may_match
from blockwright.weights.base import WeightFormat
from blockwright.weights.blocks import STRIP
from blockwright.weights.int8_dot import WORD
from blockwright.weights.table import stored_format


def describe_bad_index(index: int, rows: int) -> str:
    return f"index {index} is out of range for {rows} rows"


@dataclass(frozen=True)
class Gather(WeightOperator):
    """A table in a weight format gives float32. Any other gives its own dtype."""

    name = "gather"
    wraps: bool = False
    """A negative index counts from the end."""
    packed_rows: int | None = None
    """If given, the table is a dense weight with this many outputs, shared with a `linear`."""
    layout: Layout | None = None
    """If given too, that layer is an `integer_linear`, and this is its dense layout."""
    rotation: int = 0
    """That layer's. It is undone, and so are its factors, if they are given as a fourth operand."""

    def _table_format(self, dtype: str, scales: object) -> WeightFormat | None:
        is_plain = self.packed_rows is None and scales is None and dtype in VALUE_TYPES
        return None if is_plain else stored_format(dtype, "int8" if self.layout else "float32")

    def weight(self, table: Value, indices: Value, scales: Value | None, *_: Any) -> WeightOperands:
        table_format = self._table_format(table.dtype, scales)
        return WeightOperands(table, scales, table_format, self.packed_rows, self.layout)

    def _check_layer(self, table: Type, factors: Type | None) -> None:
        if (layout := self.layout) is None:
            require(not self.rotation and factors is None, "only a table with a layout has those")
            return
        is_dense = (layout.density, layout.block[0], layout.shape[1] % layout.block[1]) == (
            1,
            STRIP,
            0,
        )
        require(is_dense and self.packed_rows and table.dtype == "int8", "it needs dense int8")
        require(factors in (None, Type("float32", layout.shape[1:])), "each column needs a factor")
        check_rotation(self.rotation, layout.shape[1])

    def infer(
        self, table: Type, indices: Type, scales: Type | None, factors: Type | None = None
    ) -> Type:
        require(table.rank and indices.dtype in INTEGERS, "it takes a table and integers")
        self._check_layer(table, factors)
        if (table_format := self._table_format(table.dtype, scales)) is None:
            return table.with_shape(indices.shape + table.shape[1:])
        if self.packed_rows is not None:
            width = table_format.verify(table, scales, self.packed_rows, self.layout)
            return Type("float32", (*indices.shape, width))
        if scales is not None:
            wanted = table_format.scales_shape(table.shape) or ()
            require(wanted, f"a table in {table_format.name} takes no scales")
            require(scales.dtype == "float32", "the scales must be float32")
            require(may_match(scales.shape, wanted), "each row needs one scale")
        return Type("float32", indices.shape + table.shape[1:])

    def reference(
        self, table: np.ndarray, indices: np.ndarray, scales: Any, factors: Any = None
    ) -> np.ndarray:
        rows = len(table) if self.packed_rows is None else self.packed_rows
        for index in indices[(indices >= rows) | (indices < -rows * self.wraps)][:1]:
            raise ValueError(describe_bad_index(index, rows))
        at = np.where(indices < 0, indices + rows, indices).ravel()
        if self.layout is not None:
            width = self.layout.shape[1]
            words = table.reshape(-1, width // WORD, STRIP, WORD)[at // STRIP, :, at % STRIP]
            levels = rotation.reference(words.reshape(-1, width).astype(np.float32), self.rotation)
            found = levels * scales[at, None] * (np.float32(1) if factors is None else factors)
            return np.reshape(found, (*indices.shape, width))
        picked = table[at] if self.packed_rows is None else table[at // STRIP, :, at % STRIP]
        if table_format := self._table_format(table.dtype.name, scales):
            picked = table_format.unpack_rows(picked, None if scales is None else scales[at])
        return np.reshape(picked, indices.shape + picked.shape[1:])

    def lower(
        self,
        lowering: Lowering,
        result: Type,
        table: Region,
        indices: Region,
        scales: Region | None,
        factors: Region | None = None,
    ) -> Region:
        rows, strip = (table.shape[0], 1) if self.packed_rows is None else (self.packed_rows, STRIP)
        out, width = lowering.empty(result), math.prod(result.dims[len(indices.shape) :])
        stored = SCALARS["uint8" if table.dtype == "bool" else table.dtype]
        if table_format := self._table_format(table.dtype, scales):
            stored = scalar_of(table_format)
        cost = indices.size * (width * (8 if strip == 1 else 64) + 100)
        threads = threads_for(cost, lowering.machine.threads)
        task_lookups = ceil_div(indices.size, threads)
        arguments = GatherCall[Argument](
            indices.size,
            task_lookups,
            rows,
            width,
            STEP,
            lowering.contiguous(table),
            scales and lowering.contiguous(scales),
            lowering.contiguous(indices),
            out,
            factors and lowering.contiguous(factors),
        )
        kernel = GatherRows(
            stored, SCALARS[indices.dtype], self.wraps, strip, bool(self.layout), self.rotation
        )
        header = lowering.machine.load_kernel(kernel, ceil_div(indices.size, task_lookups), threads)
        call = Call(header, arguments)
        lowering.add_step(call, [out], cost, explain=lambda index: describe_bad_index(index, rows))
        return out
