"""The sparse products as users call them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from blockwright.cpu.common.checks import check_bias, check_factors, check_weight, common_type
from blockwright.layout import Layout
from blockwright.ops import devices, eager, library, repeat, transforms
from blockwright.ops.activations import UNFUSED, check_activation
from blockwright.ops.checks import PLAIN_TYPES, SCALARS, check_are_tensors
from blockwright.ops.eager import is_unobserved


def linear(
    x: Tensor,
    values: Tensor,
    layout: Layout,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """`activation(x @ W.T + bias)`, where W has `values` in the blocks of `layout`.

    `x` is [..., in] and `values` is [nnz, block rows, block columns]. `activation` is None,
    "relu", "gelu", "gelu_tanh", "fast_gelu" or "silu". `gate` is [nnz]: it scales each block, and
    a zero skips it.
    """
    compiling = is_dynamo_compiling()
    if not compiling and gate is None and isinstance(layout, Layout):
        again: repeat.Forward | None = layout._derived.get(repeat.Forward)
        if again is not None and again.matches(activation, x, values, bias):
            if again.records_gradients:
                return eager.apply_linear(x, values, None, bias, layout, activation, again)
            return again(x, values, bias)
    if (
        not compiling
        and type(x) is Tensor
        and (x.is_cpu or x.is_cuda)
        and values is not None
        and PLAIN_TYPES.issuperset((type(values), type(bias), type(gate)))
        and isinstance(layout, Layout)
        and is_unobserved()
    ):
        check_activation(activation)
        if not _wants_gradients(x, values, bias, gate):
            y = devices.products(x).linear(x, values, layout, bias, activation, gate)
        elif activation is None or activation == "relu":
            y = eager.apply_linear(x, values, gate, bias, layout, activation, None)
        else:
            return UNFUSED[activation](linear(x, values, layout, bias, gate=gate))
        if gate is None and not devices.is_on_gpu(x):
            repeat.Forward.remember(layout, x, values, bias, activation, y)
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
    if transforms.are_active():
        products = transforms.Transformable((row_starts, block_cols), shape, values.shape[1:])
        y = products.linear(x, values, gate)
        if bias is not None:
            bias = library.autocast(bias)
            check_bias(bias.shape, shape)
            common_type({"x": y.dtype, "bias": bias.dtype}, SCALARS)
            y = y + bias
        return y if activation is None else UNFUSED[activation](y)
    # The derivative of a smooth activation needs its argument, which fusing would throw away.
    trains = _wants_gradients(x, values, bias, gate) and not torch.compiler.is_exporting()
    fused = None if trains and activation != "relu" else activation
    y = library.linear(x, values, row_starts, block_cols, shape, bias, fused, gate)
    return y if activation is None or fused else UNFUSED[activation](y)


def sampled_matmul(a: Tensor, b: Tensor, layout: Layout) -> Tensor:
    """The present blocks of `a @ b.T`, as values. `a` is [out, k] and `b` is [in, k]."""
    _check_layout(layout)
    check_are_tensors(a=a, b=b)
    plain = not is_dynamo_compiling() and type(a) in PLAIN_TYPES and type(b) in PLAIN_TYPES
    if plain and (a.is_cpu or a.is_cuda) and is_unobserved():
        if _wants_gradients(a, b, None, None):
            return eager.apply_sampled(a, b, layout)
        return devices.products(a).sampled_matmul(a, b, layout, None)
    check_factors(a.shape, b.shape, layout.shape)
    if transforms.are_active():
        products = transforms.Transformable(layout._index_tensors, layout.shape, layout.block)
        return products.sampled(a, b, None)
    return library.sampled_matmul(a, b, *layout._index_tensors, layout.block, None)


def _check_layout(layout: object) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a blockwright.Layout, got {type(layout).__name__}")


def _wants_gradients(x: Tensor, values: Tensor, bias: Tensor | None, gate: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad
        or values.requires_grad
        or (bias is not None and bias.requires_grad)
        or (gate is not None and gate.requires_grad)
    )
