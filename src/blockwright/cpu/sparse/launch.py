"""A sparse product made ready to run: its kernel chosen and loaded, and its work cut up.

Nothing here checks an operand. The caller vouches that each address holds what the shapes, strides
and type that it described need, and that the result overlaps none of the others.
"""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.common import blocking as rules
from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.common.blocking import Blocking, ProductSizes
from blockwright.cpu.common.launch import Machine, lay_out_scratch
from blockwright.cpu.common.tiles import is_narrow
from blockwright.cpu.conv.windows import WindowGeometry
from blockwright.cpu.sparse import dots, schedule, tiles
from blockwright.cpu.sparse.arguments import (
    Extents,
    SparseAreas,
    SparseOperands,
    SparsePlan,
    SparseSpec,
)
from blockwright.cpu.sparse.forward import SparseForward
from blockwright.cpu.sparse.groups import Groups
from blockwright.cpu.sparse.input_grad import SparseInputGrad
from blockwright.cpu.sparse.matvec import Matvec
from blockwright.cpu.sparse.narrow_forward import NarrowForward
from blockwright.cpu.sparse.sampled import Sampled
from blockwright.jit import scratch
from blockwright.jit.call import Argument, Call, NamedAddress, runtime_arguments
from blockwright.jit.kernel import Kernel
from blockwright.jit.scalars import Scalar, bf16
from blockwright.jit.target import Target
from blockwright.layout import Layout
from blockwright.tuning.choice import RULE, Choice

_INVARIANT_SPAN = 1024  # `NarrowForward` rounds once for each span, and a span ends a pair


class SparseKernel(Kernel, Protocol):
    @property
    def spec(self) -> SparseSpec: ...
    def scratch(self, extents: Extents) -> SparseAreas[int]: ...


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
    batch_invariant: bool = False
    """A row's forward result must have the same bits whatever the number of rows."""
    rounds_inputs: bool = False
    """Inputs of float32 may be rounded to bfloat16, which the weights are."""
    groups: Groups | None = None
    """With these, `rows` are their usual rows, and the address of their `tasks` is an operand."""
    windows: WindowGeometry[int] | None = None
    """With these, the inputs are images. Only `SparseForward` reads them, so blocks are wide."""

    @property
    def spec(self) -> SparseSpec:
        (outs, ins), (rows, cols) = self.layout.shape, self.layout.block
        row_major = self.row_major and rows > 1 and cols > 1
        ragged_outs, ragged_ins = outs % rows > 0, ins % cols > 0
        flags = self.gated, row_major, ragged_outs, ragged_ins
        options = self.storage, self.residual
        return SparseSpec(
            self.dtype,
            rows,
            cols,
            *flags,
            *options,
            grouped=bool(self.groups),
            windows=bool(self.windows),
        )

    def problem(self, threads: int) -> ProductSizes:
        (outs, ins), (rows, cols) = self.layout.shape, self.layout.block
        weights = self.layout.nnz * rows * cols
        if self.groups:  # one of them, on one thread
            outs, weights, threads = outs // self.groups.weights, weights // self.groups.weights, 1
        return ProductSizes(self.rows, ins, outs, weights, self.dtype.widened.size, threads)


class SparseLaunch:
    """One product at one size, which can be run repeatedly, from any Python thread."""

    def __init__(
        self,
        kernel: SparseKernel,
        call: SparseCall,
        blocking: Blocking,
        machine: Machine,
        *,
        by_columns: bool,
    ) -> None:
        layout = call.layout
        partition = schedule.partition_weight(layout, blocking, by_columns=by_columns)
        extents = schedule.largest_extents(layout, partition, blocking)
        self.spans = len(partition.span_edges) - 1
        tasks: Argument
        if groups := call.groups:
            tasks, count, threads = NamedAddress("tasks"), groups.most_tasks, groups.threads
            extents = extents._replace(
                spans=self.spans, strips=ceil_div(groups.strips, groups.parts)
            )
        else:
            tasks = np.array(schedule.make_tasks(partition, blocking), np.int64)
            count, threads = len(tasks), blocking.threads
        threads, sizes = max(min(threads, count), 1), kernel.scratch(extents)
        offsets, stride, self.scratch_bytes = lay_out_scratch(sizes, kernel.spec.real, threads)
        (outs, ins), strips = layout.shape, layout.grid[0]
        strides = call.inputs_stride, call.outputs_stride, stride
        tables = layout.block_cols, partition.span_edges, partition.bounds, tasks
        plan = SparsePlan[Argument](ins, outs, strips, blocking.panel_rows, *strides, *tables)
        header = machine.load_kernel(kernel, count, threads)
        arguments = *plan, *offsets, *runtime_arguments(SparseOperands), *(call.windows or ())
        self.call = Call(header, arguments, self.scratch_bytes)
        if not (groups or call.windows):
            self._pack, self._run = self.call.packer(), machine.pool.run
        self.kernel, self.blocking, self.by_columns = kernel, blocking, by_columns

    def run(
        self, inputs: int, values: int, outputs: int, bias: int = 0, gate: int = 0, scales: int = 0
    ) -> None:
        memory = scratch.borrow(self.scratch_bytes)
        self._run(self._pack(memory.address, inputs, values, outputs, bias, gate, scales, 0))


