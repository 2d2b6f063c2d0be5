"""Masks that depend only on how far a key is behind its query. A diagonal has one pattern."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from blockwright.core.arguments import as_int
from blockwright.layout.geometry import Ints
from blockwright.layout.mask import Mask
from blockwright.layout.mask_builder import Bools, concatenate_ranges, pack_bits
from blockwright.layout.mask_table import check_block_count
from blockwright.layout.masks.arguments import as_reach, square_builder


def by_distance(length: int, block: int, allows: Callable[[Ints], Bools]) -> Mask:
    """`allows` is given query - key."""
    builder = square_builder(length, block)
    count, block = builder.grid[0], builder.block[0]
    if count == 0:
        return Mask._from_builder(builder)
    # The distances within each diagonal of blocks, from the top right one to the bottom left.
    allowed = allows(np.arange(1 - count * block, count * block))
    within = sliding_window_view(allowed, 2 * block - 1)[::block]
    present = np.flatnonzero(within.any(axis=1))
    check_block_count(int((count - abs(present - (count - 1))).sum()))
    for chunk in builder.chunks(len(present)):
        bits = pack_bits(sliding_window_view(within[present[chunk]], block, axis=1)[:, ::-1])
        below = present[chunk] - (count - 1)
        lengths = count - abs(below)
        which = np.repeat(np.arange(len(below)), lengths)
        rows = concatenate_ranges(np.maximum(below, 0), lengths)
        builder.add_bits(builder.position(0, rows, rows - below[which]), bits, which)
    return Mask._from_builder(builder)


def causal(length: int, *, block: int = 64) -> Mask:
    """Each query sees itself and all the keys before it.

    Args:
        length: The number of tokens, up to 2^24.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(1, 1, length, length)`.

    Raises:
        ValueError: A number is out of range.
    """
    return by_distance(length, block, lambda behind: behind >= 0)


def sliding_window(length: int, window: int, *, causal: bool = True, block: int = 64) -> Mask:
    """Each query sees itself and the `window - 1` keys before it.

    Args:
        length: The number of tokens, up to 2^24.
        window: The size of the window, counting the query itself. It is at least 1.
        causal: If False, a query also sees the `window - 1` keys after it.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(1, 1, length, length)`.

    Raises:
        ValueError: A number is out of range.
    """
    window = as_reach(window, "window", 1)
    ahead = 1 if causal else window
    return by_distance(length, block, lambda behind: (-ahead < behind) & (behind < window))


def strided(length: int, stride: int, *, block: int = 64) -> Mask:
    """The Sparse Transformer's strided mask, which is causal.

    Each query sees itself, the `stride` keys before it, and every `stride`-th earlier key.

    Args:
        length: The number of tokens, up to 2^24.
        stride: The step between the earlier keys. One under twice the block leaves no causal block
            absent.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(1, 1, length, length)`.

    Raises:
        ValueError: A number is out of range.
    """
    stride = as_reach(stride, "stride", 1)
    return by_distance(
        length, block, lambda behind: (behind >= 0) & ((behind < stride) | (behind % stride == 0))
    )


def dilated_window(length: int, radius: int, dilation: int, block: int) -> Mask:
    dilation = as_reach(dilation, "dilation", 1)
    reach = as_reach(as_int(radius, "radius", 0) * dilation, "radius", 0)
    return by_distance(
        length, block, lambda behind: (abs(behind) <= reach) & (behind % dilation == 0)
    )
