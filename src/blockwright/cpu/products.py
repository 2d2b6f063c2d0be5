"""The products that take NumPy arrays and torch tensors alike. Only tensors import PyTorch."""

from typing import Any, TypeVar, cast

import numpy as np

from blockwright.cpu import packed
from blockwright.cpu.common import checks
from blockwright.cpu.common.backend import NUMPY
from blockwright.cpu.dense.matmul import matmul as _matmul
from blockwright.layout import Layout
from blockwright.layout.arrays import is_tensor, to_numpy
from blockwright.weights.blocks import cut_into_strips
from blockwright.weights.table import parse_storage

Array = TypeVar("Array")


def matmul(
    a: Array, b: Array, *, out: Array | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Array:
    """`alpha * a @ b + beta * out`, summed in fp32 or wider, with the shapes of `numpy.matmul`.

    Transposed and padded views are read in place. `out` is not read when `beta` is 0.
    """
    if is_tensor(a) or is_tensor(b):
        from blockwright.ops import dense

        return cast(Array, dense.matmul(a, b, out, alpha, beta))
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only")
    return cast(Array, _matmul(NUMPY, a, b, out, alpha, beta))


class PackedLinear:
    """`activation(x @ W.T + bias)` for inference, with its own packed copy of W.

    `weight` is the [out, in] matrix, or with a `layout`, its values. `storage` is "float32",
    "float16", "bfloat16" or "int8", which has a scale for each output. Inputs are float32.
    """

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        layout: Layout | None = None,
        storage: str = "float32",
        activation: str | None = None,
    ) -> None:
        weight_format = parse_storage(storage)
        weight = _to_real_array(weight, "weight")
        self._is_dense = layout is None
        if layout is None:
            if weight.ndim != 2:
                raise ValueError(
                    f"weight has shape {weight.shape}, but without a layout it must be [out, in]"
                )
            layout = packed.dense_layout(*weight.shape)
        elif isinstance(layout, Layout):
            checks.check_weight(layout.nnz, layout.block, weight.shape, None)
        else:
            raise TypeError(f"layout must be a blockwright.Layout, got {type(layout).__name__}")
        starts, (height, width) = layout.row_starts, layout.block

        def read_strips(first: int, end: int) -> Any:
            if not self._is_dense:
                return weight[starts[first] : starts[end]].mT
            strips = cut_into_strips(weight[first * height : end * height], height)
            return strips.reshape(-1, width, height)

        bias = None if bias is None else _to_real_array(bias, "bias")
        self._packed = packed.PackedWeight(layout, read_strips, weight_format, bias, activation)

    def __call__(self, x: Array) -> Array:
        """The result for `x` of [..., in], as an array or a tensor like `x`."""
        if is_tensor(x):
            from blockwright.ops import dense

            return cast(Array, dense.multiply_packed(self._packed, x))
        return cast(Array, self._packed.multiply(NUMPY, x))

    @property
    def shape(self) -> tuple[int, int]:
        """(out, in)"""
        return self._packed.layout.shape

    @property
    def storage(self) -> str:
        return self._packed.storage.name

    @property
    def nbytes(self) -> int:
        """The size of the weights, scales, bias and indices."""
        return self._packed.nbytes

    def unpack(self) -> np.ndarray:
        """The `weight` as its storage has rounded it, in float32."""
        weight = self._packed
        values = weight.storage.unpack(weight.values, weight.scales, weight.layout).mT
        return weight.layout.unpack(values) if self._is_dense else values

    def __repr__(self) -> str:
        layout, activation = self._packed.layout, self._packed.activation
        sparse = "" if self._is_dense else f", block={layout.block}, density={layout.density:.3g}"
        options = f"storage={self.storage!r}, activation={activation!r}"
        return f"PackedLinear(shape={self.shape}{sparse}, {options})"


def _to_real_array(given: Any, name: str) -> np.ndarray:
    array = to_numpy(given, name)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} has dtype {array.dtype}; it must be real")
    return array
