"""What the operators that read a stored weight or table tell other code about it."""

import math
from typing import Any, NamedTuple

from blockwright.cpu.integer import rotation
from blockwright.layout import Layout
from blockwright.program.graph import Operator, Value, require
from blockwright.weights.base import WeightFormat


class WeightOperands(NamedTuple):
    values: Value
    scales: Value | None
    format: WeightFormat | None
    """None for a table that is looked up as it is."""
    outs: int | None
    """None for a table that lies row by row."""
    layout: Layout | None = None

    @property
    def matrix_shape(self) -> tuple[int, int]:
        dims = self.values.type.dims
        if self.format is None or self.outs is None:
            return dims[0], math.prod(dims[1:])
        return (
            self.layout.shape if self.layout else (self.outs, self.format.unpacked_shape(dims)[1])
        )


class WeightOperator(Operator):
    def weight(self, *operands: Any, **_: Any) -> WeightOperands:
        """Pick the weight out of a node's operands."""
        raise NotImplementedError


def check_rotation(size: int, inputs: int) -> None:
    fits = not size or (size in rotation.SIZES and inputs % size == 0)
    require(fits, f"a rotation must be one of {rotation.SIZES}, and divide the inputs")
