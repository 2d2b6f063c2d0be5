"""AdamW's whole step, for many tensors in one call. Each task takes its share of every tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.functions import sqrt
from blockwright.cpu.common.hashing import scramble
from blockwright.cpu.common.launch import Machine
from blockwright.jit.builder import Builder
from blockwright.jit.call import (
    Double,
    Field,
    Ptr,
    add_task_parameters,
    make_call_packer,
    read_record,
    runtime_arguments,
)
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, bf16, f32, f64, i32, i64
from blockwright.jit.values import Value

PLAIN_BLOCK = 8192
"""Of a tensor with no gates or rates: the unit in which it is shared out."""
_WORK_PER_VALUE = 16  # multiplications that take as long


class _StepArguments(NamedTuple, Generic[Field]):
    """The `StepSettings` follow."""

    tasks: Field
    tensors: Field
    table: Ptr[Field]
    """A `TensorEntry` for each tensor."""
    step: Field


class StepSettings(NamedTuple, Generic[Field]):
    rate: Double[Field]
    """The learning rate, with the first moment's bias corrected."""
    decay: Double[Field]
    """The share of a weight that it loses."""
    beta1: Double[Field]
    beta2: Double[Field]
    rest1: Double[Field]
    """1 - beta1"""
    rest2: Double[Field]
    correction: Double[Field]
    """The bias correction of the second moment's square root."""
    eps: Double[Field]
    sigmas: Double[Field]
    """A gradient is clipped to this many times the second moment's square root."""


_SETTINGS = len(StepSettings._fields)
_pack = make_call_packer(*runtime_arguments(_StepArguments), *runtime_arguments(StepSettings))


class TensorEntry(NamedTuple, Generic[Field]):
    """One tensor, whose four arrays lie in one order. A block whose scale is NaN is frozen."""

    values: Ptr[Field]
    grad: Ptr[Field]
    mean: Ptr[Field]
    square: Ptr[Field]
    scales: Ptr[Field]
    """Each block's factor on the learning rate, or null."""
    size: Field
    block: Field


def _round_stochastically(x: Value, noise: Value) -> Value:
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
        arguments, task, _ = add_task_parameters(k)
        tasks, count, table, step = read_record(_StepArguments, arguments)
        real, doubles = self.dtype.widened, (arguments + len(_StepArguments._fields)).to(f64)
        settings = StepSettings(*(self._narrow(doubles[i]) for i in range(_SETTINGS)))
        lanes, seed = k.target.lanes(real), scramble(step.cast("trunc", i32))
        with k.loop(count, name="tensor") as index:
            tensor: TensorEntry[Value] = read_record(TensorEntry, Pointer(table, i64), index)
            blocks = (tensor.size + tensor.block - 1) // tensor.block
            with k.loop(
                blocks * (task + 1) // tasks, start=blocks * task // tasks, name="block"
            ) as block:
                scale, first = k.variable(k.constant(1, real)), block * tensor.block
                with k.when(~tensor.scales.equals(0)):
                    scale.set(Pointer(tensor.scales, real)[block])
                scaled = settings._replace(rate=settings.rate * scale, decay=settings.decay * scale)
                end = (first + tensor.block).at_most(tensor.size)
                with k.when(scale.equals(scale)):
                    whole = end - (end - first) % lanes
                    with k.loop(whole, start=first, step=lanes, name="inner") as at:
                        self._emit_vector(tensor, scaled, at, lanes, seed)
                    with k.loop(end, start=whole, name="inner.tail") as at:
                        self._emit_vector(tensor, scaled, at, 1, seed)

    def _narrow(self, number: Value) -> Value:
        return number if self.dtype is f64 else number.cast("fptrunc", f32)

    def _emit_vector(
        self,
        tensor: TensorEntry[Value],
        settings: StepSettings[Value],
        at: Value,
        lanes: int,
        seed: Value,
    ) -> None:
        values, grads = (Pointer(address, self.dtype) + at for address in tensor[:2])
        means, squares = (Pointer(address, self.moments) + at for address in tensor[2:4])
        # Prefetching these made the step a tenth slower on Zen 4.
        grad = grads.load(lanes)
        square = squares.load(lanes) * settings.beta2 + grad * grad * settings.rest2
        root = sqrt(square)
        if self.clips:
            grad = grad.at_most(root * settings.sigmas).at_least(0 - root * settings.sigmas)
        mean = means.load(lanes) * settings.beta1 + grad * settings.rest1
        change = mean * settings.rate / (root * settings.correction + settings.eps)
        values.store(values.load(lanes) * (1 - settings.decay) - change)
        if self.moments is bf16:
            noise = scramble((at.k.lane_numbers(lanes) + at.cast("trunc", i32)) ^ seed)
            mean = _round_stochastically(mean, noise)
            square = _round_stochastically(square, noise >> 16)
        means.store(mean)
        squares.store(square)


def run(
    kernel: AdamWStep,
    machine: Machine,
    tensors: Sequence[TensorEntry[int]] | np.ndarray,
    settings: StepSettings[float],
    step: int,
) -> None:
    """The caller vouches for the addresses."""
    table = np.ascontiguousarray(tensors, np.int64).reshape(-1, len(TensorEntry._fields))
    values = int(table[:, TensorEntry._fields.index("size")].sum())
    threads = threads_for(values * _WORK_PER_VALUE, machine.threads)
    header = machine.load_kernel(kernel, threads, threads)
    machine.pool.run(_pack(*header, threads, len(tensors), table.ctypes.data, step, *settings))
