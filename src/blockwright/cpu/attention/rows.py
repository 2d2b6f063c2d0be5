"""The transposed product, which sums over the queries. Its vectors run along the features."""

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention.arguments import AttentionContext, Keys, Queries
from blockwright.cpu.attention.products import Factors, for_each_tile
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.attention.words import pair_rows
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.microkernel import TileSums
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.scalars import i64
from blockwright.jit.values import Index, Value
from blockwright.layout.geometry import MAX_BLOCK


def by_key(ctx: AttentionContext, tile: AttentionTile, block: Pointer, start: Value) -> Matrix:
    """One chunk's [key][query], in a block that is held as [chunk][key][query]."""
    return Matrix(block + start * ctx.plan.block_keys, tile.width)


class VisibleRanges:
    """The range of a block's keys that each chunk of queries can see, and the union of those."""

    def __init__(self, k: Builder, width: int, keys: Keys) -> None:
        self._bounds, self._width = Matrix(k.array(i64, 2 * ceil_div(MAX_BLOCK, width)), 2), width
        self._first, self._end = k.variable(keys.count), k.variable(0)

    def record(self, start: Value, first: Index, end: Value) -> None:
        bounds = self._bounds.at(start // self._width)
        bounds[0], bounds[1] = first, end
        with end.k.when(end > first):
            self._first.set(self._first.at_most(first))
            self._end.set(self._end.at_least(end))

    def overlaps(self, start: Value, first: Value, count: int) -> Value:
        bounds = self._bounds.at(start // self._width)
        return (bounds[0] < first + count) & (first < bounds[1]) & (bounds[0] < bounds[1])

    def union(self) -> tuple[Value, Value]:
        return self._first.at_most(self._end), self._end.get()


class QueryRows:
    """A block row's queries as [column tile][query, or word of two][feature], times `scale`."""

    def __init__(
        self,
        ctx: AttentionContext,
        tile: AttentionTile,
        area: Pointer,
        row: Queries,
        size: int,
        scale: Value | None = None,
    ) -> None:
        self._ctx, self._tile, self._start, self._queries = ctx, tile, area, row
        self._size, self._vectors = size, ceil_div(size, tile.lanes)
        self._scale = scale

    def _columns(self, first: Index, vectors: int) -> Matrix:
        start = self._start + first * self._ctx.plan.block_queries
        return Matrix(start, vectors * self._tile.lanes)

    def fill(self, source: Matrix) -> None:
        tile, scale = self._tile, self._scale
        column_tiles = [
            (first, min(tile.vectors, self._vectors - first // tile.lanes))
            for first in range(0, self._size, tile.width)
        ]
        if self._ctx.spec.dots:
            for first, vectors in column_tiles:
                rows, size = source.from_(self._queries.first, first), self._size - first
                to = self._columns(first, vectors)
                pair_rows(rows, self._queries.count, min(size, tile.width), to)
            return
        with self._ctx.k.loop(self._queries.count, name="rows") as query:
            for first, vectors in column_tiles:
                at = source.at(self._queries.first + query, first)
                piece = at.load_first(self._size - first, vectors * tile.lanes)
                piece = piece if scale is None else piece * scale
                self._columns(first, vectors).at(query).store(piece)

    def add_product(self, block: Pointer, ranges: VisibleRanges, to: Matrix) -> None:
        """to[key, :] += the sum over the queries of block[key, query] * rows[query, :]

        A chunk that sees any key holds zeros for those that it does not. For dot products, each
        of the block's rows begins with its words.
        """
        tile = self._tile
        whole, left = divmod(self._vectors, tile.vectors)
        if whole:
            with self._ctx.k.loop(whole * tile.width, step=tile.width, name="columns") as col:
                self._add_columns(block, ranges, to, col, tile.vectors)
        if left:
            self._add_columns(block, ranges, to, whole * tile.width, left)

    def _add_columns(
        self, block: Pointer, ranges: VisibleRanges, to: Matrix, col: Index, vectors: int
    ) -> None:
        ctx, k, tile, count = self._ctx, self._ctx.k, self._tile, self._queries.count

        def emit_tile(key: Value, sums: TileSums) -> None:
            for row in range(sums.height):
                for line in range(0, vectors * tile.lanes, CACHE_LINE // to.start.element.size):
                    to.at(key + row, col + line).prefetch(write=True)
            chunks = k.loop(count, step=tile.width, name="chunk")
            with chunks as start, k.when(ranges.overlaps(start, key, sums.height), likely=True):
                scalars = by_key(ctx, tile, block, start).start
                rows = self._columns(col, vectors).from_(ctx.spec.depth(start))
                depth = ctx.spec.depth((count - start).at_most(tile.width))
                Factors(scalars, tile.width, 1, rows, depth).add_to(sums, key, tile.unroll)
            sums.store(to.from_(key, col), plus=to.from_(key, col))

        def finish(_: int, sums: Value) -> Value:
            return sums if self._scale is None else sums * self._scale

        for_each_tile(ctx, tile, *ranges.union(), emit_tile, vectors, finish)
