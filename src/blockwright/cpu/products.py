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
    """Compute `alpha * a @ b + beta * out`, tuned for a few rows times a large weight.

    The operands are all NumPy arrays, which need no PyTorch, or all tensors. Shapes follow
    `numpy.matmul`: batches broadcast, and either operand may be a vector. All have the same dtype,
    which is float32, float64, float16 or bfloat16 (`ml_dtypes.bfloat16` in NumPy). Sums are in
    float32 or wider. A matrix with either dimension contiguous is read in place, even if it is
    transposed or padded. Any other is copied first.

    Tensors have gradients of every order, and work under autocast, `torch.func` and
    `torch.compile`. On a CPU they use `torch.get_num_threads()` threads, and arrays use the CPUs
    that the process's affinity and cgroup allow. On a GPU the vendor's library runs the product,
    unless `blockwright tune` has found Blockwright's kernel faster.

    Args:
        a: The left operand, of shape `[..., m, k]` or `[k]`.
        b: The right operand, of shape `[..., k, n]` or `[k]`.
        out: Where to write the result. It must have the result's shape, and may overlap `a` or `b`.
            It is not read when `beta` is 0. As in PyTorch, it is refused if a gradient is needed.
        alpha: The factor of the product.
        beta: The factor of what `out` holds before the call.

    Returns:
        `out` if it was given, or else a new array or tensor of shape `[..., m, n]`, without the
        dimension that a vector lacks.

    Raises:
        TypeError: If the operands are not all arrays or all tensors, if their dtypes differ or are
            not supported, or if `alpha` or `beta` is not a real number.
        ValueError: If the shapes do not fit; if `beta` is not 0 and there is no `out`; or if `out`
            is read-only, has elements that overlap each other, or is given while gradients are
            being recorded.
    """
    if is_tensor(a) or is_tensor(b):
        from blockwright.ops import dense

        return cast(Array, dense.matmul(a, b, out, alpha, beta))
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only")
    return cast(Array, _matmul(NUMPY, a, b, out, alpha, beta))


class PackedLinear:
    """A linear layer for CPU inference, which packs a copy of its weight once.

    Calling it on a float32 `x` of shape `[..., in]` gives `activation(x @ W.T + bias)`. It takes
    NumPy arrays, which need no PyTorch, or CPU tensors. The arithmetic is float32 whatever the
    `storage`, so a narrow one saves memory, and speeds up calls with very few rows.

    It can be pickled. It has no gradients and cannot be exported, and `torch.compile` calls it
    between two graphs.

    Args:
        weight: The `[out, in]` matrix, as an array or a tensor. With a `layout`, it is the values
            of the present blocks, as `layout.pack` gives them.
        bias: One number for each output, or None.
        layout: The blocks that a sparse weight has. None means that it is dense.
        storage: The format of the packed weight. `"float32"`, `"float16"` and `"bfloat16"` round
            each weight to the nearest. `"int8"` gives each output a scale, its largest magnitude
            over 127, and rounds each weight to that scale times an integer from -127 to 127.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"`, `"fast_gelu"`, `"silu"` or None.

    Raises:
        TypeError: If `weight` or `bias` is not made of real numbers, or `layout` is not a `Layout`.
        ValueError: If a shape does not fit, if `storage` or `activation` is unknown, if a finite
            number would round to infinity, or if an int8 weight holds NaN or infinity.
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
        """Apply the layer.

        Args:
            x: A float32 array or CPU tensor of shape `[..., in]`.

        Returns:
            A new array or tensor, like `x`, of shape `[..., out]`.

        Raises:
            TypeError: If `x` is not float32, or is a tensor that is being traced.
            ValueError: If the last dimension of `x` is not `in`, or if it records gradients.
        """
        if is_tensor(x):
            from blockwright.ops import dense

            return cast(Array, dense.multiply_packed(self._packed, x))
        return cast(Array, self._packed.multiply(NUMPY, x))

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weight matrix, `(out, in)`."""
        return self._packed.layout.shape

    @property
    def storage(self) -> str:
        """The name of the weight's format, such as `"int8"`."""
        return self._packed.storage.name

    @property
    def nbytes(self) -> int:
        """The bytes that the packed weight, its scales, the bias and the layout's indices take."""
        return self._packed.nbytes

    def unpack(self) -> np.ndarray:
        """Return the weight as its storage has rounded it.

        Returns:
            A new float32 NumPy array, with the shape of the `weight` that was given.
        """
        weight = self._packed
        values = weight.storage.unpack(weight.values, weight.scales, weight.layout, np.float32).mT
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
