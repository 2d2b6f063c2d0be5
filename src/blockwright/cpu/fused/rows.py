"""One kernel for a chain of elementwise functions, and of reductions along the last axis.

It works a row at a time, with a pass over the row for each level of reduction and one for the
result. Elementwise values are computed again in each pass that needs them, since the row is in L1.
The operands are the inputs and then the result, which overlaps none of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Literal, NamedTuple

from blockwright.jit import streams
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Cursor, Pointer
from blockwright.jit.scalars import Scalar, boolean, f32, f64, i8, i64
from blockwright.jit.team import Field, read_record
from blockwright.jit.values import Index, Value, Variable


@dataclass(frozen=True)
class Function:
    name: str
    emit: Callable[..., Value] = field(compare=False, repr=False)
    fails: Callable[..., Value] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Reduction:
    name: str
    combine: Callable[[Value, Value], Value] = field(compare=False, repr=False)
    start: Callable[[Scalar], float] = field(compare=False, repr=False)
    averages: bool = False


class Number(NamedTuple):
    text: str
    """Not a float, since 0.0 would equal -0.0, and NaN nothing."""


class Instruction(NamedTuple):
    """Values are numbered: the inputs first, and then the instructions."""

    action: Function | Reduction | Number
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
class Rows:
    accesses: tuple[Access, ...]
    instructions: tuple[Instruction, ...]
    wide_sums: bool = False
    """Rows are so long that fp32 sums would lose digits."""

    @property
    def name(self) -> str:
        names = (own.name for own, *_ in self.instructions if not isinstance(own, Number))
        return "_".join(["rows", *list(dict.fromkeys(names))[:6]])

    def emit(self, k: Builder) -> None:
        arguments, task, _ = (k.parameter(name) for name in ("arguments", "task", "member"))
        plan: RowsPlan[Value] = read_record(RowsPlan, Pointer(arguments, i64))
        count, along = len(self.accesses), Pointer(arguments, i64) + len(RowsPlan._fields)
        axes = along + count
        addresses = axes + plan.axes * (count + 1)
        row_part, first_col = k.variable(0), k.variable(0)
        with k.when(task > 0):
            row_part.set(task // plan.col_parts)
            first_col.set(task % plan.col_parts * plan.task_cols)
        cols = (plan.cols - first_col).at_most(plan.task_cols)
        row = k.variable(row_part * plan.task_rows)
        end = (row + plan.task_rows).at_most(plan.rows)
        more = k.variable(row < end)
        with k.repeat(more):
            places = [
                Cursor(Pointer(addresses[i + 1], _stored(own.scalar)) + first_col * along[i])
                for i, own in enumerate(self.accesses)
            ]
            run, rest = k.variable(axes[0]), k.variable(row.get())
            with k.when(row > 0), k.loop(plan.axes, name="axis") as axis:
                entry = axes + axis * (count + 1)
                position = rest % entry[0]
                rest.set(rest // entry[0])
                run.set((run - position).where(axis.equals(0), run))
                for i, place in enumerate(places):
                    place.advance(position * entry[i + 1])
            run.set(run.at_most(end - row))
            with k.loop(run, name="row"):
                _Row(self, places, along, cols, addresses[0]).compute()
                for i, place in enumerate(places):
                    place.advance(axes[i + 1])
            row += run
            more.set(row < end)


def _stored(scalar: Scalar) -> Scalar:
    return i8 if scalar is boolean else scalar


class _Row:
    def __init__(
        self, code: Rows, places: list[Cursor], along: Pointer, cols: Value, step: Value
    ) -> None:
        self.k, self.code, self.places, self.along = cols.k, code, places, along
        self.cols, self.step, self.lanes = cols, step, 2 * cols.k.target.lanes(f32)
        self.inputs = len(places) - 1
        self.varies = [own.mode != "single" for own in code.accesses[:-1]]
        self.levels = [0] * self.inputs
        for action, _, operands in code.instructions:
            varies, reduces = any(self.varies[i] for i in operands), isinstance(action, Reduction)
            self.varies.append(varies and not reduces)
            level = max((self.levels[i] for i in operands), default=0)
            self.levels.append(level + (varies and reduces))
        self.known: dict[int, Value] = {}

    def _instruction(self, number: int) -> Instruction:
        return self.code.instructions[number - self.inputs]

    def compute(self) -> None:
        last = len(self.levels) - 1
        for level in range(max(self.levels) + 1):
            singles = [
                i for i, own in enumerate(self.levels) if own == level and not self.varies[i]
            ]
            if reductions := [i for i in singles if self._reduces_row(i)]:
                self._reduce(reductions)
            for number in singles:
                self._value(number, self.known, 0, 1)
        if self.code.accesses[-1].mode == "single":
            self._store(self.known[last], 0, 1)
            return

        def store(col: Value, count: Index) -> None:
            self._store(self._vector(last, dict(self.known), col, count), col, count)

        self._each_vector(store)

    def _reduces_row(self, number: int) -> bool:
        operands = self._instruction(number).operands if number >= self.inputs else ()
        return any(self.varies[i] for i in operands)

    def _each_vector(self, use: Callable[[Value, Index], None]) -> None:
        whole = self.cols // self.lanes * self.lanes
        with self.k.loop(whole, step=self.lanes, name="inner") as col:
            use(col, self.lanes)
        with self.k.when(whole < self.cols):
            use(whole, self.cols - whole)

    def _reduce(self, numbers: list[int]) -> None:
        k, totals = self.k, dict[int, Variable]()
        for number in numbers:
            action, scalar, _ = self._instruction(number)
            assert isinstance(action, Reduction)
            scalar = f64 if scalar is f32 and self.code.wide_sums else scalar
            totals[number] = k.variable(k.constant(action.start(scalar), scalar, self.lanes))

        def add(col: Value, count: Index) -> None:
            seen = dict(self.known)
            for number, total in totals.items():
                action, _, (operand,) = self._instruction(number)
                assert isinstance(action, Reduction)
                value = self._vector(operand, seen, col, count)
                value = value.cast("fpext", f64) if total.scalar is f64 else value
                combined = action.combine(total.get(), value)
                if isinstance(count, Value):
                    combined = combined.where(k.first_lanes(count, self.lanes), total)
                total.set(combined)

        self._each_vector(add)
        for number, total in totals.items():
            action, value = self._instruction(number).action, total.get()
            assert isinstance(action, Reduction)
            while half := value.lanes // 2:
                halves = value.shuffle(range(half)), value.shuffle(range(half, 2 * half))
                value = action.combine(*halves)
            if action.averages:
                value = value / self.cols.cast("sitofp", value.scalar)
            self.known[number] = value.cast("fptrunc", f32) if value.scalar is f64 else value

    def _vector(self, number: int, seen: dict[int, Value], col: Index, count: Index) -> Value:
        value = self._value(number, seen, col, count)
        return value if self.varies[number] else value.splat(self.lanes)

    def _value(self, number: int, seen: dict[int, Value], col: Index, count: Index) -> Value:
        if number not in seen:
            compute = self._load if number < self.inputs else partial(self._apply, seen=seen)
            seen[number] = compute(number, col, count)
        return seen[number]

    def _apply(self, number: int, col: Index, count: Index, seen: dict[int, Value]) -> Value:
        k, (action, scalar, operands) = self.k, self._instruction(number)
        if isinstance(action, Number):
            return k.constant((float if scalar.is_float else int)(action.text), scalar)
        find = self._vector if self.varies[number] else self._value
        values = [find(operand, seen, col, count) for operand in operands]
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
        (scalar, mode), place = self.code.accesses[number], self.places[number]
        if mode == "single":
            value = place.load()
        elif mode == "contiguous":
            value = (place + col).load_first(count, self.lanes)
        else:
            room, stride = self.k.array(place.element, self.lanes), self.along[number]
            room.store(self.k.constant(0, place.element, self.lanes))
            with self.k.loop(count, name="gather") as i:
                (room + i).store((place + (i + col) * stride).load())
            value = room.load(self.lanes)
        return ~value.equals(0) if scalar is boolean else value

    def _store(self, value: Value, col: Index, count: Index) -> None:
        (scalar, mode), place = self.code.accesses[-1], self.places[-1]
        value = value.cast("zext", i8) if scalar is boolean else value
        if mode == "strided":
            room, stride = self.k.array(place.element, self.lanes), self.along[self.inputs]
            room.store(value)
            with self.k.loop(count, name="scatter") as i:
                (place + (i + col) * stride).store((room + i).load())
        elif isinstance(count, Value):
            (place + col).store_first(count, value)
        else:
            (place + col).store(value)
