"""Looking up rows of a table: embeddings, and every other kind of indexing."""

import math
from dataclasses import dataclass

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.dtypes import scalar_of
from blockwright.cpu.fused.gather import GatherCall, GatherRows
from blockwright.jit.call import Argument, Call
from blockwright.jit.streams import STEP
from blockwright.program.graph import INTEGERS, VALUE_TYPES, Type, Value, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.operators.weights import WeightOperands, WeightOperator
from blockwright.program.sizes import may_match
from blockwright.weights.base import WeightFormat
from blockwright.weights.blocks import STRIP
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

    def _table_format(self, dtype: str, scales: object) -> WeightFormat | None:
        is_plain = self.packed_rows is None and scales is None and dtype in VALUE_TYPES
        return None if is_plain else stored_format(dtype)

    def weight(self, table: Value, indices: Value, scales: Value | None) -> WeightOperands:
        table_format = self._table_format(table.dtype, scales)
        return WeightOperands(table, scales, table_format, self.packed_rows)

    def infer(self, table: Type, indices: Type, scales: Type | None) -> Type:
        require(table.rank and indices.dtype in INTEGERS, "it takes a table and integers")
        if (table_format := self._table_format(table.dtype, scales)) is None:
            return table.with_shape(indices.shape + table.shape[1:])
        if self.packed_rows is not None:
            width = table_format.verify(table, scales, self.packed_rows, None)
            return Type("float32", (*indices.shape, width))
        if scales is not None:
            wanted = table_format.scales_shape(table.shape) or ()
            require(wanted, f"a table in {table_format.name} takes no scales")
            require(scales.dtype == "float32", "the scales must be float32")
            require(may_match(scales.shape, wanted), "each row needs one scale")
        return Type("float32", indices.shape + table.shape[1:])

    def reference(
        self, table: np.ndarray, indices: np.ndarray, scales: np.ndarray | None
    ) -> np.ndarray:
        rows = len(table) if self.packed_rows is None else self.packed_rows
        for index in indices[(indices >= rows) | (indices < -rows * self.wraps)][:1]:
            raise ValueError(describe_bad_index(index, rows))
        at = np.where(indices < 0, indices + rows, indices).ravel()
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
        )
        kernel = GatherRows(stored, SCALARS[indices.dtype], self.wraps, strip)
        header = lowering.machine.load_kernel(kernel, ceil_div(indices.size, task_lookups), threads)
        call = Call(header, arguments)
        lowering.add_step(call, [out], cost, explain=lambda index: describe_bad_index(index, rows))
        return out
