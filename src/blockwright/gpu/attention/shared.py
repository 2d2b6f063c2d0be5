"""What the attention kernels share: their arguments, finding a tile, the mask, ALiBi and dropout.

A tile lies within one block of the mask. A tensor of [batch, head, row, feature] is passed as the
tuple (tensor, batch stride, head stride, row stride). `flat_head` is batch * heads + head. Triton
specialises each member of a tuple as it would a separate argument.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from blockwright.gpu.common.activations import tanh


class DeviceMask(NamedTuple):
    """A mask's blocks by block row, or by block column for the keys' gradients."""

    starts: Tensor
    """Where the blocks of each block row or column start."""
    others: Tensor
    """Each block's other coordinate."""
    patterns: Tensor
    """Each block's number in `bits`, or -1 if it is full."""
    bits: Tensor
    batch_stride: int
    head_stride: int
    """These two are strides of `starts`, and are 0 where the mask is broadcast."""


class ScoreOptions(NamedTuple):
    """What is done to the scores besides masking. The code for a None is not compiled."""

    key_mask: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    scale: float
    softcap: float | None
    dropout_threshold: int
    """A weight is kept if its 31-bit draw is above this."""
    dropout_scale: float


class LaunchSizes(NamedTuple):
    heads: int
    heads_per_kv_head: int
    q_len: int
    kv_len: int
    q_offset: int
    kv_offset: int
    first_block: int
    block_count: int
    """These two give the block rows or columns that the grid covers."""


class TokenTile(NamedTuple):
    """Consecutive queries or keys, from place `start` of the block row or column `block`."""

    block: Any
    start: Any
    in_block: Any
    in_mask: Any
    in_tensor: Any
    """These three are each token's index there."""
    exists: Any


