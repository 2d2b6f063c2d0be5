"""Sorting along the last axis, and top-k."""

from dataclasses import dataclass

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.fused.sort import SortCall, SortRows
from blockwright.jit.call import Argument, Call
from blockwright.program.graph import NUMBERS, Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.sizes import Size, may_be_ascending


@dataclass(frozen=True)
class Sort(Operator):
    """The first `count` of each row, and their indices. It is stable, and NaN is the greatest."""

    name = "sort"
    count: Size
    descending: bool = False

    def infer(self, x: Type) -> tuple[Type, Type]:
        require(x.rank and x.dtype in NUMBERS, "it takes a row of numbers")
        require(may_be_ascending(0, self.count, x.shape[-1]), f"a row has no {self.count} elements")
        shape = *x.shape[:-1], self.count
        return x.with_shape(shape), Type("int64", shape)

    def reference(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        order = order[..., : self.count].astype(np.int64)
        return np.take_along_axis(x, order, -1), order

    def lower(self, lowering: Lowering, result: tuple[Type, Type], x: Region) -> tuple[Region, ...]:
        values, indices = outputs = tuple(map(lowering.empty, result))
        cols, kept = x.shape[-1], values.shape[-1]
        rows, cost = x.size // cols, 8 * x.size + 400 * values.size * kept.bit_length()
        task_rows = ceil_div(rows, threads := threads_for(cost, lowering.machine.threads))
        tasks = ceil_div(rows, task_rows)
        keys = lowering.empty(Type("int64", (tasks, kept)))
        arguments = SortCall[Argument](
            rows, task_rows, cols, kept, lowering.contiguous(x), keys, values, indices
        )
        kernel = SortRows(SCALARS[x.dtype], self.descending)
        call = Call(lowering.machine.load_kernel(kernel, tasks, threads), arguments)
        lowering.add_step(call, [*outputs, keys], cost)
        return outputs
