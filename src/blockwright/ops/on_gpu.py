"""The products on GPU tensors, without gradients. They are called as those of `on_cpu` are."""

import math

import torch
from torch import Tensor

from blockwright.cpu.common.checks import check_activation
from blockwright.gpu import tuned
from blockwright.gpu.dense import gemm
from blockwright.gpu.dense.tiles import MAX_GEMM_ROWS, uses_triton_gemm
from blockwright.gpu.sparse import forward, sampled
from blockwright.layout import Layout
from blockwright.ops import checks
from blockwright.ops.on_cpu import accumulator_dtype, detach_checked


def _as_vector(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else detach_checked(tensor).to(dtype).contiguous()


def _as_rows(x: Tensor) -> Tensor:
    return detach_checked(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def linear(
    x: Tensor,
    values: Tensor,
    layout: Layout,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    *,
    transposed: bool = False,
) -> Tensor:
    sizes = layout.shape, layout.block, layout.nnz
    checks.check_product(x, values, bias, gate, *sizes, transposed=transposed)
    check_activation(activation)
    rows = _as_rows(x)
    choice = tuned.sparse_choice("input_grad" if transposed else "forward", x, layout, len(rows))
    bias, gate = _as_vector(bias, x.dtype), _as_vector(gate, accumulator_dtype(x.dtype))
    y = x.new_empty(*x.shape[:-1], layout.shape[transposed])
    forward.launch_forward(
        rows,
        detach_checked(values),
        y,
        layout,
        bias,
        activation,
        gate,
        choice,
        transposed=transposed,
    )
    return y


def transposed_linear(dy: Tensor, values: Tensor, layout: Layout, gate: Tensor | None) -> Tensor:
    return linear(dy, values, layout, None, None, gate, transposed=True)


def sampled_matmul(a: Tensor, b: Tensor, layout: Layout, gate: Tensor | None) -> Tensor:
    checks.check_sampled(a, b, gate, shape=layout.shape, nnz=layout.nnz)
    choice = tuned.sparse_choice("sampled", a, layout, a.shape[1])
    return sampled.launch_sampled(
        detach_checked(a),
        detach_checked(b),
        layout,
        _as_vector(gate, accumulator_dtype(a.dtype)),
        choice,
    )


def matmul(a: Tensor, b: Tensor, alpha: float) -> Tensor | None:
    """None unless the tuner found our kernel to be faster than the vendor's."""
    if b.dim() != 2 or a.dtype is torch.float64 or math.prod(a.shape[:-1]) > MAX_GEMM_ROWS:
        return None
    rows = _as_rows(a)
    if not uses_triton_gemm(choice := tuned.dense_choice(rows, b)):
        return None
    result = a.new_empty(*a.shape[:-1], b.shape[1])
    gemm.launch_gemm(rows, detach_checked(b), result, alpha, choice)
    return result
