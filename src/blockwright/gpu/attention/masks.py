"""A mask on the device, and reading it there. An entry is a present block."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from blockwright.gpu.attention.tokens import fill_vector, locate_tokens
from blockwright.gpu.common.specialising import Varying
from blockwright.gpu.common.tables import tables_of
from blockwright.layout import Mask
from blockwright.layout.mask_table import FULL, Bits


class DeviceMask(NamedTuple):
    """A mask's entries by line: by block row for programs that own queries, or by block column."""

    starts: Tensor
    """For each line, where its full entries start, and then where its partial ones do."""
    others: Tensor
    """Each entry's other coordinate."""
    places: Tensor
    """Each entry's number among its head's, in the mask's own order."""
    patterns: Tensor
    """Each entry's number in the bits. A full one has a pattern of ones."""
    bits: Tensor
    """[pattern, own token, word], with a bit for each other token."""
    key_bits: Tensor
    """[pattern, key, word], with a bit for each query."""
    batch_stride: int
    head_stride: int
    """These two count lines, and are 0 where the mask is broadcast."""


def _transpose_bits(bits: Bits, queries: int) -> Bits:
    allowed = np.unpackbits(bits.view(np.uint8), 2, queries, "little").swapaxes(1, 2)
    allowed = np.pad(allowed, ((0, 0), (0, 0), (0, -allowed.shape[2] % 32)))
    return np.ascontiguousarray(np.packbits(allowed, 2, "little")).view(np.uint32)


def copy_mask(mask: Mask, place: torch.device, *, by_keys: bool) -> DeviceMask:
    tables = tables_of(mask, place)

    def make() -> DeviceMask:
        _, _, row_starts, block_cols, patterns, key_bits = mask._parts
        (batch, heads), (rows, cols) = mask.shape[:2], mask.grid
        flat_rows = np.repeat(np.arange(len(row_starts) - 1), np.diff(row_starts))
        planes, block_rows = np.divmod(flat_rows, max(rows, 1))
        lines, others = (
            (planes * cols + block_cols, block_rows) if by_keys else (flat_rows, block_cols)
        )
        groups, line_count = 2 * lines + (patterns != FULL), mask.grid[by_keys]
        order = np.argsort(groups, kind="stable")
        starts = np.searchsorted(groups[order], np.arange(2 * batch * heads * line_count + 1))
        places = np.arange(mask.nnz) - row_starts[planes * rows]
        patterns = np.where(patterns == FULL, len(key_bits), patterns)
        key_bits = np.pad(key_bits, ((0, 1), (0, 0), (0, 0)), constant_values=2**32 - 1)
        bits = key_bits if by_keys else _transpose_bits(key_bits, mask.block[0])
        entries = others[order], places[order], patterns[order]
        uploaded = tables.upload(starts, *entries, bits.view(np.int32), key_bits.view(np.int32))
        strides = heads * line_count * (batch > 1), line_count * (heads > 1)
        return DeviceMask(*uploaded, *map(Varying, strides))  # type: ignore[arg-type]

    made = tables.get_or_make((DeviceMask, by_keys), make)
    tables.hold()
    return made


@triton.jit
def step_range(mask, own, batch, head, span, SHAPE: tl.constexpr):
    """The first step for `locate_step`, the end of those for the full loop, and the end.

    That loop takes only the full blocks that lie wholly within the others' `span`.
    """
    PARTS: tl.constexpr = (SHAPE.other_block + SHAPE.step - 1) // SHAPE.step
    starts = mask.starts + 2 * (batch * mask.batch_stride + head * mask.head_stride + own.block)
    first = tl.load(starts)
    middle = first
    if SHAPE.has_full_loop:
        if tl.load(mask.others + first) * SHAPE.other_block >= span.offset:
            middle = tl.load(starts + 1)
        blocks = (span.offset + span.length) // SHAPE.other_block
        while (middle > first) & (tl.load(mask.others + tl.maximum(middle - 1, first)) >= blocks):
            middle -= 1
    return first * PARTS, middle * PARTS, tl.load(starts + 2) * PARTS


