"""The separate steps on real CPU tensors, whose shapes are known to agree with each other."""

from torch import Tensor

from blockwright.cpu.attention import launch
from blockwright.cpu.attention.arguments import AttentionSpec, CallArguments
from blockwright.cpu.attention.launch import AttentionCall, AttentionLaunch
from blockwright.layout import Mask
from blockwright.ops import machine
from blockwright.ops.attention import checks
from blockwright.ops.attention.tensors import (
    add_up_sums,
    empty_blocks,
    empty_key_sums,
    make_readable,
    strided_fields,
)
from blockwright.ops.checks import SCALARS
from blockwright.ops.on_cpu import address, advise_huge_pages, storage_span


def _new_blocks(like: Tensor, mask: Mask) -> Tensor:
    blocks = advise_huge_pages(empty_blocks(like, mask.blocks_per_head, *mask.block))
    is_even = mask.nnz == mask.blocks_per_head * mask.shape[0] * mask.shape[1]
    return blocks if is_even else blocks.zero_()


def _make_blocks_readable(blocks: Tensor, mask: Mask) -> Tensor:
    needed = mask.blocks_per_head, *mask.block
    if blocks.shape[2:] != needed:
        raise ValueError(
            f"the scores have shape {tuple(blocks.shape)}, but the mask needs "
            f"[batch, heads, blocks, block queries, block keys] that ends in {needed}"
        )
    address(blocks, storage_span(blocks))
    return make_readable(blocks.mT.flatten(3))


def _describe_call(
    mask: Mask, like: Tensor, key_heads: int, lengths: tuple[int, int], size: int, scale: float
) -> AttentionCall:
    """`like` has the query heads."""
    if like.is_cuda:
        raise ValueError(
            "attention's separate steps run only on the CPU; on a GPU, use bw.attention"
        )
    dtype, (batch, heads) = SCALARS[like.dtype], like.shape[:2]
    checks.check_fit(mask, (batch, heads, *lengths))
    checks.check_finite("scale", scale, dtype)
    rows = range(mask.grid[0])
    return AttentionCall(
        mask, AttentionSpec(dtype, size, 0), batch, heads, key_heads, lengths[0], rows, scale
    )


def _run(prepared: AttentionLaunch, mask: Mask, *tensors: Tensor) -> None:
    prepared.run(CallArguments(mask.shape[3], 0, 0, 0, 0, 0), strided_fields(*tensors))


def score(q: Tensor, k: Tensor, mask: Mask, scale: float) -> Tensor:
    call = _describe_call(mask, q, k.shape[1], (q.shape[2], k.shape[2]), q.shape[3], scale)
    blocks = _new_blocks(q, mask)
    if blocks.numel():
        _run(
            launch.score(call, machine.current()), mask, blocks, make_readable(q), make_readable(k)
        )
    return blocks


def softmax(scores: Tensor, mask: Mask, scale: float) -> Tensor:
    call = _describe_call(mask, scores, scores.shape[1], mask.shape[2:], 0, scale)
    scores, weights = _make_blocks_readable(scores, mask), _new_blocks(scores, mask)
    if weights.numel():
        _run(launch.softmax(call, machine.current()), mask, scores, weights)
    return weights


def weighted_sum(weights: Tensor, v: Tensor, mask: Mask, scale: float) -> Tensor:
    call = _describe_call(mask, weights, v.shape[1], (mask.shape[2], v.shape[2]), v.shape[3], scale)
    weights = _make_blocks_readable(weights, mask)
    out = advise_huge_pages(v.new_empty((call.batch, call.heads, call.q_len, v.shape[3])))
    if out.numel():
        _run(launch.weighted_sum(call, machine.current()), mask, weights, out, make_readable(v))
    return out


def weighted_sum_transposed(
    weights: Tensor, x: Tensor, mask: Mask, scale: float, key_heads: int
) -> Tensor:
    call = _describe_call(mask, x, key_heads, (x.shape[2], mask.shape[3]), x.shape[3], scale)
    weights = _make_blocks_readable(weights, mask)
    shape = call.batch, key_heads, mask.shape[3], x.shape[3]
    if not x.numel():
        return x.new_zeros(shape)
    prepared = launch.weighted_sum_transposed(call, machine.current())
    sums = empty_key_sums(shape, x, prepared.share)
    _run(prepared, mask, weights, make_readable(x), sums)
    return add_up_sums(sums, x, prepared.share)
