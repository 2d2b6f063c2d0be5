"""The forward product for blocks with too few rows to fill a vector: vectors run along the batch.

Both the inputs and the sums are transposed panels, and each weight is broadcast.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common import epilogue
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.sparse.arguments import Areas, Extents, Job, Matrix, SparseSpec
from blockwright.cpu.sparse.segments import Column, Segment, SegmentReader
from blockwright.cpu.sparse.tiles import BatchTile
from blockwright.jit.builder import Builder
from blockwright.jit.values import Value


@dataclass(frozen=True)
class NarrowForward:
    blocks: SparseSpec
    activation: str | None
    tile: BatchTile

    @property
    def name(self) -> str:
        return f"narrow_forward_{self.blocks.name}_{self.activation or 'plain'}"

    @property
    def _reader(self) -> SegmentReader:
        return SegmentReader(self.blocks, self.blocks.rows, widen=True)

    @property
    def _drained_at_once(self) -> int:
        return max(self.tile.lanes, 4)

    def scratch(self, most: Extents) -> Areas[int]:
        height, tiles = self.tile.height, ceil_div(most.rows, self.tile.height)
        outs = round_up(most.strips * self.blocks.rows, self._drained_at_once)
        panel, sums = Panel.size(height, tiles, most.span_cols), Panel.size(height, tiles, outs)
        return Areas(panel, 0, sums, *self._reader.scratch(most.segment_blocks))

    def emit(self, k: Builder) -> None:
        job, height, group = Job(k, self.blocks), self.tile.height, self._drained_at_once
        k.prefetches = self.tile.prefetch
        outs = job.own_outs()
        padded = (job.task.end_strip - job.task.first_strip) * self.blocks.rows
        sums = Panel(
            k, job.scratch.sums, height, (padded + (group - 1)) // group * group, outs.first
        )

        def finish(row: Value, col: Value, totals: Value) -> Value:
            place = rows.first + row, outs.first + col, outs.count - col
            return epilogue.result(job, totals, *place, self.activation)

        with job.panels() as rows:
            tiles = sums.tiles_for(rows.count)
            with k.loop(tiles) as index, k.loop(sums.cols, name="bias") as out:
                inside = k.index(1).where(out < outs.count, 0)
                bias = epilogue.start(job, outs.first + out, inside, 1)
                sums.tile(index).at(outs.first + out).store(bias.splat(height))
            with job.spans() as span:
                panel = Panel(k, job.scratch.panel, height, job.whole_blocks(span), span.first)
                panel.fill(job.inputs.from_(rows.first, span.first), rows.count, span.count)
                with job.strips() as strip:
                    segment = self._reader.read(job, span, strip)
                    with k.loop(tiles, name="tile") as index:
                        own = sums.tile(index).from_(strip.first)
                        self._emit_tile(k, segment, panel.tile(index), own)
            outputs = job.outputs.from_(rows.first, outs.first)
            sums.drain(outputs, rows.count, outs.count, group, finish)

    def _emit_tile(self, k: Builder, segment: Segment, inputs: Matrix, sums: Matrix) -> None:
        tile, outs = self.tile, self.blocks.rows
        ways = max(tile.columns // outs, 1)
        k.require_registers((ways * outs + 1) * tile.vectors + 1)
        totals = [
            [k.accumulator(self.blocks.real, tile.height) for _ in range(outs)] for _ in range(ways)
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
