"""A row of fp32 as bytes: x is about `step` x (byte - `zero`), and 0 is exact.

The row's range, with 0 in it, is cut into 253 steps, so that rounding both ends outwards still
stays within [-127, 127]. A row that holds NaN or infinity has a step of NaN.

With `factors`, the row is first multiplied by them, in fp32. That *smooths* it: an input that is
always far larger than the others no longer sets their step. With a `rotation`, it is then mixed as
`rotation.py` says, which does the same for inputs that are large only now and then.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.integer.dots import input_offset
from blockwright.cpu.integer.rotation import reference as rotated
from blockwright.cpu.integer.rotation import rotate
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i8, i32
from blockwright.jit.values import Index, Value, concatenate
from blockwright.weights.int8_dot import WORD

_SHARE = float(np.float32(1 / 253))
_VECTORS = 2  # that are read at once
_LEAST_STEP = 2.0**-126
ROUNDER = 1.5 * 2**23  # added to this, a number is rounded, and lies in the low bits
ROUNDER_BITS = 0x4B400000  # an integer added to these bits is, as a float, itself plus ROUNDER
SLACK = 64
"""Bytes after a row that may be overwritten."""

_Size = TypeVar("_Size", int, Value)


class Run(NamedTuple):
    """`length` elements of a row that lie together, from its element `first` on."""

    start: Pointer
    first: Index
    length: Value


def for_each_vector(
    run: Run,
    factors: Pointer | None,
    visit: Callable[[Value, Index, Value], None],
    rotation: int = 0,
) -> None:
    """Call `visit(place in the row, elements present, smoothed vector)`. Spare lanes are zeros."""
    (start, first, length), k = run, run.start.k
    lanes = _VECTORS * k.target.lanes(f32)

    def load(col: Value, present: Index, count: int) -> Value:
        x = (start + col).load_first(present, count)
        return x if factors is None else x * (factors + first + col).load_first(present, count)

    def read(col: Value, present: Index) -> None:
        visit(col + first, present, load(col, present, lanes))

    if rotation:
        with k.loop(length, step=rotation, name="rotate") as col:
            one = lanes // _VECTORS
            mixed = rotate([load(col + i, one, one) for i in range(0, rotation, one)])
            for i in range(0, len(mixed), _VECTORS):
                visit(col + first + i * one, lanes, concatenate(mixed[i : i + _VECTORS]))
        return
    whole = length // lanes * lanes
    with k.loop(whole, step=lanes, name="quantise") as col:
        read(col, lanes)
    with k.when(whole < length):
        read(whole, length - whole)


class Bounds(NamedTuple):
    least: Value
    most: Value
    nan_flag: Value
    """Zero, or NaN if any number was not finite."""


class BoundsFinder:
    def __init__(self, k: Builder) -> None:
        lanes = _VECTORS * k.target.lanes(f32)
        self._low, self._high, self._nan_flag = (k.accumulator(f32, lanes) for _ in range(3))

    def add(self, x: Value) -> None:
        self._low.set(self._low.at_most(x))
        self._high.set(self._high.at_least(x))
        self._nan_flag += x * 0

    def result(self) -> Bounds:
        least, most = self._low.reduce(Value.at_most), self._high.reduce(Value.at_least)
        return Bounds(least, most, self._nan_flag.fold(1))


class Rounding(NamedTuple):
    step: Value
    inverse: Value
    shift: Value

    @classmethod
    def within(cls, bounds: Bounds) -> "Rounding":
        least, most, nan_flag = bounds
        # Halved first, so that the range cannot overflow.
        step = ((most * 0.5 - least * 0.5) * (2 * _SHARE)).at_least(_LEAST_STEP)
        inverse = 1 / step
        zero = (input_offset(least.k.target) - 127) - (least * inverse + ROUNDER - ROUNDER)
        return cls(step + nan_flag, inverse, zero + ROUNDER)

    def to_bytes(self, x: Value) -> Value:
        return (x * self.inverse + self.shift).cast("bitcast", i32).cast("trunc", i8)

    def store(self, step_at: Pointer, zero_at: Pointer) -> None:
        """The step, and the zero negated, as an int32."""
        step_at.to(f32).store(self.step)
        zero_at.to(i32).store(ROUNDER_BITS - self.shift.cast("bitcast", i32))


@contextmanager
def quantise(
    k: Builder,
    runs: Callable[[Value], AbstractContextManager[Run]],
    count: Value,
    to: Matrix,
    factors: Pointer | None = None,
    rotation: int = 0,
) -> Iterator[tuple[Value, Rounding]]:
    """Write the bytes of `count` rows, and run the block with each one's number and rounding.

    `runs(row)` loops over a row's runs, in order.
    """
    # A row is written after the next has been measured, so that nothing waits for its step.
    kept = [k.accumulator(f32, 1) for _ in Rounding._fields]
    with k.loop(count + 1, name="row") as row:
        last = Rounding(*(field.get() for field in kept))
        with k.when(row < count):
            finder = BoundsFinder(k)
            with runs(row) as run:
                for_each_vector(run, factors, lambda _, __, x: finder.add(x), rotation)
            rounding = Rounding.within(finder.result())
            for field, value in zip(kept, rounding, strict=True):
                field.set(value)
            yield row, rounding
        with k.when(row > 0), runs(row - 1) as run:
            line = to.at(row - 1).to(i8)
            for_each_vector(
                run, factors, lambda col, _, x: (line + col).store(last.to_bytes(x)), rotation
            )


def rounded_stride(ins: _Size) -> _Size:
    """The words from one *rounded row* to the next. Its step and negated zero are its last two."""
    return (ins + (SLACK - 1)) // SLACK * (SLACK // WORD) + SLACK // WORD


def reference(x: np.ndarray, factors: np.ndarray | None = None, rotation: int = 0) -> np.ndarray:
    """What the bytes of each row stand for, in float64."""
    with np.errstate(all="ignore"):
        x = rotated(x if factors is None else x * factors, rotation)
        least, most = (pick(x, -1, keepdims=True, initial=0) for pick in (np.min, np.max))
        step = np.maximum((most * 0.5 - least * 0.5) * (2 * _SHARE), _LEAST_STEP)
        inverse = (1 / step).astype(float)
        zero = -127 - np.rint(least * inverse)
        rounded = (np.rint(x * inverse + zero) - zero) * step
    return np.where(np.isfinite(x).all(-1, keepdims=True), rounded, np.nan)
