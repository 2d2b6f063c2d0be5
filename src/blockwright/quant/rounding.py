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


def rounded(x: Tensor, format: Format, generator: torch.Generator | None = None) -> Tensor:
    size = x.detach().double().abs()
    binade = (size.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    step = binade.clamp(format.smallest_normal, 2.0**format._top) * 2.0**-format.fraction_bits
    steps = size / step
    if format.stochastic:
        draws = torch.rand(x.shape, dtype=steps.dtype, device=x.device, generator=generator)
        size = (steps.floor() + (draws < steps.frac())) * step
    else:
        size = steps.round() * step
    if not format.subnormals:
        size = size.masked_fill(size < format.smallest_normal, 0)
    if format.saturate or format.specials == "none":
        size = size.clamp_max(_largest_in(format, x.dtype))
    else:
        size = size.masked_fill(
            size > format.largest, math.inf if format.specials == "ieee" else math.nan
        )
    result = size.copysign(x.detach())
    return (result.masked_fill(size == 0, 0) if format.specials == "fnuz" else result).to(x.dtype)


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
    for name, own in formats.items():
        if not isinstance(own, Format | None):
            raise TypeError(f"{name} must be a Format or None, got {own!r}; see Format.named")


def quantize(
    x: Tensor,
    forward: Format | None,
    backward: Format | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`x` rounded to one format, and its gradient to another. None leaves either as it is."""
    check_formats(forward=forward, backward=backward)
    there, back = (
        None if own is None else partial(rounded, format=own, generator=generator)
        for own in (forward, backward)
    )
    return straight_through(x, there, back)