@triton.jit
def locate_program(sizes, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """This program's block row or column, its start within that, and its flat head."""
    PARTS: tl.constexpr = (BLOCK + TILE - 1) // TILE
    tile = tl.program_id(0) % (sizes.block_count * PARTS)
    flat_head = tl.program_id(0) // (sizes.block_count * PARTS)
    # The last rows are often the longest, so they start first.
    return sizes.first_block + sizes.block_count - 1 - tile // PARTS, tile % PARTS * TILE, flat_head


@triton.jit
def locate_tokens(
    block, start, offset, length, BLOCK: tl.constexpr, TILE: tl.constexpr, INDEX: tl.constexpr
):
    in_block = start + tl.arange(0, TILE)
    in_mask = block * BLOCK + in_block
    index = in_mask - offset
    in_tensor, exists = index.to(INDEX), (in_block < BLOCK) & (index >= 0) & (index < length)
    return TokenTile(block, start, in_block, in_mask, in_tensor, exists)


@triton.jit
def locate_queries(sizes, BLOCK_Q: tl.constexpr, QUERIES: tl.constexpr, INDEX: tl.constexpr):
    """This program's queries, with their flat head, batch and head."""
    block_row, start, flat_head = locate_program(sizes, BLOCK_Q, QUERIES)
    batch, head = flat_head // sizes.heads, flat_head % sizes.heads
    queries = locate_tokens(block_row, start, sizes.q_offset, sizes.q_len, BLOCK_Q, QUERIES, INDEX)
    return queries, flat_head, batch, head


@triton.jit
def key_step_range(mask, queries, batch, head, BLOCK_K: tl.constexpr, KEYS: tl.constexpr):
    """The first and the end of the steps for `locate_keys`. There is none if no query exists."""
    PARTS: tl.constexpr = (BLOCK_K + KEYS - 1) // KEYS
    starts = mask.starts + (batch * mask.batch_stride + head * mask.head_stride + queries.block)
    end = tl.load(starts + 1) * PARTS * tl.max(queries.exists.to(tl.int32))
    return tl.load(starts) * PARTS, end


@triton.jit
def locate_keys(
    step,
    queries,
    batch,
    mask,
    scoring,
    sizes,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    KEYS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """The keys of one step, and what `read_mask` gives for them."""
    PARTS: tl.constexpr = (BLOCK_K + KEYS - 1) // KEYS
    block_col, start = tl.load(mask.others + step // PARTS), step % PARTS * KEYS
    keys = locate_tokens(block_col, start, sizes.kv_offset, sizes.kv_len, BLOCK_K, KEYS, INDEX)
    is_key = find_real_keys(scoring.key_mask, batch, keys, sizes.kv_len)
    is_allowed, is_seen = read_mask(mask, step // PARTS, queries, keys, is_key, BLOCK_Q, BLOCK_K)
    return keys, is_allowed, is_seen


@triton.jit
def select_head(tensor, batch, head):
    """One head's matrix, as (pointer, row stride)."""
    pointer, batch_stride, head_stride, row_stride = tensor
    return pointer + batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride, row_stride


@triton.jit
def load_rows(matrix, tokens, is_wanted, SIZE: tl.constexpr, PADDED: tl.constexpr):
    features = tl.arange(0, PADDED)[None, :]
    pointers = matrix[0] + tokens.in_tensor[:, None] * matrix[1] + features
    return tl.load(pointers, is_wanted[:, None] & (features < SIZE), 0.0)


@triton.jit
def store_rows(matrix, tokens, rows, SIZE: tl.constexpr):
    features = tl.arange(0, rows.shape[1])[None, :]
    is_inside = tokens.exists[:, None] & (features < SIZE)
    pointers = matrix[0] + tokens.in_tensor[:, None] * matrix[1] + features
    tl.store(pointers, rows.to(matrix[0].dtype.element_ty), is_inside)


@triton.jit
def _load_word(bits, offsets, is_partial, query_bits):
    return tl.load(bits + offsets, is_partial, -1) & tl.sum(query_bits)


@triton.jit
def read_mask(mask, entry, queries, keys, is_key, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr):
    """[query, key] of block number `entry`, and whether any of these queries sees each key.

    There are at most 64 queries, whose bits lie in two words for each key.
    """
    WORDS: tl.constexpr = (BLOCK_Q + 31) // 32
    pattern = tl.load(mask.patterns + entry)
    query_bit = tl.where(queries.exists, 1 << (queries.in_block % 32), 0)
    is_low = queries.in_block // 32 == queries.start // 32
    offsets = (pattern.to(tl.int64) * BLOCK_K + keys.in_block) * WORDS + queries.start // 32
    is_partial = tl.where(is_key, pattern, -1) >= 0
    low = _load_word(mask.bits, offsets, is_partial, tl.where(is_low, query_bit, 0))
    low = tl.where(is_key, low, 0)
    words, is_seen = low[None, :], low != 0
    if query_bit.shape[0] > 32:
        is_partial = tl.where(is_partial, queries.start // 32 + 1, WORDS) < WORDS
        high = _load_word(mask.bits, offsets + 1, is_partial, tl.where(is_low, 0, query_bit))
        high = tl.where(is_key, high, 0)
        words, is_seen = tl.where(is_low[:, None], words, high[None, :]), (low | high) != 0
    return (words & query_bit[:, None]) != 0, is_seen


@triton.jit
def find_real_keys(key_mask, batch, keys, kv_len):
    """Whether each key exists and is not padding."""
    is_key = keys.exists
    if key_mask is not None:
        pointers = key_mask + batch.to(tl.int64) * kv_len + keys.in_tensor
        is_key = is_key & (tl.load(pointers, is_key, 0) != 0)
    return is_key


@triton.jit
def compute_scores(q_rows, k_rows, queries, keys, flat_head, scoring, PRECISION: tl.constexpr):
    """The scaled scores after the soft cap and then ALiBi, and the cap's derivative."""
    scores = tl.dot(q_rows, tl.trans(k_rows), input_precision=PRECISION) * scoring.scale
    derivative = 1.0
    if scoring.softcap is not None:
        squashed = tanh(scores / scoring.softcap)
        scores, derivative = squashed * scoring.softcap, 1 - squashed * squashed
    if scoring.slopes is not None:
        distance = tl.abs(queries.in_mask[:, None] - keys.in_mask[None, :]).to(tl.float32)
        scores -= distance * tl.load(scoring.slopes + flat_head)
    return scores, derivative


@triton.jit
def advance_softmax(scores, is_allowed, maximum, total):
    """These keys' weights, how much the earlier ones shrink, and the new maximum and total."""
    scores = tl.where(is_allowed, scores, float("-inf"))
    new_maximum = tl.maximum(maximum, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
    return weights, decay, new_maximum, total * decay + tl.sum(weights, 1)


@triton.jit
def _hash(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def draw_dropout(queries, keys, flat_head, scoring):
    """What dropout multiplies each weight by. The hash is the CPU's, so the draws are too."""
    seed = tl.load(scoring.seed)
    stream = _hash(_hash(seed.to(tl.uint32)) + flat_head.to(tl.uint32))
    rows = _hash(_hash(queries.in_mask.to(tl.uint32)) ^ stream)
    cols = _hash(keys.in_mask.to(tl.uint32) ^ (seed >> 32).to(tl.uint32))
    draws = (_hash(rows[:, None] + cols[None, :]) >> 1).to(tl.int32)
    return tl.where(draws > scoring.dropout_threshold, scoring.dropout_scale, 0.0)
