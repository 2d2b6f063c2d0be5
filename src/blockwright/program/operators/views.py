"""Views: operators that change only the shape, strides or offset of their operand."""

from dataclasses import dataclass

import numpy as np

from blockwright.program.graph import Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.sizes import (
    Shape,
    Size,
    broadcast,
    may_be_ascending,
    may_equal,
    may_match,
    product,
)


@dataclass(frozen=True)
class Reshape(Operator):
    """It copies only where strides cannot describe the result."""

    name = "reshape"
    shape: Shape

    def infer(self, x: Type) -> Type:
        result = x.with_shape(self.shape)
        require(may_equal(product(x.shape), product(self.shape)), f"it cannot become {result}")
        return result

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)  # type: ignore[arg-type]

    def lower(self, lowering: Lowering, result: Type, x: Region) -> Region:
        return lowering.reshape(x, result.dims)


@dataclass(frozen=True)
class Transpose(Operator):
    name = "transpose"
    axes: tuple[int, ...]

    def infer(self, x: Type) -> Type:
        require(sorted(self.axes) == list(range(x.rank)), "axes must name each dimension once")
        return x.with_shape([x.shape[axis] for axis in self.axes])

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.axes)

    def lower(self, lowering: Lowering, result: Type, x: Region) -> Region:
        return x.transpose(self.axes)


@dataclass(frozen=True)
class Slice(Operator):
    """`count` elements from `start`. The step may be negative."""

    name = "slice"
    axis: int
    start: Size
    count: Size
    step: int = 1

    def infer(self, x: Type) -> Type:
        require(0 <= self.axis < x.rank and self.step, "it needs one of the axes, and a step")
        if isinstance(self.count, int) and self.count:
            for end in (self.start, self.start + (self.count - 1) * self.step):
                is_inside = may_be_ascending(0, end, x.shape[self.axis] - 1)
                require(is_inside, f"index {end} is outside axis {self.axis}")
        return x.with_shape([*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :]])

    def reference(self, x: np.ndarray) -> np.ndarray:
        skipped = (slice(None),) * self.axis
        return x[*skipped, self.start :: self.step][*skipped, : self.count]

    def lower(self, lowering: Lowering, result: Type, x: Region) -> Region:
        return x.slice(self.axis, self.start, self.count, self.step)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Expand(Operator):
    name = "expand"
    shape: Shape

    def infer(self, x: Type) -> Type:
        result = x.with_shape(self.shape)
        require(may_match(broadcast(self.shape, x.shape), self.shape), f"it cannot become {result}")
        return result

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)  # type: ignore[arg-type]

    def lower(self, lowering: Lowering, result: Type, x: Region) -> Region:
        return x.expand(result.dims)
