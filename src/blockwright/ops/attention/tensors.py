"""How attention's tensors are laid out, and handed to the CPU kernels."""

import torch
from torch import Tensor

from blockwright.cpu.attention.arguments import padded_size
from blockwright.layout import Mask
from blockwright.ops.checks import SCALARS
from blockwright.ops.on_cpu import (
    accumulator_dtype,
    address,
    advise_huge_pages,
    empty_in_order,
    storage_span,
)


def empty_like_queries(q: Tensor, size: int) -> Tensor:
    """Heads lie within positions if they do in `q`, so that merging them copies nothing."""
    batch, heads, length, _ = q.shape
    if heads > 1 and length > 1 and q.stride(1) < q.stride(2):
        return empty_in_order(q, (batch, heads, length, size), (0, 2, 1, 3))
    return q.new_empty((batch, heads, length, size))


def empty_blocks(like: Tensor, count: int, queries: int, keys: int) -> Tensor:
    return empty_in_order(like, (*like.shape[:2], count, queries, keys), (0, 1, 2, 4, 3))


def new_blocks(like: Tensor, mask: Mask) -> Tensor:
    """With zeros wherever a head has fewer blocks than another."""
    blocks = empty_blocks(like, mask.blocks_per_head, *mask.block)
    if like.is_cpu:
        advise_huge_pages(blocks)
    is_even = mask.nnz == mask.blocks_per_head * mask.shape[0] * mask.shape[1]
    return blocks if is_even else blocks.zero_()


def make_readable(tensor: Tensor) -> Tensor:
    """Check that its storage holds it, and return it with its last dimension contiguous."""
    if not tensor.is_cpu:
        raise ValueError(f"tensors on {tensor.device} hold no data to attend to")
    address(tensor, storage_span(tensor))
    needs_copy = tensor.is_neg() or tensor.stride()[-1] != 1
    return tensor.resolve_neg().contiguous() if needs_copy else tensor


def strided_fields(*tensors: Tensor) -> list[int]:
    """Each tensor's address and first three strides, as the kernels take them."""
    fields: list[int] = []
    for tensor in tensors:
        fields += tensor.data_ptr(), *tensor.stride()[:3]
    return fields


def empty_key_sums(shape: tuple[int, ...], like: Tensor, parts: int) -> Tensor:
    """A buffer in which each of `parts` tasks sums its share of a result by keys."""
    real = accumulator_dtype(like.dtype)
    padded = shape[0] * parts, *shape[1:3], padded_size(shape[3], SCALARS[real])
    return advise_huge_pages(like.new_empty(padded, dtype=real))


def add_up_sums(sums: Tensor, like: Tensor, parts: int) -> Tensor:
    """The result that `empty_key_sums` held, with the dtype and features of `like`."""
    if parts > 1:
        sums = torch.unflatten(sums, 0, (len(sums) // parts, parts)).sum(1)
    if sums.shape[3] == like.shape[3] and sums.dtype is like.dtype:
        return sums
    return like.new_empty((*sums.shape[:3], like.shape[3])).copy_(sums[..., : like.shape[3]])
