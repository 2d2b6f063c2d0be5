"""The arguments of the dense kernels, and how their sums become results.

Both compute sums[row, col] = x[row, :] . w[:, col], with w packed and x streamed past it. The
launcher decides which operand plays which part, so the result may be stored transposed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

from blockwright.cpu.common import panels
from blockwright.cpu.common.activations import ACTIVATIONS
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.jit.builder import Builder
from blockwright.jit.call import Double, Field, Ptr, add_task_parameters, decode_double, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, f64, i8, i64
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
    dots: bool = False
    """Both operands are bfloat16, and are multiplied by the target's dot product."""
    grouped: bool = False
    """Each `BatchItem` is followed by its own rows and columns, and the plan has the most."""

    @property
    def real(self) -> Scalar:
        return self.x_type.widened

    @property
    def name(self) -> str:
        types = dict.fromkeys(map(str, (self.x_type, self.w_type, self.result_type)))
        transposes = self.x_transposed, self.w_transposed, self.result_transposed
        orders = "".join("nt"[transposed] for transposed in transposes)
        epilogue = [self.activation or "plain"] * self.has_epilogue
        return "_".join(
            [*types, orders, *epilogue, *["dots"] * self.dots, *["grouped"] * self.grouped]
        )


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
    items: Ptr[Field]
    """A `BatchItem` for each product of the batch."""


class BatchItem(NamedTuple, Generic[Field]):
    """Where one product's operands begin, in elements, and its inner size."""

    x: Field
    w: Field
    result: Field
    depth: Field


class DenseOperands(NamedTuple, Generic[Field]):
    scratch: Ptr[Field]
    x: Ptr[Field]
    w: Ptr[Field]
    result: Ptr[Field]
    bias: Ptr[Field]
    scales: Ptr[Field]
    alpha: Double[Field]
    beta: Double[Field]


class DenseContext:
    """One task of a dense call, as its kernel sees it."""

    def __init__(self, k: Builder, spec: GemmSpec) -> None:
        self.k, self.spec = k, spec
        arguments, task, member = add_task_parameters(k)
        plan: DensePlan[Value] = read_record(DensePlan, arguments)
        arguments += len(DensePlan._fields)
        offsets: DenseAreas[Value] = read_record(DenseAreas, arguments)
        self._operands = read_record(DenseOperands[Value], arguments + len(DenseAreas._fields))
        scratch = Pointer(self._operands.scratch, i8) + member * plan.scratch_stride
        self.scratch = DenseAreas[Pointer](*((scratch + at).to(spec.real) for at in offsets))

        self.cols, task = _split_task(task, plan.cols, plan.task_cols)
        self.rows, task = _split_task(task, plan.rows, plan.task_rows)
        words = len(BatchItem._fields)
        item = Pointer(plan.items, i64) + task * (words + 2 * spec.grouped)
        product: BatchItem[Value] = read_record(BatchItem, item)
        if spec.grouped:
            self.rows, self.cols = _clip((self.rows, item[words]), (self.cols, item[words + 1]))
        self._depth, self._depth_step = product.depth, plan.depth_step
        self._x = Matrix(Pointer(self._operands.x, spec.x_type) + product.x, plan.x_stride)
        self._w = Matrix(Pointer(self._operands.w, spec.w_type) + product.w, plan.w_stride)
        result = Pointer(self._operands.result, spec.result_type) + product.result
        self._result = Matrix(result, plan.result_stride)

    def x_from(self, row: Index, depth: Index) -> Matrix:
        """x as it is stored, from one of this task's rows."""
        row = self.rows.first + row
        return self._x.from_(depth, row) if self.spec.x_transposed else self._x.from_(row, depth)

    def w_from(self, depth: Index) -> Matrix:
        col = self.cols.first
        return self._w.from_(col, depth) if self.spec.w_transposed else self._w.from_(depth, col)

    @contextmanager
    def depths(self) -> Iterator[tuple[Range, Value, Value]]:
        """Each run of the depth, and whether it is the first and the last. There is always one."""
        step = self._depth_step
        with self.k.loop(self._depth.at_least(1), step=step, name="depth") as first:
            left = self._depth - first
            yield Range(first, first, left.at_most(step)), first.equals(0), left <= step

    def finish(self, sums: Matrix, first: Index, rows: Value, *, flat: bool = False) -> None:
        """result = alpha sums + beta result, from row `first`. With beta 0, it is not read.

        `sums` can be read in whole vectors and groups of rows. If `flat`, it is one column,
        stored contiguously.
        """
        k, cols, first = self.k, self.cols, self.rows.first + first
        lanes = 2 * k.target.lanes(self.spec.real)
        if not self.spec.result_transposed:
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
                lines = [sums.at(row + i) for i in range(group)]
                panels.for_each_column(k, lines, cols.count, write)

    def _write(self, total: Value, to: Pointer, count: Value) -> None:
        real, beta = self.spec.real, self._operands.beta
        result = self.k.variable(total * decode_double(self._operands.alpha, real))
        with self.k.when(~decode_double(beta, f64).equals(0), likely=False):
            result += to.load_first(count, total.lanes) * decode_double(beta, real)
        to.store_first(count, result.get())

    def _epilogue(self, sums: Value, col: Value) -> Value:
        if not self.spec.has_epilogue:
            return sums

        def by_column(address: Value) -> Value:
            at = Pointer(address, self.spec.real) + (self.cols.first + col)
            return at.load_first(self.cols.count - col, sums.lanes)

        total = self.k.variable(sums)
        with self.k.when(~self._operands.scales.equals(0)):
            total.set(total * by_column(self._operands.scales))
        with self.k.when(~self._operands.bias.equals(0)):
            total += by_column(self._operands.bias)
        return ACTIVATIONS[self.spec.activation](total.get())


def _split_task(task: Value, size: Value, step: Value) -> tuple[Range, Value]:
    """The run of one dimension that a task number names, and the rest of that number."""
    parts = (size + step - 1) // step
    first = task % parts * step
    return Range(task % parts, first, (size - first).at_most(step)), task // parts


def _clip(*sides: tuple[Range, Value]) -> list[Range]:
    """Each range within its size. If either is outside, both are empty."""
    rows, cols = counts = [(size - run.first).at_most(run.count) for run, size in sides]
    return [
        replace(run, count=count.where((rows > 0) & (cols > 0), 0))
        for (run, _), count in zip(sides, counts, strict=True)
    ]
