"""The linear layer in integer arithmetic."""

import weakref
from dataclasses import dataclass

import numpy as np

from blockwright.cpu.conv.windows import describe_windows
from blockwright.cpu.integer import launch, quantising
from blockwright.layout import Layout
from blockwright.program.graph import Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region, Windows
from blockwright.program.operators.products import Linear, OptionalArray

_weight_sums: dict[tuple[int, Layout], np.ndarray] = {}
"""By the id of the values. They are kept, since every size of request has its own plan."""


@dataclass(frozen=True)
class IntegerLinear(Linear):
    """Each row of `x` is rounded to bytes first.

    An optional sixth operand has a factor for each input, by which `x` is multiplied before that.
    """

    name = "integer_linear"
    activations = "int8"
    reads_windows = True

    def infer(
        self,
        x: Type,
        values: Type,
        scales: Type | None,
        bias: Type | None,
        residual: Type | None,
        factors: Type | None = None,
    ) -> Type:
        result = super().infer(x, values, scales, bias, residual)
        wanted = Type("float32", (self._verify_weight(values, scales),))
        require(factors in (None, wanted), f"the inputs' factors must be {wanted}")
        return result

    def reference(self, x: np.ndarray, values: np.ndarray, *others: OptionalArray) -> np.ndarray:
        rounded = quantising.reference(x, *others[3:])
        result = super().reference(np.nan_to_num(rounded), values, *others[:3])
        return np.where(np.isnan(rounded[..., :1]), np.float32(np.nan), result)

    def lower(
        self,
        lowering: Lowering,
        result: Type,
        x: Region | Windows,
        values: Region,
        *others: Region | None,
    ) -> Region:
        factors = others[3] if len(others) > 3 else None
        if isinstance(x, Windows):
            rows, stride, windows = x.region, 0, describe_windows(x.region.view)
        else:
            rows = self._as_rows(lowering, x)
            stride, windows = rows.strides[0], None
        call = self._describe_call(lowering, x.shape, stride, values, others[2])
        sums = lowering.constant(self._sum_weights(values, call.layout))
        factors = factors and lowering.contiguous(factors)
        unbound = launch.forward(call, self.activation, lowering.machine, sums, factors, windows)
        return self._add_step(lowering, unbound, result, rows, values, *others[:3])

    def _sum_weights(self, values: Region, layout: Layout) -> np.ndarray:
        stored = values.buffer.array
        if stored is None or stored.shape != values.shape or not values.is_contiguous:
            raise ValueError("its weight must be stored, and not computed")
        if (key := (id(stored), layout)) not in _weight_sums:
            self.weight_format(values.dtype).verify_values(stored)
            _weight_sums[key] = launch.weight_sums(stored, layout)
            weakref.finalize(stored, _weight_sums.pop, key, None)
        return _weight_sums[key]


@dataclass(frozen=True)
class IntegerConv(IntegerLinear):
    """A convolution of [image, row, column, channel] in which each image is rounded as a whole."""

    name = "integer_conv"
    window: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
