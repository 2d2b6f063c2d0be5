"""AdamW's whole step, for many tensors in one call. Each task takes its share of every tensor."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.functions import sqrt
from blockwright.cpu.common.hashing import scrambled
from blockwright.cpu.common.launch import Machine, pack_call
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, bf16, f32, f64, i32, i64
from blockwright.jit.team import Field, read_record
from blockwright.jit.values import Value

PLAIN_BLOCK = 8192
"""Of a tensor with no gates or rates: the unit in which it is shared out."""
_WORK_PER_VALUE = 16  # multiplications that take as long


class StepSettings(NamedTuple, Generic[Field]):
    """One step's settings."""

    rate: Field
    """With the first moment's bias corrected."""
    decay: Field
    """The share of a weight that it loses."""
    beta1: Field
    beta2: Field
    rest1: Field
    rest2: Field
    correction: Field
    """Of the second moment's root."""
    eps: Field
    sigmas: Field


class TensorEntry(NamedTuple, Generic[Field]):
    """One tensor, whose four arrays lie in one order. A block whose scale is NaN is frozen."""

    values: Field
    grad: Field
    mean: Field
    square: Field
    scales: Field
    """Each block's factor on the learning rate, or null."""
    size: Field
    block: Field


def _stochastic(x: Value, noise: Value) -> Value:
    """A bf16 that is right on average. To nearest, a slow moving mean would never move."""
    bits = (x.cast("bitcast", i32) + (noise & 0xFFFF)) & -0x10000
    return bits.cast("bitcast", f32).where(x.equals(x), x)


@dataclass(frozen=True)
class AdamWStep:
    dtype: Scalar
    moments: Scalar
    clips: bool

    @property
    def name(self) -> str:
        return f"adamw_{self.dtype}_{self.moments}" + "_clipped" * self.clips

    def emit(self, k: Builder) -> None:
        arguments = Pointer(k.parameter("arguments"), i64)
        task, _ = k.parameter("task"), k.parameter("member")
        tasks, count, table, step = (arguments[own] for own in range(4))
        real, given = self.dtype.widened, (arguments + 4).to(f64)
        numbers = StepSettings(*(self._narrow(given[i]) for i in range(len(StepSettings._fields))))
        lanes, seed = k.target.lanes(real), scrambled(step.cast("trunc", i32))
        with k.loop(count, name="tensor") as index:
            entry: TensorEntry[Value] = read_record(
                TensorEntry, Pointer(table, i64) + index * len(TensorEntry._fields)
            )
            blocks = (entry.size + entry.block - 1) // entry.block
            with k.loop(
                blocks * (task + 1) // tasks, start=blocks * task // tasks, name="block"
            ) as block:
                scale, first = k.variable(k.constant(1, real)), block * entry.block
                with k.when(~entry.scales.equals(0)):
                    scale.set(Pointer(entry.scales, real)[block])
                own = numbers._replace(rate=numbers.rate * scale, decay=numbers.decay * scale)
                end = (first + entry.block).at_most(entry.size)
                with k.when(scale.equals(scale)):
                    whole = end - (end - first) % lanes
                    with k.loop(whole, start=first, step=lanes, name="inner") as at:
                        self._emit_vector(entry, own, at, lanes, seed)
                    with k.loop(end, start=whole, name="inner.tail") as at:
                        self._emit_vector(entry, own, at, 1, seed)

    def _narrow(self, number: Value) -> Value:
        return number if self.dtype is f64 else number.cast("fptrunc", f32)

    def _emit_vector(
        self,
        entry: TensorEntry[Value],
        numbers: StepSettings[Value],
        at: Value,
        lanes: int,
        seed: Value,
    ) -> None:
        values, grads = (Pointer(own, self.dtype) + at for own in entry[:2])
        means, squares = (Pointer(own, self.moments) + at for own in entry[2:4])
        # Prefetching these made the step a tenth slower on Zen 4.
        grad = grads.load(lanes)
        square = squares.load(lanes) * numbers.beta2 + grad * grad * numbers.rest2
        root = sqrt(square)
        if self.clips:
            grad = grad.at_most(root * numbers.sigmas).at_least(0 - root * numbers.sigmas)
        mean = means.load(lanes) * numbers.beta1 + grad * numbers.rest1
        change = mean * numbers.rate / (root * numbers.correction + numbers.eps)
        values.store(values.load(lanes) * (1 - numbers.decay) - change)
        if self.moments is bf16:
            noise = scrambled((at.k.lane_numbers(lanes) + at.cast("trunc", i32)) ^ seed)
            mean, square = _stochastic(mean, noise), _stochastic(square, noise >> 16)
        means.store(mean)
        squares.store(square)


def run(
    code: AdamWStep,
    machine: Machine,
    entries: Sequence[TensorEntry[int]],
    numbers: StepSettings[float],
    step: int,
) -> None:
    """The caller vouches for the addresses."""
    table = np.array(entries, np.int64)
    threads = threads_for(sum(own.size for own in entries) * _WORK_PER_VALUE, machine.threads)
    fields = threads, len(entries), table.ctypes.data, step
    floats = struct.pack(f"{len(numbers)}d", *numbers)
    machine.pool.run(pack_call(code, machine, threads, threads, fields) + floats)
