"""Operators that copy their operands into parts of one result."""

from dataclasses import dataclass

import numpy as np

from blockwright.program.graph import VALUE_TYPES, Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Padded, Region
from blockwright.program.sizes import Shape, may_be_ascending, may_match


@dataclass(frozen=True)
class Concat(Operator):
    name = "concat"
    axis: int

    def infer(self, first: Type, *others: Type) -> Type:
        require(first.dtype in VALUE_TYPES, f"it cannot copy {first.dtype}")
        require(0 <= self.axis < first.rank, f"there is no axis {self.axis}")
        shape = list(first.shape)
        for other in others:
            is_alike = (other.dtype, other.rank) == (first.dtype, first.rank)
            require(is_alike, "the parts differ in kind")
            shape[self.axis] += other.shape[self.axis]
        for part in others:
            grown = (*part.shape[: self.axis], shape[self.axis], *part.shape[self.axis + 1 :])
            require(may_match(grown, tuple(shape)), "the parts differ on another axis")
        return first.with_shape(shape)

    def reference(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)

    def lower(self, lowering: Lowering, result: Type, *parts: Region) -> Region:
        whole, start = lowering.empty(result), 0
        for part in parts:
            lowering.copy(part, whole.slice(self.axis, start, part.shape[self.axis]))
            start += part.shape[self.axis]
        return whole


@dataclass(frozen=True)
class Pad(Operator):
    name = "pad"
    before: Shape
    after: Shape

    def infer(self, x: Type, fill: Type) -> Type:
        require(x.dtype in VALUE_TYPES, f"it cannot copy {x.dtype}")
        require(fill == Type(x.dtype, ()), "the fill must be one number of the same dtype")
        require(len(self.before) == len(self.after) == x.rank, "each axis needs its two margins")
        require(
            all(may_be_ascending(0, size) for size in self.before + self.after),
            "a margin is negative",
        )
        axes = zip(self.before, x.shape, self.after, strict=True)
        return x.with_shape([before + size + after for before, size, after in axes])

    def reference(self, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
        margins = np.array([self.before, self.after], int).T
        return np.pad(x, margins, constant_values=fill) if x.ndim else x

    def lower(self, lowering: Lowering, result: Type, x: Region, fill: Region) -> Padded:
        return Padded(x, self.before, result.dims, fill)  # type: ignore[arg-type]
