"""Masks in which each key is seen by one run of queries. A key's bits are then two look-ups."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.layout.mask import Mask
from blockwright.layout.mask_builder import MaskBuilder, concatenate_ranges, pack_bits
from blockwright.layout.mask_table import MAX_LENGTH, as_length, check_block_count
from blockwright.layout.masks.arguments import as_numbers, as_reach, square
from blockwright.layout.patterns.nodes import Ints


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
        return concatenate_ranges(starts, lengths), np.repeat(
            np.arange(len(starts)) % cols, lengths
        )

    builder.add_full(builder.position(plane, *blocks(full_top, full_bottom)))
    flanks = blocks(np.concatenate([top, full_bottom]), np.concatenate([full_top, bottom]))
    lowest = pack_bits(np.arange(height) < np.arange(height + 1)[:, None])
    for chunk in builder.chunks(len(flanks[0]), packed=True):
        rows, own = (indices[chunk] for indices in flanks)
        before, through = (
            lowest.take(edge[own] - height * rows[:, None], axis=0, mode="clip")
            for edge in (first, end)
        )
        builder.add_bits(builder.position(plane, rows, own), through ^ before)


def _with_runs(builder: MaskBuilder, first: Ints, end: Ints) -> Mask:
    add_runs(builder, 0, first, end)
    return Mask._built(builder)


def full(length: int, kv_len: int | None = None, *, block: int = 64) -> Mask:
    """Every query sees every key."""
    length = as_length(length)
    keys = length if kv_len is None else as_length(kv_len, "kv_len")
    builder = MaskBuilder((1, 1, length, keys), block)
    return _with_runs(builder, np.zeros(keys, np.int64), np.full(keys, length))


def attention_sinks(length: int, window: int, *, sinks: int = 4, block: int = 64) -> Mask:
    """A causal sliding window that also keeps the first `sinks` keys in sight."""
    length = as_length(length)
    builder, window = square(length, block), as_reach(window, "window", 1)
    keys = np.arange(length)
    is_sink = keys < as_reach(sinks, "sinks", 0)
    return _with_runs(builder, keys, np.where(is_sink, length, keys + window))


def fixed(length: int, stride: int, *, summary: int = 1, block: int = 64) -> Mask:
    """The Sparse Transformer's, which is causal.

    A query sees its own segment of `stride` keys, and the last `summary` of each earlier one.
    """
    length = as_length(length)
    builder, stride = square(length, block), as_reach(stride, "stride", 1)
    keys = np.arange(length)
    ends = keys - keys % stride + stride
    sums_up = ends - keys <= as_int(summary, "summary", 0, stride, "it is part of the stride")
    return _with_runs(builder, keys, np.where(sums_up, length, ends))


def prefix_lm(length: int, prefix: Any, *, block: int = 64) -> Mask:
    """Causal, except that all see the first `prefix` keys. A list gives one for each batch item."""
    length = as_length(length)
    prefixes = as_numbers(prefix, "prefix", length)
    builder, keys = square(length, block, batch=len(prefixes)), np.arange(length)
    for item, own in enumerate(prefixes):
        add_runs(builder, item, np.where(keys < own, 0, keys), np.full(length, length))
    return Mask._built(builder)


def documents(
    lengths: Any, *, length: int | None = None, causal: bool = True, block: int = 64
) -> Mask:
    """Documents of these `lengths`, end to end, that do not see each other.

    A list of such lists gives one for each batch item. What is left up to `length`, by default the
    longest item's, is padding: it sees nothing and nothing sees it.
    """
    if np.isscalar(lengths) or not (isinstance(lengths, Sequence) or np.ndim(lengths)):
        raise TypeError(f"lengths must be a list of the documents' lengths, got {lengths!r}")
    is_nested = len(lengths) > 0 and np.ndim(lengths[0]) > 0
    items = [
        as_numbers(own, "lengths", MAX_LENGTH) for own in (lengths if is_nested else [lengths])
    ]
    longest = max(int(own.sum()) for own in items)
    if length is not None:
        as_int(length, "length", longest, why="the documents are that long together")
    builder = square(longest if length is None else length, block, batch=len(items))
    for item, own in enumerate(items):
        # A key of padding has an empty run, beside its neighbours' runs.
        first, end = np.tile(np.arange(builder.shape[2]), (2, 1))
        ends = np.repeat(np.cumsum(own), own)
        end[: len(ends)] = ends
        if not causal:
            first[: len(ends)] = ends - np.repeat(own, own)
        add_runs(builder, item, first, end)
    return Mask._built(builder)
