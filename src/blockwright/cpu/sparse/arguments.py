"""The arguments that every sparse kernel takes, and the loops over them that they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.panels import Panel
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, i8, i32, i64
from blockwright.jit.values import Value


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
    dots: bool = False
    """Both operands are rounded to bfloat16, and multiplied by the target's dot product."""
    grouped: bool = False
    """The weight is a stack, as `groups.py` describes. A row has only its own group's outputs."""
    windows: bool = False
    """Each row is a window of an image, and a `WindowGeometry` follows the operands."""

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
        options = "_gated" * self.gated + "_plus" * self.residual + "_dots" * self.dots
        options += "_windows" * self.windows
        return f"{types}_{self.rows}x{self.cols}{options}" + "_grouped" * self.grouped


class SparseAreas(NamedTuple, Generic[Field]):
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


class SparsePlan(NamedTuple, Generic[Field]):
    """The arguments that stay the same from call to call. Strides count elements."""

    ins: Field
    outs: Field
    strips: Field
    panel_rows: Field
    inputs_stride: Field
    outputs_stride: Field
    scratch_stride: Field
    block_cols: Ptr[Field]
    span_edges: Ptr[Field]
    """int32 [spans + 1]: each span's first block column."""
    bounds: Ptr[Field]
    """int32 [spans + 1, strips]: each segment's first block."""
    tasks: Ptr[Field]
    """A `SparseTask` for each task."""


class SparseOperands(NamedTuple, Generic[Field]):
    """Which of them is written depends on the kernel; `bias` may be null."""

    scratch: Ptr[Field]
    inputs: Ptr[Field]
    values: Ptr[Field]
    outputs: Ptr[Field]
    bias: Ptr[Field]
    gate: Ptr[Field]
    scales: Ptr[Field]
    residual: Ptr[Field]


class SparseTask(NamedTuple, Generic[Field]):
    first_row: Field
    end_row: Field
    first_strip: Field
    end_strip: Field
    first_span: Field
    end_span: Field


class SparseContext:
    """One task of a call, as its kernel sees it."""

    def __init__(self, k: Builder, spec: SparseSpec) -> None:
        self.k, self.spec = k, spec
        arguments, task, member = add_task_parameters(k)
        self.plan: SparsePlan[Value] = read_record(SparsePlan, arguments)
        offsets: SparseAreas[Value] = read_record(SparseAreas, arguments + len(SparsePlan._fields))
        self.operands: SparseOperands[Value] = read_record(
            SparseOperands, arguments + len(SparsePlan._fields) + len(SparseAreas._fields)
        )
        fields = SparsePlan._fields + SparseAreas._fields + SparseOperands._fields
        self.extra_arguments = arguments + len(fields)
        """Any arguments that only this kernel takes."""
        self.task = read_record(SparseTask[Value], Pointer(self.plan.tasks, i64), task)
        scratch = Pointer(self.operands.scratch, i8) + member * self.plan.scratch_stride
        # A thread's scratch begins with a note of what its panel holds.
        self._filled = scratch.to(i64)
        with k.when(task.equals(member)):
            self._filled[0] = -1
        self.scratch = SparseAreas[Pointer](*((scratch + at).to(spec.real) for at in offsets))
        self.inputs = Matrix(Pointer(self.operands.inputs, spec.dtype), self.plan.inputs_stride)
        self.outputs = Matrix(Pointer(self.operands.outputs, spec.dtype), self.plan.outputs_stride)
        if spec.grouped:  # its rows are contiguous
            first, outs = self.task.first_strip * spec.rows, self.plan.outputs_stride
            self.outputs = self.outputs.from_(0, first % outs - first)
        self.values = Pointer(self.operands.values, spec.stored)
        self.gate = Pointer(self.operands.gate, spec.real)
        self.block_cols = Pointer(self.plan.block_cols, i32)

    @contextmanager
    def panels(self) -> Iterator[Range]:
        task, height = self.task, self.plan.panel_rows
        with self.k.loop(task.end_row, start=task.first_row, step=height, name="panel") as row:
            yield Range(row - task.first_row, row, (task.end_row - row).at_most(height))

    @contextmanager
    def spans(self) -> Iterator[Range]:
        with self.k.loop(self.task.end_span, start=self.task.first_span, name="span") as index:
            edges = Pointer(self.plan.span_edges, i32) + index
            first, end = (edges[i] * self.spec.cols for i in (0, 1))
            yield Range(index, first, end.at_most(self.plan.ins) - first)

    @contextmanager
    def strips(self) -> Iterator[Range]:
        with self.k.loop(self.task.end_strip, start=self.task.first_strip, name="strip") as index:
            first = index * self.spec.rows
            count = self.k.index(self.spec.rows)
            if self.spec.ragged_outs:
                count = (self.plan.outs - first).at_most(count)
            yield Range(index, first, count)

    @contextmanager
    def unless_filled(self, rows: Range, span: Range) -> Iterator[None]:
        """Skip the block if this thread's last task left the same inputs in its panel."""
        filled = self._filled
        with self.k.when(~(filled[0].equals(rows.first) & filled[1].equals(span.index))):
            yield
            filled[0], filled[1] = rows.first, span.index

    def task_outs(self) -> Range:
        """The outputs of all this task's strips."""
        first = self.task.first_strip * self.spec.rows
        end = (self.task.end_strip * self.spec.rows).at_most(self.plan.outs)
        return Range(self.task.first_strip, first, end - first)

    def bounds(self, span: Range, strip: Value) -> tuple[Value, Value]:
        """The first block of a segment, and the one after its last."""
        at = Pointer(self.plan.bounds, i32) + (span.index * self.plan.strips + strip)
        return at[0], at[self.plan.strips]

    def input_panel(self, span: Range, tile_rows: int) -> Panel:
        return Panel(self.k, self.scratch.panel, tile_rows, self.whole_blocks(span), span.first)

    def whole_blocks(self, span: Range) -> Value:
        """The span's width with the padding of its last block."""
        cols = self.spec.cols
        return (span.count + (cols - 1)) // cols * cols if self.spec.ragged_ins else span.count
