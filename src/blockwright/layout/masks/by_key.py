"""Masks in which each key is seen by one run of queries. A key's bits are then two look-ups."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.layout.geometry import Ints
from blockwright.layout.mask import Mask
from blockwright.layout.mask_builder import MaskBuilder, concatenate_ranges, pack_bits
from blockwright.layout.mask_table import MAX_LENGTH, as_length, check_block_count
from blockwright.layout.masks.arguments import as_numbers, as_reach, square_builder


def add_runs(builder: MaskBuilder, plane: int, first: Ints, end: Ints) -> None:
    """Key j is seen by the queries from `first[j]` up to `end[j]`."""
    (height, width), cols = builder.block, builder.grid[1]
    if 0 in builder.grid:
        return
    padding = np.minimum(np.arange(cols * width), len(first) - 1).reshape(cols, width)
    first, end = (np.minimum(edge, builder.shape[2])[padding] for edge in (first, end))
    top, bottom = first.min(axis=1) // height, -(-end.max(axis=1) // height)
    check_block_count(int((bottom - top).sum()))
    full_top = -(-first.max(axis=1) // height)
    full_bottom = np.maximum(end.min(axis=1) // height, full_top)

    def blocks(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        lengths = stops - starts
        key_blocks = np.repeat(np.arange(len(starts)) % cols, lengths)
        return concatenate_ranges(starts, lengths), key_blocks

    builder.add_full(builder.position(plane, *blocks(full_top, full_bottom)))
    flanks = blocks(np.concatenate([top, full_bottom]), np.concatenate([full_top, bottom]))
    lowest = pack_bits(np.arange(height) < np.arange(height + 1)[:, None])
    for chunk in builder.chunks(len(flanks[0]), packed=True):
        rows, key_blocks = (indices[chunk] for indices in flanks)
        before, through = (
            lowest.take(edge[key_blocks] - height * rows[:, None], axis=0, mode="clip")
            for edge in (first, end)
        )
        builder.add_bits(builder.position(plane, rows, key_blocks), through ^ before)


def _build_from_runs(builder: MaskBuilder, first: Ints, end: Ints) -> Mask:
    add_runs(builder, 0, first, end)
    return Mask._from_builder(builder)


def full(length: int, kv_len: int | None = None, *, block: int = 64) -> Mask:
    """Every query sees every key.

    Args:
        length: The number of queries, up to 2^24.
        kv_len: The number of keys. The default is `length`.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(1, 1, length, kv_len)`.

    Raises:
        ValueError: A number is out of range.
    """
    length = as_length(length)
    keys = length if kv_len is None else as_length(kv_len, "kv_len")
    builder = MaskBuilder((1, 1, length, keys), block)
    return _build_from_runs(builder, np.zeros(keys, np.int64), np.full(keys, length))


def attention_sinks(length: int, window: int, *, sinks: int = 4, block: int = 64) -> Mask:
    """A causal sliding window that also keeps the first few keys in sight.

    Args:
        length: The number of tokens, up to 2^24.
        window: The size of the window, counting the query itself.
        sinks: How many of the first keys every later query sees.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(1, 1, length, length)`.

    Raises:
        ValueError: A number is out of range.
    """
    length = as_length(length)
    builder, window = square_builder(length, block), as_reach(window, "window", 1)
    keys = np.arange(length)
    is_sink = keys < as_reach(sinks, "sinks", 0)
    return _build_from_runs(builder, keys, np.where(is_sink, length, keys + window))


def fixed(length: int, stride: int, *, summary: int = 1, block: int = 64) -> Mask:
    """The Sparse Transformer's fixed mask, which is causal.

    The tokens are cut into segments. A query sees its segment up to itself, and the last few keys
    of each earlier segment.

    Args:
        length: The number of tokens, up to 2^24.
        stride: The length of a segment.
        summary: How many keys at the end of a segment the later ones see, from 0 to `stride`.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(1, 1, length, length)`.

    Raises:
        ValueError: A number is out of range.
    """
    length = as_length(length)
    builder, stride = square_builder(length, block), as_reach(stride, "stride", 1)
    keys = np.arange(length)
    ends = keys - keys % stride + stride
    is_summary = ends - keys <= as_int(summary, "summary", 0, stride, "it is part of the stride")
    return _build_from_runs(builder, keys, np.where(is_summary, length, ends))


def prefix_lm(length: int, prefix: Any, *, block: int = 64) -> Mask:
    """A causal mask, except that every query sees the whole prefix.

    Args:
        length: The number of tokens, up to 2^24.
        prefix: The length of the prefix, from 0 to `length`. A list gives one for each batch item.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(number of prefixes, 1, length, length)`.

    Raises:
        ValueError: A number is out of range.
    """
    length = as_length(length)
    prefixes = as_numbers(prefix, "prefix", length)
    builder, keys = square_builder(length, block, batch=len(prefixes)), np.arange(length)
    for plane, prefix_length in enumerate(prefixes):
        add_runs(builder, plane, np.where(keys < prefix_length, 0, keys), np.full(length, length))
    return Mask._from_builder(builder)


def documents(
    lengths: Any, *, length: int | None = None, causal: bool = True, block: int = 64
) -> Mask:
    """Documents that are packed end to end, and do not see each other.

    Args:
        lengths: The documents' lengths. A list of such lists gives one for each batch item.
        length: The number of tokens. The default is that of the longest batch item. What an item
            leaves over is padding, which sees nothing and which nothing sees.
        causal: Whether a query sees its document only up to itself.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(batch, 1, length, length)`.

    Raises:
        ValueError: A number is out of range, or `length` is less than the documents need.
    """
    if np.isscalar(lengths) or not (isinstance(lengths, Sequence) or np.ndim(lengths)):
        raise TypeError(f"lengths must be a list of the documents' lengths, got {lengths!r}")
    is_nested = len(lengths) > 0 and np.ndim(lengths[0]) > 0
    lists = lengths if is_nested else [lengths]
    by_plane = [as_numbers(sizes, "lengths", MAX_LENGTH) for sizes in lists]
    longest = max(int(sizes.sum()) for sizes in by_plane)
    if length is not None:
        as_int(length, "length", longest, why="the documents are that long together")
    builder = square_builder(longest if length is None else length, block, batch=len(by_plane))
    for plane, sizes in enumerate(by_plane):
        # A key of padding has an empty run, beside its neighbours' runs.
        first, end = np.tile(np.arange(builder.shape[2]), (2, 1))
        ends = np.repeat(np.cumsum(sizes), sizes)
        end[: len(ends)] = ends
        if not causal:
            first[: len(ends)] = ends - np.repeat(sizes, sizes)
        add_runs(builder, plane, first, end)
    return Mask._from_builder(builder)
