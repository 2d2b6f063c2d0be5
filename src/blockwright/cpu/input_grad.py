"""inputs = outputs @ W, the gradient of the forward product, with vectors along the batch.

The weights are read in their stored order, so no transposed layout is needed: a tile takes a few
columns of a segment, sums each down the block, and adds it to that input's place in a transposed
panel. The inputs are never read.
"""

from dataclasses import dataclass

from blockwright.cpu.job import Areas, Blocks, Extents, Job, Matrix
from blockwright.cpu.panels import Panel
from blockwright.cpu.segments import Segment, SegmentReader
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.values import Value
from blockwright.layout.geometry import ceil_div, round_up
from blockwright.tuning.tiles import BatchTile


@dataclass(frozen=True)
class InputGrad:
    blocks: Blocks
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
        strip = Panel.size(height, tiles, self.blocks.rows)
        return Areas(panel, strip, 0, *self._reader.scratch(most.segment_blocks))

    def emit(self, k: Builder) -> None:
        job, height, group = Job(k, self.blocks), self.tile.height, self._drained_at_once
        outputs = Panel(k, job.scratch.strip, height, self.blocks.rows)
        with job.panels() as rows, job.spans() as span:
            cols = (job.whole_blocks(span) + (group - 1)) // group * group
            sums = Panel(k, job.scratch.panel, height, cols, span.first)
            sums.clear(rows.count)
            with job.strips() as strip:
                segment = self._reader.read(job, span, strip)
                with k.when(segment.count > 0, likely=True):
                    outputs.fill(
                        job.outputs.from_(rows.first, strip.first), rows.count, strip.count
                    )
                    self._emit_segment(k, segment, outputs, sums, sums.tiles_for(rows.count))
            sums.drain(job.inputs.from_(rows.first, span.first), rows.count, span.count, group)

    def _emit_segment(
        self, k: Builder, segment: Segment, outputs: Panel, sums: Panel, tiles: Value
    ) -> None:
        columns = self.tile.columns
        grouped = segment.depth // columns * columns
        for start, stop, count in ((0, grouped, columns), (grouped, segment.depth, 1)):
            with k.loop(stop, start=start, step=count, name="columns") as depth:
                weights = Matrix(segment.weights + depth * segment.width, segment.width)
                places = [segment.column(depth + i) * sums.height for i in range(count)]
                with k.loop(tiles, name="tile") as index:
                    sinks = [sums.tile(index).start + place for place in places]
                    self._emit_tile(k, weights, outputs.tile(index), sinks)

    def _emit_tile(
        self, k: Builder, weights: Matrix, outputs: Matrix, sinks: list[Pointer]
    ) -> None:
        tile, outs = self.tile, self.blocks.rows
        # Live at once: the sums, one output of each row and one broadcast weight.
        k.require_registers((len(sinks) + 1) * tile.vectors + 1)
        totals = [k.accumulator(self.blocks.real, tile.height) for _ in sinks]
        for total, sink in zip(totals, sinks, strict=True):
            total.set(sink.load(tile.height))

        def step(first: Value, count: int) -> None:
            for out in range(count):
                batch = outputs.from_(first).at(out).load(tile.height)
                for depth, total in enumerate(totals):
                    total += batch * weights.from_(0, first).at(depth)[out]

        whole = outs // tile.unroll * tile.unroll
        if whole:
            with k.loop(whole, step=tile.unroll, name="inner") as first:
                step(first, tile.unroll)
        step(k.index(whole), outs - whole)
        for total, sink in zip(totals, sinks, strict=True):
            sink.store(total)
