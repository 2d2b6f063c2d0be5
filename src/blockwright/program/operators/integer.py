"""The linear layer in integer arithmetic."""

import weakref
from dataclasses import dataclass

import numpy as np

from blockwright.cpu.integer import launch, quantising
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit.call import Call
from blockwright.layout import Layout
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.products import Linear, OptionalArray

_weight_sums: dict[tuple[int, Layout], np.ndarray] = {}
"""By the id of the values. They are kept, since every size of request has its own plan."""


@dataclass(frozen=True)
class IntegerLinear(Linear):
    """Each row of `x` is rounded to bytes first."""

    name = "integer_linear"
    activations = "int8"

    def reference(self, x: np.ndarray, values: np.ndarray, *others: OptionalArray) -> np.ndarray:
        rounded = quantising.reference(x)
        result = super().reference(np.nan_to_num(rounded), values, *others)
        return np.where(np.isnan(rounded[..., :1]), np.float32(np.nan), result)

    def _make_call(self, lowering: Lowering, call: SparseCall, values: Region) -> Call:
        stored = values.buffer.array
        if stored is None or stored.shape != values.shape or not values.is_contiguous:
            raise ValueError("its weight must be stored, and not computed")
        if (key := (id(stored), call.layout)) not in _weight_sums:
            self.weight_format(values.dtype).verify_values(stored)
            _weight_sums[key] = launch.weight_sums(stored, call.layout)
            weakref.finalize(stored, _weight_sums.pop, key, None)
        sums = lowering.constant(_weight_sums[key])
        return launch.forward(call, self.activation, lowering.machine, sums)
