"""The arguments of the dense kernels, and how their sums become results.

Both compute sums[row, col] = x[row, :] . w[:, col], with w packed and x streamed past it. The
launcher decides which operand plays which part, so the result may be stored transposed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.common import panels
from blockwright.cpu.common.activations import ACTIVATIONS
from blockwright.cpu.sparse.arguments import Matrix, Run
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, f32, f64, i8, i64
from blockwright.jit.team import Field, read_record
from blockwright.jit.values import Index, Value


@dataclass(frozen=True)
class GemmSpec:
    """The operands' types, and which of each one's two dimensions is contiguous."""

    x_type: Scalar
    w_type: Scalar
    result_type: Scalar
    x_transposed: bool = False
    """x is stored as [depth, rows]."""
    w_transposed: bool = False
    result_transposed: bool = False
    has_epilogue: bool = False
    """There is a scale and a bias for each column. Either may be null."""
    activation: str | None = None

    @property
    def real(self) -> Scalar:
        return self.x_type.widened

    @property
    def name(self) -> str:
        types = dict.fromkeys(map(str, (self.x_type, self.w_type, self.result_type)))
        turns = self.x_transposed, self.w_transposed, self.result_transposed
        epilogue = [self.activation or "plain"] * self.has_epilogue
        return "_".join([*types, "".join("nt"[turn] for turn in turns), *epilogue])


class DenseAreas(NamedTuple, Generic[Field]):
    """The parts of one thread's scratch: as sizes in elements, or as offsets in bytes."""

    packed: Field
    copied: Field
    sums: Field


class DensePlan(NamedTuple, Generic[Field]):
    """A task is `task_rows` by `task_cols` of one item's result. Strides count elements."""

    rows: Field
    cols: Field
    task_rows: Field
    task_cols: Field
    depth_step: Field
    x_stride: Field
    w_stride: Field
    result_stride: Field
    scratch_stride: Field
    items: Field
    """The address of an `Item` for each product of the batch."""


class Item(NamedTuple, Generic[Field]):
    """Where one product's operands begin, in elements, and its inner size."""

    x: Field
    w: Field
    result: Field
    depth: Field


class DenseOperands(NamedTuple, Generic[Field]):
    scratch: Field
    x: Field
    w: Field
    result: Field
    bias: Field
    scales: Field
    alpha: Field
    """The bits of a double, as is `beta`."""
    beta: Field


class DenseJob:
    """One task of a dense call, as its kernel sees it."""

    def __init__(self, k: Builder, form: GemmSpec) -> None:
        self.k, self.form = k, form
        arguments = Pointer(k.parameter("arguments"), i64)
        task, member = k.parameter("task"), k.parameter("member")
        plan: DensePlan[Value] = read_record(DensePlan, arguments)
        arguments += len(DensePlan._fields)
        offsets: DenseAreas[Value] = read_record(DenseAreas, arguments)
        self._at: DenseOperands[Value] = read_record(
            DenseOperands, arguments + len(DenseAreas._fields)
        )
        own = Pointer(self._at.scratch, i8) + member * plan.scratch_stride
        self.scratch: DenseAreas[Pointer] = DenseAreas(
            *((own + at).to(form.real) for at in offsets)
        )

        self.cols, task = _part(task, plan.cols, plan.task_cols)
        self.rows, task = _part(task, plan.rows, plan.task_rows)
        item: Item[Value] = read_record(Item, Pointer(plan.items, i64) + task * len(Item._fields))
        self._depth, self._depth_step = item.depth, plan.depth_step
        self._x = Matrix(Pointer(self._at.x, form.x_type) + item.x, plan.x_stride)
        self._w = Matrix(Pointer(self._at.w, form.w_type) + item.w, plan.w_stride)
        result = Pointer(self._at.result, form.result_type) + item.result
        self._result = Matrix(result, plan.result_stride)

    def x_from(self, row: Index, depth: Index) -> Matrix:
        """x as it is stored, from one of this task's rows."""
        row = self.rows.first + row
        return self._x.from_(depth, row) if self.form.x_transposed else self._x.from_(row, depth)

    def w_from(self, depth: Index) -> Matrix:
        col = self.cols.first
        return self._w.from_(col, depth) if self.form.w_transposed else self._w.from_(depth, col)

    @contextmanager
    def depths(self) -> Iterator[tuple[Run, Value, Value]]:
        """Each run of the depth, and whether it is the first and the last. There is always one."""
        step = self._depth_step
        with self.k.loop(self._depth.at_least(1), step=step, name="depth") as first:
            left = self._depth - first
            yield Run(first, first, left.at_most(step)), first.equals(0), left <= step

    def finish(self, sums: Matrix, first: Index, rows: Value, *, flat: bool = False) -> None:
        """result = alpha sums + beta result, from row `first`. With beta 0, it is not read.

        `sums` can be read in whole vectors and groups of rows. If `flat`, it is one column,
        stored contiguously.
        """
        k, cols, first = self.k, self.cols, self.rows.first + first
        lanes = 2 * k.target.lanes(self.form.real)
        if not self.form.result_transposed:
            to = self._result.from_(first, cols.first)
            with k.loop(rows, name="finish") as row, k.loop(cols.count, step=lanes) as col:
                total = self._epilogue(sums.at(row, col).load(lanes), col)
                self._write(total, to.at(row, col), cols.count - col)
            return
        to = self._result.from_(cols.first, first)
        group = lanes if flat else panels.GROUP
        with k.loop(rows, step=group, name="finish") as row:

            def write(col: Index, total: Value) -> None:
                self._write(total, to.at(col, row), rows - row)

            if flat:
                write(0, (sums.start + row).load(lanes))
            else:
                panels.each_column(k, [sums.at(row + i) for i in range(group)], cols.count, write)

    def _factor(self, bits: Value) -> Value:
        factor = bits.cast("bitcast", f64)
        return factor.cast("fptrunc", f32) if self.form.real is f32 else factor

    def _write(self, total: Value, to: Pointer, count: Value) -> None:
        result, beta = self.k.variable(total * self._factor(self._at.alpha)), self._at.beta
        with self.k.when(~beta.cast("bitcast", f64).equals(0), likely=False):
            result += to.load_first(count, total.lanes) * self._factor(beta)
        to.store_first(count, result.get())

    def _epilogue(self, sums: Value, col: Value) -> Value:
        if not self.form.has_epilogue:
            return sums

        def by_column(address: Value) -> Value:
            at = Pointer(address, self.form.real) + (self.cols.first + col)
            return at.load_first(self.cols.count - col, sums.lanes)

        total = self.k.variable(sums)
        with self.k.when(~self._at.scales.equals(0)):
            total.set(total * by_column(self._at.scales))
        with self.k.when(~self._at.bias.equals(0)):
            total += by_column(self._at.bias)
        return ACTIVATIONS[self.form.activation](total.get())


def _part(task: Value, size: Value, step: Value) -> tuple[Run, Value]:
    """The run of one dimension that a task number names, and the rest of that number."""
    parts = (size + step - 1) // step
    first = task % parts * step
    return Run(task % parts, first, (size - first).at_most(step)), task // parts
