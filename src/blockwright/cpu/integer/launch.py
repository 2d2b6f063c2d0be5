"""The integer product made ready to run. The caller vouches for every operand."""

from dataclasses import replace

import numpy as np

from blockwright.cpu.common.launch import Machine
from blockwright.cpu.conv.windows import WindowGeometry
from blockwright.cpu.integer import tiles
from blockwright.cpu.integer.product import IntegerArguments, IntegerForward
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.jit.call import Argument, Call
from blockwright.layout import Layout
from blockwright.weights.int8_dot import WORD


def weight_sums(values: np.ndarray, layout: Layout) -> np.ndarray:
    """The sum of each output's weights, for whole strips. They cancel an input's zero point."""
    by_block = (
        values.reshape(*values.shape[:2], layout.block[0], WORD).sum(1, np.int32).sum(2, np.int32)
    )
    running = np.zeros((layout.nnz + 1, layout.block[0]), np.int32)
    np.cumsum(by_block, 0, out=running[1:])
    return np.diff(running[layout.row_starts], axis=0)


def forward(
    call: SparseCall,
    activation: str | None,
    machine: Machine,
    sums: Argument,
    factors: Argument = None,
    windows: WindowGeometry[int] | None = None,
) -> Call:
    """A call whose `SparseOperands` are still to be bound. `sums` are the `weight_sums`.

    `factors` has a float32 for each input, by which it is multiplied before it is quantised.
    With `windows`, the rows are those of a convolution.
    """
    layout, problem = call.layout, call.problem(machine.threads)
    tile = tiles.tile(machine.target, layout.block[0], call.rows)
    kernel = IntegerForward(call.spec, activation, tile, factors is not None, windows is not None)
    blocking = tiles.choose_blocking(problem, tile.height)
    sparse = SparseLaunch(kernel, call, blocking, machine, by_columns=False).call
    strips_together = tiles.strips_in_cache(problem, layout.grid[0])
    extras = IntegerArguments[Argument](sums, strips_together, factors)
    return replace(sparse, arguments=[*sparse.arguments, *extras, *(windows or ())])
