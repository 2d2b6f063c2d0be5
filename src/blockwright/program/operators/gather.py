"""Looking up rows of a table: embeddings, and every other kind of indexing."""

import math
from dataclasses import dataclass

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.conv.dense import STRIP
from blockwright.cpu.fused.gather import GatherCall, GatherRows
from blockwright.jit.scalars import q8
from blockwright.program.graph import INTEGERS, VALUE_TYPES, Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.lower.steps import Own, Word
from blockwright.program.operators import weights
from blockwright.program.sizes import may_match


def _outside(index: int, rows: int) -> str:
    return f"index {index} is out of range for {rows} rows"


@dataclass(frozen=True)
class Gather(Operator):
    """A table with `scales` is int8. That and a 16-bit one give float32."""

    name = "gather"
    wraps: bool = False
    """A negative index counts from the end."""
    packed_rows: int | None = None
    """If given, the table is a dense weight with this many outputs, shared with a `linear`."""

    def infer(self, table: Type, indices: Type, scales: Type | None) -> Type:
        require(table.rank and indices.dtype in INTEGERS, "it takes a table and integers")
        if self.packed_rows is not None:
            weights.check_dense(table, self.packed_rows, scales)
            return Type("float32", (*indices.shape, table.shape[1]))
        if scales is not None:
            require((table.dtype, scales.dtype) == ("int8", "float32"), "only int8 takes scales")
            require(may_match(scales.shape, table.shape[:1]), "each row needs one scale")
        is_plain = scales is None and table.dtype in VALUE_TYPES
        return Type(table.dtype if is_plain else "float32", indices.shape + table.shape[1:])

    def reference(
        self, table: np.ndarray, indices: np.ndarray, scales: np.ndarray | None
    ) -> np.ndarray:
        rows = len(table) if self.packed_rows is None else self.packed_rows
        for index in indices[(indices >= rows) | (indices < -rows * self.wraps)][:1]:
            raise ValueError(_outside(index, rows))
        at = np.where(indices < 0, indices + rows, indices)
        found = np.asarray(
            table[at] if self.packed_rows is None else table[at // STRIP, :, at % STRIP]
        )
        if scales is not None:
            return np.asarray(found * scales[at].reshape(at.shape + (1,) * (found.ndim - at.ndim)))
        return found if found.dtype.name in VALUE_TYPES else found.astype(np.float32)

    def lower(
        self, plan: Lowering, result: Type, table: Region, indices: Region, scales: Region | None
    ) -> Region:
        rows, strip = (table.shape[0], 1) if self.packed_rows is None else (self.packed_rows, STRIP)
        to, width = plan.empty(result), math.prod(result.dims[len(indices.shape) :])
        stored = q8 if scales else SCALARS["uint8" if table.dtype == "bool" else table.dtype]
        cost = indices.size * (width * (8 if strip == 1 else 64) + 100)
        threads = threads_for(cost, plan.machine.threads)
        share = ceil_div(indices.size, threads)
        call = GatherCall[Word | None](
            indices.size,
            share,
            rows,
            width,
            Own.STEP,
            plan.contiguous(table),
            scales and plan.contiguous(scales),
            plan.contiguous(indices),
            to,
        )
        code = GatherRows(stored, SCALARS[indices.dtype], self.wraps, strip)
        header = plan.header(code, ceil_div(indices.size, share), threads)
        plan.call(header, call, [to], cost, explain=lambda index: _outside(index, rows))
        return to
