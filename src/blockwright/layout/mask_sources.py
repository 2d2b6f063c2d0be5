"""Building a mask from a boolean array, a layout, a FlexAttention block mask or other masks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockwright.layout.arrays import ops_for, to_numpy, torch_ops
from blockwright.layout.geometry import MAX_BLOCK, BlockLike, Ints, Pair, grid_of
from blockwright.layout.layout import Layout
from blockwright.layout.mask_builder import (
    ABSENT,
    Bools,
    MaskBuilder,
    concatenate_ranges,
    with_plain_patterns,
)
from blockwright.layout.mask_table import MIN_BLOCK, Bits, MaskParts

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
        return _is_among(row * layout.grid[1] + col, present)

    builder.add_where(_cover_blocks(builder, 0, (rows, cols), layout.block), allows)
    return builder


def from_block_mask(block_mask: Any, block: BlockLike | None) -> MaskBuilder:
    source = torch_ops().read_block_mask(block_mask)
    sides = source.block
    if block is None:
        block = [side if MIN_BLOCK <= side <= MAX_BLOCK else MAX_BLOCK for side in sides]
    builder = MaskBuilder(source.shape, block)
    grid = grid_of(builder.shape[2:], sides)

    def source_position(planes: Ints, rows: Ints, cols: Ints) -> Ints:
        return (planes * grid[0] + rows) * grid[1] + cols

    def locate(blocks: list[Ints]) -> tuple[Ints, Ints]:
        """These blocks' positions in the source, and the positions of ours that they meet."""
        inside = (blocks[1] < grid[0]) & (blocks[2] >= 0) & (blocks[2] < grid[1])
        planes, *places = (indices[inside] for indices in blocks)
        covered = _cover_blocks(builder, planes, places, sides)
        return np.unique(source_position(planes, *places)), covered

    (full, on_full), (partial, on_partial) = locate(source.full), locate(source.partial)
    if all(theirs % ours == 0 for theirs, ours in zip(sides, builder.block, strict=True)):
        builder.add_full(on_full)
        builder.add_where(np.setdiff1d(on_partial, on_full), source.allows)
        return builder

    def allows(planes: Ints, queries: Ints, keys: Ints) -> Bools:
        rows, cols = queries[:, :, None] // sides[0], keys[:, None] // sides[1]
        positions = source_position(planes[:, None, None], rows, cols)
        by_function = source.allows(planes, queries, keys)
        return _is_among(positions, full) | _is_among(positions, partial) & by_function

    builder.add_where(np.union1d(on_full, on_partial), allows)
    return builder


def _cover_blocks(
    builder: MaskBuilder, planes: Ints | int, places: Sequence[Ints], block: Pair
) -> Ints:
    """The builder's positions that meet blocks of another size, at these rows and columns."""
    spans = (
        (index * side, np.minimum((index + 1) * side, length))
        for index, side, length in zip(places, block, builder.shape[2:], strict=True)
    )
    return builder.covering(planes, *spans)


def _is_among(wanted: Ints, ordered: Ints) -> Bools:
    if not len(ordered):
        return np.zeros(wanted.shape, bool)
    is_present: Bools = ordered.take(np.searchsorted(ordered, wanted), mode="clip") == wanted
    return is_present


def _common_size(masks: Sequence[MaskParts], axis: int) -> int:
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


def _broadcast_blocks(mask: MaskParts, builder: MaskBuilder, planes: Ints) -> tuple[Ints, Ints]:
    """The positions and patterns of the blocks, once broadcast to these [batch, heads] planes."""
    mask_planes = np.arange(mask.shape[0] * mask.shape[1]).reshape(mask.shape[:2])
    sources, targets = (
        (grid.reshape(-1, 1) * builder.grid[0] + np.arange(builder.grid[0])).ravel()
        for grid in (np.broadcast_to(mask_planes, planes.shape), planes)
    )
    lengths = np.diff(mask.row_starts).astype(np.int64)[sources]
    blocks = concatenate_ranges(mask.row_starts[sources].astype(np.int64), lengths)
    positions = np.repeat(targets, lengths) * builder.grid[1] + mask.block_cols[blocks]
    return positions, mask.patterns[blocks].astype(np.int64)


def stack(masks: Sequence[MaskParts], along_heads: bool) -> MaskBuilder:
    axis = int(along_heads)
    sizes = [mask.shape[axis] for mask in masks]
    leading = [_common_size(masks, 1 - axis)] * 2
    leading[axis] = sum(sizes)
    builder = MaskBuilder((*leading, *masks[0].shape[2:]), masks[0].block)
    planes = np.split(np.arange(builder.planes).reshape(leading), np.cumsum(sizes)[:-1], axis)
    for mask, mask_planes in zip(masks, planes, strict=True):
        positions, patterns = _broadcast_blocks(mask, builder, mask_planes)
        builder.add_bits(positions, with_plain_patterns(mask), patterns)
    return builder


def combine(a: MaskParts, b: MaskParts, operation: Callable[[Bits, Bits], Bits]) -> MaskBuilder:
    leading = [_common_size((a, b), axis) for axis in (0, 1)]
    builder = MaskBuilder((*leading, *a.shape[2:]), a.block)
    blocks = [
        _broadcast_blocks(mask, builder, np.arange(builder.planes).reshape(leading))
        for mask in (a, b)
    ]
    positions = np.union1d(blocks[0][0], blocks[1][0])
    patterns = np.full((2, len(positions)), ABSENT)
    for row, (places, mask_patterns) in zip(patterns, blocks, strict=True):
        row[np.searchsorted(positions, places)] = mask_patterns
    of_a, of_b = with_plain_patterns(a), with_plain_patterns(b)
    pairs, which = np.unique(
        patterns[0] % len(of_a) * len(of_b) + patterns[1] % len(of_b), return_inverse=True
    )
    builder.add_bits(positions, operation(of_a[pairs // len(of_b)], of_b[pairs % len(of_b)]), which)
    return builder
