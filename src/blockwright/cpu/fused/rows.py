"""One kernel for a chain of elementwise functions, and of reductions along the last axis.

It works a row at a time, with a pass over the row for each level of reduction and one for the
result. Elementwise values are computed again in each pass that needs them, since the row is in L1.
The operands are the inputs and then the result, which overlaps none of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple

from blockwright.jit import streams
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, read_record
from blockwright.jit.pointers import Cursor, Pointer
from blockwright.jit.scalars import Scalar, boolean, f32, f64, i8, i64
from blockwright.jit.values import Index, Value, Variable


@dataclass(frozen=True)
class ElementFunction:
    name: str
    emit: Callable[..., Value] = field(compare=False, repr=False)
    fails: Callable[..., Value] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Reduction:
    name: str
    combine: Callable[[Value, Value], Value] = field(compare=False, repr=False)
    start: Callable[[Scalar], float] = field(compare=False, repr=False)
    averages: bool = False


class NumberLiteral(NamedTuple):
    text: str
    """Not a float, since 0.0 would equal -0.0, and NaN nothing."""


class Instruction(NamedTuple):
    """Values are numbered: the inputs first, and then the instructions."""

    action: ElementFunction | Reduction | NumberLiteral
    scalar: Scalar
    operands: tuple[int, ...] = ()


class Access(NamedTuple):
    scalar: Scalar
    mode: Literal["contiguous", "strided", "single"]
    """A single operand has one element for the whole row."""


class RowsPlan(NamedTuple, Generic[Field]):
    """Each operand's stride along the row follows. Then for each outer axis, innermost first,
    its size and each operand's stride. Then the step's address, and each operand's."""

    cols: Field
    rows: Field
    task_cols: Field
    task_rows: Field
    col_parts: Field
    axes: Field


