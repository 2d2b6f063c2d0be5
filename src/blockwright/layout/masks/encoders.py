"""The masks of long-document encoders: a window, and a few tokens that are global."""

from typing import Any

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.layout.mask import Mask
from blockwright.layout.mask_builder import concatenate_ranges, pack_bits
from blockwright.layout.mask_table import check_block_count
from blockwright.layout.masks.arguments import as_numbers, as_reach, square
from blockwright.layout.masks.by_distance import dilated_window
from blockwright.layout.masks.by_key import add_runs
from blockwright.layout.patterns.arguments import generator


def longformer(
    length: int, radius: int, *, global_tokens: Any = (0,), dilation: int = 1, block: int = 64
) -> Mask:
    """Each query sees itself and `radius` keys on each side, `dilation` apart.

    The `global_tokens` see everything, and everything sees them.
    """
    window = dilated_window(length, radius, dilation, block)
    length, block = window.shape[2], window.block[0]
    if length == 0:
        return window
    seen, seeing = square(length, block), square(length, block)
    count = seen.grid[0]
    is_global = np.zeros((count, block), bool)
    is_global.flat[as_numbers(global_tokens, "global_tokens", length - 1)] = True
    add_runs(seen, 0, np.zeros(length, np.int64), is_global.ravel()[:length] * length)
    rows = np.flatnonzero(is_global.any(axis=1))
    which, cols = np.divmod(np.arange(len(rows) * count), count)
    bits = np.repeat(pack_bits(is_global[rows])[:, None], block, axis=1)
    seeing.add_bits(seeing.position(0, rows[which], cols), bits, which)
    return window | Mask._built(seen) | Mask._built(seeing)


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
    """Each block sees itself, `radius_blocks` on each side, and `random_blocks` of the others.

    The first `global_blocks` see everything, and everything sees them. With `heads`, each head
    draws its own random blocks.
    """
    builder = square(length, block, heads=1 if heads is None else heads)
    count, rng = builder.grid[0], generator(seed)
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
    return Mask._built(builder)
