"""The forward product for blocks with too few rows to fill a vector: vectors run along the batch.

Both the inputs and the sums are transposed panels, and each weight is broadcast.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.sparse import epilogue
from blockwright.cpu.sparse.arguments import Extents, SparseAreas, SparseContext, SparseSpec
from blockwright.cpu.sparse.segments import Column, Segment, SegmentReader
from blockwright.cpu.sparse.tiles import BatchTile
from blockwright.jit.builder import Builder
from blockwright.jit.values import Value


@dataclass(frozen=True)
class NarrowForward:
    spec: SparseSpec
    activation: str | None
    tile: BatchTile

    @property
    def name(self) -> str:
        return f"narrow_forward_{self.spec.name}_{self.activation or 'plain'}"

    @property
    def _reader(self) -> SegmentReader:
        return SegmentReader(self.spec, self.spec.rows, widen=True)

    @property
    def _drained_at_once(self) -> int:
        return max(self.tile.lanes, 4)

    def scratch(self, extents: Extents) -> SparseAreas[int]:
        height, tiles = self.tile.height, ceil_div(extents.rows, self.tile.height)
        outs = round_up(extents.strips * self.spec.rows, self._drained_at_once)
        panel, sums = Panel.size(height, tiles, extents.span_cols), Panel.size(height, tiles, outs)
        return SparseAreas(panel, 0, sums, *self._reader.scratch(extents.segment_blocks))

    def emit(self, k: Builder) -> None:
        ctx, height, group = SparseContext(k, self.spec), self.tile.height, self._drained_at_once
        k.prefetches = self.tile.prefetch
        outs = ctx.task_outs()
        padded = (ctx.task.end_strip - ctx.task.first_strip) * self.spec.rows
        padded = (padded + (group - 1)) // group * group
        sums = Panel(k, ctx.scratch.sums, height, padded, outs.first)

        def finish(row: Value, col: Value, totals: Value) -> Value:
            place = rows.first + row, outs.first + col, outs.count - col
            return epilogue.apply(ctx, totals, *place, self.activation)

        with ctx.panels() as rows:
            tiles = sums.tiles_for(rows.count)
            with k.loop(tiles) as index, k.loop(sums.cols, name="bias") as out:
                inside = k.index(1).where(out < outs.count, 0)
                bias = epilogue.initial_sums(ctx, outs.first + out, inside, 1)
                sums.tile(index).at(outs.first + out).store(bias.splat(height))
            with ctx.spans() as span:
                panel = ctx.input_panel(span, height)
                panel.fill(ctx.inputs.from_(rows.first, span.first), rows.count, span.count)
                with ctx.strips() as strip:
                    segment = self._reader.read(ctx, span, strip)
                    with k.loop(tiles, name="tile") as index:
                        strip_sums = sums.tile(index).from_(strip.first)
                        self._emit_tile(k, segment, panel.tile(index), strip_sums)
            outputs = ctx.outputs.from_(rows.first, outs.first)
            sums.drain(outputs, rows.count, outs.count, group, finish)

    def _emit_tile(self, k: Builder, segment: Segment, inputs: Matrix, sums: Matrix) -> None:
        tile, outs = self.tile, self.spec.rows
        ways = max(tile.columns // outs, 1)
        k.require_registers((ways * outs + 1) * tile.vectors + 1)
        totals = [
            [k.accumulator(self.spec.real, tile.height) for _ in range(outs)] for _ in range(ways)
        ]

        def step(columns: Sequence[Column], weights: Matrix) -> None:
            for depth, column in enumerate(columns):
                batch = column.of(inputs).load_here(tile.height)
                for out, total in enumerate(totals[depth % ways]):
                    total += batch * weights.at(depth)[out]

        segment.walk(tile.unroll, step)
        for out in range(outs):
            before: Value = sums.at(out).load(tile.height)
            sums.at(out).store(sum((way[out] for way in totals), before))
