"""Rounding to a format's grid, once, from the exact value."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from blockwright.quant.formats import Format

_EXPONENT_BITS = 0x7FF << 52

Rounder = Callable[[Tensor], Tensor]


def _largest_in(format: Format, dtype: torch.dtype) -> float:
    """A saturated value must not overflow the tensor that holds it."""
    limit = min(format.largest, torch.finfo(dtype).max)
    bits = min(format.fraction_bits, round(-math.log2(torch.finfo(dtype).eps)))
    step = math.ldexp(1, math.frexp(limit)[1] - 1 - bits)
    return limit // step * step


def round_to_format(x: Tensor, format: Format, generator: torch.Generator | None = None) -> Tensor:
    magnitude = x.detach().double().abs()
    binade = (magnitude.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    binade = binade.clamp(format.smallest_normal, 2.0**format._top_exponent)
    step = binade * 2.0**-format.fraction_bits
    steps = magnitude / step
    if format.stochastic:
        draws = torch.rand(x.shape, dtype=steps.dtype, device=x.device, generator=generator)
        magnitude = (steps.floor() + (draws < steps.frac())) * step
    else:
        magnitude = steps.round() * step
    if not format.subnormals:
        magnitude = magnitude.masked_fill(magnitude < format.smallest_normal, 0)
    if format.saturate or format.specials == "none":
        magnitude = magnitude.clamp_max(_largest_in(format, x.dtype))
    else:
        magnitude = magnitude.masked_fill(
            magnitude > format.largest, math.inf if format.specials == "ieee" else math.nan
        )
    result = magnitude.copysign(x.detach())
    if format.specials == "fnuz":
        result = result.masked_fill(magnitude == 0, 0)
    return result.to(x.dtype)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, forward: Rounder | None, backward: Rounder | None) -> Tensor:
        return x.clone() if forward is None else forward(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.rounder = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.rounder is None else ctx.rounder(grad), None, None


def straight_through(x: Tensor, forward: Rounder | None, backward: Rounder | None) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, got {getattr(x, 'dtype', type(x))}")
    return _StraightThrough.apply(x, forward, backward)  # type: ignore[no-any-return,no-untyped-call]


def check_formats(**formats: object) -> None:
    for name, format in formats.items():
        if not isinstance(format, Format | None):
            raise TypeError(f"{name} must be a Format or None, got {format!r}; see Format.named")


def quantize(
    x: Tensor,
    forward: Format | None,
    backward: Format | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Round a tensor to one format, and its gradient to another.

    This simulates the formats: the result keeps the dtype of `x`. The gradient passes straight
    through the forward rounding. NaN stays NaN, even in a format that has none.

    Args:
        x: A floating-point tensor.
        forward: The format of the result, or None to leave the values as they are.
        backward: The format of the gradient, or None to leave it as it is.
        generator: The source of stochastic rounding. By default it follows `torch.manual_seed`.

    Returns:
        A new tensor with the shape and dtype of `x`.

    Raises:
        TypeError: `x` is not a floating-point tensor, or a format is neither a `Format` nor None.
    """
    check_formats(forward=forward, backward=backward)
    round_forward, round_backward = (
        None if format is None else partial(round_to_format, format=format, generator=generator)
        for format in (forward, backward)
    )
    return straight_through(x, round_forward, round_backward)
