"""The separate steps on real CPU tensors, which have passed their checks."""

import numpy as np
import torch
from torch import Tensor

from blockwright.cpu.attention import launch
from blockwright.cpu.attention.arguments import AttentionSpec, CallArguments
from blockwright.cpu.attention.launch import AttentionCall, AttentionLaunch
from blockwright.layout import Mask
from blockwright.ops import machine
from blockwright.ops.attention.tensors import (
    add_up_sums,
    empty_key_sums,
    make_readable,
    new_blocks,
    strided_fields,
)
from blockwright.ops.checks import SCALARS
from blockwright.ops.on_cpu import address, advise_huge_pages, storage_span


def _make_blocks_readable(blocks: Tensor) -> Tensor:
    address(blocks, storage_span(blocks))
    return make_readable(blocks.mT.flatten(3))


def _describe_call(
    mask: Mask, like: Tensor, key_heads: int, size: int, scale: float
) -> AttentionCall:
    """`like` has the query heads."""
    dtype, (batch, heads) = SCALARS[like.dtype], like.shape[:2]
    rows = range(mask.grid[0])
    return AttentionCall(
        mask, AttentionSpec(dtype, size, 0), batch, heads, key_heads, mask.shape[2], rows, scale
    )


def _run(prepared: AttentionLaunch, mask: Mask, *tensors: Tensor) -> None:
    prepared.run(CallArguments(mask.shape[3], 0, 0, 0, 0, 0), strided_fields(*tensors))


def score(q: Tensor, k: Tensor, mask: Mask, scale: float) -> Tensor:
    call = _describe_call(mask, q, k.shape[1], q.shape[3], scale)
    blocks = new_blocks(q, mask)
    if blocks.numel():
        _run(
            launch.score(call, machine.current()), mask, blocks, make_readable(q), make_readable(k)
        )
    return blocks


def softmax(scores: Tensor, mask: Mask, scale: float) -> Tensor:
    call = _describe_call(mask, scores, scores.shape[1], 0, scale)
    scores, weights = _make_blocks_readable(scores), new_blocks(scores, mask)
    if weights.numel():
        _run(launch.softmax(call, machine.current()), mask, scores, weights)
    return weights


def weighted_sum(weights: Tensor, v: Tensor, mask: Mask, scale: float) -> Tensor:
    call = _describe_call(mask, weights, v.shape[1], v.shape[3], scale)
    weights = _make_blocks_readable(weights)
    out = advise_huge_pages(v.new_empty((call.batch, call.heads, call.q_len, v.shape[3])))
    if out.numel():
        _run(launch.weighted_sum(call, machine.current()), mask, weights, out, make_readable(v))
    return out


def weighted_sum_transposed(
    weights: Tensor, x: Tensor, mask: Mask, scale: float, key_heads: int
) -> Tensor:
    call = _describe_call(mask, x, key_heads, x.shape[3], scale)
    weights = _make_blocks_readable(weights)
    shape = call.batch, key_heads, mask.shape[3], x.shape[3]
    if not x.numel():
        return x.new_zeros(shape)
    prepared = launch.weighted_sum_transposed(call, machine.current())
    sums = empty_key_sums(shape, x, prepared.share)
    _run(prepared, mask, weights, make_readable(x), sums)
    return add_up_sums(sums, x, prepared.share)


def row_totals(x: Tensor, mask: Mask) -> Tensor:
    # Blocks that only pad a head go in an extra row.
    rows = np.full((*mask.shape[:2], mask.blocks_per_head, 1), mask.grid[0], np.int64)
    for batch, head in np.ndindex(mask.shape[:2]):
        block_rows = np.repeat(np.arange(mask.grid[0]), np.diff(mask._row_starts(batch, head)))
        rows[batch, head, : len(block_rows), 0] = block_rows
    index = torch.as_tensor(rows, device=x.device).expand(x.shape)
    totals = x.new_zeros((*x.shape[:2], mask.grid[0] + 1, x.shape[3]))
    return torch.gather(totals.scatter_add_(2, index, x), 2, index).contiguous()
