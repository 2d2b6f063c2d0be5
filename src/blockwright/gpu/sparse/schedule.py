"""A layout as tiles of strips, and the tasks that cover them. Each is copied to a device once."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.gpu.common.tables import DeviceTables
from blockwright.gpu.sparse.tiles import strips_per_tile
from blockwright.layout import Layout
from blockwright.layout.geometry import Pair
from blockwright.layout.mask_builder import concatenate_ranges


class TiledLayout(NamedTuple):
    """An entry is a block column in which any strip of a tile has a block."""

    block: Pair
    """(outputs, inputs), which are swapped for the transposed matrix."""
    strips_per_tile: int
    starts: np.ndarray
    """Each tile's first entry, and one more."""
    cols: Tensor
    blocks: Tensor
    """[entry, strip]: a block's number, or -1."""


def tile_layout(
    layout: Layout, tables: DeviceTables, *, transposed: bool, groups: int = 1
) -> TiledLayout:
    """If it is a stack of several `groups`, each has whole tiles, and is transposed alone."""

    def make() -> TiledLayout:
        axes, group_strips = slice(None, None, -1 if transposed else 1), layout.grid[0] // groups
        height, width = list(layout.block)[axes]
        grid_rows, grid_cols = [group_strips, layout.grid[1]][axes]
        group, within = np.divmod(layout.block_rows.astype(np.int64), max(group_strips, 1))
        rows, cols = (within, layout.block_cols.astype(np.int64))[axes]
        strips, pitch = strips_per_tile(height), max(grid_cols, 1)
        group_tiles = ceil_div(grid_rows, strips)
        tiles = group * group_tiles + rows // strips
        positions, entries = np.unique(tiles * pitch + cols, return_inverse=True)
        if len(positions) * max(strips, width) >= 2**31:
            raise ValueError(f"{layout} has too many blocks of this shape for the GPU kernels")
        blocks = np.full((len(positions), strips), -1)
        blocks[entries, rows % strips] = np.arange(layout.nnz)
        starts = np.searchsorted(positions // pitch, np.arange(groups * group_tiles + 1))
        return TiledLayout(
            (height, width), strips, starts, *tables.upload(positions % pitch, blocks)
        )

    return tables.get_or_make((TiledLayout, transposed, groups), make)


class ForwardTasks(NamedTuple):
    """A task is (tile, first entry, end entry, the tile's first slot, its part, its parts).

    A tile that is split has a slot for each part's sums.
    """

    table: Tensor
    task_count: int
    slots: int


def plan_forward(
    layout: Layout, tables: DeviceTables, longest: int, *, transposed: bool
) -> ForwardTasks:
    """No task has more than `longest` entries."""
    starts = tile_layout(layout, tables, transposed=transposed).starts
    lengths = np.diff(starts)
    longest = max(min(longest, int(lengths.max(initial=1))), 1)

    def make() -> ForwardTasks:
        parts = np.maximum(-(-lengths // longest), 1)
        tiles, part = np.repeat(np.arange(len(parts)), parts), concatenate_ranges(0 * parts, parts)
        first, end = (starts[tiles] + lengths[tiles] * (part + i) // parts[tiles] for i in (0, 1))
        slots = np.where(parts > 1, parts, 0)
        first_slots = (np.cumsum(slots) - slots)[tiles]
        table = np.stack([tiles, first, end, first_slots, part, parts[tiles]], 1)
        # The longest start first, so that the grid does not end on one.
        (uploaded,) = tables.upload(table[np.argsort(first - end, kind="stable")])
        return ForwardTasks(uploaded, len(table), int(slots.sum()))

    return tables.get_or_make((ForwardTasks, transposed, longest), make)


def plan_sampled(
    layout: Layout, tables: DeviceTables, width: int, groups: int = 1
) -> tuple[Tensor, int]:
    """A table of (tile, first, end) for each `width` columns of a tile's blocks, and its length."""

    def make() -> tuple[Tensor, int]:
        edges = (
            tile_layout(layout, tables, transposed=False, groups=groups).starts * layout.block[1]
        )
        counts = -(-np.diff(edges) // width)
        tiles = np.repeat(np.arange(len(counts)), counts)
        firsts = edges[tiles] + concatenate_ranges(0 * counts, counts) * width
        return tables.upload(np.stack([tiles, firsts, edges[tiles + 1]], 1))[0], len(tiles)

    return tables.get_or_make((plan_sampled, width, groups), make)
