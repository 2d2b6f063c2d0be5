"""The sparse products as users call them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from blockwright.cpu.common.checks import check_bias, check_factors, check_weight, common_type
from blockwright.interop.compat import is_unobserved, may_be_transformed
from blockwright.layout import Layout
from blockwright.ops import devices, eager, library, repeat, transforms
from blockwright.ops.activations import UNFUSED, check_activation
from blockwright.ops.checks import SCALARS, check_are_tensors, records_gradients


def linear(
    x: Tensor,
    values: Tensor,
    layout: Layout,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Compute `activation(x @ W.T + bias)`, where W has `values` in the blocks of `layout`.

    `x`, `values` and `bias` share one device and one dtype: float32, bfloat16, float16 or float64.
    They may have any strides, and sums are taken in float32 or wider. An absent block, or one whose
    gate is zero, contributes nothing, not even 0 x NaN.

    It has gradients of every order, and works with forward mode, `torch.func`, `torch.compile` and
    `torch.export`. Autocast treats it as `F.linear`, and leaves the gate's dtype alone.

    Args:
        x: The inputs, `[..., in]`. On the CPU they are copied first if the last dimension is not
            contiguous, or the rows are unevenly spaced.
        values: The blocks, `[nnz, block rows, block columns]`. The strides that `layout.pack` gives
            are the fastest. What lies past the matrix's edge is ignored, and gets zero gradient.
        layout: Which blocks of the `[out, in]` matrix are present.
        bias: `[out]`, or None.
        activation: None, `"relu"`, `"gelu"`, `"gelu_tanh"` (the tanh approximation), `"fast_gelu"`
            (`z * sigmoid(1.702 * z)`) or `"silu"`. It is fused into the kernel. While gradients are
            recorded only relu is, because the other derivatives need their argument.
        gate: A factor for each block, `[nnz]`, of any real dtype. A zero skips the block, except
            for the gate's own gradient.

    Returns:
        A tensor of shape `[..., out]`, with the dtype of `x`.

    Raises:
        TypeError: An operand is not a dense tensor, `layout` is not a `Layout`, or the dtypes
            differ or are not supported.
        ValueError: A shape does not fit the layout, the devices differ, or the activation is
            unknown.
    """
    if not is_dynamo_compiling() and gate is None and isinstance(layout, Layout):
        repeated: repeat.RepeatedLinear | None = layout._derived.get(repeat.RepeatedLinear)
        if repeated is not None and repeated.matches(activation, x, values, bias):
            if repeated.records_gradients:
                return eager.apply_linear(x, values, None, bias, layout, activation, repeated)
            return repeated(x, values, bias)
    if (
        is_unobserved(values, bias, gate)
        and type(x) is Tensor
        and (x.is_cpu or x.is_cuda)
        and values is not None
        and isinstance(layout, Layout)
    ):
        check_activation(activation)
        if not records_gradients(x, values, bias, gate):
            y = devices.products(x).linear(x, values, layout, bias, activation, gate)
        elif activation is None or activation == "relu":
            y = eager.apply_linear(x, values, gate, bias, layout, activation, None)
        else:
            return UNFUSED[activation](linear(x, values, layout, bias, gate=gate))
        if gate is None:
            of_device = repeat.RepeatedGpuLinear if devices.is_on_gpu(x) else repeat.RepeatedLinear
            of_device.remember(layout, x, values, bias, activation, y)
        return y

    _check_layout(layout)
    check_are_tensors(x=x, values=values, bias=bias, gate=gate)
    if values.shape[1:] != layout.block:
        check_weight(layout.nnz, layout.block, values.shape, None)
    row_starts, block_cols = layout._index_tensors
    return linear_from_indices(
        x, values, row_starts, block_cols, layout.shape, bias, activation=activation, gate=gate
    )


def linear_from_indices(
    x: Tensor,
    values: Tensor,
    row_starts: Tensor,
    block_cols: Tensor,
    shape: Sequence[int],
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """`linear` through the registered operator, for a layout given as its index tensors."""
    check_are_tensors(x=x, values=values, bias=bias, gate=gate)
    check_activation(activation)
    if may_be_transformed():
        products = transforms.TransformableProducts(
            (row_starts, block_cols), shape, values.shape[1:]
        )
        y = products.linear(x, values, gate)
        if bias is not None:
            bias = library.autocast(bias)
            check_bias(bias.shape, shape)
            common_type({"x": y.dtype, "bias": bias.dtype}, SCALARS)
            y = y + bias
        return y if activation is None else UNFUSED[activation](y)
    # The derivative of a smooth activation needs its argument, which fusing would throw away.
    trains = records_gradients(x, values, bias, gate) and not torch.compiler.is_exporting()
    fused = None if trains and activation != "relu" else activation
    y = library.linear(x, values, row_starts, block_cols, shape, bias, fused, gate)
    return y if activation is None or fused else UNFUSED[activation](y)


def sampled_matmul(a: Tensor, b: Tensor, layout: Layout) -> Tensor:
    """Compute only the blocks of `a @ b.T` that `layout` has.

    The dtypes, devices and gradients are as for `bw.linear`.

    Args:
        a: A matrix of shape `[out, k]`.
        b: A matrix of shape `[in, k]`.
        layout: Which blocks of the `[out, in]` product to compute.

    Returns:
        The values, `[nnz, block rows, block columns]`, with zeros past the matrix's edge.

    Raises:
        TypeError: An operand is not a dense tensor, `layout` is not a `Layout`, or the dtypes
            differ or are not supported.
        ValueError: A shape does not fit the layout, or the devices differ.
    """
    _check_layout(layout)
    check_are_tensors(a=a, b=b)
    if is_unobserved(a, b) and (a.is_cpu or a.is_cuda):
        if records_gradients(a, b):
            return eager.apply_sampled(a, b, layout)
        return devices.products(a).sampled_matmul(a, b, layout, None)
    check_factors(a.shape, b.shape, layout.shape)
    if may_be_transformed():
        products = transforms.TransformableProducts(
            layout._index_tensors, layout.shape, layout.block
        )
        return products.sampled(a, b, None)
    return library.sampled_matmul(a, b, *layout._index_tensors, layout.block, None)


def _check_layout(layout: object) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a blockwright.Layout, got {type(layout).__name__}")
