"""int4 in the order that dot-product instructions read. `int4_levels.py` has the arithmetic.

A strip's words are taken eight at a time, whichever blocks they are in, so each strip must have a
multiple of eight. Such a group is four pairs of words, each [row, 4] with the first word in the low
nibbles, and then [row, 2] with a step and a base. The values have the shape [block, word, bytes],
which only shares those bytes out evenly.
"""

from functools import reduce
from typing import Any

import numpy as np

from blockwright.layout import Layout
from blockwright.weights import int4_levels
from blockwright.weights.base import Array, ArrayType, StoredWeight, ValuesAndScales
from blockwright.weights.blocks import join_blocks, scale_outputs
from blockwright.weights.floats import FloatFormat
from blockwright.weights.int4_levels import (
    GROUP,
    LARGEST_BYTE,
    LARGEST_NIBBLE,
    LARGEST_STEP,
    Levels,
)
from blockwright.weights.int8_dot import MAX_INPUTS, WORD, Int8DotFormat, block_dense, reblock

PAIRS = GROUP // WORD // 2
_NIBBLE_BYTES, _GROUP_BYTES = GROUP // 2, GROUP // 2 + 2  # for each row
_MOST_MOMENTS = 1 << 24  # of the strips that are rounded together


def _join(levels: Levels) -> Array:
    """[group, bytes]"""
    rows = levels.nibbles.shape[-1]
    words = levels.nibbles.astype(np.uint8).reshape(-1, PAIRS, 2, WORD, rows).mT
    pairs = (words[:, :, 0] | words[:, :, 1] << 4).reshape(-1, _NIBBLE_BYTES * rows)
    grids = np.stack([levels.steps, levels.bases], -1).astype(np.int8).reshape(-1, 2 * rows)
    return np.concatenate([pairs, grids.view(np.uint8)], 1)


def _split(values: Array) -> tuple[Array, Array, Array]:
    """Views of [group, pair, row, 4], and of the steps and the bases as [group, row]."""
    rows = values.shape[2] * GROUP // (WORD * _GROUP_BYTES)
    pairs, grids = np.split(values.reshape(-1, _GROUP_BYTES * rows), [_NIBBLE_BYTES * rows], 1)
    return pairs.reshape(-1, PAIRS, rows, WORD), grids[:, ::2], grids[:, 1::2].view(np.int8)


