"""outputs = activation(inputs @ W.T + bias), with vectors along a block's outputs.

The outputs are never read. Between spans, sums wait in scratch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common import epilogue
from blockwright.cpu.common.lookahead import NextSegment, fetch_stream
from blockwright.cpu.common.microkernel import PairedSums, TileSums
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.common.row_tiles import RowTiles
from blockwright.cpu.sparse.arguments import Areas, Extents, Job, Matrix, Run, SparseSpec
from blockwright.cpu.sparse.segments import Column, Segment, SegmentReader
from blockwright.cpu.sparse.tiles import ForwardTile
from blockwright.jit.builder import Builder
from blockwright.jit.scalars import q8


@dataclass(frozen=True)
class Forward:
    blocks: SparseSpec
    activation: str | None
    tile: ForwardTile

    @property
    def name(self) -> str:
        shape = f"tile{self.tile.height}x{self.tile.width}" + "_streamed" * self.tile.streams
        shape += "_paired" * self.tile.paired
        return f"forward_{self.blocks.name}_{self.activation or 'plain'}_{shape}"

    @property
    def _reader(self) -> SegmentReader:
        return SegmentReader(self.blocks, round_up(self.blocks.rows, self.tile.width))

    def scratch(self, most: Extents) -> Areas[int]:
        tile, tiles = self.tile, ceil_div(most.rows, self.tile.height)
        panel = Panel.size(tile.height, tiles, most.span_cols)
        waiting = most.strips if most.spans > 1 else 1
        sums = waiting * tiles * tile.height * self._reader.width
        return Areas(panel, tiles + 1, sums, *self._reader.scratch(most.segment_blocks))

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        job = Job(k, self.blocks)
        with job.panels() as rows:
            tiles = RowTiles(job, rows, self.tile.heights)
            with job.spans() as span:
                panel = Panel(
                    k, job.scratch.panel, self.tile.height, job.whole_blocks(span), span.first
                )
                with job.unless_filled(rows, span), k.loop(tiles.count, name="pack") as index:
                    first = tiles.starts[index]
                    source = job.inputs.from_(rows.first + first, span.first)
                    present = tiles.starts[index + 1].at_most(rows.count) - first
                    panel.fill_tile(index, source, present, span.count)
                with job.strips() as strip:
                    self._emit_segment(job, rows, tiles, span, strip, panel)

    def _emit_segment(
        self,
        job: Job,
        rows: Run,
        tiles: RowTiles,
        span: Run,
        strip: Run,
        panel: Panel,
    ) -> None:
        k, task, tile, width = job.k, job.task, self.tile, self._reader.width
        opens, closes = span.index.equals(task.first_span), (span.index + 1).equals(task.end_span)
        place = (strip.index - task.first_strip).where(~(opens & closes), 0)
        sums = Matrix(job.scratch.sums + place * tiles.padded_rows * width, width)
        outputs = job.outputs.from_(rows.first, strip.first)

        bias = k.array(self.blocks.real, width)
        with k.when(opens):
            count = strip.count if self.blocks.ragged_outs else self.blocks.rows
            bias.store(epilogue.start(job, strip.first, count, width))
        source = Matrix(bias, 0).where(opens, sums)
        direct = closes & strip.count.equals(width) & tiles.padded_rows.equals(rows.count)
        stores_directly = (
            self.activation is None
            and self.blocks.dtype is self.blocks.real
            and self.blocks.stored is not q8
            and not self.blocks.residual
        )
        sink = outputs.where(direct, sums) if stores_directly else sums

        segment = self._reader.read(job, span, strip)
        steps = tiles.count * (width // tile.width) * segment.depth // tile.unroll * tile.fetches
        ahead = NextSegment(job, span, strip, steps)
        with k.loop(tiles.count, name="tile") as index:
            first, inputs = tiles.starts[index], panel.tile(index)
            with k.loop(strip.count, step=tile.width, name="chunk") as col:
                start, end = source.from_(first, col), sink.from_(first, col)
                for height in tile.heights:
                    with k.when((tiles.starts[index + 1] - first).equals(height)):
                        part = segment.from_output(col)
                        self._emit_tile(k, height, part, inputs, start, end, ahead)

        with k.when(closes & ~direct if stores_directly else closes):
            epilogue.finish(job, sums, rows, strip, self.activation, tile.width)

    def _emit_tile(
        self,
        k: Builder,
        height: int,
        segment: Segment,
        inputs: Matrix,
        source: Matrix,
        sink: Matrix,
        ahead: NextSegment,
    ) -> None:
        """sink = source + the product of `height` rows with the segment's weights."""
        tile, shape = self.tile, (height, self.tile.vectors, self.tile.lanes)
        sums = (
            PairedSums(k, *shape, source)
            if tile.paired
            else TileSums(k, self.blocks.real, *shape, tile.ways(height), source)
        )

        def step(columns: Sequence[Column], weights: Matrix) -> None:
            if tile.streams:
                fetch_stream(weights.start, len(columns) * segment.width)
            else:
                ahead.fetch(len(columns) // tile.unroll * tile.fetches)
            for turn, column in enumerate(columns):
                if isinstance(sums, PairedSums):
                    sums.add(weights.at(turn), column.of(inputs))
                else:
                    sums.add(turn, weights.at(turn), column.of(inputs).__getitem__)

        segment.walk(tile.unroll, step)
        sums.store(sink)
