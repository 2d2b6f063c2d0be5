"""table[indices[i]] = combine(table[indices[i]], updates[i]), in order. A bad index fails."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.common import functions
from blockwright.jit import streams
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, f32, i64
from blockwright.jit.values import Value

COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "set": lambda old, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
}


class ScatterCall(NamedTuple, Generic[Field]):
    updated_rows: Field
    rows: Field
    width: Field
    step: Ptr[Field]
    table: Ptr[Field]
    indices: Ptr[Field]
    updates: Ptr[Field]


@dataclass(frozen=True)
class ScatterRows:
    scalar: Scalar
    combine: str
    wraps: bool
    """A negative index counts from the end."""

    @property
    def name(self) -> str:
        return f"scatter_{self.combine}_{self.scalar}"

    def emit(self, k: Builder) -> None:
        arguments, _, _ = add_task_parameters(k)
        call: ScatterCall[Value] = read_record(ScatterCall, arguments)
        with k.loop(call.updated_rows) as i:
            index = Pointer(call.indices, i64)[i]
            row = (index + call.rows).where(index < 0, index) if self.wraps else index
            is_inside = (row >= 0) & (row < call.rows)
            with k.when(~is_inside, likely=False):
                streams.fail(call.step, index)
            with k.when(is_inside, likely=True):
                to = Pointer(call.table, self.scalar) + row * call.width
                self._update(k, to, Pointer(call.updates, self.scalar) + i * call.width, call.width)

    def _update(self, k: Builder, to: Pointer, source: Pointer, width: Value) -> None:
        def update(col: Value, lanes: int) -> None:
            old, new = ((side + col).load(lanes) for side in (to, source))
            (to + col).store(COMBINERS[self.combine](old, new))

        lanes = k.target.lanes(f32)
        whole = width // lanes * lanes
        with k.loop(whole, step=lanes, name="inner") as col:
            update(col, lanes)
        with k.loop(width, start=whole, name="inner.tail") as col:
            update(col, 1)
