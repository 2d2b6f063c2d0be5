"""The collectives around a split layer, with their gradients.

Every rank goes on to compute the same loss, so each already has the whole gradient of a result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from blockwright.interop.ranks import Ranks


def gather_parts(part: Tensor, dim: int, indices: Sequence[Tensor], ranks: Ranks) -> Tensor:
    """The whole tensor, of which each rank has its `indices` along `dim`. It has no gradient."""
    shape = list(part.shape)
    # gloo gathers only equal sizes.
    shape[dim] = max(map(len, indices))
    padded = part.new_zeros(shape)
    padded.narrow(dim, 0, part.shape[dim]).copy_(part)
    parts = [torch.empty_like(padded) for _ in indices]
    dist.all_gather(parts, padded, ranks.group)
    shape[dim] = sum(map(len, indices))
    whole = part.new_empty(shape)
    for received, index in zip(parts, indices, strict=True):
        whole.index_copy_(dim, index.to(part.device), received.narrow(dim, 0, len(index)))
    return whole


class _Exchange(torch.autograd.Function):
    """Two linear functions that are each other's gradient, which gives derivatives of any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Any, adjoint: Any, arguments: Any) -> Any:
        ctx.reverse = adjoint, function, arguments
        return function(x, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, *ctx.reverse), None, None, None


_exchange: Callable[..., Tensor] = _Exchange.apply


def _identity(x: Tensor, ranks: Ranks) -> Tensor:
    return x.view_as(x)


def _all_reduce(x: Tensor, ranks: Ranks) -> Tensor:
    return ranks.sum(x.clone(memory_format=torch.contiguous_format))


def _all_gather(x: Tensor, indices: Sequence[Tensor], ranks: Ranks) -> Tensor:
    return gather_parts(x, -1, indices, ranks)


def _select(x: Tensor, indices: Sequence[Tensor], ranks: Ranks) -> Tensor:
    return x.index_select(-1, indices[ranks.rank].to(x.device))


def share_input(x: Tensor, ranks: Ranks) -> Tensor:
    """An input that each rank multiplies by its part of a weight. Its gradients are summed."""
    return _exchange(x, _identity, _all_reduce, (ranks,))


def sum_outputs(x: Tensor, ranks: Ranks) -> Tensor:
    return _exchange(x, _all_reduce, _identity, (ranks,))


def gather_features(x: Tensor, indices: Sequence[Tensor], ranks: Ranks) -> Tensor:
    return _exchange(x, _all_gather, _select, (indices, ranks))


def select_features(x: Tensor, indices: Sequence[Tensor], ranks: Ranks) -> Tensor:
    return _exchange(x, _select, _all_gather, (indices, ranks))
