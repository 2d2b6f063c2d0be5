"""The transposed product, which sums over the queries. Its vectors run along the features."""

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention.arguments import Job, Keys, Queries
from blockwright.cpu.attention.products import Factors, each_tile
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.common.microkernel import TileSums
from blockwright.cpu.sparse.arguments import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.scalars import i64
from blockwright.jit.values import Index, Value
from blockwright.layout.geometry import MAX_BLOCK


def by_key(job: Job, tile: AttentionTile, block: Pointer, start: Value) -> Matrix:
    """One chunk's [key][query], in a block that is held as [chunk][key][query]."""
    return Matrix(block + start * job.plan.block_keys, tile.width)


class Seen:
    """The run of a block's keys that each chunk sees, and that any does."""

    def __init__(self, k: Builder, width: int, keys: Keys) -> None:
        self._runs, self._width = Matrix(k.array(i64, 2 * ceil_div(MAX_BLOCK, width)), 2), width
        self._first, self._end = k.variable(keys.count), k.variable(0)

    def note(self, start: Value, first: Index, end: Value) -> None:
        run = self._runs.at(start // self._width)
        run[0], run[1] = first, end
        with end.k.when(end > first):
            self._first.set(self._first.at_most(first))
            self._end.set(self._end.at_least(end))

    def meets(self, start: Value, first: Value, count: int) -> Value:
        run = self._runs.at(start // self._width)
        return (run[0] < first + count) & (first < run[1]) & (run[0] < run[1])

    def by_any(self) -> tuple[Value, Value]:
        return self._first.at_most(self._end), self._end.get()


class Rows:
    """A block row's queries as [column tile][query][feature]."""

    def __init__(
        self, job: Job, tile: AttentionTile, start: Pointer, queries: Queries, size: int
    ) -> None:
        self._job, self._tile, self._start, self._queries = job, tile, start, queries
        self._size, self._vectors = size, ceil_div(size, tile.lanes)

    def _columns(self, first: Index, vectors: int) -> Matrix:
        start = self._start + first * self._job.plan.block_queries
        return Matrix(start, vectors * self._tile.lanes)

    def fill(self, source: Matrix, scale: Value | None = None) -> None:
        tile = self._tile
        with self._job.k.loop(self._queries.count, name="rows") as query:
            for first in range(0, self._size, tile.width):
                vectors = min(tile.vectors, self._vectors - first // tile.lanes)
                at = source.at(self._queries.first + query, first)
                piece = at.load_first(self._size - first, vectors * tile.lanes)
                piece = piece if scale is None else piece * scale
                self._columns(first, vectors).at(query).store(piece)

    def add_product(self, block: Pointer, seen: Seen, to: Matrix) -> None:
        """to[key, :] += the sum over the queries of block[key, query] * rows[query, :]

        A chunk that sees any key holds zeros for those that it does not.
        """
        tile = self._tile
        whole, left = divmod(self._vectors, tile.vectors)
        if whole:
            with self._job.k.loop(whole * tile.width, step=tile.width, name="columns") as col:
                self._add_columns(block, seen, to, col, tile.vectors)
        if left:
            self._add_columns(block, seen, to, whole * tile.width, left)

    def _add_columns(
        self, block: Pointer, seen: Seen, to: Matrix, col: Index, vectors: int
    ) -> None:
        job, k, tile, count = self._job, self._job.k, self._tile, self._queries.count

        def use(key: Value, sums: TileSums) -> None:
            for row in range(sums.height):
                for line in range(0, vectors * tile.lanes, CACHE_LINE // to.start.element.size):
                    to.at(key + row, col + line).prefetch(write=True)
            chunks = k.loop(count, step=tile.width, name="chunk")
            with chunks as start, k.when(seen.meets(start, key, sums.height), likely=True):
                scalars = by_key(job, tile, block, start).start
                own = self._columns(col, vectors).from_(start)
                depth = (count - start).at_most(tile.width)
                Factors(scalars, tile.width, 1, own, depth).add_to(sums, key, tile.unroll)
            sums.store(to.from_(key, col), plus=to.from_(key, col))

        each_tile(job, tile, *seen.by_any(), use, vectors)
