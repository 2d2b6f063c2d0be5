"""What the attention kernels share: finding a tile, the mask, the cap, ALiBi and dropout.

A tile lies within one block of the mask. `sizes` is (heads, group, q_len, kv_len, q_offset,
kv_offset), and a tensor comes with its (batch, head, row) strides.
"""

import triton
import triton.language as tl

from blockwright.gpu.common.activations import tanh


@triton.jit
def place(first_block, block_count, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """This program's block row or column, its start within that, and its head's number."""
    PARTS: tl.constexpr = (BLOCK + TILE - 1) // TILE
    tile, number = (
        tl.program_id(0) % (block_count * PARTS),
        tl.program_id(0) // (block_count * PARTS),
    )
    # The last rows are often the longest, so they start first.
    return first_block + block_count - 1 - tile // PARTS, tile % PARTS * TILE, number


@triton.jit
def head_of(tensor, strides, batch, head):
    return tensor + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def load_rows(start, stride, rows, is_row, SIZE: tl.constexpr, PADDED: tl.constexpr):
    features = tl.arange(0, PADDED)[None, :]
    return tl.load(
        start + rows[:, None] * stride + features, is_row[:, None] & (features < SIZE), 0.0
    )


@triton.jit
def store_rows(start, stride, rows, is_row, tile, SIZE: tl.constexpr):
    features = tl.arange(0, tile.shape[1])[None, :]
    is_inside = is_row[:, None] & (features < SIZE)
    tl.store(start + rows[:, None] * stride + features, tile.to(start.dtype.element_ty), is_inside)


@triton.jit
def run_in_block(
    block, start, offset, length, BLOCK: tl.constexpr, TILE: tl.constexpr, INDEX: tl.constexpr
):
    """From place `start` of a block row or column: each place in the block, in the mask and in
    the tensor, and whether it exists."""
    within = start + tl.arange(0, TILE)
    position = block * BLOCK + within
    index = position - offset
    return within, position, index.to(INDEX), (within < BLOCK) & (index >= 0) & (index < length)


@triton.jit
def _word(bits, at, is_listed, of_queries):
    return tl.load(bits + at, is_listed, -1) & tl.sum(of_queries)


@triton.jit
def allowed(
    bits,
    pattern,
    first_query,
    is_query,
    key_within,
    is_key,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """[query, key], and whether any of these queries sees each key. At most 64 queries."""
    WORDS: tl.constexpr = (BLOCK_Q + 31) // 32
    place = first_query + tl.arange(0, is_query.shape[0])
    own_bit = tl.where(is_query, 1 << (place % 32), 0)
    is_low = place // 32 == first_query // 32
    at = (pattern.to(tl.int64) * BLOCK_K + key_within) * WORDS + first_query // 32
    is_listed = tl.where(is_key, pattern, -1) >= 0
    low = tl.where(is_key, _word(bits, at, is_listed, tl.where(is_low, own_bit, 0)), 0)
    words, is_seen = low[None, :], low != 0
    if is_query.shape[0] > 32:
        is_listed = tl.where(is_listed, first_query // 32 + 1, WORDS) < WORDS
        high = tl.where(is_key, _word(bits, at + 1, is_listed, tl.where(is_low, 0, own_bit)), 0)
        words, is_seen = tl.where(is_low[:, None], words, high[None, :]), (low | high) != 0
    return (words & own_bit[:, None]) != 0, is_seen


@triton.jit
def unpadded(key_mask, batch, keys, is_key, kv_len):
    if key_mask is not None:
        is_key = is_key & (tl.load(key_mask + batch.to(tl.int64) * kv_len + keys, is_key, 0) != 0)
    return is_key


@triton.jit
def modified(scores, softcap, slopes, head_number, query_at, key_at):
    """The soft cap and then ALiBi, with the cap's derivative."""
    derivative = 1.0
    if softcap is not None:
        squashed = tanh(scores / softcap)
        scores, derivative = squashed * softcap, 1 - squashed * squashed
    if slopes is not None:
        distance = tl.abs(query_at[:, None] - key_at[None, :]).to(tl.float32)
        scores -= distance * tl.load(slopes + head_number)
    return scores, derivative


@triton.jit
def _scrambled(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def kept(seed, dropout, head_number, query_at, key_at):
    """What dropout multiplies each weight by. The hash is the CPU's, so the draws are too."""
    whole = tl.load(seed)
    stream = _scrambled(_scrambled(whole.to(tl.uint32)) + head_number.to(tl.uint32))
    rows = _scrambled(_scrambled(query_at.to(tl.uint32)) ^ stream)
    cols = _scrambled(key_at.to(tl.uint32) ^ (whole >> 32).to(tl.uint32))
    draws = (_scrambled(rows[:, None] + cols[None, :]) >> 1).to(tl.int32)
    return tl.where(draws > dropout[0], dropout[1], 0.0)
