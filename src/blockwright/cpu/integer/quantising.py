"""A row of fp32 as bytes: x is about `step` x (byte - `zero`), and 0 is exact.

The row's range, with 0 in it, is cut into 253 steps, so that rounding both ends outwards still
stays within [-127, 127]. A row that holds NaN or infinity has a step of NaN.

With `factors`, the row is first multiplied by them, in fp32. That *smooths* it: an input that is
always far larger than the others no longer sets their step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np

from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.integer.dots import input_offset
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i8, i32
from blockwright.jit.values import Index, Value

_SHARE = float(np.float32(1 / 253))
_LEAST_STEP = 2.0**-126
ROUNDER = 1.5 * 2**23  # added to this, a number is rounded, and lies in the low bits
ROUNDER_BITS = 0x4B400000  # an integer added to these bits is, as a float, itself plus ROUNDER
SLACK = 64
"""Bytes after a row that may be overwritten."""


class Run(NamedTuple):
    """`length` elements of a row that lie together, from its element `first` on."""

    start: Pointer
    first: Index
    length: Value


@contextmanager
def quantise(
    k: Builder,
    runs: Callable[[Value], AbstractContextManager[Run]],
    count: Value,
    to: Matrix,
    factors: Pointer | None = None,
) -> Iterator[tuple[Value, Value, Value]]:
    """Write the bytes of `count` rows, and run the block with each one's number, step and zero.

    `runs(row)` loops over a row's runs, in order.
    """
    lanes = 2 * k.target.lanes(f32)

    def for_each_vector(row: Value, visit: Callable[[Value, Value], None]) -> None:
        def read(col: Value, present: Index) -> None:
            x = (start + col).load_first(present, lanes)
            if factors is not None:
                x = x * (factors + first + col).load_first(present, lanes)
            visit(col + first, x)

        with runs(row) as (start, first, length):
            whole = length // lanes * lanes
            with k.loop(whole, step=lanes, name="quantise") as col:
                read(col, lanes)
            with k.when(whole < length):
                read(whole, length - whole)

    def measure(_: Value, x: Value) -> None:
        low.set(low.at_most(x))
        high.set(high.at_least(x))
        nan_flag.set(nan_flag + x * 0)

    def write(col: Value, x: Value) -> None:
        level = (x * last_inverse + last_shift).cast("bitcast", i32).cast("trunc", i8)
        (to.at(row - 1).to(i8) + col).store(level)

    # A row is written after the next has been measured, so that nothing waits for its step.
    inverse, shift = k.accumulator(f32, 1), k.accumulator(f32, 1)
    with k.loop(count + 1, name="row") as row:
        last_inverse, last_shift = inverse.get(), shift.get()
        with k.when(row < count):
            low, high, nan_flag = (k.accumulator(f32, lanes) for _ in range(3))
            for_each_vector(row, measure)
            least, most = low.reduce(Value.at_most), high.reduce(Value.at_least)
            # Halved first, so that the range cannot overflow.
            step = ((most * 0.5 - least * 0.5) * (2 * _SHARE)).at_least(_LEAST_STEP)
            inverse.set(1 / step)
            zero = (input_offset(k.target) - 127) - (least * inverse + ROUNDER - ROUNDER)
            shift.set(zero + ROUNDER)
            yield row, step + nan_flag.fold(1), shift.get().cast("bitcast", i32) - ROUNDER_BITS
        with k.when(row > 0):
            for_each_vector(row - 1, write)


def reference(x: np.ndarray, factors: np.ndarray | None = None) -> np.ndarray:
    """What the bytes of each row stand for, in float64."""
    with np.errstate(all="ignore"):
        x = x if factors is None else x * factors
        least, most = (pick(x, -1, keepdims=True, initial=0) for pick in (np.min, np.max))
        step = np.maximum((most * 0.5 - least * 0.5) * (2 * _SHARE), _LEAST_STEP)
        inverse = (1 / step).astype(float)
        zero = -127 - np.rint(least * inverse)
        rounded = (np.rint(x * inverse + zero) - zero) * step
    return np.where(np.isfinite(x).all(-1, keepdims=True), rounded, np.nan)
