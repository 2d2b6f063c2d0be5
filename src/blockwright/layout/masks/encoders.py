"""The masks of long-document encoders: a window, and a few tokens that are global."""

from typing import Any

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.layout.mask import Mask
from blockwright.layout.mask_builder import concatenate_ranges, pack_bits
from blockwright.layout.mask_table import check_block_count
from blockwright.layout.masks.arguments import as_numbers, as_reach, square_builder
from blockwright.layout.masks.by_distance import dilated_window
from blockwright.layout.masks.by_key import add_runs
from blockwright.layout.patterns.arguments import make_generator


def longformer(
    length: int, radius: int, *, global_tokens: Any = (0,), dilation: int = 1, block: int = 64
) -> Mask:
    """Longformer's mask: a window on both sides, and a few global tokens.

    Args:
        length: The number of tokens, up to 2^24.
        radius: How many keys a query sees on each side of itself.
        global_tokens: The positions that see every key, and that every query sees.
        dilation: The step between the keys of a window.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(1, 1, length, length)`.

    Raises:
        ValueError: A number is out of range.
    """
    window = dilated_window(length, radius, dilation, block)
    length, block = window.shape[2], window.block[0]
    if length == 0:
        return window
    global_keys, global_queries = square_builder(length, block), square_builder(length, block)
    count = global_keys.grid[0]
    is_global = np.zeros((count, block), bool)
    is_global.flat[as_numbers(global_tokens, "global_tokens", length - 1)] = True
    add_runs(global_keys, 0, np.zeros(length, np.int64), is_global.ravel()[:length] * length)
    rows = np.flatnonzero(is_global.any(axis=1))
    which, cols = np.divmod(np.arange(len(rows) * count), count)
    bits = np.repeat(pack_bits(is_global[rows])[:, None], block, axis=1)
    global_queries.add_bits(global_queries.position(0, rows[which], cols), bits, which)
    return window | Mask._from_builder(global_keys) | Mask._from_builder(global_queries)


def bigbird(
    length: int,
    *,
    radius_blocks: int = 1,
    global_blocks: int = 2,
    random_blocks: int = 3,
    heads: int | None = None,
    seed: int | None = None,
    block: int = 64,
) -> Mask:
    """BigBird's mask, in whole blocks: neighbours, global blocks and random blocks.

    Args:
        length: The number of tokens, up to 2^24.
        radius_blocks: How many blocks a block sees on each side of itself.
        global_blocks: How many of the first blocks see all, and are seen by all.
        random_blocks: How many of the remaining blocks each block sees, drawn at random.
        heads: If given, each of this many heads draws different random blocks.
        seed: Seeds the draw. None gives a new mask each time.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(1, heads or 1, length, length)`.

    Raises:
        ValueError: A number is out of range.
    """
    builder = square_builder(length, block, heads=1 if heads is None else heads)
    count, rng = builder.grid[0], make_generator(seed)
    radius = as_reach(radius_blocks, "radius_blocks", 0)
    leading = min(as_int(global_blocks, "global_blocks", 0), count)
    wanted = min(as_int(random_blocks, "random_blocks", 0), count)
    rows = np.arange(count)
    first = np.maximum(rows - radius, leading)
    widths = np.where(rows < leading, count, np.minimum(rows + radius + 1, count)) - first
    first[:leading], widths[:leading] = leading, count - leading
    others = count - leading - widths
    drawn = np.minimum(others, wanted)
    check_block_count(builder.planes * int((leading + widths + drawn).sum()))
    for head in range(builder.planes):
        starts = builder.position(head, rows, np.zeros_like(rows))
        builder.add_full(concatenate_ranges(starts, np.full(count, leading)))
        builder.add_full(concatenate_ranges(starts + first, widths))
        for row in np.flatnonzero(drawn):
            cols = leading + rng.choice(others[row], drawn[row], replace=False)
            builder.add_full(starts[row] + cols + (cols >= first[row]) * widths[row])
    return Mask._from_builder(builder)
