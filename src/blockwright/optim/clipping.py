"""Clipping by the global norm, and skipping a step that would ruin the weights."""

import math
from typing import Any

import torch
from torch.optim import Optimizer

from blockwright.ops.on_cpu import real_type


def _length(grads: list[torch.Tensor], *, wide: bool) -> float:
    norms = [
        torch.linalg.vector_norm(own, dtype=torch.float64 if wide else real_type(own.dtype))
        for own in (own.coalesce().values() if own.is_sparse else own for own in grads)
    ]
    together = [own.to(norms[0].device) for own in norms]
    return math.hypot(*torch.stack(together).tolist()) if norms else 0.0


def clipped_step(optimizer: Optimizer, max_norm: float, **options: Any) -> float:
    """Scale the gradients down to a joint length of `max_norm`, step, and return what it was.

    If that is not finite, nothing changes, not even the count of steps. `options` go to `step`.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, got {max_norm!r}")
    if options.get("closure") is not None:
        raise ValueError("a closure's gradients would not be clipped; call it before clipped_step")
    grads = [own.grad for group in optimizer.param_groups for own in group["params"]]
    grads = [own.detach() for own in grads if own is not None]
    norm = _length(grads, wide=False)
    if math.isinf(norm):  # Perhaps only the squares overflowed.
        norm = _length(grads, wide=True)
    if math.isfinite(norm):
        if norm > max_norm:
            for own in grads:
                own.mul_(max_norm / norm)
        optimizer.step(**options)
    return norm
