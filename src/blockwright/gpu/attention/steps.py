"""Attention's separate steps, which keep the scores in blocks.

Blocks of [batch, head, block, query, key] are passed as the tensor and its five strides, with the
own tokens' before the others'. A result in blocks must already hold zeros past a head's last one.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.gpu.attention import masks, tokens
from blockwright.gpu.attention.tiles import steps_tile
from blockwright.gpu.attention.tokens import (
    KernelShape,
    Span,
    fill_vector,
    select_head,
    strided,
    zero_matrix,
)
from blockwright.gpu.common import device
from blockwright.gpu.common.launch import Launcher
from blockwright.gpu.common.specialising import Double, Varying
from blockwright.layout import Mask


@triton.jit
def _locate_block(blocks, batch, head, place, own, others, SHAPE: tl.constexpr):
    """Pointers for [own, other], and which of them are inside the block."""
    pointer, batch_step, head_step, block_step, own_step, other_step = blocks
    pointer += batch.to(tl.int64) * batch_step + head.to(tl.int64) * head_step
    rows, cols = own.in_block.to(SHAPE.index)[:, None], others.in_block.to(SHAPE.index)[None, :]
    pointers = pointer + place.to(tl.int64) * block_step + rows * own_step + cols * other_step
    return pointers, (rows < SHAPE.own_block) & (cols < SHAPE.other_block)


@triton.jit
def _locate_features(matrix, rows, first, SHAPE: tl.constexpr):
    """Pointers for [token, feature], and which of them are inside the tensor."""
    features = first + tl.arange(0, SHAPE.padded_head)[None, :]
    pointers = matrix[0] + rows.in_tensor[:, None] * matrix[1] + features
    return pointers, rows.exists[:, None] & (features < SHAPE.head_dim)


@triton.jit
def _load_features(matrix, rows, first, SHAPE: tl.constexpr):
    pointers, is_inside = _locate_features(matrix, rows, first, SHAPE)
    return tl.load(pointers, is_inside, 0.0)


@triton.jit
def score_blocks(scores, q, k, scale, mask, sizes, SHAPE: tl.constexpr, SUM: tl.constexpr):
    queries, flat_head = tokens.locate_own(tl.program_id(0), sizes, sizes.queries, SHAPE)
    batch, head = flat_head // sizes.heads, flat_head % sizes.heads
    q_head = select_head(q, batch, head)
    k_head = select_head(k, batch, head // sizes.heads_per_kv_head)
    first, _, end = masks.step_range(mask, queries, batch, head, sizes.keys, SHAPE)
    for step in range(first, end):
        keys, entry = masks.locate_step(step, mask, sizes.keys, SHAPE)
        sums = zero_matrix(SHAPE.own, SHAPE.step, SUM)
        for feature in range(0, SHAPE.head_dim, SHAPE.padded_head):
            q_rows = _load_features(q_head, queries, feature, SHAPE)
            k_rows = tl.trans(_load_features(k_head, keys, feature, SHAPE))
            sums = tl.dot(q_rows, k_rows, sums, input_precision=SHAPE.precision, out_dtype=SUM)
        sums = tl.where(queries.exists[:, None] & keys.exists[None, :], sums * scale, 0.0)
        place = tl.load(mask.places + entry)
        pointers, is_inside = _locate_block(scores, batch, head, place, queries, keys, SHAPE)
        tl.store(pointers, sums.to(scores[0].dtype.element_ty), is_inside)


@triton.jit
def _load_scores(
    step, scores, scale, queries, flat_head, mask, sizes, SHAPE: tl.constexpr, SUM: tl.constexpr
):
    """The scaled scores, with -inf for pairs that are not allowed; and their keys and place."""
    keys, entry = masks.locate_step(step, mask, sizes.keys, SHAPE)
    is_allowed = queries.exists[:, None] & keys.exists[None, :]
    is_allowed &= masks.read_pattern(mask, entry, queries, keys, SHAPE)
    batch, head, place = (
        flat_head // sizes.heads,
        flat_head % sizes.heads,
        tl.load(mask.places + entry),
    )
    pointers = _locate_block(scores, batch, head, place, queries, keys, SHAPE)[0]
    scaled = tl.load(pointers, is_allowed, 0.0).to(SUM) * scale
    return tl.where(is_allowed, scaled, float("-inf")).to(SUM), is_allowed, keys, place


@triton.jit
def softmax_blocks(weights, scores, scale, mask, sizes, SHAPE: tl.constexpr, SUM: tl.constexpr):
    queries, flat_head = tokens.locate_own(tl.program_id(0), sizes, sizes.queries, SHAPE)
    batch, head = flat_head // sizes.heads, flat_head % sizes.heads
    first, _, end = masks.step_range(mask, queries, batch, head, sizes.keys, SHAPE)
    maximum, total = fill_vector(SHAPE.own, float("-inf"), SUM), fill_vector(SHAPE.own, 0, SUM)
    shift = fill_vector(SHAPE.own, 0, SUM)
    for step in range(first, end):
        scaled = _load_scores(step, scores, scale, queries, flat_head, mask, sizes, SHAPE, SUM)[0]
        new_maximum = tl.maximum(maximum, tl.max(scaled, 1))
        shift = tl.where(new_maximum == float("-inf"), 0.0, new_maximum)
        total = total * tl.exp(maximum - shift) + tl.sum(tl.exp(scaled - shift[:, None]), 1)
        maximum = new_maximum
    factor = 1 / tl.where(total == 0, 1.0, total)
    for step in range(first, end):
        scaled, is_allowed, keys, place = _load_scores(
            step, scores, scale, queries, flat_head, mask, sizes, SHAPE, SUM
        )
        result = tl.where(is_allowed, tl.exp(scaled - shift[:, None]) * factor[:, None], 0.0)
        pointers, is_inside = _locate_block(weights, batch, head, place, queries, keys, SHAPE)
        tl.store(pointers, result.to(weights[0].dtype.element_ty), is_inside)


@triton.jit
def weigh_blocks(
    weights,
    x,
    out,
    scale,
    mask,
    sizes,
    SHAPE: tl.constexpr,
    SUM: tl.constexpr,
    BY_KEYS: tl.constexpr,
):
    """A program sums some features of its own tokens. By keys, it serves all their heads."""
    PIECES: tl.constexpr = (SHAPE.head_dim + SHAPE.padded_head - 1) // SHAPE.padded_head
    program, feature = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * SHAPE.padded_head
    if BY_KEYS:
        own_span, other_span, members = sizes.keys, sizes.queries, sizes.heads_per_kv_head
    else:
        own_span, other_span, members = sizes.queries, sizes.keys, 1
    own, flat_head = tokens.locate_own(program, sizes, own_span, SHAPE)
    batch, out_head = flat_head // (sizes.heads // members), flat_head % (sizes.heads // members)
    sums = zero_matrix(SHAPE.own, SHAPE.padded_head, SUM)
    for member in range(members):
        head = out_head * members + member
        x_head = select_head(x, batch, head if BY_KEYS else head // sizes.heads_per_kv_head)
        first, _, end = masks.step_range(mask, own, batch, head, other_span, SHAPE)
        for step in range(first, end):
            others, entry = masks.locate_step(step, mask, other_span, SHAPE)
            place = tl.load(mask.places + entry)
            pointers, is_inside = _locate_block(weights, batch, head, place, own, others, SHAPE)
            # Tested after the load, which an exact bound would narrow.
            tile = tl.where(others.exists[None, :], tl.load(pointers, is_inside, 0.0), 0.0)
            x_rows = _load_features(x_head, others, feature, SHAPE)
            tile = tile.to(x_rows.dtype)
            sums = tl.dot(tile, x_rows, sums, input_precision=SHAPE.precision, out_dtype=SUM)
    pointers, is_inside = _locate_features(select_head(out, batch, out_head), own, feature, SHAPE)
    tl.store(pointers, (sums * scale).to(out[0].dtype.element_ty), is_inside)


@triton.jit
def total_rows(totals, x, mask, sizes, SHAPE: tl.constexpr, SUM: tl.constexpr):
    """Both are blocks with one key."""
    queries, flat_head = tokens.locate_own(tl.program_id(0), sizes, sizes.queries, SHAPE)
    batch, head = flat_head // sizes.heads, flat_head % sizes.heads
    first, _, end = masks.step_range(mask, queries, batch, head, sizes.keys, SHAPE)
    key, sums = (
        tokens.locate_tokens(0, 0, sizes.keys, 1, 1, SHAPE.index),
        zero_matrix(SHAPE.own, 1, SUM),
    )
    for entry in range(first, end):
        place = tl.load(mask.places + entry)
        pointers, is_inside = _locate_block(x, batch, head, place, queries, key, SHAPE)
        sums += tl.load(pointers, is_inside, 0.0).to(SUM)
    for entry in range(first, end):
        place = tl.load(mask.places + entry)
        pointers, is_inside = _locate_block(totals, batch, head, place, queries, key, SHAPE)
        tl.store(pointers, sums.to(totals[0].dtype.element_ty), is_inside)


def _start(
    kernel: Any,
    mask: Mask,
    tensors: list[Tensor],
    scale: float | None,
    kv_heads: int,
    **constants: bool,
) -> None:
    """The first of `tensors` is in blocks."""
    like, by_keys = tensors[0], constants.get("BY_KEYS", False)
    (batch, heads), axes = like.shape[:2], slice(None, None, -1 if by_keys else 1)
    features = tensors[-1].shape[3] if tensors[-1].dim() == 4 else 1
    own_block, other_block = like.shape[3:][axes]
    tile = steps_tile((own_block, other_block), features, like.itemsize)
    sides = own_block, other_block, tile.rows, tile.cols, features, tile.depth, 0, 0
    shape = KernelShape(
        *sides, device.precision(like), device.index_type(*map(device.span, tensors))
    )
    # Blocks are written whole, even past the mask's edge.
    spans = Span(0, mask.shape[2]), Span(0, mask.shape[3])
    sizes = tokens.describe_sizes(heads, kv_heads, *spans, shape, by_keys=by_keys)
    tiles = Varying(mask.grid[by_keys] * ceil_div(own_block, tile.rows))
    pieces = ceil_div(features, tile.depth) if kernel is weigh_blocks else 1
    arguments = (
        *(
            strided(x) if x.dim() == 4 else (x, *x.stride()[:3], *x.stride()[3:][axes])
            for x in tensors
        ),
        *([] if scale is None else [Double(scale) if like.itemsize == 8 else float(scale)]),
        masks.copy_mask(mask, like.device, by_keys=by_keys),
        sizes._replace(tile_count=tiles),
    )
    launcher = Launcher(kernel, tile, SHAPE=shape, SUM=device.sum_type(like), **constants)
    launcher.start(batch * (kv_heads if by_keys else heads) * tiles * pieces, arguments)


def score(scores: Tensor, q: Tensor, k: Tensor, mask: Mask, scale: float) -> None:
    _start(score_blocks, mask, [scores, q, k], scale, k.shape[1])


def softmax(weights: Tensor, scores: Tensor, mask: Mask, scale: float) -> None:
    _start(softmax_blocks, mask, [weights, scores], scale, scores.shape[1])


def weighted_sum(
    out: Tensor, weights: Tensor, x: Tensor, mask: Mask, scale: float, *, transposed: bool
) -> None:
    kv_heads = (out if transposed else x).shape[1]
    _start(weigh_blocks, mask, [weights, x, out], scale, kv_heads, BY_KEYS=transposed)


def row_totals(totals: Tensor, x: Tensor, mask: Mask) -> None:
    _start(total_rows, mask, [totals[..., None], x[..., None]], None, x.shape[1])
