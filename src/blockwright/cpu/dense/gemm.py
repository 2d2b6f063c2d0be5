"""The dense product: a block of w is packed into L2, and x streams past it a tile at a time.

x is the larger operand. Where its rows are contiguous fp32, it is read in place and only once for
each block of columns. Packing it too, as a BLAS does, would take as long as a small product's
arithmetic. The next rows of x are prefetched throughout, so that memory and FMAs overlap.

With `dots`, a *step* is a word of two bfloat16 along the depth, and those rows are read in place.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common import bfloat16, panels
from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.microkernel import TileSums
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.common.tiles import DenseTile
from blockwright.cpu.dense.arguments import DenseAreas, DenseContext, GemmSpec
from blockwright.cpu.dense.tiles import BAND_TILES, DenseBlocking
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Cursor, Pointer
from blockwright.jit.scalars import i16, i32
from blockwright.jit.values import Index, Value

_LINE = 16  # steps of the depth between prefetches: one cache line of fp32
_ROWS_AHEAD = 4  # while w is packed

InputAt = Callable[[Value, int, int], Value]
"""Loads x for (a step, a constant number of steps past it, a row of the tile)."""


class _TileInputs(NamedTuple):
    load: InputAt
    load_last: InputAt
    """For the half of a word that ends an odd depth."""
    prefetcher: "_InputPrefetcher"


@dataclass(frozen=True)
class Gemm:
    spec: GemmSpec
    tile: DenseTile

    @property
    def name(self) -> str:
        return f"gemm_{self.spec.name}_tile{self.tile.height}x{self.tile.width}"

    @property
    def _band(self) -> int:
        """The rows that are copied, and finished, together."""
        return BAND_TILES * self.tile.height

    @property
    def _pitch(self) -> int:
        """The distance between the steps of a tile in a copied band."""
        return round_up(self.tile.height, 4)

    @property
    def _copies_rows(self) -> bool:
        return not self.spec.dots and (self.tile.copies or self.spec.x_type is not self.spec.real)

    @property
    def _step(self) -> int:
        """How much of the depth one step takes."""
        return PAIR if self.spec.dots else 1

    def scratch(self, blocking: DenseBlocking) -> DenseAreas[int]:
        width, depth = self.tile.width, blocking.depth_step
        packed = Panel.size(width, ceil_div(blocking.task_cols, width), depth)
        copied = Panel.size(self._pitch, BAND_TILES, depth) if self.spec.x_transposed else 0
        if self._copies_rows and not self.spec.x_transposed:
            copied = self.tile.height * round_up(depth, _LINE)
        sums = round_up(blocking.task_rows, self._band) * round_up(blocking.task_cols, width)
        return DenseAreas(packed, copied, sums + 2 * CACHE_LINE)

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        ctx, tile = DenseContext(k, self.spec), self.tile
        pitch = (ctx.cols.count + (tile.width - 1)) // tile.width * tile.width
        zeros = k.array(self.spec.real, tile.width)
        zeros.store(k.constant(0, self.spec.real, tile.width))
        with ctx.depths() as (depth, is_first, is_last):
            packed = Panel(k, ctx.scratch.packed, tile.width, depth.count)
            self._pack(ctx, packed, depth)
            with k.loop(ctx.rows.count, step=self._band, name="band") as first:
                band = Range(first, first, (ctx.rows.count - first).at_most(self._band))
                sums = Matrix(ctx.scratch.sums, pitch).from_(first.where(~(is_first & is_last), 0))
                self._emit_band(ctx, band, depth, packed, sums, zeros, is_first)
                with k.when(is_last):
                    ctx.finish(sums, band.first, band.count)

    def _pack(self, ctx: DenseContext, packed: Panel, depth: Range) -> None:
        k, w, cols, width = ctx.k, ctx.w_from(depth.first), ctx.cols.count, self.tile.width
        if self.spec.w_transposed:
            packed.fill(w, cols, depth.count)
            if self.spec.dots:
                with k.loop(packed.tiles_for(cols)) as index:
                    bfloat16.pair_rows(packed.tile(index), depth.count)
            return
        with self._steps(depth) as first, k.loop(packed.tiles_for(cols)) as index:
            col = index * width
            for row in range(self._step):
                w.at(first + (_ROWS_AHEAD * self._step + row), col).prefetch()
            vector = self._load_step(w.from_(first, col), depth.count - first, cols - col, width)
            packed.tile(index).at(first // self._step).to(vector.scalar).store(vector)

    def _steps(self, depth: Range) -> AbstractContextManager[Value]:
        return depth.count.k.loop(depth.count, step=self._step, name="pack")

    def _load_step(self, stored: Matrix, depth_left: Value, count: Index, lanes: int) -> Value:
        """`count` elements of one step, from an operand whose stored rows go along the depth."""
        if not self.spec.dots:
            return stored.start.load_first(count, lanes)
        bits, is_whole = Matrix(stored.start.to(i16), stored.stride), depth_left >= PAIR
        later = bits.at(1).where(is_whole, bits.start).load_first(count, lanes)
        return bfloat16.pair(bits.start.load_first(count, lanes), later.where(is_whole, 0))

    def _emit_band(
        self,
        ctx: DenseContext,
        band: Range,
        depth: Range,
        packed: Panel,
        sums: Matrix,
        zeros: Pointer,
        is_first: Value,
    ) -> None:
        k, tile = ctx.k, self.tile
        if self.spec.x_transposed:
            self._copy_band(ctx, band, depth)
        with k.loop(band.count, step=tile.height, name="tile") as row:
            locate_inputs = self._from_band if self.spec.x_transposed else self._from_rows
            inputs = locate_inputs(ctx, band, row, depth)
            with k.loop(ctx.cols.count, step=tile.width, name="chunk") as col:
                sink, weights = sums.from_(row, col), packed.tile(col // tile.width)
                source = Matrix(zeros, 0).where(is_first, sink)
                left = ctx.cols.count - col
                for narrower, vectors in zip((0, *tile.widths), tile.widths, strict=False):
                    fits = left > narrower * tile.lanes
                    if vectors < tile.vectors:
                        fits = fits & (left <= vectors * tile.lanes)
                    with k.when(fits, likely=vectors == tile.vectors):
                        ways = tile.ways(vectors)
                        totals = TileSums(k, self.spec.real, tile.height, vectors, tile.lanes, ways)
                        self._multiply(totals, weights, inputs, depth.count, col)
                        # Added last, so that rounding errors grow with one step, not the depth.
                        totals.store(sink, plus=source)

    def _multiply(
        self, totals: TileSums, weights: Matrix, inputs: _TileInputs, depth: Value, col: Value
    ) -> None:
        k, steps, prefetcher = depth.k, depth // self._step, inputs.prefetcher
        weights = Matrix(weights.start.to(i32), weights.stride) if self.spec.dots else weights

        def step(first: Value, count: int, load: InputAt = inputs.load) -> None:
            for turn in range(count):
                totals.add(turn, weights.from_(first).at(turn), partial(load, first, turn))

        whole, unroll = steps // _LINE * _LINE, self.tile.unroll
        # Only the first chunk of columns prefetches, so only it stops after each line.
        stretch = k.index(_LINE).where(col.equals(0), whole)
        with k.loop(whole, step=stretch, name="line") as line:
            with k.when(col.equals(0)):
                prefetcher.fetch()
            with k.loop(line + stretch, start=line, step=unroll, name="inner") as first:
                step(first, unroll)
        with k.loop(steps, start=whole, name="inner.tail") as first:
            step(first, 1)
        if self.spec.dots:
            with k.when(steps * PAIR < depth, likely=False):
                step(steps, 1, inputs.load_last)

    def _band_tile(self, ctx: DenseContext, depth: Range, index: Index) -> Matrix:
        if self.spec.dots:  # in words it fits L1 as it lies, and so is copied in whole vectors
            return Matrix(ctx.scratch.copied + index * self.tile.height, self._band)
        return Panel(ctx.k, ctx.scratch.copied, self._pitch, depth.count).tile(index)

    def _copy_band(self, ctx: DenseContext, band: Range, depth: Range) -> None:
        k, source, height = ctx.k, ctx.x_from(band.first, depth.first), self.tile.height
        run, lanes = (_LINE, _LINE) if self.spec.dots else (height, self._pitch)

        def copy(first: Value, row: Index, count: Index) -> None:
            rows = self._load_step(source.from_(first, row), depth.count - first, count, lanes)
            to = self._band_tile(ctx, depth, row // height).at(first // self._step, row % height)
            to.to(rows.scalar).store(rows)

        with k.when(band.count.equals(self._band), likely=True), self._steps(depth) as first:
            for start in range(0, self._band, run):
                copy(first, start, min(lanes, self._band - start))
        is_short = k.when(band.count < self._band)
        with is_short, self._steps(depth) as first, k.loop(band.count, step=run) as row:
            copy(first, row, band.count - row)

    def _from_band(self, ctx: DenseContext, band: Range, row: Value, depth: Range) -> _TileInputs:
        inputs = self._band_tile(ctx, depth, row // self.tile.height)
        # Each tile fetches its share of the next band's stored rows.
        share = row // self.tile.height * (depth.count // _LINE)
        following = ctx.x_from(band.first + self._band, depth.first + share)
        per_line = CACHE_LINE // self.spec.x_type.size
        lines = Matrix(following.start, per_line)
        prefetcher = _InputPrefetcher(
            lines, ceil_div(self._band, per_line), following.stride, self._step
        )

        def load(first: Value, turn: int, row: int) -> Value:
            at = inputs.from_(first).at(turn, row)
            return (at.to(i32) if self.spec.dots else at).load()

        return _TileInputs(load, load, prefetcher)

    def _from_rows(self, ctx: DenseContext, band: Range, row: Value, depth: Range) -> _TileInputs:
        k, height = ctx.k, self.tile.height
        source = ctx.x_from(band.first, depth.first)
        lines = panels.row_pointers(source, row, band.count, height)
        if self._copies_rows:
            pitch = (depth.count + (_LINE - 1)) // _LINE * _LINE
            copies = Matrix(ctx.scratch.copied, pitch)
            with k.loop(height, name="copy") as r, k.loop(depth.count, step=_LINE) as first:
                line = source.at((row + r).at_most(band.count - 1), first)
                copies.at(r, first).store(line.load_first(depth.count - first, _LINE))
            lines = [copies.at(r) for r in range(height)]
        prefetcher = _InputPrefetcher(source.from_(row + height), height, _LINE * self._step)
        lines = [line.to(i32) for line in lines] if self.spec.dots else lines
        return _TileInputs(
            lambda first, turn, r: (lines[r] + first + turn).load(),
            lambda first, _, r: (lines[r] + first).to(i16).load().cast("zext", i32),
            prefetcher,
        )


class _InputPrefetcher:
    """Each `fetch` asks for the start of `count` rows of `lines`, and moves on by `step`.

    It does both `repeats` times.
    """

    def __init__(self, lines: Matrix, count: int, step: Index, repeats: int = 1) -> None:
        self._at, self._stride, self._count = Cursor(lines.start), lines.stride, count
        self._step, self._repeats = step, repeats

    def fetch(self) -> None:
        for _ in range(self._repeats):
            for line in range(self._count):
                Matrix(self._at, self._stride).at(line).prefetch()
            self._at.advance(self._step)
