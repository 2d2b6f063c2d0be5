"""Clipping by the global norm, and skipping a step that would ruin the weights."""

import math
from typing import Any

import torch
from torch.optim import Optimizer

from blockwright.ops.on_cpu import real_type


def clipped_step(optimizer: Optimizer, max_norm: float, **options: Any) -> float:
    """Scale the gradients down to a joint length of `max_norm`, step, and return what it was.

    If that is not finite, nothing changes, not even the count of steps. `options` go to `step`.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, got {max_norm!r}")
    groups = optimizer.param_groups
    held = [own for group in groups for own in group["params"] if own.grad is not None]
    dense = (own.grad.coalesce().values() if own.grad.is_sparse else own.grad for own in held)
    norms = [torch.linalg.vector_norm(own, dtype=real_type(own.dtype)) for own in dense]
    norm = (
        math.hypot(*torch.stack([own.to(norms[0].device) for own in norms]).tolist())
        if norms
        else 0.0
    )
    if math.isfinite(norm):
        if norm > max_norm:
            for own in held:
                own.grad.detach().mul_(max_norm / norm)
        optimizer.step(**options)
    return norm
