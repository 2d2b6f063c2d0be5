"""A sparse product made ready to run: its kernel chosen and loaded, and its work cut up.

Nothing here checks an operand. The caller vouches that each address holds what the shapes, strides
and type that it described need, and that the result overlaps none of the others.
"""

import struct
from typing import NamedTuple, Protocol

import numpy as np

from blockwright.cpu.common import blocking
from blockwright.cpu.common.blocking import Blocking, ProductSizes
from blockwright.cpu.common.launch import Machine, lay_out_scratch, pack_call
from blockwright.cpu.sparse import schedule, tiles
from blockwright.cpu.sparse.arguments import Areas, Extents, Plan, SparseOperands, SparseSpec
from blockwright.cpu.sparse.forward import Forward
from blockwright.cpu.sparse.input_grad import InputGrad
from blockwright.cpu.sparse.matvec import Matvec
from blockwright.cpu.sparse.narrow_forward import NarrowForward
from blockwright.cpu.sparse.sampled import Sampled
from blockwright.jit import kernel, scratch
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target
from blockwright.layout import Layout
from blockwright.tuning.choice import RULE, Choice

_pack_operands = struct.Struct(f"{len(SparseOperands._fields)}Q").pack


class SparseKernel(kernel.Kernel, Protocol):
    @property
    def blocks(self) -> SparseSpec: ...
    def scratch(self, most: Extents) -> Areas[int]: ...


class SparseCall(NamedTuple):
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
    def blocks(self) -> SparseSpec:
        (outs, ins), (rows, cols) = self.layout.shape, self.layout.block
        row_major = self.row_major and rows > 1 and cols > 1
        return SparseSpec(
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

    def problem(self, threads: int) -> ProductSizes:
        (outs, ins), (rows, cols) = self.layout.shape, self.layout.block
        weights = self.layout.nnz * rows * cols
        return ProductSizes(self.rows, ins, outs, weights, self.dtype.widened.size, threads)


class SparseLaunch:
    """One product at one size, which can be run again and again, from any Python thread."""

    def __init__(
        self,
        code: SparseKernel,
        call: SparseCall,
        cuts: Blocking,
        machine: Machine,
        *,
        by_columns: bool,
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
    target: Target, blocks: SparseSpec, activation: str | None, rows: int, choice: Choice = RULE
) -> Matvec | NarrowForward | Forward:
    real, block = blocks.real, (blocks.rows, blocks.cols)
    narrow = tiles.is_narrow(target, real, block)
    if rows <= (3 if narrow else 1):
        return Matvec(blocks, activation, tiles.matvec_tile(target, real, block, choice))
    if narrow:
        return NarrowForward(blocks, activation, tiles.narrow_forward_tile(target, real, choice))
    return Forward(blocks, activation, tiles.forward_tile(target, real, block, rows, choice))


def forward(
    call: SparseCall, activation: str | None, machine: Machine, choice: Choice = RULE
) -> SparseLaunch:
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
    return SparseLaunch(code, call, cuts, machine, by_columns=False)


def input_grad(call: SparseCall, machine: Machine, choice: Choice = RULE) -> SparseLaunch:
    """inputs = outputs @ W"""
    tile = tiles.input_grad_tile(machine.target, call.dtype.widened, call.rows, choice)
    cuts = blocking.panels_and_spans(
        call.problem(machine.threads), tile.height, split_rows=True, by_columns=True, choice=choice
    )
    return SparseLaunch(InputGrad(call.blocks, tile), call, cuts, machine, by_columns=True)


def sampled(
    call: SparseCall,
    machine: Machine,
    choice: Choice = RULE,
    *,
    inputs_transposed: bool,
    outputs_transposed: bool,
) -> SparseLaunch:
    """values = the present blocks of outputs.T @ inputs, for at least one row."""
    tile = tiles.sampled_tile(machine.target, call.dtype.widened, call.layout.block, choice)
    code = Sampled(call.blocks, tile, inputs_transposed, outputs_transposed)
    problem = call.problem(machine.threads)
    # Each task copies its own share of the longer side, and all of the shorter.
    by_columns = (problem.ins > problem.outs) != (choice.packing == "other")
    cuts = blocking.panels_and_spans(
        problem, tile.height, split_rows=False, by_columns=by_columns, choice=choice
    )
    return SparseLaunch(code, call, cuts, machine, by_columns=by_columns)
