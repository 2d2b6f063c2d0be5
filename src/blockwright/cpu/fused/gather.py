"""result[i] = table[indices[i]], as fp32 if the table is narrower. A bad index fails the step."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.jit import streams
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, f32, i64, q8
from blockwright.jit.team import Field, read_record
from blockwright.jit.values import Value


class GatherCall(NamedTuple, Generic[Field]):
    items: Field
    task_items: Field
    rows: Field
    width: Field
    step: Field
    table: Field
    scales: Field
    """One for each row of an int8 table."""
    indices: Field
    result: Field


@dataclass(frozen=True)
class GatherRows:
    stored: Scalar
    index: Scalar
    wraps: bool
    """A negative index counts from the end."""
    strip: int
    """The table is [rows / strip, width, strip], as a dense weight is. Plain tables have 1."""

    @property
    def name(self) -> str:
        return f"gather_{self.stored}_{self.index}_strip{self.strip}"

    def emit(self, k: Builder) -> None:
        arguments, task, _ = (k.parameter(name) for name in ("arguments", "task", "member"))
        call: GatherCall[Value] = read_record(GatherCall, Pointer(arguments, i64))
        first = task * call.task_items
        with k.loop((first + call.task_items).at_most(call.items), start=first) as item:
            given = Pointer(call.indices, self.index)[item]
            row = (given + call.rows).where(given < 0, given) if self.wraps else given
            is_inside = (row >= 0) & (row < call.rows)
            with k.when(~is_inside, likely=False):
                streams.fail(call.step, given)
            with k.when(is_inside, likely=True):
                self._copy(
                    k, call, row, Pointer(call.result, self.stored.widened) + item * call.width
                )

    def _copy(self, k: Builder, call: GatherCall[Value], row: Value, to: Pointer) -> None:
        start = row // self.strip * (call.width * self.strip) + row % self.strip
        source, lanes = Pointer(call.table, self.stored) + start, 2 * k.target.lanes(f32)
        scale = Pointer(call.scales, f32)[row] if self.stored is q8 else None

        def copy(col: Value, count: int) -> None:
            value = (source + col * self.strip).load(count)
            (to + col).store(value if scale is None else value * scale)

        whole = call.width // lanes * lanes if self.strip == 1 else 0
        with k.loop(whole, step=lanes, name="inner") as col:
            copy(col, lanes)
        with k.loop(call.width, start=whole, name="inner.tail") as col:
            copy(col, 1)
