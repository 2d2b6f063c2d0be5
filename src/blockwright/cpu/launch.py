"""A sparse product made ready to run: its kernel chosen and loaded, and its work cut up.

Nothing here checks an operand. The caller vouches that each address holds what the shapes, strides
and type that it described need, and that the result overlaps none of the others.
"""

import struct
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from blockwright.cpu import schedule
from blockwright.cpu.forward import Forward
from blockwright.cpu.input_grad import InputGrad
from blockwright.cpu.job import Areas, Blocks, Extents, Operands, Plan
from blockwright.cpu.matvec import Matvec
from blockwright.cpu.narrow_forward import NarrowForward
from blockwright.cpu.sampled import Sampled
from blockwright.jit import kernel, scratch
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target
from blockwright.jit.team import Header, Pool
from blockwright.layout import Layout
from blockwright.layout.geometry import round_up
from blockwright.tuning import blocking, tiles
from blockwright.tuning.blocking import Blocking, Problem

_pack_operands = struct.Struct(f"{len(Operands._fields)}Q").pack
_AREA_ALIGNMENT = 256
# A core's stride prefetcher runs several tiles past the end of a panel. Without this gap it stole
# the next thread's lines, and the input gradient ran at half speed on Zen 3.
_SCRATCH_GAP = 2 << 20

LARGE_RESULT = 32 << 20
"""From this size on, malloc maps fresh memory each time, and every page of it faults."""


class SparseKernel(kernel.Kernel, Protocol):
    @property
    def blocks(self) -> Blocks: ...
    def scratch(self, most: Extents) -> Areas[int]: ...


class Machine(NamedTuple):
    target: Target
    pool: Pool
    threads: int


class Call(NamedTuple):
    """The operands of a product, apart from their addresses. Strides count elements."""

    layout: Layout
    dtype: Scalar
    rows: int
    inputs_stride: int
    outputs_stride: int
    gated: bool = False
    row_major: bool = False

    @property
    def blocks(self) -> Blocks:
        (outs, ins), (rows, cols) = self.layout.shape, self.layout.block
        row_major = self.row_major and rows > 1 and cols > 1
        return Blocks(
            self.dtype, rows, cols, self.gated, row_major, outs % rows > 0, ins % cols > 0
        )

    def problem(self, threads: int) -> Problem:
        (outs, ins), (rows, cols) = self.layout.shape, self.layout.block
        weights = self.layout.nnz * rows * cols
        return Problem(self.rows, ins, outs, weights, self.dtype.widened.size, threads)


class Launch:
    """One product at one size, which can be run again and again, from any Python thread."""

    def __init__(
        self, code: SparseKernel, call: Call, cuts: Blocking, machine: Machine, *, by_columns: bool
    ) -> None:
        layout = call.layout
        parts = schedule.cut(layout, cuts, by_columns=by_columns)
        tasks = np.array(schedule.tasks(parts, cuts), np.int64)
        threads = max(min(cuts.threads, len(tasks)), 1)
        sizes = code.scratch(schedule.extents(layout, parts, cuts))
        element = code.blocks.real.size
        *offsets, total = accumulate(
            (round_up(n * element, _AREA_ALIGNMENT) for n in sizes), initial=_AREA_ALIGNMENT
        )
        stride = total + _SCRATCH_GAP
        # The plan holds the addresses of these, so they must live as long as it does.
        self._tables = layout.block_cols, parts.span_edges, parts.bounds, tasks
        plan = Plan(
            layout.shape[1],
            layout.shape[0],
            layout.grid[0],
            cuts.panel_rows,
            call.inputs_stride,
            call.outputs_stride,
            stride,
            *(table.ctypes.data for table in self._tables),
        )
        entry = kernel.load(code, machine.target)
        fields = *Header(entry, len(tasks), threads, machine.pool.reserve(threads)), *plan, *offsets
        self._fixed = struct.pack(f"{len(fields)}q", *fields)
        self._run = machine.pool.run
        self.kernel, self.scratch_bytes = code, stride * (threads - 1) + total

    def run(self, inputs: int, values: int, outputs: int, bias: int = 0, gate: int = 0) -> None:
        room = scratch.borrow(self.scratch_bytes)
        self._run(self._fixed + _pack_operands(room.address, inputs, values, outputs, bias, gate))


def forward_kernel(
    target: Target, blocks: Blocks, activation: str | None, rows: int
) -> Matvec | NarrowForward | Forward:
    real, block = blocks.real, (blocks.rows, blocks.cols)
    narrow = tiles.is_narrow(target, real, block)
    if rows <= (3 if narrow else 1):
        return Matvec(blocks, activation, tiles.matvec_tile(target, real, block))
    if narrow:
        return NarrowForward(blocks, activation, tiles.narrow_forward_tile(target, real))
    return Forward(blocks, activation, tiles.forward_tile(target, real, block, rows))


def forward(call: Call, activation: str | None, machine: Machine) -> Launch:
    """outputs = activation(inputs @ W.T + bias)"""
    code = forward_kernel(machine.target, call.blocks, activation, call.rows)
    problem = call.problem(machine.threads)
    if isinstance(code, Matvec):
        cuts = blocking.one_row_at_a_time(problem)
    else:
        cuts = blocking.panels_and_spans(
            problem, code.tile.height, split_rows=True, by_columns=False
        )
    return Launch(code, call, cuts, machine, by_columns=False)


def input_grad(call: Call, machine: Machine) -> Launch:
    """inputs = outputs @ W"""
    tile = tiles.input_grad_tile(machine.target, call.dtype.widened, call.rows)
    cuts = blocking.panels_and_spans(
        call.problem(machine.threads), tile.height, split_rows=True, by_columns=True
    )
    return Launch(InputGrad(call.blocks, tile), call, cuts, machine, by_columns=True)


def sampled(
    call: Call, machine: Machine, *, inputs_transposed: bool, outputs_transposed: bool
) -> Launch:
    """values = the present blocks of outputs.T @ inputs, for at least one row."""
    tile = tiles.sampled_tile(machine.target, call.dtype.widened, call.layout.block)
    code = Sampled(call.blocks, tile, inputs_transposed, outputs_transposed)
    problem = call.problem(machine.threads)
    # Each task copies its own share of the longer side, and all of the shorter.
    by_columns = problem.ins > problem.outs
    cuts = blocking.panels_and_spans(problem, tile.height, split_rows=False, by_columns=by_columns)
    return Launch(code, call, cuts, machine, by_columns=by_columns)
