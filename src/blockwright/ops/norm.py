"""A recurrent cell's layer norm: fused with what follows it where that is possible."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.cpu.fused import norm
from blockwright.interop import compat
from blockwright.ops import machine
from blockwright.ops.lstm import refuse_second_derivatives
from blockwright.ops.on_cpu import address, storage_span


class NormOptions(NamedTuple):
    """As `cpu.fused.norm` describes them."""

    segments: int = 1
    join: str | None = None
    relu: bool = False
    eps: float = 1e-5


def run_kernel(options: NormOptions, tasks: int, *operands: Tensor | None) -> None:
    """The operands are a `NormCall`'s arrays, in order. Those of the gradient may be left off."""
    x, addresses, copies = operands[0], [0] * 10, []
    for number, tensor in enumerate(operands):
        if tensor is not None:
            if not tensor.is_contiguous() or tensor.is_neg():
                address(tensor, storage_span(tensor))
                copies.append(tensor := tensor.resolve_neg().contiguous())
            addresses[number] = address(tensor, tensor.numel())
    assert x is not None
    sizes = tasks, len(x), options.segments, x.shape[1] // options.segments, options.eps
    kernel = norm.FusedNorm(options.join, options.relu, is_gradient=len(operands) == len(addresses))
    norm.run(kernel, machine.current(), norm.NormCall(*sizes, *addresses))


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, other, _, ctx.options = inputs
        y, statistics = x.new_empty(x.shape), x.new_empty(len(x) * ctx.options.segments, 2)
        ctx.tasks = norm.count_tasks(x.numel(), machine.current())
        run_kernel(ctx.options, ctx.tasks, x, weight, bias, other, y, statistics)
        ctx.save_for_backward(x, weight, bias, other, y if ctx.options.relu else None, statistics)
        return y  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        saved = x, *_ = ctx.saved_tensors
        dx, d_other = x.new_empty(x.shape), x.new_empty(x.shape) if ctx.options.join else None
        d_affine = x.new_empty(ctx.tasks, 2, x.shape[1])
        run_kernel(ctx.options, ctx.tasks, *saved, dy, dx, d_other, d_affine)
        return dx, *d_affine.sum(0), d_other, dx if ctx.needs_input_grad[4] else None, None


_apply = compat.unchecked_apply(_FusedNorm)


def fused_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    options: NormOptions,
    other: Tensor | None = None,
    zeros: Tensor | None = None,
) -> Tensor:
    """`zeros` is as if added to `x`. It is never read, but gets the gradient, for `Reused`."""
    given = [x, weight, bias] if other is None else [x, weight, bias, other]
    if (
        compat.is_unobserved(*given)
        and all(tensor.is_cpu and tensor.dtype is torch.float32 for tensor in given)
        and x.dim() == 2
        and weight.shape == bias.shape == x.shape[1:]
        and (other is None or other.shape == x.shape)
    ):
        return _apply(x, weight, bias, other, zeros, options)  # type: ignore[no-any-return]
    x = x if zeros is None else x + zeros.to(x.dtype)
    runs = x.unflatten(-1, (options.segments, -1))
    y = F.layer_norm(runs, runs.shape[-1:], eps=options.eps).flatten(-2) * weight + bias
    if other is not None:
        y = y * other if options.join == "mul" else y + other
    return y.relu() if options.relu else y
