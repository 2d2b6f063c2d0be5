"""inputs = outputs @ W, the gradient of the forward product, with vectors along the batch.

The weights are read in their stored order, so no transposed layout is needed: a tile takes a few
columns of a segment, sums each down the block, and adds it to that input's place in a transposed
panel. The inputs are never read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common import bfloat16
from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.common.prefetch import RowPrefetcher
from blockwright.cpu.sparse.arguments import Extents, SparseAreas, SparseContext, SparseSpec
from blockwright.cpu.sparse.segments import Segment, SegmentPrefetcher, SegmentReader
from blockwright.cpu.sparse.tiles import BatchTile
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Cursor, Pointer
from blockwright.jit.scalars import f32, i16, i32
from blockwright.jit.values import Value

_MOST_PREFETCHES = 8


@dataclass(frozen=True)
class SparseInputGrad:
    spec: SparseSpec
    tile: BatchTile

    @property
    def name(self) -> str:
        return f"input_grad_{self.spec.name}_tile{self.tile.columns}x{self.tile.height}"

    @property
    def _reader(self) -> SegmentReader:
        return SegmentReader(
            self.spec, self.spec.rows, sums_over_outs=True, widen=not self.spec.dots
        )

    @property
    def _drained_at_once(self) -> int:
        return CACHE_LINE // self.spec.real.size

    def scratch(self, extents: Extents) -> SparseAreas[int]:
        height, tiles = self.tile.height, ceil_div(extents.rows, self.tile.height)
        panel = Panel.size(height, tiles, round_up(extents.span_cols, self._drained_at_once))
        strip = Panel.size(height, 1, self.spec.rows)
        columns = extents.segment_blocks * self.spec.cols
        return SparseAreas(panel, strip, columns, *self._reader.scratch(extents.segment_blocks))

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        ctx, height, group = SparseContext(k, self.spec), self.tile.height, self._drained_at_once
        with ctx.panels() as rows, ctx.spans() as span:
            cols = (ctx.whole_blocks(span) + (group - 1)) // group * group
            sums = Panel(k, ctx.scratch.panel, height, cols, span.first)
            sums.clear(rows.count)
            with ctx.strips() as strip:
                segment = self._reader.read(ctx, span, strip).by_column(ctx.scratch.sums)
                with k.when(segment.count > 0, likely=True):
                    segment = _as_words(segment) if self.spec.dots else segment
                    self._emit_segment(ctx, rows, span, strip, segment, sums)
            sums.drain(ctx.inputs.from_(rows.first, span.first), rows.count, span.count, group)

    def _emit_segment(
        self,
        ctx: SparseContext,
        rows: Range,
        span: Range,
        strip: Range,
        segment: Segment,
        sums: Panel,
    ) -> None:
        k, tile, outs = ctx.k, self.tile, self.spec.rows
        outputs, tiles = Panel(k, ctx.scratch.strip, tile.height, outs), sums.tiles_for(rows.count)
        # Enough for the next segment to arrive within two tiles.
        lines = ceil_div(tile.columns * outs * self.spec.dtype.size, 2 * CACHE_LINE)
        lines = min(lines, _MOST_PREFETCHES)
        fetches = tiles * segment.depth * lines // tile.columns
        prefetcher = SegmentPrefetcher(ctx, span, strip, fetches)
        with k.loop(tiles, name="tile") as index:
            first, tile_sums = index * tile.height, sums.tile(index)
            source, left = ctx.outputs.from_(rows.first + first, strip.first), rows.count - first
            outputs.fill_tile(0, source, left, strip.count if self.spec.ragged_outs else outs)
            steps = outputs.tile(0)
            steps = bfloat16.pair_rows(steps, outs) if self.spec.dots else steps
            next_outputs = RowPrefetcher(source.from_(0, outs), left.at_most(tile.height), outs)

            def emit_group(position: Value, count: int, repeated: Value) -> None:
                prefetcher.fetch(lines)
                # With shorter sums, the prefetches cost more than they save.
                if outs > 2 * tile.unroll:
                    next_outputs.fetch()
                weights = Matrix(segment.weights + position * segment.width, segment.width)
                sinks = [Cursor(place) for place in segment.places(tile_sums, position, count)]
                with k.when(repeated > 0, likely=False):
                    discarded = k.array(self.spec.real, tile.height)
                    discarded.store(k.constant(0, self.spec.real, tile.height))
                    for i, sink in enumerate(sinks):
                        sink.set(discarded.where(repeated > i, sink))
                self._emit_tile(k, weights, steps, sinks)

            segment.in_groups(tile.columns, emit_group)

    def _emit_tile(
        self, k: Builder, weights: Matrix, outputs: Matrix, sinks: Sequence[Pointer]
    ) -> None:
        tile, outs = self.tile, self.spec.rows // (PAIR if self.spec.dots else 1)
        # Live at once: the sums, one output of each row and one broadcast weight.
        k.require_registers((len(sinks) + 1) * tile.vectors + 1)
        totals = [k.variable(sink.load(tile.height)) for sink in sinks]

        def step(first: Value, count: int) -> None:
            for out in range(count):
                batch = outputs.from_(first).at(out).load_here(tile.height)
                for depth, total in enumerate(totals):
                    weight = (weights.from_(0, first).at(depth) + out).load()
                    if self.spec.dots:
                        total.set(bfloat16.dot(total.get(), batch, weight))
                    else:
                        total += batch * weight

        whole = outs // tile.unroll * tile.unroll
        if whole:
            with k.loop(whole, step=tile.unroll, name="inner") as first:
                step(first, tile.unroll)
        step(k.index(whole), outs - whole)
        for total, sink in zip(totals, sinks, strict=True):
            sink.store(total)


def _as_words(segment: Segment) -> Segment:
    """Neighbouring outputs make a word. Weights that were staged in float32 are narrowed there."""
    k, weights = segment.count.k, segment.weights
    if weights.element is f32:
        count, lanes = segment.depth * segment.width, PAIR * k.target.lanes(f32)
        with k.loop(count, step=lanes, name="narrow") as first:
            narrowed = bfloat16.narrow((weights + first).load_first(count - first, lanes))
            (weights.to(i16) + first).store_first(count - first, narrowed)
    return replace(segment, weights=weights.to(i32), width=segment.width // PAIR)
