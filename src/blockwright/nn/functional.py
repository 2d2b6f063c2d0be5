"""Small operators that PyTorch lacks, composed of those that it has."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.core.arguments import as_int, as_number, as_share

__all__ = [
    "dropout",
    "filter_gradient",
    "masked_top_k_softmax",
    "rectified_top_k",
    "segmented_layer_norm",
    "sparse_relu",
]


def sparse_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """A ReLU whose threshold follows each row's statistics, so that few outputs are positive.

    It is `relu(x - mean - alpha * deviation)`, with the mean and the standard deviation of the last
    axis. The threshold gets no gradient.

    Args:
        x: The input.
        alpha: How many standard deviations above the mean the threshold lies.

    Returns:
        A tensor like `x`.
    """
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    deviation, mean = torch.std_mean(wide, -1, correction=0, keepdim=True)
    return (x - (mean + alpha * deviation)).relu().to(x.dtype)


def rectified_top_k(x: Tensor, k: int, *, rebase: bool = True) -> Tensor:
    """Keep the `k` largest elements along the last axis, as `relu(x - t)`, and zero the rest.

    Args:
        x: The input.
        k: How many elements of each row to keep.
        rebase: Whether `t` is the least of the kept elements, when that is positive. Otherwise `t`
            is zero. It gets no gradient.

    Returns:
        A tensor like `x`.

    Raises:
        ValueError: `k` is not from 1 to the size of the last axis.
    """
    largest, indices = x.topk(as_int(k, "k", 1, x.shape[-1]))
    if rebase:
        largest = largest - largest[..., -1:].detach().relu()
    return torch.zeros_like(x).scatter(-1, indices, largest.relu())


def masked_top_k_softmax(
    x: Tensor, k: int, mask: Tensor | None = None, *, scale: float = 1.0
) -> Tensor:
    """Take the softmax of the `k` largest of `x * mask * scale` along the last axis.

    Args:
        x: The logits.
        k: How many elements of each row take part.
        mask: Factors that broadcast with `x`. Where one is zero, the element is left out, whatever
            `x` holds there.
        scale: A factor on all the logits.

    Returns:
        The weights, with zeros for the other elements. A row that is wholly masked is all zeros.

    Raises:
        ValueError: `k` is not from 1 to the size of the last axis.
    """
    k = as_int(k, "k", 1, x.shape[-1])
    if mask is None:
        largest, indices = (x * scale).topk(k)
        return torch.zeros_like(x).scatter(-1, indices, largest.softmax(-1).to(x.dtype))
    is_masked = mask == 0
    logits = (x.masked_fill(is_masked, 0) * mask * scale).masked_fill(is_masked, -math.inf)
    (largest, indices), is_empty = logits.topk(k), is_masked.all(-1, keepdim=True)
    weights = largest.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    return torch.zeros_like(logits, dtype=x.dtype).scatter(-1, indices, weights.to(x.dtype))


def _filter_values(x: Tensor, scale: float, limit: float | None, infs: bool, nans: bool) -> Tensor:
    x = x.masked_fill(x.isinf(), 0) if infs else x
    x = (x.masked_fill(x.isnan(), 0) if nans else x) * scale
    return x if limit is None else x.clamp(-limit, limit)


class _GradientFilter(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, settings: Any, forward: bool) -> Tensor:
        return _filter_values(x, *settings) if forward else x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.settings = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _filter_values(grad, *ctx.settings), None, None


def filter_gradient(
    x: Tensor,
    *,
    scale: float = 1.0,
    limit: float | None = None,
    zero_infs: bool = False,
    zero_nans: bool = False,
    forward: bool = False,
) -> Tensor:
    """Pass `x` on, and clean its gradient on the way back.

    The gradient is first cleared of infinities or NaNs, then scaled, and then clamped. A NaN that
    is not cleared stays NaN.

    Args:
        x: The input.
        scale: The factor on the gradient.
        limit: The gradient is clamped to between `-limit` and `limit`. None means no clamping.
        zero_infs, zero_nans: Whether to replace infinities, and NaNs, with zero.
        forward: Whether to filter `x` itself in the same way.

    Returns:
        A copy of `x`, which is filtered if `forward` is true.

    Raises:
        ValueError: `limit` is negative or not finite.
    """
    settings = scale, None if limit is None else as_number(limit, "limit"), zero_infs, zero_nans
    return _GradientFilter.apply(x, settings, forward)  # type: ignore[no-any-return,no-untyped-call]


def dropout(
    x: Tensor,
    p: float,
    mask: Tensor | None = None,
    *,
    mask_shape: Sequence[int] | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Dropout that returns its mask, so that the same elements can be dropped again.

    It always applies: there is no training mode.

    Args:
        x: The input.
        p: The share to drop, from 0 to 1. The rest is scaled by `1 / (1 - p)`.
        mask: Bools that are true for the elements to keep, such as an earlier call returned.
            None draws a new mask.
        mask_shape: The shape of a new mask, which must broadcast to `x`. The default is `x.shape`.
        generator: The source of a new mask. The default is PyTorch's global one.

    Returns:
        The result, and the mask.

    Raises:
        ValueError: `p` is out of range, or the mask is not bools that broadcast to `x`.
    """
    keep = 1 - as_share(p, "p")
    if mask is None:
        shape = x.shape if mask_shape is None else mask_shape
        mask = torch.rand(shape, device=x.device, generator=generator) < keep
    sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    broadcasts = mask.dim() <= x.dim() and all(size in (1, full) for size, full in sizes)
    if mask.dtype is not torch.bool or not broadcasts:
        raise ValueError(
            f"the mask must be bools that broadcast to {tuple(x.shape)}, "
            f"got {mask.dtype} of shape {tuple(mask.shape)}"
        )
    return torch.where(mask, x * (1 / keep if keep else 0), 0), mask


def segmented_layer_norm(
    x: Tensor,
    segments: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Apply layer norm to each of several equal parts of the last axis.

    Args:
        x: The input.
        segments: The number of parts.
        weight, bias: A factor and a term for each element of the whole last axis, or None.
        eps: What is added to each variance.

    Returns:
        A tensor of the shape of `x`.

    Raises:
        ValueError: `segments` is not positive, or does not divide the last axis.
    """
    width = x.shape[-1]
    if width % as_int(segments, "segments", 1):
        raise ValueError(f"{segments} segments do not divide the last axis, of {width}")
    size = width // segments
    y = F.layer_norm(x.unflatten(-1, (segments, size)), (size,), eps=eps).flatten(-2)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias
