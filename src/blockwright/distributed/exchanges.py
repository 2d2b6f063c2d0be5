"""The collectives around a split layer, with their gradients.

Every rank goes on to compute the same loss, so each already has the whole gradient of a result.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from blockwright.interop.ranks import Ranks


def joined(part: Tensor, dim: int, indices: Sequence[Tensor], ranks: Ranks) -> Tensor:
    """The whole, of which each rank has these `indices` along `dim`."""
    shape = list(part.shape)
    # gloo gathers only equal sizes.
    shape[dim] = max(map(len, indices))
    padded = part.new_zeros(shape)
    padded.narrow(dim, 0, part.shape[dim]).copy_(part)
    parts = [torch.empty_like(padded) for _ in indices]
    dist.all_gather(parts, padded, ranks.group)
    shape[dim] = sum(map(len, indices))
    whole = part.new_empty(shape)
    for own, places in zip(parts, indices, strict=True):
        whole.index_copy_(dim, places.to(part.device), own.narrow(dim, 0, len(places)))
    return whole


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return summed(grad, ctx.ranks), None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.sum(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return shared(grad, ctx.ranks), None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Sequence[Tensor], ranks: Ranks) -> Tensor:
        ctx.known = indices, ranks
        return joined(x, -1, indices, ranks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return picked(grad, *ctx.known), None, None


class _Picked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Sequence[Tensor], ranks: Ranks) -> Tensor:
        ctx.known = indices, ranks
        return x.index_select(-1, indices[ranks.rank].to(x.device))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return gathered(grad, *ctx.known), None, None


def shared(x: Tensor, ranks: Ranks) -> Tensor:
    """An input that every rank has, and reads a part of the weight with."""
    return _Shared.apply(x, ranks)  # type: ignore[no-any-return, no-untyped-call]


def summed(x: Tensor, ranks: Ranks) -> Tensor:
    return _Summed.apply(x, ranks)  # type: ignore[no-any-return, no-untyped-call]


def gathered(x: Tensor, indices: Sequence[Tensor], ranks: Ranks) -> Tensor:
    return _Gathered.apply(x, indices, ranks)  # type: ignore[no-any-return, no-untyped-call]


def picked(x: Tensor, indices: Sequence[Tensor], ranks: Ranks) -> Tensor:
    return _Picked.apply(x, indices, ranks)  # type: ignore[no-any-return, no-untyped-call]
