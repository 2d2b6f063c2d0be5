"""A layout as tiles of strips, and the tasks that cover them. Each is copied to a device once."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.gpu.sparse.tiles import max_task_length, strips_per_tile
from blockwright.layout import Layout, Mask
from blockwright.layout.geometry import Pair
from blockwright.layout.mask_builder import concatenate_ranges

Tables = TypeVar("Tables")


class _Shelf(dict[object, Any]):
    """Equal layouts share their tables, since a registered operator makes a layout of its own."""


_shelves = WeakValueDictionary[object, _Shelf]()


def on_device(array: Any, device: torch.device) -> Tensor:
    """As int32. It is never empty, so that it has an address."""
    flat = np.asarray(array, np.int32).ravel()
    with torch.inference_mode(False):
        return torch.from_numpy(np.append(flat, np.int32(0))).to(device)


def get_or_make(
    owner: Layout | Mask, key: tuple[object, ...], make: Callable[[], Tables]
) -> Tables:
    if (shelf := owner._derived.get(_Shelf)) is None:
        content = owner._table if isinstance(owner, Mask) else owner._identity()
        shelf = owner._derived[_Shelf] = _shelves.setdefault(content, _Shelf())
    if key not in shelf:
        shelf[key] = make()
    return shelf[key]  # type: ignore[no-any-return]


class Tiling(NamedTuple):
    """An entry is a block column in which any strip of a tile has a block."""

    block: Pair
    """(outputs, inputs), which are swapped for the transposed matrix."""
    strips: int
    """In a tile."""
    starts: np.ndarray
    """Each tile's first entry, and one more."""
    cols: Tensor
    blocks: Tensor
    """[entry, strip]: a block's number, or -1."""


def tiling(layout: Layout, device: torch.device, *, transposed: bool) -> Tiling:
    def make() -> Tiling:
        turn = slice(None, None, -1 if transposed else 1)
        height, width = list(layout.block)[turn]
        grid_rows, grid_cols = list(layout.grid)[turn]
        rows, cols = (layout.block_rows.astype(np.int64), layout.block_cols.astype(np.int64))[turn]
        strips, pitch = strips_per_tile(height), max(grid_cols, 1)
        places, entries = np.unique(rows // strips * pitch + cols, return_inverse=True)
        if len(places) * max(strips, width) >= 2**31:
            raise ValueError(f"{layout} has too many blocks of this shape for the GPU kernels")
        blocks = np.full((len(places), strips), -1)
        blocks[entries, rows % strips] = np.arange(layout.nnz)
        starts = np.searchsorted(places // pitch, np.arange(ceil_div(grid_rows, strips) + 1))
        tables = on_device(places % pitch, device), on_device(blocks, device)
        return Tiling((height, width), strips, starts, *tables)

    return get_or_make(layout, (Tiling, device, transposed), make)


class Tasks(NamedTuple):
    """A task is (tile, first entry, end entry, slot). Only part of a split tile has a slot."""

    table: Tensor
    tasks: int
    split: Tensor
    """(tile, first slot, end slot) for each tile that is split."""
    split_tiles: int
    slots: int


def product_tasks(layout: Layout, device: torch.device, *, transposed: bool) -> Tasks:
    def make() -> Tasks:
        own = tiling(layout, device, transposed=transposed)
        lengths = np.diff(own.starts)
        longest = max_task_length(lengths.sum() / max(len(lengths), 1), own.block[1])
        parts = np.maximum(-(-lengths // longest), 1)
        tiles, part = np.repeat(np.arange(len(parts)), parts), concatenate_ranges(0 * parts, parts)
        first, end = (
            own.starts[tiles] + lengths[tiles] * (part + i) // parts[tiles] for i in (0, 1)
        )
        is_split = parts[tiles] > 1
        slots = np.where(is_split, np.cumsum(is_split) - 1, -1)
        # The longest start first, so that the grid does not end on one.
        table = np.stack([tiles, first, end, slots], 1)[np.argsort(first - end, kind="stable")]
        heads = is_split & (part == 0)
        split = np.stack([tiles[heads], slots[heads], slots[heads] + parts[tiles[heads]]], 1)
        tables = on_device(table, device), len(table), on_device(split, device), len(split)
        return Tasks(*tables, int(is_split.sum()))

    return get_or_make(layout, (Tasks, device, transposed), make)


def sampled_tasks(layout: Layout, device: torch.device, width: int) -> tuple[Tensor, int]:
    """(tile, first, end) for each `width` of a tile's depth, which counts its entries' columns."""

    def make() -> tuple[Tensor, int]:
        edges = tiling(layout, device, transposed=False).starts * layout.block[1]
        counts = -(-np.diff(edges) // width)
        tiles = np.repeat(np.arange(len(counts)), counts)
        firsts = edges[tiles] + concatenate_ranges(0 * counts, counts) * width
        return on_device(np.stack([tiles, firsts, edges[tiles + 1]], 1), device), len(tiles)

    return get_or_make(layout, (sampled_tasks, device, width), make)
