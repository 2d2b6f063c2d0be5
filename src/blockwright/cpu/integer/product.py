"""outputs = activation(quantised inputs @ int8 W.T x scales + bias + residual)

Four bytes of neighbouring inputs make a *word*, so a 16x4 block runs as a 16x1 block of words does
in `Forward`. `values` is [block][word][output][4], with zeros past the matrix's edges. After the
usual operands come the address of each output's sum of weights, in int32 for whole strips, and the
number of strips whose weights stay in L2 while the tiles of a panel pass. There is one span.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from blockwright.core.integers import ceil_div
from blockwright.cpu.common import epilogue, pairing
from blockwright.cpu.common.activations import ACTIVATIONS, rough_gelu
from blockwright.cpu.common.lookahead import fetch_stream
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.common.row_tiles import RowTiles
from blockwright.cpu.integer import quantising
from blockwright.cpu.integer.dots import dot_with
from blockwright.cpu.sparse.arguments import Areas, Extents, Job, Matrix, Run, SparseSpec
from blockwright.cpu.sparse.segments import Column, Segment
from blockwright.cpu.sparse.tiles import ForwardTile
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i32
from blockwright.jit.values import Value, Variable

WORD = 4
_CHUNK = 128  # outputs that are finished together, so that each row is written in long runs


@dataclass(frozen=True)
class IntegerForward:
    blocks: SparseSpec
    activation: str | None
    tile: ForwardTile

    @property
    def name(self) -> str:
        shape = f"tile{self.tile.height}x{self.tile.width}"
        return f"integer_{self.blocks.name}_{self.activation or 'plain'}_{shape}"

    def scratch(self, most: Extents) -> Areas[int]:
        """`staged` holds a tile's bytes by rows, and `staged_cols` each row's step and zero."""
        height, words = self.tile.height, most.span_cols // WORD
        tiles = ceil_div(most.rows, height)
        staged = height * (words + quantising.SLACK)
        return Areas(
            Panel.size(height, tiles, words), tiles + 1, height * _CHUNK, staged, 2 * tiles * height
        )

    def emit(self, k: Builder) -> None:
        job, per_chunk = Job(k, self.blocks), _CHUNK // self.blocks.rows
        task, group = job.task, job.further[1]
        with job.panels() as rows, job.spans() as span:
            tiles = RowTiles(job, rows, self.tile.heights)
            panel = Panel(k, job.scratch.panel, self.tile.height, job.whole_blocks(span) // WORD)
            with job.unless_filled(rows, span), k.loop(tiles.count, name="pack") as index:
                self._fill(job, panel, self._rows_of(rows, tiles, index), rows.first)
            with (
                k.loop(task.end_strip, start=task.first_strip, step=group, name="group") as start,
                k.loop(tiles.count, name="tile") as index,
                k.loop(
                    (start + group).at_most(task.end_strip), start=start, step=per_chunk
                ) as first,
            ):
                own, end = (
                    self._rows_of(rows, tiles, index),
                    (first + per_chunk).at_most(task.end_strip),
                )
                height = tiles.starts[index + 1] - own.first
                for candidate in self.tile.heights:
                    with (
                        k.when(height.equals(candidate)),
                        k.loop(end, start=first, name="strip") as strip,
                    ):
                        sums = Matrix(
                            job.scratch.sums.to(i32) + (strip - first) * self.blocks.rows, _CHUNK
                        )
                        self._sum(job, span, strip, candidate, panel.tile(index), own.first, sums)
                outs = first * self.blocks.rows
                count = (end * self.blocks.rows).at_most(job.plan.outs) - outs
                self._finish(job, own, rows.first, Run(first, outs, count))

    @staticmethod
    def _rows_of(rows: Run, tiles: RowTiles, index: Value) -> Run:
        """Counted within the panel."""
        first = tiles.starts[index]
        return Run(index, first, tiles.starts[index + 1].at_most(rows.count) - first)

    def _fill(self, job: Job, panel: Panel, rows: Run, panel_start: Value) -> None:
        k, staged = job.k, Matrix(job.scratch.staged, panel.cols + quantising.SLACK // WORD + 1)
        with k.loop(rows.count, name="row") as row:
            source = job.inputs.at(panel_start + rows.first + row)
            step, zero = quantising.quantise(k, source, job.plan.ins, staged.at(row))
            facts = job.scratch.staged_cols + 2 * (rows.first + row)
            facts.store(step)
            (facts + 1).to(i32).store(0 - zero)
        panel.fill_tile(rows.index, staged, rows.count, panel.cols)

    def _sum(
        self,
        job: Job,
        span: Run,
        strip: Value,
        height: int,
        inputs: Matrix,
        first_row: Value,
        to: Matrix,
    ) -> None:
        k, tile, blocks = job.k, self.tile, self.blocks
        first, end = job.bounds(span, strip)
        weights, words = (
            (job.values + first * blocks.size).to(i32),
            replace(blocks, cols=blocks.cols // WORD),
        )
        segment = Segment(words, weights, blocks.rows, job.block_cols + first, end - first)
        zeros, offsets = (
            job.scratch.staged_cols.to(i32) + (2 * first_row + 1),
            range(0, tile.width, tile.lanes),
        )
        k.require_registers(tile.ways(height) * height * tile.vectors + tile.vectors + 1)
        exchanged = pairing.exchanged if tile.paired else list

        with k.loop(blocks.rows, step=tile.width, name="chunk") as col:
            ways = [
                [[k.accumulator(i32, tile.lanes) for _ in offsets] for _ in range(height)]
                for _ in range(tile.ways(height))
            ]
            totals = Pointer(job.further[0], i32) + (strip * blocks.rows + col)
            for offset, sums in zip(offsets, zip(*ways[0], strict=True), strict=True):
                total = (totals + offset).load(tile.lanes)
                starts = [total * (zeros + 2 * row).load() for row in range(height)]
                for own, start in zip(sums, exchanged(starts), strict=True):
                    own.set(start)

            def step(columns: Sequence[Column], weights: Matrix) -> None:
                fetch_stream(weights.start, len(columns) * blocks.rows)
                for turn, column in enumerate(columns):
                    self._add(ways[turn % len(ways)], weights.at(turn), column.of(inputs).to(i32))

            segment.from_output(col).walk(tile.unroll, step)
            for number, offset in enumerate(offsets):
                found = ([way[row][number].get() for way in ways] for row in range(height))
                for row, total in enumerate(exchanged([sum(own[1:], own[0]) for own in found])):
                    to.at(row, col + offset).store(total)

    def _add(self, rows: list[list[Variable]], weights: Pointer, inputs: Pointer) -> None:
        """Add the products of one word of each row."""
        lanes = self.tile.lanes
        if self.tile.paired:
            dots = [dot_with(own) for own in pairing.load_doubled(weights, lanes)]
            for row in range(0, len(rows), 2):
                pair = pairing.broadcast_pair(inputs + row, lanes)
                for (own,), dot in zip(rows[row : row + 2], dots, strict=True):
                    own.set(dot(own.get(), pair))
            return
        offsets = range(0, self.tile.width, lanes)
        vectors = [(weights + own).load_here(lanes) for own in offsets]
        dots = [dot_with(own) for own in vectors]
        for row, sums in enumerate(rows):
            x = (inputs + row).load().splat(lanes)
            for own, dot in zip(sums, dots, strict=True):
                own.set(dot(own.get(), x))

    def _finish(self, job: Job, rows: Run, panel_start: Value, outs: Run) -> None:
        k, lanes = job.k, 2 * job.k.target.lanes(f32)
        sums = Matrix(job.scratch.sums.to(i32), _CHUNK)
        # The exact one takes nearly as long as a sparse layer's sums, whose error is far larger.
        activation = rough_gelu if self.activation == "gelu" else ACTIVATIONS[self.activation]
        with k.loop(rows.count, name="finish") as row:
            step, place = (
                job.scratch.staged_cols[2 * (rows.first + row)],
                panel_start + rows.first + row,
            )
            with k.loop(outs.count, step=lanes) as col:
                total, left = (
                    sums.at(row, col).load(lanes).cast("sitofp", f32) * step,
                    outs.count - col,
                )
                total = activation(epilogue.result(job, total, place, outs.first + col, left, None))
                job.outputs.at(place, outs.first + col).store_first(left, total)
