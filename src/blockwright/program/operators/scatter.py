"""Changing rows of a table: scatters, and assignment by index."""

from dataclasses import dataclass

import numpy as np

from blockwright.cpu.fused.scatter import COMBINERS, ScatterCall, ScatterRows
from blockwright.jit.call import Argument, Call
from blockwright.jit.streams import STEP
from blockwright.program.graph import NUMBERS, Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.operators.gather import describe_bad_index
from blockwright.program.sizes import may_match

_UFUNCS = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


@dataclass(frozen=True)
class Scatter(Operator):
    """The table, with each update put in its row, or combined with it. Later ones come last."""

    name = "scatter"
    combine: str | None = None
    """The name of an elementwise function."""
    wraps: bool = False
    """A negative index counts from the end."""

    def infer(self, table: Type, indices: Type, updates: Type) -> Type:
        require(self.combine in (None, *COMBINERS), f"it cannot combine by {self.combine!r:.40}")
        require(table.rank and table.dtype == updates.dtype in NUMBERS, "it takes numbers")
        require(indices.dtype == "int64", "the indices must be int64")
        wanted = indices.shape + table.shape[1:]
        require(may_match(updates.shape, wanted), "each index needs one row of updates")
        return table

    def reference(self, table: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        rows, result = len(table), table.copy()
        for index in indices[(indices >= rows) | (indices < -rows * self.wraps)][:1]:
            raise ValueError(describe_bad_index(index, rows))
        with np.errstate(all="ignore"):
            if ufunc := _UFUNCS.get(self.combine or ""):
                ufunc.at(result, indices, updates)
            else:
                result[indices] = updates
        return result

    def lower(
        self, lowering: Lowering, result: Type, table: Region, indices: Region, updates: Region
    ) -> Region:
        return self.update(lowering, lowering.writable(table), indices, updates)

    def update(self, lowering: Lowering, table: Region, indices: Region, updates: Region) -> Region:
        """In place. The table is contiguous."""
        if not indices.size:
            return table
        rows, sources = table.shape[0], map(lowering.contiguous, (indices, updates))
        arguments = ScatterCall[Argument](
            indices.size, rows, table.size // rows, STEP, table, *sources
        )
        kernel = ScatterRows(SCALARS[table.dtype], self.combine or "set", self.wraps)
        call, cost = Call(lowering.machine.load_kernel(kernel), arguments), 8 * updates.size
        lowering.add_step(
            call, [table], cost, explain=lambda index: describe_bad_index(index, rows)
        )
        return table
