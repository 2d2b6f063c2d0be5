"""A layout as tiles of strips, and the tasks that cover them. Each is copied to a device once."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.gpu.common.tables import copy_to_device, get_or_make
from blockwright.gpu.sparse.tiles import max_task_length, strips_per_tile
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


def tile_layout(layout: Layout, device: torch.device, *, transposed: bool) -> TiledLayout:
    def make() -> TiledLayout:
        axes = slice(None, None, -1 if transposed else 1)
        height, width = list(layout.block)[axes]
        grid_rows, grid_cols = list(layout.grid)[axes]
        rows, cols = (layout.block_rows.astype(np.int64), layout.block_cols.astype(np.int64))[axes]
        strips, pitch = strips_per_tile(height), max(grid_cols, 1)
        positions, entries = np.unique(rows // strips * pitch + cols, return_inverse=True)
        if len(positions) * max(strips, width) >= 2**31:
            raise ValueError(f"{layout} has too many blocks of this shape for the GPU kernels")
        blocks = np.full((len(positions), strips), -1)
        blocks[entries, rows % strips] = np.arange(layout.nnz)
        starts = np.searchsorted(positions // pitch, np.arange(ceil_div(grid_rows, strips) + 1))
        tables = copy_to_device(positions % pitch, device), copy_to_device(blocks, device)
        return TiledLayout((height, width), strips, starts, *tables)

    return get_or_make(layout, (TiledLayout, device, transposed), make)


class ForwardTasks(NamedTuple):
    """A task is (tile, first entry, end entry, slot). Only part of a split tile has a slot."""

    table: Tensor
    task_count: int
    split_table: Tensor
    """(tile, first slot, end slot) for each tile that is split."""
    split_tiles: int
    slots: int


def plan_forward(layout: Layout, device: torch.device, *, transposed: bool) -> ForwardTasks:
    def make() -> ForwardTasks:
        tiling = tile_layout(layout, device, transposed=transposed)
        lengths = np.diff(tiling.starts)
        longest = max_task_length(lengths.sum() / max(len(lengths), 1), tiling.block[1])
        parts = np.maximum(-(-lengths // longest), 1)
        tiles, part = np.repeat(np.arange(len(parts)), parts), concatenate_ranges(0 * parts, parts)
        first, end = (
            tiling.starts[tiles] + lengths[tiles] * (part + i) // parts[tiles] for i in (0, 1)
        )
        is_split = parts[tiles] > 1
        slots = np.where(is_split, np.cumsum(is_split) - 1, -1)
        # The longest start first, so that the grid does not end on one.
        table = np.stack([tiles, first, end, slots], 1)[np.argsort(first - end, kind="stable")]
        is_first = is_split & (part == 0)
        split = np.stack(
            [tiles[is_first], slots[is_first], slots[is_first] + parts[tiles[is_first]]], 1
        )
        tables = (
            copy_to_device(table, device),
            len(table),
            copy_to_device(split, device),
            len(split),
        )
        return ForwardTasks(*tables, int(is_split.sum()))

    return get_or_make(layout, (ForwardTasks, device, transposed), make)


def plan_sampled(layout: Layout, device: torch.device, width: int) -> tuple[Tensor, int]:
    """A table of (tile, first, end) for each `width` columns of a tile's blocks, and its length."""

    def make() -> tuple[Tensor, int]:
        edges = tile_layout(layout, device, transposed=False).starts * layout.block[1]
        counts = -(-np.diff(edges) // width)
        tiles = np.repeat(np.arange(len(counts)), counts)
        firsts = edges[tiles] + concatenate_ranges(0 * counts, counts) * width
        return copy_to_device(np.stack([tiles, firsts, edges[tiles + 1]], 1), device), len(tiles)

    return get_or_make(layout, (plan_sampled, device, width), make)
