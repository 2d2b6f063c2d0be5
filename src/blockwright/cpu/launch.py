"""A sparse product made ready to run: its kernel chosen and loaded, and its work cut up.

Nothing here checks an operand. The caller vouches that each address holds what the shapes, strides
and type that it described need, and that the result overlaps none of the others.
"""

import struct
from collections.abc import Sequence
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
from blockwright.tuning.choice import RULE, Choice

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
    storage: Scalar | None = None
    residual: bool = False

    @property
    def blocks(self) -> Blocks:
        (outs, ins), (rows, cols) = self.layout.shape, self.layout.block
        row_major = self.row_major and rows > 1 and cols > 1
        return Blocks(
            self.dtype,
            rows,
            cols,
            self.gated,
            row_major,
            outs % rows > 0,
            ins % cols > 0,
            self.storage,
            self.residual,
        )

    def problem(self, threads: int) -> Problem:
        (outs, ins), (rows, cols) = self.layout.shape, self.layout.block
        weights = self.layout.nnz * rows * cols
        return Problem(self.rows, ins, outs, weights, self.dtype.widened.size, threads)


def lay_out_scratch(sizes: Sequence[int], real: Scalar, threads: int) -> tuple[list[int], int, int]:
    """The areas' offsets, the distance between threads' scratch, and the total, all in bytes."""
    areas = (round_up(size * real.size, _AREA_ALIGNMENT) for size in sizes)
    *offsets, own = accumulate(areas, initial=_AREA_ALIGNMENT)
    return offsets, own + _SCRATCH_GAP, (own + _SCRATCH_GAP) * (threads - 1) + own


def pack_call(
    code: kernel.Kernel, machine: Machine, tasks: int, threads: int, fields: Sequence[int]
) -> bytes:
    """The part of a call that never changes."""
    entry, pool = kernel.load(code, machine.target), machine.pool.reserve(threads)
    header = Header(entry, tasks, threads, pool)
    return struct.pack(f"{len(header) + len(fields)}q", *header, *fields)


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
        offsets, stride, self.scratch_bytes = lay_out_scratch(sizes, code.blocks.real, threads)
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
        self.fixed = pack_call(code, machine, len(tasks), threads, (*plan, *offsets))
        self._run = machine.pool.run
        self.kernel, self.cuts, self.by_columns = code, cuts, by_columns

    def run(
        self, inputs: int, values: int, outputs: int, bias: int = 0, gate: int = 0, scales: int = 0
    ) -> None:
        room = scratch.borrow(self.scratch_bytes)
        operands = _pack_operands(room.address, inputs, values, outputs, bias, gate, scales, 0)
        self._run(self.fixed + operands)


def forward_kernel(
    target: Target, blocks: Blocks, activation: str | None, rows: int, choice: Choice = RULE
) -> Matvec | NarrowForward | Forward:
    real, block = blocks.real, (blocks.rows, blocks.cols)
    narrow = tiles.is_narrow(target, real, block)
    if rows <= (3 if narrow else 1):
        return Matvec(blocks, activation, tiles.matvec_tile(target, real, block, choice))
    if narrow:
        return NarrowForward(blocks, activation, tiles.narrow_forward_tile(target, real, choice))
    return Forward(blocks, activation, tiles.forward_tile(target, real, block, rows, choice))


def forward(call: Call, activation: str | None, machine: Machine, choice: Choice = RULE) -> Launch:
    """outputs = activation(inputs @ W.T + bias)"""
    code = forward_kernel(machine.target, call.blocks, activation, call.rows, choice)
    problem = call.problem(machine.threads)
    if isinstance(code, Matvec):
        cuts = blocking.one_row_at_a_time(problem, choice)
    else:
        most = blocking.most_forward_rows(machine.target, problem, call.layout.block[0])
        cuts = blocking.panels_and_spans(
            problem,
            code.tile.height,
            split_rows=True,
            by_columns=False,
            choice=choice,
            most_rows=most,
        )
    return Launch(code, call, cuts, machine, by_columns=False)


def input_grad(call: Call, machine: Machine, choice: Choice = RULE) -> Launch:
    """inputs = outputs @ W"""
    tile = tiles.input_grad_tile(machine.target, call.dtype.widened, call.rows, choice)
    cuts = blocking.panels_and_spans(
        call.problem(machine.threads), tile.height, split_rows=True, by_columns=True, choice=choice
    )
    return Launch(InputGrad(call.blocks, tile), call, cuts, machine, by_columns=True)


def sampled(
    call: Call,
    machine: Machine,
    choice: Choice = RULE,
    *,
    inputs_transposed: bool,
    outputs_transposed: bool,
) -> Launch:
    """values = the present blocks of outputs.T @ inputs, for at least one row."""
    tile = tiles.sampled_tile(machine.target, call.dtype.widened, call.layout.block, choice)
    code = Sampled(call.blocks, tile, inputs_transposed, outputs_transposed)
    problem = call.problem(machine.threads)
    # Each task copies its own share of the longer side, and all of the shorter.
    by_columns = (problem.ins > problem.outs) != (choice.packing == "other")
    cuts = blocking.panels_and_spans(
        problem, tile.height, split_rows=False, by_columns=by_columns, choice=choice
    )
    return Launch(code, call, cuts, machine, by_columns=by_columns)
