"""The forward product for one row at a time, which reads each weight once and little else.

A vector holds a column of a block. Where that would not fill it, it holds several columns, and
is folded at the end of the strip.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from blockwright.core.integers import ceil_div
from blockwright.cpu.common import panels
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.prefetch import fetch_stream
from blockwright.cpu.sparse import epilogue
from blockwright.cpu.sparse.arguments import Extents, SparseAreas, SparseContext, SparseSpec
from blockwright.cpu.sparse.segments import Column, Segment, SegmentReader
from blockwright.cpu.sparse.tiles import MatvecTile
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.values import Value, concatenate


@dataclass(frozen=True)
class Matvec:
    spec: SparseSpec
    activation: str | None
    tile: MatvecTile

    @property
    def name(self) -> str:
        return f"matvec_{self.spec.name}_{self.activation or 'plain'}"

    @property
    def _reader(self) -> SegmentReader:
        return SegmentReader(self.spec, self.spec.rows)

    def scratch(self, extents: Extents) -> SparseAreas[int]:
        spare = 2 * self.tile.lanes
        sums = extents.strips * self.spec.rows + spare
        return SparseAreas(
            extents.span_cols + spare, 0, sums, *self._reader.scratch(extents.segment_blocks)
        )

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        ctx, spec = SparseContext(k, self.spec), self.spec
        outs = ctx.task_outs()
        # The plan has a single span, and panels of one row.
        with ctx.panels() as row, ctx.spans() as span:
            inputs = self._stage_inputs(ctx, row, span)
            with ctx.strips() as strip:
                segment = self._reader.read(ctx, span, strip)
                for first in range(0, spec.rows, self.tile.width):
                    width = min(self.tile.width, spec.rows - first)
                    total = self._multiply(k, segment.from_output(first), width, inputs)
                    count = (strip.count - first).at_least(0) if spec.ragged_outs else width
                    total = total + epilogue.initial_sums(ctx, strip.first + first, count, width)
                    (ctx.scratch.sums + (strip.first - outs.first + first)).store(total)
            sums = Matrix(ctx.scratch.sums, 0)
            epilogue.write_results(ctx, sums, row, outs, self.activation, 2 * self.tile.lanes)

    def _stage_inputs(self, ctx: SparseContext, row: Range, span: Range) -> Pointer:
        """The row in the type of the arithmetic, with zeros under the last block's padding."""
        k, inputs, lanes = ctx.k, ctx.inputs.at(row.first), self.tile.lanes
        if self.spec.dtype is self.spec.real and not self.spec.ragged_ins:
            return inputs
        with k.loop(span.count, step=lanes, name="copy") as col:
            (ctx.scratch.panel + col).store((inputs + col).load_first(span.count - col, lanes))
        panels.clear(k, ctx.scratch.panel + span.count, ctx.whole_blocks(span) - span.count)
        return ctx.scratch.panel

    def _multiply(self, k: Builder, segment: Segment, width: int, inputs: Pointer) -> Value:
        fold, ways, real = self.tile.fold, self.tile.ways, self.spec.real
        sums = [k.accumulator(real, fold * width) for _ in range(ways)]
        k.require_registers(ways * ceil_div(fold * width, self.tile.lanes) + 2)
        leftover = k.accumulator(real, width)

        def spread(columns: Sequence[Column]) -> Value:
            """Each column's input, repeated for each of its weights."""
            run = min(self.spec.cols, len(columns))
            run = run if self.spec.cols % run == 0 == len(columns) % run else 1
            gathered = concatenate([c.of(Matrix(inputs, 1)).load(run) for c in columns[::run]])
            return gathered.shuffle([i for i in range(len(columns)) for _ in range(width)])

        def step(columns: Sequence[Column], weights: Matrix) -> None:
            nonlocal leftover
            fetch_stream(weights.start, len(columns) * self.spec.rows)
            whole = len(columns) // fold
            for i in range(whole):
                group = columns[i * fold : (i + 1) * fold]
                sums[i % ways] += weights.at(i * fold).load(fold * width) * spread(group)
            for i in range(whole * fold, len(columns)):
                leftover += weights.at(i).load(width) * spread(columns[i : i + 1])

        segment.walk(self.tile.unroll, step)
        total = concatenate([total.get() for total in sums]).fold(width)
        return total + leftover if fold > 1 else total
