"""Clipping by the global norm, and skipping a step that would ruin the weights."""

import math
from typing import Any

import torch
from torch.optim import Optimizer

from blockwright.interop import shards
from blockwright.interop.ranks import ALONE, Ranks
from blockwright.nn.hooks import replicas
from blockwright.ops.on_cpu import accumulator_dtype


def _local_norm(grads: list[torch.Tensor], *, wide: bool) -> float:
    norms = [
        torch.linalg.vector_norm(
            grad, dtype=torch.float64 if wide else accumulator_dtype(grad.dtype)
        )
        for grad in (grad.coalesce().values() if grad.is_sparse else grad for grad in grads)
    ]
    together = [shards.gather_whole(norm).to(norms[0].device) for norm in norms]
    return math.hypot(*torch.stack(together).tolist())


def _global_norm(parts: dict[Ranks, list[torch.Tensor]], *, wide: bool) -> float:
    norms = (ranks.from_each(_local_norm(grads, wide=wide)) for ranks, grads in parts.items())
    return math.hypot(*(norm for by_rank in norms for norm in by_rank))


def clipped_step(optimizer: Optimizer, max_norm: float, **options: Any) -> float:
    """Clip the gradients by their global L2 norm, and then step an optimiser.

    If the norm is NaN or infinite, the step is skipped and nothing changes, not even the count of
    steps. The norm covers all ranks' parts of sharded and tensor-parallel parameters.

    Args:
        optimizer: Any PyTorch optimiser.
        max_norm: Gradients with a larger norm are scaled down to this one, in place.
        **options: Passed to `optimizer.step`, such as `gates`.

    Returns:
        The norm before clipping.

    Raises:
        ValueError: `max_norm` is not above 0, or `options` has a `closure`.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, got {max_norm!r}")
    if options.get("closure") is not None:
        raise ValueError("a closure's gradients would not be clipped; call it before clipped_step")
    split, parts = replicas.split_parameters(), dict[Ranks, list[torch.Tensor]]()
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if parameter.grad is not None:
            parts.setdefault(split.get(parameter, ALONE), []).append(parameter.grad.detach())
    norm = _global_norm(parts, wide=False)
    if math.isinf(norm):  # Perhaps only the squares overflowed.
        norm = _global_norm(parts, wide=True)
    if math.isfinite(norm):
        if norm > max_norm:
            for grad in (grad for grads in parts.values() for grad in grads):
                grad.mul_(max_norm / norm)
        optimizer.step(**options)
    return norm