def _fill_groups(layout: Layout, blocks: Array) -> tuple[Layout, Array] | None:
    """With blocks of zeros added, so that each strip has whole groups. None if there is no room."""
    together, present = max(GROUP // layout.block[1], 1), np.zeros(layout.grid, bool)
    present[layout.block_rows, layout.block_cols] = True
    missing = -np.diff(layout.row_starts) % together
    filled = present | ((~present).cumsum(1) <= missing[:, None])
    if (filled.sum(1) % together).any():
        return None
    wider = np.zeros((int(filled.sum()), *blocks.shape[1:]), blocks.dtype)
    wider[present[filled]] = blocks
    return Layout(filled, layout.block, layout.shape), wider


class Int4DotFormat(Int8DotFormat):
    def packed_shape(self, blocks_shape: tuple[int, ...]) -> tuple[int, ...]:
        count, cols, rows = blocks_shape
        return count, cols // WORD, rows * WORD * _GROUP_BYTES // GROUP

    def unpacked_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        count, words, size = values_shape
        return count, words * WORD, size * GROUP // (WORD * _GROUP_BYTES)

    def quantize(self, blocks: Array, strips: Array, strip_count: int) -> ValuesAndScales:
        units, scales = self.to_units(blocks, strips, strip_count)
        levels = int4_levels.round_to_nearest(units.reshape(-1, blocks.shape[2]))
        return _join(levels).reshape(self.packed_shape(blocks.shape)), scales

    def unpack(self, values: Array, scales: Any, layout: Layout | None, dtype: type) -> Array:
        pairs, steps, bases = _split(values)
        nibbles = np.stack([pairs & LARGEST_NIBBLE, pairs >> 4], 2).mT.reshape(
            -1, GROUP, steps.shape[1]
        )
        levels = (nibbles * steps[:, None]).astype(dtype) + bases[:, None]
        return scale_outputs(levels.reshape(self.unpacked_shape(values.shape)), scales, layout)

    def sum_outputs(self, values: Array, layout: Layout) -> Array:
        pairs, steps, bases = _split(values)
        # Sixteen nibbles add up to less than a byte holds.
        low, high = (
            reduce(np.add, np.moveaxis(half.sum(1, np.uint8), 2, 0))
            for half in (pairs & LARGEST_NIBBLE, pairs >> 4)
        )
        by_group = (np.int32(0) + low + high) * steps + np.int32(GROUP) * bases
        return self._sum_strips(by_group, layout.row_starts.astype(int) * layout.block[1] // GROUP)

    def store(
        self, blocks: Array, outs: int, layout: Layout | None, moments: Array | None = None
    ) -> StoredWeight:
        _, _, plain, _ = FloatFormat("float32", "float32").store(blocks, outs, layout)
        fitted = None
        if layout is None:
            fitted = block_dense(plain, outs, GROUP)
        elif found := reblock(plain, layout, self._nearest_block(*layout.block)):
            fitted = _fill_groups(*found)
        if fitted is None or fitted[0].shape[1] > MAX_INPUTS:
            return Int8DotFormat("int8", "int8", self.activations).store(blocks, outs, layout)
        layout, blocks = fitted
        if moments is None or not layout.nnz:
            return super(Int8DotFormat, self).store(blocks, outs, layout)
        units, scales = self.to_units(blocks, layout.block_rows, layout.grid[0])
        padded = np.pad(moments, (0, layout.grid[1] * layout.block[1] + 1 - len(moments)))
        compensate = _compensate_dense if layout.density == 1 else _compensate_sparse
        values = compensate(units, layout, padded).reshape(self.packed_shape(blocks.shape))
        return StoredWeight(self, layout, values, scales.ravel()[:outs])

    @staticmethod
    def _nearest_block(rows: int, cols: int) -> tuple[int, int]:
        rows, cols = Int8DotFormat._nearest_block(rows, cols)
        return rows, WORD if cols % GROUP and GROUP % cols else cols

    def verify(
        self, values: ArrayType, scales: ArrayType | None, outs: int, layout: Layout | None
    ) -> int:
        if layout and (layout.row_starts.astype(int) * layout.block[1] % GROUP).any():
            raise ValueError(f"each strip of its layout must have a multiple of {GROUP} inputs")
        return super().verify(values, scales, outs, layout)

    def verify_values(self, values: Array) -> None:
        _, steps, bases = _split(values)
        highest = bases + steps * np.int16(LARGEST_NIBBLE)
        if ((steps > LARGEST_STEP) | (bases < -LARGEST_BYTE) | (highest > LARGEST_BYTE)).any():
            raise ValueError(f"a group's weights pass {LARGEST_BYTE} or -{LARGEST_BYTE}")


def _compensate_dense(units: Array, layout: Layout, moments: Array) -> Array:
    """All strips have the same inputs, so they are rounded as one matrix."""
    strips, height = layout.grid[0], layout.block[0]
    matrix = join_blocks(units.reshape(strips, -1, height), strips * height, None)
    levels = int4_levels.round_with_feedback(matrix.T.copy()[None], moments[None, :-1, :-1])
    by_strip = (part.reshape(*part.shape[1:3], strips, height) for part in levels)
    return _join(Levels(*(np.moveaxis(part, 2, 0) for part in by_strip)))


def _compensate_sparse(units: Array, layout: Layout, moments: Array) -> Array:
    """Each strip has its own inputs. The moments end with a row of zeros, which pads short ones."""
    height, width = layout.block
    inputs = (layout.block_cols[:, None].astype(int) * width + np.arange(width)).ravel()
    starts, rows, parts = layout.row_starts.astype(int) * width, units.reshape(-1, height), []
    places = np.arange(longest := np.diff(starts).max())
    step = max(_MOST_MOMENTS // longest**2, 1)
    for first in range(0, layout.grid[0], step):
        edges = starts[first : first + step + 1, None]
        is_real = edges[:-1] + places < edges[1:]
        at = np.where(is_real, edges[:-1] + places, 0)
        own = np.where(is_real, inputs[at], -1)
        weights, picked = rows[at] * is_real[..., None], moments[own[..., None], own[:, None]]
        levels = int4_levels.round_with_feedback(weights, picked)
        parts.append(_join(Levels(*(part[is_real[:, ::GROUP]] for part in levels))))
    return np.concatenate(parts)
