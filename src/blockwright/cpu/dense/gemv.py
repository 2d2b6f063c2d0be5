"""The dense product where w is a single column. It reads x once, in order, a vector at a time."""

from dataclasses import dataclass

from blockwright.cpu.common import panels
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.prefetch import fetch_row
from blockwright.cpu.dense.arguments import DenseAreas, DenseContext, GemmSpec
from blockwright.cpu.dense.tiles import DenseBlocking, GemvTile
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.values import Index, Value


@dataclass(frozen=True)
class Gemv:
    spec: GemmSpec
    tile: GemvTile

    @property
    def name(self) -> str:
        return f"gemv_{self.spec.name}"

    def scratch(self, blocking: DenseBlocking) -> DenseAreas[int]:
        spare = 2 * self.tile.width + self.tile.streams
        return DenseAreas(blocking.depth_step + spare, 0, blocking.task_rows + spare)

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        ctx = DenseContext(k, self.spec)
        panels.clear(k, ctx.scratch.sums, ctx.rows.count + self.tile.streams, self.tile.width)
        with ctx.depths() as (depth, _, _):
            self._pack(ctx, depth)
            if self.spec.x_transposed:
                self._add_scaled_rows(ctx, depth)
            else:
                self._add_dot_products(ctx, depth)
        ctx.finish(Matrix(ctx.scratch.sums, 1), 0, ctx.rows.count, flat=True)

    def _pack(self, ctx: DenseContext, depth: Range) -> None:
        k, w, packed, width = ctx.k, ctx.w_from(depth.first), ctx.scratch.packed, self.tile.width
        if self.spec.w_transposed:
            with k.loop(depth.count, step=width, name="pack") as i:
                (packed + i).store((w.start + i).load_first(depth.count - i, width))
        else:
            with k.loop(depth.count, name="pack") as i:
                packed[i] = w.at(i).load()

    def _add_dot_products(self, ctx: DenseContext, depth: Range) -> None:
        k, width, streams = ctx.k, self.tile.width, self.tile.streams
        x, whole = ctx.x_from(0, depth.first), depth.count // width * width
        k.require_registers((streams + 1) * self.tile.vectors + 1)
        with k.loop(ctx.rows.count, step=streams, name="rows") as first:
            lines = panels.row_pointers(x, first, ctx.rows.count, streams)
            totals = [k.accumulator(self.spec.real, width) for _ in lines]
            with k.loop(whole, step=width, name="inner") as i:
                w = (ctx.scratch.packed + i).load(width)
                for total, line in zip(totals, lines, strict=True):
                    fetch_row(line + (i + x.stride * streams), width)
                    total += (line + i).load(width) * w
            with k.when(whole < depth.count):
                left = depth.count - whole
                w = (ctx.scratch.packed + whole).load_first(left, width)
                for total, line in zip(totals, lines, strict=True):
                    total += (line + whole).load_first(left, width) * w
            for row, total in enumerate(totals):
                sums = ctx.scratch.sums + first
                sums[row] = sums[row] + total.fold(1)

    def _add_scaled_rows(self, ctx: DenseContext, depth: Range) -> None:
        k, width, streams = ctx.k, self.tile.width, self.tile.streams
        x, rows = ctx.x_from(0, depth.first), ctx.rows.count
        whole, grouped = rows // width * width, depth.count // streams * streams
        k.require_registers(streams + 2 * self.tile.vectors)
        for start, stop, count in ((0, grouped, streams), (grouped, depth.count, 1)):
            with k.loop(stop, start=start, step=count, name="lines") as first:
                lines = [(x.at(first + i), ctx.scratch.packed[first + i]) for i in range(count)]

                def add(
                    at: Value, present: Index, lines: list[tuple[Pointer, Value]] = lines
                ) -> None:
                    total = (ctx.scratch.sums + at).load(width)
                    for line, w in lines:
                        fetch_row(line + (at + x.stride * streams), width)
                        total = total + (line + at).load_first(present, width) * w
                    (ctx.scratch.sums + at).store(total)

                with k.loop(whole, step=width, name="inner") as at:
                    add(at, width)
                with k.when(whole < rows):
                    add(whole, rows - whole)