def _can_use_dots(target: Target, spec: SparseSpec, rounds_inputs: bool = False) -> bool:
    are_narrow = spec.stored is bf16 and (spec.dtype is bf16 or rounds_inputs)
    return are_narrow and target.bfloat16_dot is not None


def forward_kernel(
    target: Target,
    spec: SparseSpec,
    activation: str | None,
    rows: int,
    choice: Choice = RULE,
    *,
    batch_invariant: bool = False,
    rounds_inputs: bool = False,
) -> Matvec | NarrowForward | SparseForward:
    real, block = spec.real, (spec.rows, spec.cols)
    narrow = is_narrow(target, real, block)
    if rows <= (3 if narrow else 1) and not (batch_invariant or spec.windows):
        return Matvec(spec, activation, tiles.matvec_tile(target, real, block, choice))
    if narrow:
        choice = RULE if batch_invariant else choice
        return NarrowForward(spec, activation, tiles.narrow_forward_tile(target, real, choice))
    # A weight times its gate is no longer a bfloat16.
    if _can_use_dots(target, spec, rounds_inputs) and not spec.gated:
        return SparseForward(
            replace(spec, dots=True), activation, dots.choose_tile(target, spec, rows)
        )
    tile = tiles.forward_tile(target, real, block, rows, choice, spec.stored)
    if batch_invariant:
        tile = replace(tile, in_order=tile.ways(min(tile.heights)) > 1)
    return SparseForward(spec, activation, tile)


def input_grad_kernel(
    target: Target, spec: SparseSpec, rows: int, choice: Choice = RULE
) -> SparseInputGrad:
    tile = tiles.input_grad_tile(target, spec.real, rows, choice)
    uses_dots = _can_use_dots(target, spec) and not spec.gated and spec.rows % PAIR == 0
    return SparseInputGrad(replace(spec, dots=uses_dots), tile)


def sampled_kernel(
    target: Target, spec: SparseSpec, choice: Choice = RULE, **transposes: bool
) -> Sampled:
    tile = tiles.sampled_tile(target, spec.real, (spec.rows, spec.cols), choice)
    uses_dots = _can_use_dots(target, spec) and not tile.along_batch
    return Sampled(replace(spec, dots=uses_dots), tile, **transposes)


def forward(
    call: SparseCall, activation: str | None, machine: Machine, choice: Choice = RULE
) -> SparseLaunch:
    """outputs = activation(inputs @ W.T + bias)"""
    options = {"batch_invariant": call.batch_invariant, "rounds_inputs": call.rounds_inputs}
    kernel = forward_kernel(machine.target, call.spec, activation, call.rows, choice, **options)
    problem = call.problem(machine.threads)
    if isinstance(kernel, Matvec):
        blocking = rules.one_row_at_a_time(problem, choice)
    else:
        whole = call._replace(groups=None).problem(machine.threads)
        most_rows = rules.most_forward_rows(machine.target, whole, call.layout.block[0])
        height = kernel.tile.height
        blocking = rules.panels_and_spans(
            problem, height, split_rows=True, by_columns=False, choice=choice, most_rows=most_rows
        )
    gathers = kernel.spec.dots and dots.gathers(kernel.spec)
    if gathers or (call.batch_invariant and isinstance(kernel, NarrowForward)):
        blocking = blocking._replace(span_cols=_INVARIANT_SPAN)
    return SparseLaunch(kernel, call, blocking, machine, by_columns=False)


def input_grad(call: SparseCall, machine: Machine, choice: Choice = RULE) -> SparseLaunch:
    """inputs = outputs @ W"""
    kernel, problem = (
        input_grad_kernel(machine.target, call.spec, call.rows, choice),
        call.problem(machine.threads),
    )
    blocking = rules.panels_and_spans(
        problem, kernel.tile.height, split_rows=True, by_columns=True, choice=choice
    )
    return SparseLaunch(kernel, call, blocking, machine, by_columns=True)


def sampled(
    call: SparseCall,
    machine: Machine,
    choice: Choice = RULE,
    *,
    inputs_transposed: bool,
    outputs_transposed: bool,
) -> SparseLaunch:
    """values = the present blocks of outputs.T @ inputs, for at least one row."""
    transposes = {"inputs_transposed": inputs_transposed, "outputs_transposed": outputs_transposed}
    kernel = sampled_kernel(machine.target, call.spec, choice, **transposes)
    problem = call.problem(machine.threads)
    # Each task copies its own share of the longer side, and all of the shorter.
    by_columns = (problem.ins > problem.outs) != (choice.packing == "other")
    blocking = rules.panels_and_spans(
        problem, kernel.tile.height, split_rows=False, by_columns=by_columns, choice=choice
    )
    return SparseLaunch(kernel, call, blocking, machine, by_columns=by_columns)
