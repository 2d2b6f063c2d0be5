"""int8 in the order that dot-product instructions read, for layers with int8 activations.

Four bytes of neighbouring inputs make a word, and the values are [block, word, row x 4]. Every
weight has a layout, even a dense one. One whose blocks do not suit the kernel stays plain int8.
"""

from typing import Any

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.layout import Layout, patterns
from blockwright.weights.base import Array, ArrayType, StoredWeight, ValuesAndScales
from blockwright.weights.blocks import STRIP, widest_block
from blockwright.weights.int8 import Int8Format

WORD = 4
_BLOCK_HEIGHTS = 16, 32
MAX_INPUTS = 1 << 16  # so many products of 254 x 127 still fit in 32 bits
# Integers are two to four times as fast, so filling blocks out pays up to twice the weights.
_MAX_GROWTH = 2
_BLOCKS_AT_ONCE = 1024


class Int8DotFormat(Int8Format):
    def packed_shape(self, blocks_shape: tuple[int, ...]) -> tuple[int, ...]:
        count, cols, rows = blocks_shape
        return count, cols // WORD, rows * WORD

    def unpacked_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        count, words, size = values_shape
        return count, words * WORD, size // WORD

    def to_words(self, blocks: Array) -> Array:
        count, cols, rows = blocks.shape
        words = blocks.reshape(count, cols // WORD, WORD, rows).mT
        return words.reshape(self.packed_shape(blocks.shape))

    def quantize(self, blocks: Array, strips: Array, strip_count: int) -> ValuesAndScales:
        levels, scales = super().quantize(blocks, strips, strip_count)
        return self.to_words(levels), scales

    def unpack(self, values: Array, scales: Any, layout: Layout | None, dtype: type) -> Array:
        count, cols, rows = shape = self.unpacked_shape(values.shape)
        blocks = values.reshape(count, cols // WORD, rows, WORD).mT.reshape(shape)
        return super().unpack(blocks, scales, layout, dtype)

    def store(
        self, blocks: Array, outs: int, layout: Layout | None, moments: Array | None = None
    ) -> StoredWeight:
        plain = Int8Format(self.name, self.dtype).store(blocks, outs, layout)
        if (layout or blocks).shape[1] > MAX_INPUTS:
            return plain
        fitted = (
            reblock(plain.values, layout, self._nearest_block(*layout.block))
            if layout
            else block_dense(plain.values, outs, WORD)
        )
        if fitted is None:
            return plain
        return StoredWeight(self, fitted[0], self.to_words(fitted[1]), plain.scales)

    def verify(
        self, values: ArrayType, scales: ArrayType | None, outs: int, layout: Layout | None
    ) -> int:
        if layout is None or layout.block != self._nearest_block(*layout.block):
            raise ValueError("its blocks must be 16 or 32 outputs by a multiple of 4 inputs")
        if layout.shape[1] > MAX_INPUTS:
            raise ValueError(f"it takes at most {MAX_INPUTS} inputs")
        wanted = self.packed_shape((layout.nnz, *layout.block[::-1]))
        if (values.dtype, values.shape) != (self.dtype, wanted):
            raise ValueError(f"the layout needs values of {self.dtype}{list(wanted)}")
        return super().verify(values, scales, outs, layout)

    def verify_values(self, values: Array) -> None:
        if values.min(initial=0) == -128:
            raise ValueError("a weight is -128, and must be -127 or more")

    def sum_outputs(self, values: Array, layout: Layout) -> Array:
        """The sum of each output's bytes, for whole strips. They cancel an input's zero point."""
        words = values.reshape(*values.shape[:2], layout.block[0], WORD)
        parts = np.split(words, range(_BLOCKS_AT_ONCE, len(words), _BLOCKS_AT_ONCE))
        by_block = np.concatenate([part.sum(1, np.int32).sum(2, np.int32) for part in parts])
        return self._sum_strips(by_block, layout.row_starts)

    @staticmethod
    def _sum_strips(parts: Array, starts: Array) -> Array:
        running = np.zeros((len(parts) + 1, parts.shape[1]), np.int32)
        np.cumsum(parts, 0, out=running[1:])
        return np.asarray(np.diff(running[starts], axis=0))

    @staticmethod
    def _nearest_block(rows: int, cols: int) -> tuple[int, int]:
        """The block shape nearest to this one that the kernel takes."""
        return _BLOCK_HEIGHTS[rows % _BLOCK_HEIGHTS[1] == 0], WORD if cols % WORD else cols


def block_dense(strips: Array, outs: int, multiple: int) -> tuple[Layout, Array]:
    """In blocks whose width is a multiple of this."""
    padded = np.pad(strips, ((0, 0), (0, -strips.shape[1] % multiple), (0, 0)))
    width = widest_block(padded.shape[1], multiple)
    return patterns.dense((outs, strips.shape[1]), (STRIP, width)), padded.reshape(-1, width, STRIP)


def reblock(blocks: Array, layout: Layout, block: tuple[int, int]) -> tuple[Layout, Array] | None:
    """The weight in another block shape, unless that would add too many zeros."""
    height, width = block
    if block == layout.block:
        return layout, blocks
    indices, cols, rows = nonzero = np.nonzero(blocks)
    outs = rows + layout.block_rows[indices] * np.int64(layout.block[0])
    ins = cols + layout.block_cols[indices] * np.int64(layout.block[1])
    grid_cols = ceil_div(layout.shape[1], width)
    present, places = np.unique(outs // height * grid_cols + ins // width, return_inverse=True)
    if len(present) * height * width > _MAX_GROWTH * blocks.size:
        return None
    reblocked = np.zeros((len(present), width, height), blocks.dtype)
    reblocked[places, ins % width, outs % height] = blocks[nonzero]
    return Layout.from_indices(*np.divmod(present, grid_cols), layout.shape, block), reblocked