@dataclass(frozen=True)
class RowChain:
    accesses: tuple[Access, ...]
    instructions: tuple[Instruction, ...]
    wide_sums: bool = False
    """Rows are so long that fp32 sums would lose digits."""

    @property
    def name(self) -> str:
        actions = [instruction.action for instruction in self.instructions]
        names = (action.name for action in actions if not isinstance(action, NumberLiteral))
        return "_".join(["rows", *list(dict.fromkeys(names))[:6]])

    def emit(self, k: Builder) -> None:
        arguments, task, _ = (k.parameter(name) for name in ("arguments", "task", "member"))
        plan: RowsPlan[Value] = read_record(RowsPlan, Pointer(arguments, i64))
        count, col_strides = len(self.accesses), Pointer(arguments, i64) + len(RowsPlan._fields)
        axes = col_strides + count
        addresses = axes + plan.axes * (count + 1)
        row_part, first_col = k.variable(0), k.variable(0)
        with k.when(task > 0):
            row_part.set(task // plan.col_parts)
            first_col.set(task % plan.col_parts * plan.task_cols)
        cols = (plan.cols - first_col).at_most(plan.task_cols)
        row = k.variable(row_part * plan.task_rows)
        end = (row + plan.task_rows).at_most(plan.rows)
        more = k.variable(row < end)
        elements = [i8 if access.scalar is boolean else access.scalar for access in self.accesses]
        with k.repeat(more):
            places = [
                Cursor(Pointer(addresses[i + 1], element) + first_col * col_strides[i])
                for i, element in enumerate(elements)
            ]
            inner_rows, rest = k.variable(axes[0]), k.variable(row.get())
            with k.when(row > 0), k.loop(plan.axes, name="axis") as axis:
                size_and_strides = axes + axis * (count + 1)
                position = rest % size_and_strides[0]
                rest.set(rest // size_and_strides[0])
                inner_rows.set((inner_rows - position).where(axis.equals(0), inner_rows))
                for i, place in enumerate(places):
                    place.advance(position * size_and_strides[i + 1])
            inner_rows.set(inner_rows.at_most(end - row))
            with k.loop(inner_rows, name="row"):
                _RowEmitter(self, places, col_strides, cols, addresses[0]).compute()
                for i, place in enumerate(places):
                    place.advance(axes[i + 1])
            row += inner_rows
            more.set(row < end)

    def emit_row(self, places: Sequence[Pointer], cols: Value) -> None:
        """One row, within another kernel. No operand is strided, and no function can fail."""
        _RowEmitter(self, places, places[0], cols, cols.like(0)).compute()


class _RowEmitter:
    def __init__(
        self,
        kernel: RowChain,
        places: Sequence[Pointer],
        col_strides: Pointer,
        cols: Value,
        step: Value,
    ) -> None:
        self.k, self.kernel, self.places, self.col_strides = cols.k, kernel, places, col_strides
        self.cols, self.step, self.lanes = cols, step, 2 * cols.k.target.lanes(f32)
        self.inputs = len(places) - 1
        self.varies = [access.mode != "single" for access in kernel.accesses[:-1]]
        self.levels = [0] * self.inputs
        for action, _, operands in kernel.instructions:
            varies, reduces = any(self.varies[i] for i in operands), isinstance(action, Reduction)
            self.varies.append(varies and not reduces)
            level = max((self.levels[i] for i in operands), default=0)
            self.levels.append(level + (varies and reduces))
        self.scalars: dict[int, Value] = {}

    def _instruction(self, number: int) -> Instruction:
        return self.kernel.instructions[number - self.inputs]

    def compute(self) -> None:
        last = len(self.levels) - 1
        for level in range(max(self.levels) + 1):
            singles = [i for i in range(last + 1) if self.levels[i] == level and not self.varies[i]]
            if reductions := [i for i in singles if self._reduces_row(i)]:
                self._reduce(reductions)
            for number in singles:
                self._value(number, self.scalars, 0, 1)
        if self.kernel.accesses[-1].mode == "single":
            self._store(self.scalars[last], 0, 1)
            return

        def store(col: Value, count: Index) -> None:
            self._store(self._vector(last, dict(self.scalars), col, count), col, count)

        self._for_each_vector(store)

    def _reduces_row(self, number: int) -> bool:
        operands = self._instruction(number).operands if number >= self.inputs else ()
        return any(self.varies[i] for i in operands)

    def _for_each_vector(self, visit: Callable[[Value, Index], None]) -> None:
        whole = self.cols // self.lanes * self.lanes
        with self.k.loop(whole, step=self.lanes, name="inner") as col:
            visit(col, self.lanes)
        with self.k.when(whole < self.cols):
            visit(whole, self.cols - whole)

    def _reduce(self, numbers: list[int]) -> None:
        k, totals = self.k, dict[int, Variable]()
        for number in numbers:
            action, scalar, _ = self._instruction(number)
            assert isinstance(action, Reduction)
            scalar = f64 if scalar is f32 and self.kernel.wide_sums else scalar
            totals[number] = k.variable(k.constant(action.start(scalar), scalar, self.lanes))

        def add(col: Value, count: Index) -> None:
            computed = dict(self.scalars)
            for number, total in totals.items():
                action, _, (operand,) = self._instruction(number)
                assert isinstance(action, Reduction)
                value = self._vector(operand, computed, col, count)
                value = value.cast("fpext", f64) if total.scalar is f64 else value
                combined = action.combine(total.get(), value)
                if isinstance(count, Value):
                    combined = combined.where(k.first_lanes(count, self.lanes), total)
                total.set(combined)

        self._for_each_vector(add)
        for number, total in totals.items():
            action, value = self._instruction(number).action, total.get()
            assert isinstance(action, Reduction)
            value = value.reduce(action.combine)
            if action.averages:
                value = value / self.cols.cast("sitofp", value.scalar)
            self.scalars[number] = value.cast("fptrunc", f32) if value.scalar is f64 else value

    def _vector(self, number: int, computed: dict[int, Value], col: Index, count: Index) -> Value:
        value = self._value(number, computed, col, count)
        return value if self.varies[number] else value.splat(self.lanes)

    def _value(self, number: int, computed: dict[int, Value], col: Index, count: Index) -> Value:
        if number not in computed:
            if number < self.inputs:
                computed[number] = self._load(number, col, count)
            else:
                computed[number] = self._apply(number, col, count, computed)
        return computed[number]

    def _apply(self, number: int, col: Index, count: Index, computed: dict[int, Value]) -> Value:
        k, (action, scalar, operands) = self.k, self._instruction(number)
        if isinstance(action, NumberLiteral):
            return k.constant((float if scalar.is_float else int)(action.text), scalar)
        evaluate = self._vector if self.varies[number] else self._value
        values = [evaluate(operand, computed, col, count) for operand in operands]
        if isinstance(action, Reduction):  # of a single element
            return values[0]
        if action.fails is not None:
            failed = action.fails(*values)
            if isinstance(count, Value):
                failed = failed & k.first_lanes(count, self.lanes)
            with k.when(failed.any(), likely=False):
                streams.fail(self.step, k.index(0))
        return action.emit(*values)

    def _load(self, number: int, col: Index, count: Index) -> Value:
        (scalar, mode), place = self.kernel.accesses[number], self.places[number]
        if mode == "single":
            value = place.load()
        elif mode == "contiguous":
            value = (place + col).load_first(count, self.lanes)
        else:
            buffer, stride = self.k.array(place.element, self.lanes), self.col_strides[number]
            buffer.store(self.k.constant(0, place.element, self.lanes))
            with self.k.loop(count, name="gather") as i:
                (buffer + i).store((place + (i + col) * stride).load())
            value = buffer.load(self.lanes)
        return ~value.equals(0) if scalar is boolean else value

    def _store(self, value: Value, col: Index, count: Index) -> None:
        (scalar, mode), place = self.kernel.accesses[-1], self.places[-1]
        value = value.cast("zext", i8) if scalar is boolean else value
        if mode == "strided":
            buffer, stride = self.k.array(place.element, self.lanes), self.col_strides[self.inputs]
            buffer.store(value)
            with self.k.loop(count, name="scatter") as i:
                (place + (i + col) * stride).store((buffer + i).load())
        elif isinstance(count, Value):
            (place + col).store_first(count, value)
        else:
            (place + col).store(value)
