"""outputs = activation(inputs @ W.T + bias), with vectors along a block's outputs.

For each input of a segment, a tile loads its vectors of weights and broadcasts that input from
each of its rows. The outputs are never read. Between spans, sums wait in scratch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from blockwright.cpu import epilogue
from blockwright.cpu.job import Areas, Blocks, Extents, Job, Matrix, Run
from blockwright.cpu.lookahead import NextSegment
from blockwright.cpu.panels import Panel
from blockwright.cpu.segments import Column, Segment, SegmentReader
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i32
from blockwright.jit.values import Value
from blockwright.layout.geometry import ceil_div, round_up
from blockwright.tuning.tiles import ForwardTile


@dataclass(frozen=True)
class Forward:
    blocks: Blocks
    activation: str | None
    tile: ForwardTile

    @property
    def name(self) -> str:
        shape = f"tile{self.tile.height}x{self.tile.width}"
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
        job = Job(k, self.blocks)
        with job.panels() as rows:
            tiles = _RowTiles(job, rows, self.tile.heights)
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
        tiles: "_RowTiles",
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
            bias.store(epilogue.load_bias(job, strip.first, count, width))
        source = _either(opens, Matrix(bias, 0), sums)
        direct = closes & strip.count.equals(width) & tiles.padded_rows.equals(rows.count)
        stores_directly = self.activation is None and self.blocks.dtype is self.blocks.real
        sink = _either(direct, outputs, sums) if stores_directly else sums

        segment = self._reader.read(job, span, strip)
        steps = tiles.count * (width // tile.width) * segment.depth // tile.unroll
        ahead = NextSegment(job, span, strip, steps)
        with k.loop(tiles.count, name="tile") as index:
            first, inputs = tiles.starts[index], panel.tile(index)
            with k.loop(width, step=tile.width, name="chunk") as col:
                start, end = source.from_(first, col), sink.from_(first, col)
                for height in tile.heights:
                    with k.when((tiles.starts[index + 1] - first).equals(height)):
                        part = segment.from_output(col)
                        self._emit_tile(k, height, part, inputs, start, end, ahead)

        with k.when(closes & ~direct if stores_directly else closes):
            epilogue.finish(
                job, sums, rows.count, strip.count, outputs, self.activation, tile.width
            )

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
        tile, real = self.tile, self.blocks.real
        offsets = range(0, tile.width, tile.lanes)
        ways = tile.ways(height)
        # Live at once: the sums, one column's weights and one broadcast input.
        k.require_registers((ways * height + 1) * tile.vectors + 1)
        sums = [
            [[k.accumulator(real, tile.lanes) for _ in offsets] for _ in range(height)]
            for _ in range(ways)
        ]
        for row, totals in enumerate(sums[0]):
            for offset, total in zip(offsets, totals, strict=True):
                total.set(source.at(row, offset).load(tile.lanes))

        def step(columns: Sequence[Column], weights: Matrix) -> None:
            ahead.fetch(len(columns) // tile.unroll)
            for depth, column in enumerate(columns):
                vectors = [weights.at(depth, offset).load_here(tile.lanes) for offset in offsets]
                for row, totals in enumerate(sums[depth % ways]):
                    value = column.of(inputs)[row].splat(tile.lanes)
                    for total, weight in zip(totals, vectors, strict=True):
                        total += weight * value

        segment.walk(tile.unroll, step)

        for row in range(height):
            for i, offset in enumerate(offsets):
                first, *others = (way[row][i] for way in sums)
                sink.at(row, offset).store(sum(others, first.get()))


def _either(condition: Value, yes: Matrix, no: Matrix) -> Matrix:
    stride = condition.k.index(yes.stride).where(condition, no.stride)
    return Matrix(yes.start.where(condition, no.start), stride)


class _RowTiles:
    """A panel's rows cut into tiles of nearly equal height: 16 rows are 6, 5 and 5.

    Only the last tile can reach past the panel.
    """

    def __init__(self, job: Job, rows: Run, heights: Sequence[int]) -> None:
        k, tallest = job.k, max(heights)
        self.count = (rows.count + (tallest - 1)) // tallest
        self.starts: Pointer = job.scratch.strip.to(i32)
        self.starts[0] = 0
        with k.loop(self.count, name="cut") as index:
            left, height = rows.count - self.starts[index], k.index(tallest)
            for lower in sorted(heights, reverse=True)[1:]:
                height = k.index(lower).where((self.count - index) * lower >= left, height)
            self.starts[index + 1] = self.starts[index] + height
        self.padded_rows = self.starts[self.count]
