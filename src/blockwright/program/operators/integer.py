"""The linear layer in integer arithmetic."""

import weakref
from dataclasses import dataclass

import numpy as np

from blockwright.cpu.integer import launch, quantising
from blockwright.cpu.integer.product import WORD
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.layout import Layout
from blockwright.program.graph import Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.lower.steps import Word
from blockwright.program.operators.products import Linear, Optional

STRIPS = 16, 32
MOST_INPUTS = 1 << 16
"""So many products of 254 x 127 still fit in 32 bits."""

_sums: dict[tuple[int, Layout], np.ndarray] = {}


def as_words(values: np.ndarray) -> np.ndarray:
    """From [block, column, row] to [block, word, row x 4]."""
    blocks, cols, rows = values.shape
    words = values.reshape(blocks, cols // WORD, WORD, rows).mT
    return words.reshape(blocks, cols // WORD, rows * WORD)


def from_words(values: np.ndarray) -> np.ndarray:
    blocks, words, size = values.shape
    columns = values.reshape(blocks, words, size // WORD, WORD).mT
    return columns.reshape(blocks, words * WORD, size // WORD)


def _weight_sums(values: np.ndarray, layout: Layout) -> np.ndarray:
    """Found once, since every size of request has a plan of its own."""
    if (key := (id(values), layout)) not in _sums:
        require(
            not values.size or values.min() > -128, "a weight is -128, and must be -127 or more"
        )
        _sums[key] = launch.weight_sums(values, layout)
        weakref.finalize(values, _sums.pop, key, None)
    return _sums[key]


@dataclass(frozen=True)
class IntegerLinear(Linear):
    """Each row of `x` is rounded to bytes first. The weight is stored as `as_words` gives it."""

    name = "integer_linear"

    def infer(
        self, x: Type, values: Type, scales: Type | None, bias: Type | None, residual: Type | None
    ) -> Type:
        layout = self.layout
        require(
            layout and layout.block[0] in STRIPS and layout.block[1] % WORD == 0,
            "its blocks must be 16 or 32 outputs by a multiple of 4 inputs",
        )
        assert layout is not None
        require(layout.shape[1] <= MOST_INPUTS, f"it takes at most {MOST_INPUTS} inputs")
        (rows, cols), count = layout.block, layout.nnz
        wanted = Type("int8", (count, cols // WORD, rows * WORD))
        require(values == wanted, f"the layout needs values of {wanted}")
        return super().infer(x, values.with_shape([count, cols, rows]), scales, bias, residual)

    def reference(
        self,
        x: np.ndarray,
        values: np.ndarray,
        scales: Optional,
        bias: Optional,
        residual: Optional,
    ) -> np.ndarray:
        rounded = quantising.reference(x)
        found = super().reference(
            np.nan_to_num(rounded), from_words(values), scales, bias, residual
        )
        return np.where(np.isnan(rounded[..., :1]), np.float32(np.nan), found)

    def _launch(
        self, plan: Lowering, call: SparseCall, values: Region
    ) -> tuple[SparseLaunch, list[Word]]:
        stored = values.buffer.array
        if stored is None or stored.shape != values.shape or not values.is_contiguous:
            raise ValueError("its weight must be stored, and not computed")
        made, group = launch.forward(call, self.activation, plan.machine)
        return made, [plan.constant(_weight_sums(stored, call.layout)), group]
