"""The integer product made ready to run. As with `cpu.launch`, the caller vouches for operands."""

import numpy as np

from blockwright.cpu.common.launch import Machine
from blockwright.cpu.integer import tiles
from blockwright.cpu.integer.product import WORD, IntegerForward
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.layout import Layout


def weight_sums(values: np.ndarray, layout: Layout) -> np.ndarray:
    """Each output's, for whole strips. An input's zero point is taken out with them."""
    by_block = (
        values.reshape(*values.shape[:2], layout.block[0], WORD).sum(1, np.int32).sum(2, np.int32)
    )
    running = np.zeros((layout.nnz + 1, layout.block[0]), np.int32)
    np.cumsum(by_block, 0, out=running[1:])
    return np.diff(running[layout.row_starts], axis=0)


def forward(call: SparseCall, activation: str | None, machine: Machine) -> tuple[SparseLaunch, int]:
    """With the last of its arguments."""
    layout, problem = call.layout, call.problem(machine.threads)
    tile = tiles.tile(machine.target, layout.block[0], call.rows)
    code, cuts = (
        IntegerForward(call.blocks, activation, tile),
        tiles.blocking(problem, tile.height),
    )
    return SparseLaunch(code, call, cuts, machine, by_columns=False), tiles.strips_in_cache(
        problem, layout.grid[0]
    )
