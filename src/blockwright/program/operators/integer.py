"""The linear layer in integer arithmetic."""

import weakref
from dataclasses import dataclass

import numpy as np

from blockwright.cpu.integer import launch, quantising
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit.call import Call
from blockwright.layout import Layout
from blockwright.program.graph import Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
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
        self, lowering: Lowering, result: Type, x: Region, values: Region, *others: Region | None
    ) -> Region:
        factors = others[3] if len(others) > 3 else None
        factors = factors and lowering.contiguous(factors)
        product = _IntegerProduct(self.outs, self.layout, self.activation, factors)
        return product.lower(lowering, result, x, values, *others[:3])


@dataclass(frozen=True)
class _IntegerProduct(Linear):
    """An `IntegerLinear` with its factors bound, so that it is lowered as a `Linear` is."""

    activations = IntegerLinear.activations
    factors: Region | None = None

    def _make_call(self, lowering: Lowering, call: SparseCall, values: Region) -> Call:
        stored = values.buffer.array
        if stored is None or stored.shape != values.shape or not values.is_contiguous:
            raise ValueError("its weight must be stored, and not computed")
        if (key := (id(stored), call.layout)) not in _weight_sums:
            self.weight_format(values.dtype).verify_values(stored)
            _weight_sums[key] = launch.weight_sums(stored, call.layout)
            weakref.finalize(stored, _weight_sums.pop, key, None)
        sums = lowering.constant(_weight_sums[key])
        return launch.forward(call, self.activation, lowering.machine, sums, self.factors)
