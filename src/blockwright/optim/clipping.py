"""Clipping by the global norm, and skipping a step that would ruin the weights."""

import math
from typing import Any

import torch
from torch.optim import Optimizer

from blockwright.interop import shards
from blockwright.interop.ranks import ALONE, Ranks
from blockwright.nn.hooks import replicas
from blockwright.ops.on_cpu import real_type


def _length(grads: list[torch.Tensor], *, wide: bool) -> float:
    norms = [
        torch.linalg.vector_norm(own, dtype=torch.float64 if wide else real_type(own.dtype))
        for own in (own.coalesce().values() if own.is_sparse else own for own in grads)
    ]
    together = [shards.gather_whole(own).to(norms[0].device) for own in norms]
    return math.hypot(*torch.stack(together).tolist())


def _joint_length(parts: dict[Ranks, list[torch.Tensor]], *, wide: bool) -> float:
    lengths = (ranks.each(_length(grads, wide=wide)) for ranks, grads in parts.items())
    return math.hypot(*(own for some in lengths for own in some))


def clipped_step(optimizer: Optimizer, max_norm: float, **options: Any) -> float:
    """Scale the gradients down to a joint length of `max_norm`, step, and return what it was.

    If that is not finite, nothing changes, not even the count of steps. `options` go to `step`.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, got {max_norm!r}")
    if options.get("closure") is not None:
        raise ValueError("a closure's gradients would not be clipped; call it before clipped_step")
    split, parts = replicas.split_parameters(), dict[Ranks, list[torch.Tensor]]()
    for own in (own for group in optimizer.param_groups for own in group["params"]):
        if own.grad is not None:
            parts.setdefault(split.get(own, ALONE), []).append(own.grad.detach())
    norm = _joint_length(parts, wide=False)
    if math.isinf(norm):  # Perhaps only the squares overflowed.
        norm = _joint_length(parts, wide=True)
    if math.isfinite(norm):
        if norm > max_norm:
            for own in (own for grads in parts.values() for own in grads):
                own.mul_(max_norm / norm)
        optimizer.step(**options)
    return norm
