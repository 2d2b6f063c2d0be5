"""Building a mask from a boolean array, from a layout, or from other masks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockwright.layout.arrays import ops_for, to_numpy
from blockwright.layout.geometry import BlockLike
from blockwright.layout.layout import Layout
from blockwright.layout.mask_builder import (
    ABSENT,
    Bools,
    MaskBuilder,
    concatenate_ranges,
    with_plain_patterns,
)
from blockwright.layout.mask_table import MIN_BLOCK, Bits, Parts
from blockwright.layout.patterns.nodes import Ints

_DEFAULT_BLOCK = 64


def from_dense(bools: Any, block: BlockLike) -> MaskBuilder:
    bools = ops_for(bools).convert(bools, "bools")
    if not 2 <= bools.ndim <= 4:
        raise ValueError(
            f"bools has shape {tuple(bools.shape)}, but needs two to four dimensions, "
            "the last of [batch, heads, queries, keys]"
        )
    if str(bools.dtype) not in ("bool", "torch.bool"):
        raise TypeError(
            f"bools has dtype {bools.dtype}, but must be boolean, with True for 'may attend'; "
            "for an additive mask of 0 and -inf, pass `mask == 0`"
        )
    bools = bools[(None,) * (4 - bools.ndim)]
    builder = MaskBuilder(tuple(bools.shape), block)
    (height, width), (rows, cols) = builder.block, builder.grid
    for plane, place in enumerate(np.ndindex(builder.shape[:2])):
        for row in range(rows if cols else 0):
            strip = to_numpy(bools[place][row * height : (row + 1) * height], "bools")
            missing = height - strip.shape[0], cols * width - strip.shape[1]
            if any(missing):
                strip = np.pad(strip, [(0, count) for count in missing], mode="edge")
            positions = builder.position(plane, np.array(row), np.arange(cols))
            builder.add_bools(positions, strip.reshape(height, cols, width).swapaxes(0, 1))
    return builder


def from_layout(layout: Layout, block: BlockLike | None) -> MaskBuilder:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a blockwright.Layout, got {type(layout).__name__}")
    if block is None:
        block = layout.block if min(layout.block) >= MIN_BLOCK else _DEFAULT_BLOCK
    builder = MaskBuilder((1, 1, *layout.shape), block)
    rows, cols = layout.block_rows.astype(np.int64), layout.block_cols.astype(np.int64)
    if builder.block == layout.block:
        builder.add_full(builder.position(0, rows, cols))
        return builder
    present = rows * layout.grid[1] + cols

    def allows(_: Ints, queries: Ints, keys: Ints) -> Bools:
        row, col = queries[:, :, None] // layout.block[0], keys[:, None] // layout.block[1]
        return is_among(row * layout.grid[1] + col, present)

    spans = (
        (index * side, np.minimum((index + 1) * side, length))
        for index, side, length in zip((rows, cols), layout.block, layout.shape, strict=True)
    )
    builder.add_where(builder.covering(0, *spans), allows)
    return builder


def is_among(wanted: Ints, ordered: Ints) -> Bools:
    if not len(ordered):
        return np.zeros(wanted.shape, bool)
    found: Bools = ordered.take(np.searchsorted(ordered, wanted), mode="clip") == wanted
    return found


def _common_size(masks: Sequence[Parts], axis: int) -> int:
    """The batch or heads that these broadcast to, once they are known to go together."""
    first, size = masks[0], max(mask.shape[axis] for mask in masks)
    for mask in masks:
        if mask.shape[2:] != first.shape[2:] or mask.shape[axis] not in (1, size):
            shapes = " and ".join(map(str, dict.fromkeys(mask.shape for mask in masks)))
            raise ValueError(f"masks of shapes {shapes} do not go together")
        if mask.block != first.block:
            raise ValueError(
                f"masks in blocks of {first.block} and {mask.block} do not go together; "
                "make them with the same block="
            )
    return size


def _spread(mask: Parts, builder: MaskBuilder, planes: Ints) -> tuple[Ints, Ints]:
    """The positions and patterns of the blocks, once broadcast to these [batch, heads] planes."""
    own = np.arange(mask.shape[0] * mask.shape[1]).reshape(mask.shape[:2])
    sources, targets = (
        (grid.reshape(-1, 1) * builder.grid[0] + np.arange(builder.grid[0])).ravel()
        for grid in (np.broadcast_to(own, planes.shape), planes)
    )
    lengths = np.diff(mask.row_starts).astype(np.int64)[sources]
    blocks = concatenate_ranges(mask.row_starts[sources].astype(np.int64), lengths)
    positions = np.repeat(targets, lengths) * builder.grid[1] + mask.block_cols[blocks]
    return positions, mask.patterns[blocks].astype(np.int64)


def stacked(masks: Sequence[Parts], along_heads: bool) -> MaskBuilder:
    axis = int(along_heads)
    sizes = [mask.shape[axis] for mask in masks]
    leading = [_common_size(masks, 1 - axis)] * 2
    leading[axis] = sum(sizes)
    builder = MaskBuilder((*leading, *masks[0].shape[2:]), masks[0].block)
    planes = np.split(np.arange(builder.planes).reshape(leading), np.cumsum(sizes)[:-1], axis)
    for mask, own in zip(masks, planes, strict=True):
        positions, patterns = _spread(mask, builder, own)
        builder.add_bits(positions, with_plain_patterns(mask), patterns)
    return builder


def combined(a: Parts, b: Parts, operation: Callable[[Bits, Bits], Bits]) -> MaskBuilder:
    leading = [_common_size((a, b), axis) for axis in (0, 1)]
    builder = MaskBuilder((*leading, *a.shape[2:]), a.block)
    spread = [_spread(mask, builder, np.arange(builder.planes).reshape(leading)) for mask in (a, b)]
    positions = np.union1d(spread[0][0], spread[1][0])
    patterns = np.full((2, len(positions)), ABSENT)
    for row, (places, own) in zip(patterns, spread, strict=True):
        row[np.searchsorted(positions, places)] = own
    of_a, of_b = with_plain_patterns(a), with_plain_patterns(b)
    pairs, which = np.unique(
        patterns[0] % len(of_a) * len(of_b) + patterns[1] % len(of_b), return_inverse=True
    )
    builder.add_bits(positions, operation(of_a[pairs // len(of_b)], of_b[pairs % len(of_b)]), which)
    return builder
