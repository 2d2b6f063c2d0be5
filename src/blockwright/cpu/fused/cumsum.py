"""Running sums along contiguous rows. Those of fp32 are kept in fp64."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, f32, f64


class CumSumCall(NamedTuple, Generic[Field]):
    rows: Field
    cols: Field
    source: Ptr[Field]
    result: Ptr[Field]


@dataclass(frozen=True)
class RunningSums:
    scalar: Scalar

    @property
    def name(self) -> str:
        return f"cumsum_{self.scalar}"

    def emit(self, k: Builder) -> None:
        arguments, _, _ = add_task_parameters(k)
        rows, cols, is_real = arguments[0], arguments[1], self.scalar is f32
        source, result = (Pointer(arguments[i], self.scalar) for i in (2, 3))
        with k.loop(rows * cols, step=cols, name="row") as first:
            total = k.accumulator(f64 if is_real else self.scalar, 1)
            with k.loop(first + cols, start=first, name="inner") as i:
                value = (source + i).load()
                total += value.cast("fpext", f64) if is_real else value
                (result + i).store(total.cast("fptrunc", f32) if is_real else total.get())
