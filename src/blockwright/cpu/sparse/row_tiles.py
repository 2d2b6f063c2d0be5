"""Cutting a panel's rows into the tiles that a forward kernel has code for."""

from collections.abc import Sequence

from blockwright.cpu.common.matrix import Range
from blockwright.cpu.sparse.arguments import SparseContext
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i32


class RowTiles:
    """A panel's rows cut into tiles of nearly equal height: 16 rows are 6, 5 and 5.

    Only the last tile can reach past the panel.
    """

    def __init__(self, ctx: SparseContext, rows: Range, heights: Sequence[int]) -> None:
        k, tallest = ctx.k, max(heights)
        self.count = (rows.count + (tallest - 1)) // tallest
        self.starts: Pointer = ctx.scratch.strip.to(i32)
        self.starts[0] = 0
        with k.loop(self.count, name="cut") as index:
            left, height = rows.count - self.starts[index], k.index(tallest)
            for lower in sorted(heights, reverse=True)[1:]:
                height = k.index(lower).where((self.count - index) * lower >= left, height)
            self.starts[index + 1] = self.starts[index] + height
        self.padded_rows = self.starts[self.count]
        self.end_of_starts = self.starts + (self.count + 1)
