"""The order of a weight's elements before a format packs them. It is the same for every target.

A sparse weight is [block, column, row], in BSR order. A dense one has no layout, and is
[strip, input, STRIP], with zeros after its last output. A lookup table is a dense weight whose
strips have one row each.
"""

import functools

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import MAX_BLOCK

STRIP = 32
"""The outputs that lie together in a dense weight: a whole tile on AVX-512, and two on the rest."""


def widest_block(ins: int, multiple: int = 1) -> int:
    """The most columns that a block can have, if they must divide `ins`."""
    return next(width for width in range(MAX_BLOCK, 0, -multiple) if ins % width == 0)


@functools.lru_cache(maxsize=128)
def strip_layout(outs: int, ins: int, height: int = STRIP) -> Layout:
    """The layout whose blocks lie in memory as a dense weight's strips do."""
    return patterns.dense((outs, ins), (height, widest_block(ins)))


def cut_into_strips(matrix: np.ndarray, height: int = STRIP) -> np.ndarray:
    """From [out, in] to [strip, input, height]."""
    outs, ins = matrix.shape
    strips = np.zeros((ceil_div(outs, height), ins, height), matrix.dtype)
    for index, strip in enumerate(strips):
        rows = matrix[index * height : (index + 1) * height]
        strip[:, : len(rows)] = rows.T
    return strips


def order_blocks(layout: Layout, blocks: np.ndarray) -> np.ndarray:
    """From [block, row, column] to a sparse weight's order, with zeros outside its shape."""
    ordered, (height, width) = np.array(blocks.mT, order="C"), layout.block
    ordered[layout.block_cols[:, None] * width + np.arange(width) >= layout.shape[1]] = 0
    ordered.mT[layout.block_rows[:, None] * height + np.arange(height) >= layout.shape[0]] = 0
    return ordered


def join_blocks(blocks: np.ndarray, outs: int, layout: Layout | None) -> np.ndarray:
    """The [out, in] matrix."""
    if layout is None:
        return blocks.mT.reshape(-1, blocks.shape[1])[:outs]
    return layout.unpack(blocks.mT)


def scale_outputs(blocks: np.ndarray, factors: np.ndarray, layout: Layout | None) -> np.ndarray:
    """The blocks, with each output's weights multiplied by its factor."""
    height = blocks.shape[2]
    by_strip = np.pad(factors.ravel(), (0, -factors.size % height)).reshape(-1, 1, height)
    return np.asarray(blocks * (by_strip if layout is None else by_strip[layout.block_rows]))


def divide_inputs(blocks: np.ndarray, factors: np.ndarray, layout: Layout | None) -> np.ndarray:
    """The blocks, with each input's weights divided by its factor."""
    width = blocks.shape[1]
    padded = np.pad(factors, (0, -factors.size % width), constant_values=1)
    by_column = padded.reshape(-1, width, 1)
    return np.asarray(blocks / (by_column if layout is None else by_column[layout.block_cols]))
