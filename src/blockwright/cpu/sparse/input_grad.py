"""inputs = outputs @ W, the gradient of the forward product, with vectors along the batch.

The weights are read in their stored order, so no transposed layout is needed: a tile takes a few
columns of a segment, sums each down the block, and adds it to that input's place in a transposed
panel. The inputs are never read.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.lookahead import NextRows, NextSegment
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.sparse.arguments import Areas, Extents, Job, Matrix, Run, SparseSpec
from blockwright.cpu.sparse.segments import Segment, SegmentReader
from blockwright.cpu.sparse.tiles import BatchTile
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Cursor, Pointer
from blockwright.jit.values import Value

_MOST_PREFETCHES = 8


@dataclass(frozen=True)
class InputGrad:
    blocks: SparseSpec
    tile: BatchTile

    @property
    def name(self) -> str:
        return f"input_grad_{self.blocks.name}_tile{self.tile.columns}x{self.tile.height}"

    @property
    def _reader(self) -> SegmentReader:
        return SegmentReader(self.blocks, self.blocks.rows, sums_over_outs=True, widen=True)

    @property
    def _drained_at_once(self) -> int:
        return CACHE_LINE // self.blocks.real.size

    def scratch(self, most: Extents) -> Areas[int]:
        height, tiles = self.tile.height, ceil_div(most.rows, self.tile.height)
        panel = Panel.size(height, tiles, round_up(most.span_cols, self._drained_at_once))
        strip = Panel.size(height, 1, self.blocks.rows)
        return Areas(
            panel,
            strip,
            most.segment_blocks * self.blocks.cols,
            *self._reader.scratch(most.segment_blocks),
        )

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        job, height, group = Job(k, self.blocks), self.tile.height, self._drained_at_once
        with job.panels() as rows, job.spans() as span:
            cols = (job.whole_blocks(span) + (group - 1)) // group * group
            sums = Panel(k, job.scratch.panel, height, cols, span.first)
            sums.clear(rows.count)
            with job.strips() as strip:
                segment = self._reader.read(job, span, strip).by_column(job.scratch.sums)
                with k.when(segment.count > 0, likely=True):
                    self._emit_segment(job, rows, span, strip, segment, sums)
            sums.drain(job.inputs.from_(rows.first, span.first), rows.count, span.count, group)

    def _emit_segment(
        self, job: Job, rows: Run, span: Run, strip: Run, segment: Segment, sums: Panel
    ) -> None:
        k, tile, outs = job.k, self.tile, self.blocks.rows
        outputs, tiles = Panel(k, job.scratch.strip, tile.height, outs), sums.tiles_for(rows.count)
        # Enough for the next segment to arrive within two tiles.
        lines = ceil_div(tile.columns * outs * self.blocks.dtype.size, 2 * CACHE_LINE)
        lines = min(lines, _MOST_PREFETCHES)
        ahead = NextSegment(job, span, strip, tiles * segment.depth * lines // tile.columns)
        with k.loop(tiles, name="tile") as index:
            first, own_sums = index * tile.height, sums.tile(index)
            source, left = job.outputs.from_(rows.first + first, strip.first), rows.count - first
            outputs.fill_tile(0, source, left, strip.count if self.blocks.ragged_outs else outs)
            next_outputs = NextRows(source.from_(0, outs), left.at_most(tile.height), outs)

            def take(position: Value, count: int, repeated: Value) -> None:
                ahead.fetch(lines)
                # With shorter sums, the prefetches cost more than they save.
                if outs > 2 * tile.unroll:
                    next_outputs.fetch()
                weights = Matrix(segment.weights + position * segment.width, segment.width)
                sinks = [Cursor(place) for place in segment.places(own_sums, position, count)]
                with k.when(repeated > 0, likely=False):
                    discarded = k.array(self.blocks.real, tile.height)
                    discarded.store(k.constant(0, self.blocks.real, tile.height))
                    for i, sink in enumerate(sinks):
                        sink.set(discarded.where(repeated > i, sink))
                self._emit_tile(k, weights, outputs.tile(0), sinks)

            segment.in_groups(tile.columns, take)

    def _emit_tile(
        self, k: Builder, weights: Matrix, outputs: Matrix, sinks: Sequence[Pointer]
    ) -> None:
        tile, outs = self.tile, self.blocks.rows
        # Live at once: the sums, one output of each row and one broadcast weight.
        k.require_registers((len(sinks) + 1) * tile.vectors + 1)
        totals = [k.variable(sink.load(tile.height)) for sink in sinks]

        def step(first: Value, count: int) -> None:
            for out in range(count):
                batch = outputs.from_(first).at(out).load_here(tile.height)
                for depth, total in enumerate(totals):
                    total += batch * weights.from_(0, first).at(depth)[out]

        whole = outs // tile.unroll * tile.unroll
        if whole:
            with k.loop(whole, step=tile.unroll, name="inner") as first:
                step(first, tile.unroll)
        step(k.index(whole), outs - whole)
        for total, sink in zip(totals, sinks, strict=True):
            sink.store(total)
