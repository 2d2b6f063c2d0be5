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
    """`relu(x - mean - alpha * deviation)` along the last axis. The threshold gets no gradient."""
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    deviation, mean = torch.std_mean(wide, -1, correction=0, keepdim=True)
    return (x - (mean + alpha * deviation)).relu().to(x.dtype)


def rectified_top_k(x: Tensor, k: int, *, rebase: bool = True) -> Tensor:
    """The `k` largest along the last axis become `relu(x - t)`, and the rest zero.

    With `rebase`, `t` is the least of them, if that is positive. Otherwise it is zero.
    """
    largest, places = x.topk(as_int(k, "k", 1, x.shape[-1]))
    if rebase:
        largest = largest - largest[..., -1:].detach().relu()
    return torch.zeros_like(x).scatter(-1, places, largest.relu())


def masked_top_k_softmax(
    x: Tensor, k: int, mask: Tensor | None = None, *, scale: float = 1.0
) -> Tensor:
    """The softmax of the `k` largest of `x * mask * scale` along the last axis. The rest are 0.

    Places where `mask` is zero are left out, whatever `x` holds. A row with none left gets zeros.
    """
    k = as_int(k, "k", 1, x.shape[-1])
    if mask is None:
        largest, places = (x * scale).topk(k)
        return torch.zeros_like(x).scatter(-1, places, largest.softmax(-1).to(x.dtype))
    is_out = mask == 0
    logits = (x.masked_fill(is_out, 0) * mask * scale).masked_fill(is_out, -math.inf)
    (largest, places), is_empty = logits.topk(k), is_out.all(-1, keepdim=True)
    weights = largest.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    return torch.zeros_like(logits, dtype=x.dtype).scatter(-1, places, weights.to(x.dtype))


def _filtered(x: Tensor, scale: float, limit: float | None, infs: bool, nans: bool) -> Tensor:
    x = x.masked_fill(x.isinf(), 0) if infs else x
    x = (x.masked_fill(x.isnan(), 0) if nans else x) * scale
    return x if limit is None else x.clamp(-limit, limit)


class _Filter(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, settings: Any, forward: bool) -> Tensor:
        return _filtered(x, *settings) if forward else x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.settings = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _filtered(grad, *ctx.settings), None, None


def filter_gradient(
    x: Tensor,
    *,
    scale: float = 1.0,
    limit: float | None = None,
    zero_infs: bool = False,
    zero_nans: bool = False,
    forward: bool = False,
) -> Tensor:
    """`x`, whose gradient is cleared of infinities or NaNs, scaled, and then clamped to +-`limit`.

    With `forward`, so is `x` itself. A NaN that is not zeroed stays NaN.
    """
    settings = scale, None if limit is None else as_number(limit, "limit"), zero_infs, zero_nans
    return _Filter.apply(x, settings, forward)  # type: ignore[no-any-return,no-untyped-call]


def dropout(
    x: Tensor,
    p: float,
    mask: Tensor | None = None,
    *,
    mask_shape: Sequence[int] | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """`x` with the share `p` dropped and the rest scaled up, and the bools of those that were kept.

    Pass that mask to drop the same again. A new one has `mask_shape`, which must broadcast to `x`.
    """
    keep = 1 - as_share(p, "p")
    if mask is None:
        shape = x.shape if mask_shape is None else mask_shape
        mask = torch.rand(shape, device=x.device, generator=generator) < keep
    pairs = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if (
        mask.dtype is not torch.bool
        or mask.dim() > x.dim()
        or any(a not in (1, b) for a, b in pairs)
    ):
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
    """Layer norm of each equal part of the last axis. `weight` and `bias` span all of it."""
    width = x.shape[-1]
    if width % as_int(segments, "segments", 1):
        raise ValueError(f"{segments} segments do not divide the last axis, of {width}")
    y = F.layer_norm(
        x.unflatten(-1, (segments, width // segments)), (width // segments,), eps=eps
    ).flatten(-2)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias
