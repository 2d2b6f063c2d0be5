"""The small products that attention is made of, and the copies that feed them."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from blockwright.cpu.attention.job import Job, Keys, Queries
from blockwright.cpu.job import Matrix
from blockwright.cpu.microkernel import TileSums
from blockwright.cpu.panels import GROUP, Panel
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.values import Index, Value
from blockwright.layout.geometry import ceil_div, round_up
from blockwright.tuning.attention import AttentionTile
from blockwright.tuning.tiles import SUMS_IN_FLIGHT


class NextBlock:
    """Each `fetch` asks for one more row of the next block of keys, or of values."""

    def __init__(self, job: Job, source: Matrix, keys: Keys, size: int) -> None:
        self._k, self._rows, self._size = job.k, source.from_(keys.next_first), size
        self._row, self._last = job.k.variable(0), job.plan.block_keys - 1

    def fetch(self) -> None:
        at = self._rows.at(self._row.at_most(self._last))
        for first in range(0, self._size, CACHE_LINE // at.element.size):
            (at + first).prefetch()
        self._row += 1


class Factors(NamedTuple):
    """The sum over `step` of scalars[row, step] * vectors[step, :]."""

    scalars: Pointer
    row_stride: int
    step_stride: int
    vectors: Matrix
    depth: Index

    def add_to(
        self, sums: TileSums, first_row: Index, unroll: int, ahead: NextBlock | None = None
    ) -> None:
        k, rows = self.scalars.k, self.scalars + first_row * self.row_stride

        def add(step: Index, count: int) -> None:
            scalars, vectors = rows + step * self.step_stride, self.vectors.from_(step)
            for turn in range(count):
                own = Matrix(scalars + turn * self.step_stride, self.row_stride)
                sums.add(turn, vectors.at(turn), lambda row, own=own: own.at(row).load())  # type: ignore[misc]

        whole = self.depth // unroll * unroll
        with k.loop(whole, step=unroll, name="inner") as step:
            if ahead is not None:
                ahead.fetch()
            add(step, unroll)
        if isinstance(self.depth, Value) or whole != self.depth:
            with k.loop(self.depth, start=whole, name="inner.tail") as step:
                add(step, 1)


def each_tile(
    job: Job,
    tile: AttentionTile,
    first: Index,
    end: Index,
    use: Callable[[Value, TileSums], None],
    vectors: int | None = None,
) -> None:
    """Cut exactly these rows into tiles, and call `use(first row, sums of zero)` for each."""
    k, vectors = job.k, vectors or tile.vectors
    for height, lower in pairwise([*tile.heights, 1]):
        # What is left should suit the next height: 64 rows are ten of 6 and one of 4.
        multiple = math.lcm(height, lower)
        count = (end - first) // multiple * multiple
        if isinstance(count, int) and count == 0:
            continue
        ways = min(ceil_div(SUMS_IN_FLIGHT, height * vectors), tile.unroll)
        with k.loop(first + count, start=first, step=height, name="tile") as row:
            use(row, TileSums(k, job.form.real, height, vectors, tile.lanes, ways))
        first = first + count


def multiply(
    job: Job,
    tile: AttentionTile,
    factors: Factors,
    rows: tuple[Index, Index],
    to: Matrix,
    *,
    adds: bool = False,
    scale: Pointer | None = None,
    ahead: NextBlock | None = None,
) -> None:
    """to = the product, for one chunk. If it `adds`, what was there is kept, times `scale`."""

    def use(row: Value, sums: TileSums) -> None:
        factors.add_to(sums, row, tile.unroll, ahead)
        sums.store(to.from_(row), plus=to.from_(row) if adds else None, times=scale)

    each_tile(job, tile, *rows, use)


class Chunks:
    """A block row's queries as [chunk][feature][query]."""

    def __init__(self, k: Builder, start: Pointer, width: int, size: int) -> None:
        self._k, self._size = k, size
        self._panel = Panel(k, start, width, round_up(size, GROUP))

    @staticmethod
    def room(width: int, queries: int, size: int) -> int:
        return Panel.size(width, ceil_div(queries, width), round_up(size, GROUP))

    def __getitem__(self, start: Value) -> Matrix:
        """The chunk that begins with this query."""
        return self._panel.tile(start // self._panel.height)

    def fill(self, source: Matrix, queries: Queries) -> None:
        """Spare lanes repeat the last query."""
        self._panel.fill(source.from_(queries.first), queries.count, self._size)

    def clear(self, queries: Queries) -> None:
        self._panel.clear(queries.count)

    def change(self, start: Value, function: Callable[[Value], Value]) -> None:
        with self._k.loop(self._size, name="change") as feature:
            at = self[start].at(feature)
            at.store(function(at.load(self._panel.height)))

    def drain(self, to: Matrix, queries: Queries) -> None:
        self._panel.drain(to.from_(queries.first), queries.count, self._k.index(self._size), GROUP)
