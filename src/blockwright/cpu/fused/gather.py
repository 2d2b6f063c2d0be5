"""result[i] = table[indices[i]], as fp32 if the table is narrower. A bad index fails the step."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.integer.rotation import rotate
from blockwright.jit import streams
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, f32, q8
from blockwright.jit.values import Value
from blockwright.weights.int8_dot import WORD


class GatherCall(NamedTuple, Generic[Field]):
    lookups: Field
    task_lookups: Field
    rows: Field
    width: Field
    step: Ptr[Field]
    table: Ptr[Field]
    scales: Ptr[Field]
    """One for each row of an int8 table."""
    indices: Ptr[Field]
    result: Ptr[Field]
    factors: Ptr[Field]
    """Null, or one for each column of a table in words."""


@dataclass(frozen=True)
class GatherRows:
    stored: Scalar
    index: Scalar
    wraps: bool
    """A negative index counts from the end."""
    strip: int
    """The table is [rows / strip, width, strip], as a dense weight is. Plain tables have 1."""
    in_words: bool = False
    """Then it is [rows / strip, width / 4, strip, 4], as an integer layer's weight is."""
    rotation: int = 0

    @property
    def name(self) -> str:
        return f"gather_{self.stored}_{self.index}_strip{self.strip}"

    def emit(self, k: Builder) -> None:
        arguments, task, _ = add_task_parameters(k)
        call: GatherCall[Value] = read_record(GatherCall, arguments)
        first = task * call.task_lookups
        with k.loop((first + call.task_lookups).at_most(call.lookups), start=first) as i:
            index = Pointer(call.indices, self.index)[i]
            row = (index + call.rows).where(index < 0, index) if self.wraps else index
            is_inside = (row >= 0) & (row < call.rows)
            with k.when(~is_inside, likely=False):
                streams.fail(call.step, index)
            with k.when(is_inside, likely=True):
                copy = self._restore if self.in_words else self._copy
                copy(k, call, row, Pointer(call.result, self.stored.widened) + i * call.width)

    def _restore(self, k: Builder, call: GatherCall[Value], row: Value, to: Pointer) -> None:
        """Undo what was done to the weight to match its layer's rotation and smoothing."""
        start = row // self.strip * (call.width * self.strip) + row % self.strip * WORD
        source, scale = Pointer(call.table, self.stored) + start, Pointer(call.scales, f32)[row]
        with k.loop(call.width, step=self.rotation or WORD, name="run") as col:
            places = [col + offset for offset in range(0, self.rotation or WORD, WORD)]
            words = [(source + place * self.strip).load(WORD) for place in places]
            for place, word in zip(places, rotate(words) if self.rotation else words, strict=True):
                (to + place).store(word * scale)
        with k.when(~call.factors.equals(0)), k.loop(call.width, step=WORD, name="factor") as col:
            (to + col).store((to + col).load(WORD) * (Pointer(call.factors, f32) + col).load(WORD))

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
