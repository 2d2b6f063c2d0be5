"""outputs = activation(inputs @ W.T + bias), with vectors along a block's outputs.

The outputs are never read. Between spans, sums wait in scratch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.microkernel import PairedSums, TileSums
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.common.prefetch import fetch_stream
from blockwright.cpu.conv.windows import WindowGeometry, pack_windows
from blockwright.cpu.sparse import dots, epilogue
from blockwright.cpu.sparse.arguments import Extents, SparseAreas, SparseContext, SparseSpec
from blockwright.cpu.sparse.row_tiles import RowTiles
from blockwright.cpu.sparse.segments import Column, Segment, SegmentPrefetcher, SegmentReader
from blockwright.cpu.sparse.tiles import ForwardTile
from blockwright.jit.builder import Builder
from blockwright.jit.call import read_record
from blockwright.jit.scalars import q8
from blockwright.jit.values import Value


@dataclass(frozen=True)
class SparseForward:
    spec: SparseSpec
    activation: str | None
    tile: ForwardTile

    @property
    def name(self) -> str:
        shape = f"tile{self.tile.height}x{self.tile.width}" + "_streamed" * self.tile.streams
        shape += "_paired" * self.tile.paired
        return f"forward_{self.spec.name}_{self.activation or 'plain'}_{shape}"

    @property
    def _reader(self) -> SegmentReader:
        return SegmentReader(self.spec, round_up(self.spec.rows, self.tile.width))

    def scratch(self, extents: Extents) -> SparseAreas[int]:
        tile, tiles = self.tile, ceil_div(extents.rows, self.tile.height)
        panel = Panel.size(tile.panel_height, tiles, extents.span_cols)
        waiting = extents.strips if extents.spans > 1 else 1
        sums = waiting * tiles * tile.height * self._reader.width
        strip = tiles + 1 + dots.GATHERED * self.spec.dots
        return SparseAreas(panel, strip, sums, *self._reader.scratch(extents.segment_blocks))

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        ctx = SparseContext(k, self.spec)
        with ctx.panels() as rows:
            tiles = RowTiles(ctx, rows, self.tile.heights)
            with ctx.spans() as span:
                panel = ctx.input_panel(span, self.tile.panel_height)
                with ctx.unless_filled(rows, span), k.loop(tiles.count, name="pack") as index:
                    first = tiles.starts[index]
                    present = tiles.starts[index + 1].at_most(rows.count) - first
                    self._pack(ctx, Range(index, rows.first + first, present), span, panel)
                with ctx.strips() as strip:
                    self._emit_segment(ctx, rows, tiles, span, strip, panel)

    def _pack(self, ctx: SparseContext, tile: Range, span: Range, panel: Panel) -> None:
        if self.spec.windows:
            windows = read_record(WindowGeometry[Value], ctx.extra_arguments)
            pack_windows(windows, ctx.inputs.start, tile, span, panel)
        else:
            source = ctx.inputs.from_(tile.first, span.first)
            panel.fill_tile(tile.index, source, tile.count, span.count)
        if self.spec.dots:
            dots.pair_columns(self.spec, panel, tile.index)

    def _emit_segment(
        self,
        ctx: SparseContext,
        rows: Range,
        tiles: RowTiles,
        span: Range,
        strip: Range,
        panel: Panel,
    ) -> None:
        k, task, tile, width = ctx.k, ctx.task, self.tile, self._reader.width
        is_first_span = span.index.equals(task.first_span)
        is_last_span = (span.index + 1).equals(task.end_span)
        place = (strip.index - task.first_strip).where(~(is_first_span & is_last_span), 0)
        sums = Matrix(ctx.scratch.sums + place * tiles.padded_rows * width, width)
        outputs = ctx.outputs.from_(rows.first, strip.first)

        bias = k.array(self.spec.real, width)
        with k.when(is_first_span):
            count = strip.count if self.spec.ragged_outs else self.spec.rows
            bias.store(epilogue.initial_sums(ctx, strip.first, count, width))
        source = Matrix(bias, 0).where(is_first_span, sums)
        direct = is_last_span & strip.count.equals(width) & tiles.padded_rows.equals(rows.count)
        stores_directly = (
            self.activation is None
            and self.spec.dtype is self.spec.real
            and self.spec.stored is not q8
            and not self.spec.residual
        )
        sink = outputs.where(direct, sums) if stores_directly else sums

        segment = self._reader.read(ctx, span, strip)
        steps = tiles.count * (width // tile.width) * segment.depth // tile.unroll * tile.fetches
        prefetcher = SegmentPrefetcher(ctx, span, strip, steps)
        with k.loop(tiles.count, name="tile") as index:
            first = tiles.starts[index]
            inputs: Matrix | dots.PairedInputs = panel.tile(index)
            if self.spec.dots:
                inputs = dots.PairedInputs(self.spec, panel, index, tiles.end_of_starts)
            with k.loop(strip.count, step=tile.width, name="chunk") as col:
                start, end = source.from_(first, col), sink.from_(first, col)
                for height in tile.heights:
                    with k.when((tiles.starts[index + 1] - first).equals(height)):
                        part = segment.from_output(col)
                        self._emit_tile(k, height, part, inputs, start, end, prefetcher)

        with k.when(is_last_span & ~direct if stores_directly else is_last_span):
            epilogue.write_results(ctx, sums, rows, strip, self.activation, tile.width)

    def _emit_tile(
        self,
        k: Builder,
        height: int,
        segment: Segment,
        inputs: Matrix | dots.PairedInputs,
        source: Matrix,
        sink: Matrix,
        prefetcher: SegmentPrefetcher,
    ) -> None:
        """sink = source + the product of `height` rows with the segment's weights."""
        tile, shape = self.tile, (height, self.tile.vectors, self.tile.lanes)
        sums = (
            PairedSums(k, *shape, source)
            if tile.paired and not self.spec.dots
            else TileSums(k, self.spec.real, *shape, tile.ways(height), source)
        )

        def step(columns: Sequence[Column], weights: Matrix) -> None:
            if tile.streams:
                fetch_stream(weights.start, len(columns) * segment.width)
            else:
                prefetcher.fetch(len(columns) // tile.unroll * tile.fetches)
            if isinstance(inputs, dots.PairedInputs):
                assert isinstance(sums, TileSums)
                inputs.add_products(sums, columns, weights)
                return
            for turn, column in enumerate(columns):
                if isinstance(sums, PairedSums):
                    sums.add(weights.at(turn), column.of(inputs))
                else:
                    sums.add(turn, weights.at(turn), column.of(inputs).__getitem__)

        if isinstance(inputs, dots.PairedInputs):
            segment.walk(round_up(tile.unroll, PAIR), step)
        else:
            segment.walk(tile.unroll, step, inputs if tile.fetches_inputs else None)
        sums.store(sink)
