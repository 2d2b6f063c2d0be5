"""The small products that attention is made of, and the copies that feed them."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.attention.arguments import AttentionContext, Keys, Queries
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.attention.words import DotSums, Finish, pair_features
from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.microkernel import TileSums
from blockwright.cpu.common.panels import GROUP, Panel
from blockwright.cpu.common.prefetch import fetch_row
from blockwright.cpu.common.tiles import SUMS_IN_FLIGHT
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Cursor, Pointer
from blockwright.jit.values import Index, Value


class BlockPrefetcher:
    """Each `fetch` asks for `at_once` more of `count` rows, until they run out."""

    def __init__(self, rows: Matrix, count: Value, size: int, at_once: int) -> None:
        self._k, self._size, self._stride, self._at_once = count.k, size, rows.stride, at_once
        self._at, self._left = Cursor(rows.start), count.k.variable(count)

    def fetch(self) -> None:
        for _ in range(self._at_once):
            fetch_row(self._at, self._size)
            self._left += -1
            self._at.advance(self._k.index(self._stride).where(self._left > 0, 0))

    def cancel(self, condition: Value) -> None:
        self._left.set(self._left.where(~condition, 0))

    def redirect(self, condition: Value, rows: Matrix, count: Value) -> None:
        """Turn to other rows of the same size, where `condition` holds."""
        self._at.set(rows.start.where(condition, self._at))
        self._left.set(count.where(condition, self._left))
        self._stride = self._k.index(rows.stride).where(condition, self._stride)


def prefetch_next(ctx: AttentionContext, source: Matrix, keys: Keys, size: int) -> BlockPrefetcher:
    return BlockPrefetcher(source.from_(keys.next_first), ctx.plan.block_keys, size, ctx.spec.terms)


class Factors(NamedTuple):
    """The sum over `step` of scalars[row, step] * vectors[step, :]. Both may hold words."""

    scalars: Pointer
    row_stride: int
    step_stride: int
    vectors: Matrix
    depth: Index

    def add_to(
        self, sums: TileSums, first_row: Index, unroll: int, prefetch: BlockPrefetcher | None = None
    ) -> None:
        k, rows = self.scalars.k, self.scalars + first_row * self.row_stride

        def add(step: Index, count: int) -> None:
            scalars, vectors = rows + step * self.step_stride, self.vectors.from_(step)
            for turn in range(count):
                column = Matrix(scalars + turn * self.step_stride, self.row_stride)
                sums.add(turn, vectors.at(turn), lambda row, column=column: column.at(row).load())  # type: ignore[misc]

        whole = self.depth // unroll * unroll
        with k.loop(whole, step=unroll, name="inner") as step:
            if prefetch is not None:
                prefetch.fetch()
            add(step, unroll)
        if isinstance(self.depth, Value) or whole != self.depth:
            with k.loop(self.depth, start=whole, name="inner.tail") as step:
                add(step, 1)


def for_each_tile(
    ctx: AttentionContext,
    tile: AttentionTile,
    first: Index,
    end: Index,
    emit_tile: Callable[[Value, TileSums], None],
    vectors: int | None = None,
    finish: Finish | None = None,
    *,
    in_order: bool = False,
) -> None:
    """Cut exactly these rows into tiles, and call `emit_tile(first row, sums of zero)` for each.

    `finish` is for dot products, whose operands cannot be scaled without rounding them again. A low
    tile splits its sums to hide their latency, and so rounds otherwise, unless they are `in_order`.
    """
    k, vectors = ctx.k, vectors or tile.vectors
    for height, lower in pairwise([*tile.heights, 1]):
        # What is left should suit the next height: 64 rows are ten of 6 and one of 4.
        multiple = math.lcm(height, lower)
        count = (end - first) // multiple * multiple
        if isinstance(count, int) and count == 0:
            continue
        ways = min(ceil_div(SUMS_IN_FLIGHT, height * vectors), tile.unroll)
        ways = 1 if in_order or ctx.spec.unpadded else ways
        with k.loop(first + count, start=first, step=height, name="tile") as row:
            if ctx.spec.dots:
                emit_tile(row, DotSums(k, height, vectors, tile.lanes, ways, finish))
            else:
                emit_tile(row, TileSums(k, ctx.spec.real, height, vectors, tile.lanes, ways))
        first = first + count


def multiply(
    ctx: AttentionContext,
    tile: AttentionTile,
    factors: Factors,
    rows: tuple[Index, Index],
    to: Matrix,
    *,
    adds: bool = False,
    scale: Pointer | None = None,
    prefetch: BlockPrefetcher | None = None,
    finish: Finish | None = None,
) -> None:
    """to = the product, for one chunk. If it `adds`, what was there is kept, times `scale`."""

    def emit_tile(row: Value, sums: TileSums) -> None:
        factors.add_to(sums, row, tile.unroll, prefetch)
        sums.store(to.from_(row), plus=to.from_(row) if adds else None, times=scale)

    # A product that does not add has a row for each key, and equal keys must get equal scores.
    for_each_tile(ctx, tile, *rows, emit_tile, finish=finish, in_order=not adds)


def chunks_size(width: int, queries: int, size: int) -> int:
    """The elements of scratch that `QueryChunks` needs."""
    return Panel.size(width, ceil_div(queries, width), round_up(size, GROUP))


class QueryChunks:
    """A block row's queries as [chunk][feature][query]."""

    def __init__(self, k: Builder, start: Pointer, width: int, size: int) -> None:
        self._k, self._size = k, size
        self._panel = Panel(k, start, width, round_up(size, GROUP))

    def __getitem__(self, start: Value) -> Matrix:
        """The chunk that begins with this query."""
        return self._panel.tile(start // self._panel.height)

    def fill(self, source: Matrix, queries: Queries) -> None:
        """Spare lanes repeat the last query."""
        self._panel.fill(source.from_(queries.first), queries.count, self._size)

    def clear(self, queries: Queries) -> None:
        self._panel.clear(queries.count)

    def transform(self, start: Value, function: Callable[[Value], Value]) -> None:
        with self._k.loop(self._size, name="change") as feature:
            at = self[start].at(feature)
            at.store(function(at.load(self._panel.height)))

    def drain(self, to: Matrix, queries: Queries) -> None:
        self._panel.drain(to.from_(queries.first), queries.count, self._k.index(self._size), GROUP)


class QueryWords(QueryChunks):
    """As [chunk][word of two features][query]. Rows are paired in `spare`, and then transposed."""

    def __init__(self, k: Builder, start: Pointer, width: int, size: int, spare: Pointer) -> None:
        super().__init__(k, start, width, ceil_div(size, PAIR))
        self._features, self._spare = size, spare

    def fill(self, source: Matrix, queries: Queries) -> None:
        rows = source.from_(queries.first)
        words = pair_features(rows, queries.count, self._features, self._spare)
        self._panel.fill(words, queries.count, self._size)
