"""Laying a square graph over a grid of blocks that need not be square."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blockwright.layout.geometry import BlockLike, Ints, Pair, as_block, as_shape, grid_of, offsets
from blockwright.layout.layout import Layout
from blockwright.layout.patterns.arguments import check_block_count


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each start and length, end to end."""
    bounds = offsets(lengths)
    check_block_count(int(bounds[-1]))
    numbers = np.repeat(starts - bounds[:-1], lengths)
    numbers += np.arange(bounds[-1])
    return numbers


@dataclass(frozen=True)
class GraphNodes:
    """A matrix whose block rows and block columns are each shared among `count` nodes."""

    shape: Pair
    block: Pair
    count: int

    @classmethod
    def finest(cls, shape: Sequence[int], block: BlockLike) -> "GraphNodes":
        shape, block = as_shape(shape), as_block(block)
        return cls(shape, block, min(grid_of(shape, block)))

    def __str__(self) -> str:
        rows, cols = grid_of(self.shape, self.block)
        return f"a grid of {rows}x{cols} blocks has {self.count} nodes"

    def check_size(self, edges: int) -> None:
        """Refuse a graph with this many pairs of neighbours if no layout could hold it."""
        if self.count:
            rows, cols = grid_of(self.shape, self.block)
            smallest_patch = (rows // self.count) * (cols // self.count)
            check_block_count((self.count + 2 * edges) * smallest_patch)

    def layout(self, first: Ints, second: Ints) -> Layout:
        """Join every node to itself, and `first[i]` to `second[i]` both ways.

        No pair may be given twice, and no node paired with itself.
        """
        if self.count == 0:
            return Layout.from_indices([], [], self.shape, self.block)
        numbers = np.arange(self.count)
        joins = np.concatenate([numbers, first, second]) * self.count
        joins += np.concatenate([numbers, second, first])
        joins.sort()
        row_bounds, col_bounds = (
            np.arange(self.count + 1) * side // self.count
            for side in grid_of(self.shape, self.block)
        )
        neighbours = joins % self.count
        widths = np.diff(col_bounds)[neighbours]
        node_cols = ranges(col_bounds[neighbours], widths)
        join_starts = np.searchsorted(joins, np.arange(self.count + 1) * self.count)
        node_starts = offsets(widths)[join_starts]
        # Each block row is a copy of its node's list of block columns.
        row_nodes = np.repeat(numbers, np.diff(row_bounds))
        lengths = np.diff(node_starts)[row_nodes]
        block_cols = node_cols[ranges(node_starts[row_nodes], lengths)]
        return Layout.from_compressed(offsets(lengths), block_cols, self.shape, self.block)