@triton.jit
def locate_step(step, mask, span, SHAPE: tl.constexpr, IS_FULL: tl.constexpr = False):
    """This step's other tokens, and its entry. Those of the full loop are known to exist."""
    PARTS: tl.constexpr = (SHAPE.other_block + SHAPE.step - 1) // SHAPE.step
    entry, start = step // PARTS, step % PARTS * SHAPE.step
    block = tl.load(mask.others + entry)
    others = locate_tokens(block, start, span, SHAPE.other_block, SHAPE.step, SHAPE.index, IS_FULL)
    return others, entry


@triton.jit
def _load_word(bits, pattern, tokens, word, TOKENS: tl.constexpr, WORDS: tl.constexpr):
    offsets = (pattern.to(tl.int64) * TOKENS + tokens.in_block) * WORDS + word
    return tl.load(bits + offsets, tokens.in_block < tl.where(word < WORDS, TOKENS, 0), 0)


@triton.jit
def read_pattern(mask, entry, own, others, SHAPE: tl.constexpr):
    """[own, other]: whether the mask allows each pair, be the tokens in the tensors or not."""
    WORDS: tl.constexpr = (SHAPE.other_block + 31) // 32
    pattern, first = tl.load(mask.patterns + entry), others.start // 32
    words = _load_word(mask.bits, pattern, own, first, SHAPE.own_block, WORDS)[:, None]
    for later in tl.static_range(1, SHAPE.step // 32):
        word = _load_word(mask.bits, pattern, own, first + later, SHAPE.own_block, WORDS)
        words = tl.where((tl.arange(0, SHAPE.step) // 32 == later)[None, :], word[:, None], words)
    return (words & (1 << (others.in_block % 32))[None, :]) != 0


@triton.jit
def _ones_below(count):
    one = tl.full((), 1, tl.int64)
    return ((one << tl.minimum(tl.maximum(count, 0), 32)) - 1).to(tl.int32)


@triton.jit
def find_seen_keys(mask, entry, queries, keys, sizes, SHAPE: tl.constexpr):
    """Whether any of these queries sees each key. The others may hold NaN, so are never loaded."""
    WORDS: tl.constexpr = (SHAPE.own_block + 31) // 32
    pattern = tl.load(mask.patterns + entry)
    offset = sizes.queries.offset - queries.block * SHAPE.own_block
    first = tl.maximum(queries.start, offset)
    end = tl.minimum(queries.start + SHAPE.own, offset + sizes.queries.length)
    seen = fill_vector(SHAPE.step, 0, tl.int32)
    for later in tl.static_range((SHAPE.own + 31) // 32):
        word = queries.start // 32 + later
        wanted = _ones_below(end - 32 * word) & ~_ones_below(first - 32 * word)
        seen |= _load_word(mask.key_bits, pattern, keys, word, SHAPE.other_block, WORDS) & wanted
    return seen != 0


@triton.jit
def find_real_keys(key_mask, batch, keys, sizes):
    """Whether each key exists and is not padding."""
    is_key = keys.exists
    if key_mask is not None:
        pointers = key_mask + batch.to(tl.int64) * sizes.keys.length + keys.in_tensor
        is_key = is_key & (tl.load(pointers, is_key, 0) != 0)
    return is_key


@triton.jit
def locate_keys(
    step, queries, batch, mask, key_mask, sizes, SHAPE: tl.constexpr, IS_FULL: tl.constexpr
):
    """The keys of one step, which pairs are allowed, and which keys to load."""
    keys, entry = locate_step(step, mask, sizes.keys, SHAPE, IS_FULL)
    is_loaded = find_real_keys(key_mask, batch, keys, sizes)
    is_allowed = is_loaded[None, :]
    if not IS_FULL:
        is_allowed = is_allowed & read_pattern(mask, entry, queries, keys, SHAPE)
        is_loaded = is_loaded & find_seen_keys(mask, entry, queries, keys, sizes, SHAPE)
    return keys, is_allowed, is_loaded
