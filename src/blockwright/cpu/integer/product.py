"""outputs = activation(quantised inputs @ int8 W.T x scales + bias + residual)

Four bytes of neighbouring inputs make a *word*, so a 16x4 block runs as a 16x1 block of words does
in `SparseForward`. `values` is [block][word][output][4], with zeros past the matrix's edges. Two
arguments follow the `SparseOperands`: the address of each output's sum of weights, in int32 for
whole strips, and the number of strips whose weights stay in L2 while the tiles of a panel pass.
If the kernel is `smoothed`, a third is the address of a float32 factor for each input. There is one
span.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from blockwright.core.integers import ceil_div
from blockwright.cpu.common import pairing
from blockwright.cpu.common.activations import ACTIVATIONS, rough_gelu
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.common.prefetch import fetch_stream
from blockwright.cpu.integer import quantising
from blockwright.cpu.integer.dots import dot_with
from blockwright.cpu.sparse import epilogue
from blockwright.cpu.sparse.arguments import Extents, SparseAreas, SparseContext, SparseSpec
from blockwright.cpu.sparse.row_tiles import RowTiles
from blockwright.cpu.sparse.segments import Column, Segment
from blockwright.cpu.sparse.tiles import ForwardTile
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i32
from blockwright.jit.values import Value, Variable
from blockwright.weights.int8_dot import WORD

_CHUNK = 128  # outputs that are finished together, so that each row is written in long runs


@dataclass(frozen=True)
class IntegerForward:
    spec: SparseSpec
    activation: str | None
    tile: ForwardTile
    smoothed: bool = False

    @property
    def name(self) -> str:
        shape = f"tile{self.tile.height}x{self.tile.width}"
        kind = "smoothed_integer" if self.smoothed else "integer"
        return f"{kind}_{self.spec.name}_{self.activation or 'plain'}_{shape}"

    def scratch(self, extents: Extents) -> SparseAreas[int]:
        """`staged` holds a tile's bytes by rows, and `staged_cols` each row's step and zero."""
        height, words = self.tile.height, extents.span_cols // WORD
        tiles = ceil_div(extents.rows, height)
        staged = height * (words + quantising.SLACK)
        return SparseAreas(
            Panel.size(height, tiles, words), tiles + 1, height * _CHUNK, staged, 2 * tiles * height
        )

    def emit(self, k: Builder) -> None:
        ctx, per_chunk = SparseContext(k, self.spec), _CHUNK // self.spec.rows
        task, strips_together = ctx.task, ctx.extra_arguments[1]
        with ctx.panels() as rows, ctx.spans() as span:
            tiles = RowTiles(ctx, rows, self.tile.heights)
            panel = Panel(k, ctx.scratch.panel, self.tile.height, ctx.whole_blocks(span) // WORD)
            with ctx.unless_filled(rows, span), k.loop(tiles.count, name="pack") as index:
                self._fill(ctx, panel, self._rows_of(rows, tiles, index), rows.first)
            with (
                k.loop(
                    task.end_strip, start=task.first_strip, step=strips_together, name="group"
                ) as start,
                k.loop(tiles.count, name="tile") as index,
                k.loop(
                    (start + strips_together).at_most(task.end_strip), start=start, step=per_chunk
                ) as first,
            ):
                tile_rows = self._rows_of(rows, tiles, index)
                end = (first + per_chunk).at_most(task.end_strip)
                height = tiles.starts[index + 1] - tile_rows.first
                for candidate in self.tile.heights:
                    with (
                        k.when(height.equals(candidate)),
                        k.loop(end, start=first, name="strip") as strip,
                    ):
                        place = ctx.scratch.sums.to(i32) + (strip - first) * self.spec.rows
                        sums, inputs = Matrix(place, _CHUNK), panel.tile(index)
                        self._sum(ctx, span, strip, candidate, inputs, tile_rows.first, sums)
                outs = first * self.spec.rows
                count = (end * self.spec.rows).at_most(ctx.plan.outs) - outs
                self._finish(ctx, tile_rows, rows.first, Range(first, outs, count))

    @staticmethod
    def _rows_of(rows: Range, tiles: RowTiles, index: Value) -> Range:
        """Counted within the panel."""
        first = tiles.starts[index]
        return Range(index, first, tiles.starts[index + 1].at_most(rows.count) - first)

    def _fill(self, ctx: SparseContext, panel: Panel, rows: Range, panel_start: Value) -> None:
        k, staged = ctx.k, Matrix(ctx.scratch.staged, panel.cols + quantising.SLACK // WORD + 1)
        factors = Pointer(ctx.extra_arguments[2], f32) if self.smoothed else None
        with k.loop(rows.count, name="row") as row:
            source = ctx.inputs.at(panel_start + rows.first + row)
            step, zero = quantising.quantise(k, source, ctx.plan.ins, staged.at(row), factors)
            step_and_zero = ctx.scratch.staged_cols + 2 * (rows.first + row)
            step_and_zero.store(step)
            (step_and_zero + 1).to(i32).store(0 - zero)
        panel.fill_tile(rows.index, staged, rows.count, panel.cols)

    def _sum(
        self,
        ctx: SparseContext,
        span: Range,
        strip: Value,
        height: int,
        inputs: Matrix,
        first_row: Value,
        to: Matrix,
    ) -> None:
        k, tile, spec = ctx.k, self.tile, self.spec
        first, end = ctx.bounds(span, strip)
        weights = (ctx.values + first * spec.size).to(i32)
        words = replace(spec, cols=spec.cols // WORD)
        segment = Segment(words, weights, spec.rows, ctx.block_cols + first, end - first)
        zeros = ctx.scratch.staged_cols.to(i32) + (2 * first_row + 1)
        offsets = range(0, tile.width, tile.lanes)
        k.require_registers(tile.ways(height) * height * tile.vectors + tile.vectors + 1)
        exchange = pairing.exchange_pairs if tile.paired else list

        with k.loop(spec.rows, step=tile.width, name="chunk") as col:
            ways = [
                [[k.accumulator(i32, tile.lanes) for _ in offsets] for _ in range(height)]
                for _ in range(tile.ways(height))
            ]
            totals = Pointer(ctx.extra_arguments[0], i32) + (strip * spec.rows + col)
            for offset, sums in zip(offsets, zip(*ways[0], strict=True), strict=True):
                total = (totals + offset).load(tile.lanes)
                starts = [total * (zeros + 2 * row).load() for row in range(height)]
                for accumulator, start in zip(sums, exchange(starts), strict=True):
                    accumulator.set(start)

            def step(columns: Sequence[Column], weights: Matrix) -> None:
                fetch_stream(weights.start, len(columns) * spec.rows)
                for turn, column in enumerate(columns):
                    self._add(ways[turn % len(ways)], weights.at(turn), column.of(inputs).to(i32))

            segment.from_output(col).walk(tile.unroll, step)
            for number, offset in enumerate(offsets):
                by_row = ([way[row][number].get() for way in ways] for row in range(height))
                for row, total in enumerate(
                    exchange([sum(terms[1:], terms[0]) for terms in by_row])
                ):
                    to.at(row, col + offset).store(total)

    def _add(self, rows: list[list[Variable]], weights: Pointer, inputs: Pointer) -> None:
        """Add the products of one word of each row."""
        lanes = self.tile.lanes
        if self.tile.paired:
            dots = [dot_with(vector) for vector in pairing.load_doubled(weights, lanes)]
            for row in range(0, len(rows), 2):
                pair = pairing.broadcast_pair(inputs + row, lanes)
                for (total,), dot in zip(rows[row : row + 2], dots, strict=True):
                    total.set(dot(total.get(), pair))
            return
        offsets = range(0, self.tile.width, lanes)
        vectors = [(weights + offset).load_here(lanes) for offset in offsets]
        dots = [dot_with(vector) for vector in vectors]
        for row, sums in enumerate(rows):
            x = (inputs + row).load().splat(lanes)
            for total, dot in zip(sums, dots, strict=True):
                total.set(dot(total.get(), x))

    def _finish(self, ctx: SparseContext, rows: Range, panel_start: Value, outs: Range) -> None:
        k, lanes = ctx.k, 2 * ctx.k.target.lanes(f32)
        sums = Matrix(ctx.scratch.sums.to(i32), _CHUNK)
        # The exact one takes nearly as long as a sparse layer's sums, whose error is far larger.
        activation = rough_gelu if self.activation == "gelu" else ACTIVATIONS[self.activation]
        with k.loop(rows.count, name="finish") as row:
            step = ctx.scratch.staged_cols[2 * (rows.first + row)]
            output_row = panel_start + rows.first + row
            with k.loop(outs.count, step=lanes) as col:
                total = sums.at(row, col).load(lanes).cast("sitofp", f32) * step
                left = outs.count - col
                total = epilogue.apply(ctx, total, output_row, outs.first + col, left, None)
                total = activation(total)
                ctx.outputs.at(output_row, outs.first + col).store_first(left, total)
