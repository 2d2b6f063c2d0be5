"""Finding the blocks that another tool has pruned, in a weight that holds them as zeros."""

import numpy as np

from blockwright.layout import Layout

# From the fastest. int8 needs four inputs in a block, and any kernel eight outputs.
_BLOCKS = (32, 32), (16, 16), (32, 4), (16, 4), (32, 1), (16, 1), (8, 1)
_MOST_DENSITY = 0.7
_SPARE_BLOCKS = 1.02
_LEAST_WEIGHTS = 1024


def _find_blocks(is_set: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    padded = np.pad(
        is_set, [(0, -size % side) for size, side in zip(is_set.shape, block, strict=True)]
    )
    rows = padded.reshape(-1, block[0], padded.shape[1]).any(1)
    return np.asarray(rows.reshape(rows.shape[0], -1, block[1]).any(2))


def find_layout(weight: np.ndarray) -> Layout | None:
    """Of [out, in, ...], in the largest blocks that lose little. None if dense is as fast."""
    if (
        weight.size < _LEAST_WEIGHTS
        or not 0 < np.count_nonzero(weight) <= _MOST_DENSITY * weight.size
    ):
        return None
    is_set = (weight != 0).reshape(*weight.shape[:2], -1).any(2)
    masks = {block: _find_blocks(is_set, block) for block in _BLOCKS}
    densities = {
        (height, width): mask.sum() * height * width / is_set.size
        for (height, width), mask in masks.items()
    }
    least = min(densities.values())
    block = next(block for block in _BLOCKS if densities[block] <= _SPARE_BLOCKS * least)
    return Layout(masks[block], block, weight.shape[:2]) if least <= _MOST_DENSITY else None


def cut_into_blocks(weight: np.ndarray, layout: Layout) -> np.ndarray:
    """From [out, in, ...] to [block, out, in, ...]."""
    (rows, cols), (height, width) = layout.grid, layout.block
    margins = [(0, rows * height - weight.shape[0]), (0, cols * width - weight.shape[1])]
    padded = np.pad(weight, margins + [(0, 0)] * (weight.ndim - 2))
    grid = padded.reshape(rows, height, cols, width, *weight.shape[2:])
    return np.asarray(grid[layout.block_rows, :, layout.block_cols])
