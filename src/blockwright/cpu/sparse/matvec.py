"""The forward product for one row at a time, which reads each weight once and little else.

A vector holds a column of a block. Where that would not fill it, it holds several columns, and
is folded at the end of the strip.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from blockwright.core.integers import ceil_div
from blockwright.cpu.common import epilogue, panels
from blockwright.cpu.common.lookahead import fetch_stream
from blockwright.cpu.sparse.arguments import Areas, Extents, Job, Matrix, Run, SparseSpec
from blockwright.cpu.sparse.segments import Column, Segment, SegmentReader
from blockwright.cpu.sparse.tiles import MatvecTile
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.values import Value, concatenate


@dataclass(frozen=True)
class Matvec:
    blocks: SparseSpec
    activation: str | None
    tile: MatvecTile

    @property
    def name(self) -> str:
        return f"matvec_{self.blocks.name}_{self.activation or 'plain'}"

    @property
    def _reader(self) -> SegmentReader:
        return SegmentReader(self.blocks, self.blocks.rows)

    def scratch(self, most: Extents) -> Areas[int]:
        spare = 2 * self.tile.lanes
        sums = most.strips * self.blocks.rows + spare
        return Areas(most.span_cols + spare, 0, sums, *self._reader.scratch(most.segment_blocks))

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        job, blocks = Job(k, self.blocks), self.blocks
        outs = job.own_outs()
        # The plan has a single span, and panels of one row.
        with job.panels() as row, job.spans() as span:
            inputs = self._plain_inputs(job, row, span)
            with job.strips() as strip:
                segment = self._reader.read(job, span, strip)
                for first in range(0, blocks.rows, self.tile.width):
                    width = min(self.tile.width, blocks.rows - first)
                    total = self._product(k, segment.from_output(first), width, inputs)
                    count = (strip.count - first).at_least(0) if blocks.ragged_outs else width
                    total = total + epilogue.start(job, strip.first + first, count, width)
                    (job.scratch.sums + (strip.first - outs.first + first)).store(total)
            sums = Matrix(job.scratch.sums, 0)
            epilogue.finish(job, sums, row, outs, self.activation, 2 * self.tile.lanes)

    def _plain_inputs(self, job: Job, row: Run, span: Run) -> Pointer:
        """The row in the type of the arithmetic, with zeros under the last block's padding."""
        k, inputs, lanes = job.k, job.inputs.at(row.first), self.tile.lanes
        if self.blocks.dtype is self.blocks.real and not self.blocks.ragged_ins:
            return inputs
        with k.loop(span.count, step=lanes, name="copy") as col:
            (job.scratch.panel + col).store((inputs + col).load_first(span.count - col, lanes))
        panels.clear(k, job.scratch.panel + span.count, job.whole_blocks(span) - span.count)
        return job.scratch.panel

    def _product(self, k: Builder, segment: Segment, width: int, inputs: Pointer) -> Value:
        fold, ways, real = self.tile.fold, self.tile.ways, self.blocks.real
        sums = [k.accumulator(real, fold * width) for _ in range(ways)]
        k.require_registers(ways * ceil_div(fold * width, self.tile.lanes) + 2)
        leftover = k.accumulator(real, width)

        def spread(columns: Sequence[Column]) -> Value:
            """Each column's input, repeated for each of its weights."""
            run = min(self.blocks.cols, len(columns))
            run = run if self.blocks.cols % run == 0 == len(columns) % run else 1
            gathered = concatenate([c.of(Matrix(inputs, 1)).load(run) for c in columns[::run]])
            return gathered.shuffle([i for i in range(len(columns)) for _ in range(width)])

        def step(columns: Sequence[Column], weights: Matrix) -> None:
            nonlocal leftover
            fetch_stream(weights.start, len(columns) * self.blocks.rows)
            whole = len(columns) // fold
            for i in range(whole):
                group = columns[i * fold : (i + 1) * fold]
                sums[i % ways] += weights.at(i * fold).load(fold * width) * spread(group)
            for i in range(whole * fold, len(columns)):
                leftover += weights.at(i).load(width) * spread(columns[i : i + 1])

        segment.walk(self.tile.unroll, step)
        total = concatenate([total.get() for total in sums]).fold(width)
        return total + leftover if fold > 1 else total
