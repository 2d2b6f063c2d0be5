"""The arguments that every sparse kernel takes, and the loops over them that they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, i8, i32, i64
from blockwright.jit.team import Field, read_record
from blockwright.jit.values import Index, Value


@dataclass(frozen=True)
class SparseSpec:
    """What a kernel knows of the sparse matrix. The pattern is not part of it."""

    dtype: Scalar
    rows: int
    cols: int
    gated: bool = False
    row_major: bool = False
    """Each block is stored row by row, not column by column."""
    ragged_outs: bool = False
    """The last block row reaches past the matrix. What it holds there may be NaN."""
    ragged_ins: bool = False
    storage: Scalar | None = None
    """The weights' type, where it is not `dtype`. int8 weights have a scale for each output."""
    residual: bool = False
    """A matrix like the outputs is added before the activation."""

    @property
    def stored(self) -> Scalar:
        return self.storage or self.dtype

    @property
    def real(self) -> Scalar:
        """The type of the arithmetic."""
        return self.dtype.widened

    @property
    def size(self) -> int:
        return self.rows * self.cols

    @property
    def name(self) -> str:
        types = self.dtype if self.storage is None else f"{self.dtype}_{self.storage}"
        return f"{types}_{self.rows}x{self.cols}" + "_gated" * self.gated + "_plus" * self.residual


class Areas(NamedTuple, Generic[Field]):
    """The parts of one thread's scratch: as sizes in elements, or as offsets in bytes."""

    panel: Field
    strip: Field
    sums: Field
    staged: Field
    staged_cols: Field


class Extents(NamedTuple):
    """The most that one task handles at a time, which sizes its scratch."""

    rows: int
    span_cols: int
    spans: int
    strips: int
    segment_blocks: int


class Plan(NamedTuple, Generic[Field]):
    """The arguments that stay the same from call to call. Strides count elements."""

    ins: Field
    outs: Field
    strips: Field
    panel_rows: Field
    inputs_stride: Field
    outputs_stride: Field
    scratch_stride: Field
    block_cols: Field
    span_edges: Field
    """int32 [spans + 1]: each span's first block column."""
    bounds: Field
    """int32 [spans + 1, strips]: each segment's first block."""
    tasks: Field


class SparseOperands(NamedTuple, Generic[Field]):
    """Addresses. Which of them is written depends on the kernel; `bias` may be null."""

    scratch: Field
    inputs: Field
    values: Field
    outputs: Field
    bias: Field
    gate: Field
    scales: Field
    residual: Field


class Task(NamedTuple, Generic[Field]):
    first_row: Field
    end_row: Field
    first_strip: Field
    end_strip: Field
    first_span: Field
    end_span: Field


@dataclass(frozen=True)
class Matrix:
    """Rows of contiguous elements, `stride` apart."""

    start: Pointer
    stride: Index

    def at(self, row: Index, col: Index = 0) -> Pointer:
        return self.start + self.stride * row + col

    def from_(self, row: Index, col: Index = 0) -> "Matrix":
        return Matrix(self.at(row, col), self.stride)

    def where(self, condition: Value, otherwise: "Matrix") -> "Matrix":
        stride = condition.k.index(self.stride).where(condition, otherwise.stride)
        return Matrix(self.start.where(condition, otherwise.start), stride)


@dataclass(frozen=True)
class Run:
    """The `index`th run of rows or columns: `count` of them from `first`, inside the matrix."""

    index: Value
    first: Value
    count: Value


class Job:
    """One task of a call, as its kernel sees it."""

    def __init__(self, k: Builder, blocks: SparseSpec) -> None:
        self.k, self.blocks = k, blocks
        arguments = Pointer(k.parameter("arguments"), i64)
        task, member = k.parameter("task"), k.parameter("member")
        self.plan: Plan[Value] = read_record(Plan, arguments)
        offsets: Areas[Value] = read_record(Areas, arguments + len(Plan._fields))
        self.operands: SparseOperands[Value] = read_record(
            SparseOperands, arguments + len(Plan._fields) + len(Areas._fields)
        )
        self.further = arguments + len(Plan._fields + Areas._fields + SparseOperands._fields)
        """Any arguments of the kernel's own."""
        self.task: Task[Value] = read_record(
            Task, Pointer(self.plan.tasks, i64) + task * len(Task._fields)
        )
        own = Pointer(self.operands.scratch, i8) + member * self.plan.scratch_stride
        # A thread's scratch begins with a note of what its panel holds.
        self._filled = own.to(i64)
        with k.when(task.equals(member)):
            self._filled[0] = -1
        self.scratch: Areas[Pointer] = Areas(
            *((own + offset).to(blocks.real) for offset in offsets)
        )
        self.inputs = Matrix(Pointer(self.operands.inputs, blocks.dtype), self.plan.inputs_stride)
        self.outputs = Matrix(
            Pointer(self.operands.outputs, blocks.dtype), self.plan.outputs_stride
        )
        self.values = Pointer(self.operands.values, blocks.stored)
        self.gate = Pointer(self.operands.gate, blocks.real)
        self.block_cols = Pointer(self.plan.block_cols, i32)

    @contextmanager
    def panels(self) -> Iterator[Run]:
        task, height = self.task, self.plan.panel_rows
        with self.k.loop(task.end_row, start=task.first_row, step=height, name="panel") as row:
            yield Run(row - task.first_row, row, (task.end_row - row).at_most(height))

    @contextmanager
    def spans(self) -> Iterator[Run]:
        with self.k.loop(self.task.end_span, start=self.task.first_span, name="span") as index:
            edges = Pointer(self.plan.span_edges, i32) + index
            first, end = (edges[i] * self.blocks.cols for i in (0, 1))
            yield Run(index, first, end.at_most(self.plan.ins) - first)

    @contextmanager
    def strips(self) -> Iterator[Run]:
        with self.k.loop(self.task.end_strip, start=self.task.first_strip, name="strip") as index:
            first = index * self.blocks.rows
            count = self.k.index(self.blocks.rows)
            if self.blocks.ragged_outs:
                count = (self.plan.outs - first).at_most(count)
            yield Run(index, first, count)

    @contextmanager
    def unless_filled(self, rows: Run, span: Run) -> Iterator[None]:
        """Skip the block if this thread's last task left the same inputs in its panel."""
        filled = self._filled
        with self.k.when(~(filled[0].equals(rows.first) & filled[1].equals(span.index))):
            yield
            filled[0], filled[1] = rows.first, span.index

    def own_outs(self) -> Run:
        """The outputs of all this task's strips."""
        first = self.task.first_strip * self.blocks.rows
        end = (self.task.end_strip * self.blocks.rows).at_most(self.plan.outs)
        return Run(self.task.first_strip, first, end - first)

    def bounds(self, span: Run, strip: Value) -> tuple[Value, Value]:
        """The first block of a segment, and the one after its last."""
        at = Pointer(self.plan.bounds, i32) + (span.index * self.plan.strips + strip)
        return at[0], at[self.plan.strips]

    def whole_blocks(self, span: Run) -> Value:
        """The span's width with the padding of its last block."""
        cols = self.blocks.cols
        return (span.count + (cols - 1)) // cols * cols if self.blocks.ragged_ins else span.count
