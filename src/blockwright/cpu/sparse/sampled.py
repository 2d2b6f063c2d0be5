"""values = the present blocks of outputs.T @ inputs: the weight gradient, or a sampled product.

The values come input-major and in the type of the arithmetic, because panel after panel adds to
them. What they held before is never read. Padding, and blocks whose gate is zero, become zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common import bfloat16, pairing, panels
from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.common.prefetch import RowPrefetcher
from blockwright.cpu.sparse.arguments import Extents, SparseAreas, SparseContext, SparseSpec
from blockwright.cpu.sparse.segments import Segment, clear_padding
from blockwright.cpu.sparse.tiles import SampledTile
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i16, i32
from blockwright.jit.values import Index, Value, Variable, concatenate


@dataclass(frozen=True)
class Sampled:
    spec: SparseSpec
    tile: SampledTile
    inputs_transposed: bool = False
    """The inputs are stored as [ins, rows]."""
    outputs_transposed: bool = False

    @property
    def name(self) -> str:
        orders = "nt"[self.outputs_transposed] + "nt"[self.inputs_transposed]
        return f"sampled_{self.spec.name}_{orders}_tile{self.tile.columns}x{self.tile.width}"

    @property
    def _width(self) -> int:
        return round_up(self.spec.rows, self.tile.width)

    @property
    def _stages(self) -> bool:
        return self.spec.gated or self._width != self.spec.rows

    def scratch(self, extents: Extents) -> SparseAreas[int]:
        height, tiles = self.tile.height, ceil_div(extents.rows, self.tile.height)
        staged = extents.segment_blocks if self._stages else 0
        panel, strip = (Panel.size(height, tiles, n) for n in (extents.span_cols, self._width))
        columns = extents.segment_blocks * self.spec.cols
        return SparseAreas(panel, strip, columns, staged * self.spec.cols * self._width, staged)

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        ctx = SparseContext(k, self.spec)
        with ctx.spans() as span, ctx.panels() as rows:
            inputs = ctx.input_panel(span, self.tile.height)
            with ctx.unless_filled(rows, span):
                self._fill(inputs, ctx.inputs, self.inputs_transposed, rows, span)
                if self.spec.dots:
                    _narrow_panel(inputs, rows.count)
            with ctx.strips() as strip:
                first, end = ctx.bounds(span, strip.index)
                with k.when(end > first, likely=True):
                    self._emit_segment(ctx, rows, strip, inputs, first, end)

    def _fill(
        self, panel: Panel, source: Matrix, transposed: bool, rows: Range, cols: Range
    ) -> None:
        if transposed:
            panel.fill_from_columns(source.from_(cols.first, rows.first), rows.count, cols.count)
        else:
            part = source.from_(rows.first, cols.first)
            panel.fill(part, rows.count, cols.count, zeros=self.tile.along_batch or self.spec.dots)

    def _emit_segment(
        self, ctx: SparseContext, rows: Range, strip: Range, inputs: Panel, first: Value, end: Value
    ) -> None:
        k, spec = ctx.k, self.spec
        values = ctx.values.to(spec.real)
        adds = rows.index > 0
        segment = Segment(
            spec, values + first * spec.size, self._width, ctx.block_cols + first, end - first
        )
        if self._stages:
            segment = self._stage(ctx, segment, first, end)
        with k.when(segment.count > 0, likely=True):
            segment = segment.by_column(ctx.scratch.sums)
            prepare = self._tile_along_batch if self.tile.along_batch else self._tile_along_outs
            emit_tile = prepare(ctx, rows, strip, inputs)
            fetch = self._choose_prefetch(ctx, rows, strip, inputs, segment)

            def emit_group(position: Value, count: int, repeated: Value) -> None:
                places = segment.places(inputs.tile(0), position, count)
                sink = Matrix(segment.weights + position * segment.width, segment.width)
                if count > 1:
                    fetch(position)
                emit_tile(places, _ValuesSink(sink, adds & int(not self._stages), repeated))

            segment.in_groups(self.tile.columns, emit_group)
        if self._stages:
            self._unstage(ctx, values, first, end, adds)
        if spec.ragged_ins or spec.ragged_outs:
            # Zero times an infinite activation left NaN there.
            with k.loop(end, start=first.where(strip.count < spec.rows, end - 1)) as block:
                block_values = Matrix(values + block * spec.size, spec.rows)
                clear_padding(ctx, block_values, strip, ctx.block_cols[block])

    def _choose_prefetch(
        self, ctx: SparseContext, rows: Range, strip: Range, inputs: Panel, segment: Segment
    ) -> Callable[[Value], None]:
        """What to prefetch before the whole tile at a position."""
        count, outs = self.tile.columns, self.spec.rows
        if self.tile.fetches_outputs and not self.outputs_transposed:
            next_outputs = ctx.outputs.from_(rows.first, strip.first + outs)
            prefetcher = RowPrefetcher(next_outputs, rows.count, outs)
            share = rows.count * count // segment.depth + 1

            def fetch_outputs(_: Value) -> None:
                with ctx.k.loop(share, name="fetch"):
                    prefetcher.fetch()

            return fetch_outputs

        def fetch_inputs(position: Value) -> None:
            # Scattered columns come from L2. This is worth 2 points of peak on Zen 3.
            if self.spec.cols < count:
                following = (position + count).at_most(segment.depth - count)
                for place in segment.places(inputs.tile(0), following, count):
                    place.prefetch()

        return fetch_inputs

    def _tile_along_outs(
        self, ctx: SparseContext, rows: Range, strip: Range, inputs: Panel
    ) -> "TileEmitter":
        """Vectors run along a block's outputs, and each input is broadcast."""
        k, tile, width = ctx.k, self.tile, self._width
        outputs = Matrix(ctx.scratch.strip, width)
        if self.outputs_transposed:
            source = ctx.outputs.from_(strip.first, rows.first)
            panels.transpose(k, source, strip.count, rows.count, outputs, width, zeros=False)
        else:
            count = strip.count if self.spec.ragged_outs else self.spec.rows
            source = ctx.outputs.from_(rows.first, strip.first)
            panels.copy(k, source, rows.count, count, outputs, width)
        whole = rows.count // tile.height * tile.height
        is_paired, together = tile.paired and not self.spec.dots, PAIR if self.spec.dots else 1
        if self.spec.dots:
            outputs = bfloat16.pair_rows(outputs, rows.count)
        elif is_paired:
            with k.loop(whole, step=2, name="pair") as row, k.loop(width, step=tile.width) as col:
                row_pair = [outputs.at(row + i, col) for i in (0, 1)]
                paired = pairing.exchange_pairs([place.load(tile.width) for place in row_pair])
                for place, vector in zip(row_pair, paired, strict=True):
                    place.store(vector)

        def emit(places: list[Pointer], sink: _ValuesSink) -> None:
            # Live at once: the sums, one row's outputs and one broadcast input.
            k.require_registers((len(places) + 1) * (tile.width // tile.lanes << is_paired) + 1)
            with k.loop(width, step=tile.width, name="chunk") as col:
                totals = [k.accumulator(self.spec.real, tile.width) for _ in places]
                for i in range(len(places)):
                    sink.to.at(i, col).prefetch(write=True)

                def step(first: Value, count: int) -> None:
                    offset = first // tile.height * inputs.tile_stride
                    if count < tile.height:
                        offset = offset + first % tile.height // together
                    for turn in range(count // together):
                        row = outputs.from_(first // together, col).at(turn)
                        vector = row.load_here(tile.width)
                        for total, place in zip(totals, places, strict=True):
                            x = (place + offset + turn).to(vector.scalar).load()
                            if self.spec.dots:
                                total.set(bfloat16.dot(total.get(), vector, x))
                            else:
                                total += vector * x

                if is_paired:
                    self._add_pairs(totals, outputs.from_(0, col), inputs, places, whole)
                else:
                    with k.loop(whole, step=tile.height, name="inner") as first:
                        step(first, tile.height)
                with k.loop(rows.count, start=whole, step=together, name="inner.tail") as first:
                    step(first, together)
                sink.write(totals, col)

        return emit

    def _add_pairs(
        self,
        totals: list[Variable],
        outputs: Matrix,
        inputs: Panel,
        places: list[Pointer],
        rows: Value,
    ) -> None:
        """Start the `totals` with whole tiles of rows, whose `outputs` have been exchanged."""
        k, height, lanes = rows.k, self.tile.height, self.tile.lanes
        sums = [[k.accumulator(self.spec.real, lanes) for _ in range(2)] for _ in places]
        with k.loop(rows, step=height, name="inner") as first:
            offset = first // height * inputs.tile_stride
            for row in range(0, height, 2):
                halves = [outputs.from_(first).at(row + i).load_here(lanes) for i in (0, 1)]
                for row_pair, place in zip(sums, places, strict=True):
                    pair = pairing.broadcast_pair(place + offset + row, lanes)
                    for paired_sum, half in zip(row_pair, halves, strict=True):
                        paired_sum += half * pair
        for total, row_pair in zip(totals, sums, strict=True):
            even, odd = pairing.exchange_pairs([paired_sum.get() for paired_sum in row_pair])
            total.set(even + odd)

    def _tile_along_batch(
        self, ctx: SparseContext, rows: Range, strip: Range, inputs: Panel
    ) -> "TileEmitter":
        """For narrow blocks, vectors run along the batch, and are summed across at the end."""
        k, height, outs = ctx.k, self.tile.height, self.spec.rows
        outputs = Panel(k, ctx.scratch.strip, height, outs)
        self._fill(outputs, ctx.outputs, self.outputs_transposed, rows, strip)

        def emit(places: list[Pointer], sink: _ValuesSink) -> None:
            k.require_registers(len(places) * (outs + 1) + 1)
            lanes = self.tile.lanes
            totals = [[k.accumulator(self.spec.real, lanes) for _ in places] for _ in range(outs)]
            with k.loop(inputs.tiles_for(rows.count), name="inner") as index:
                for part in range(0, height, lanes):
                    batches = [
                        (p + index * inputs.tile_stride + part).load_here(lanes) for p in places
                    ]
                    for out in range(outs):
                        vector = outputs.tile(index).at(out, part).load_here(lanes)
                        for total, batch in zip(totals[out], batches, strict=True):
                            total += vector * batch
            columns = zip(*totals, strict=True)
            sink.write([k.variable(concatenate([t.fold(1) for t in column])) for column in columns])

        return emit

    def _stage(self, ctx: SparseContext, segment: Segment, first: Value, end: Value) -> Segment:
        """A segment in scratch that has only the blocks whose gate is open."""
        k, staged = ctx.k, replace(segment, weights=ctx.scratch.staged)
        if not self.spec.gated:
            return staged
        block_cols, kept = ctx.scratch.staged_cols.to(i32), k.variable(0)
        with k.loop(end, start=first, name="stage") as block:
            block_cols[kept] = ctx.block_cols[block]
            kept += k.index(0).where(ctx.gate[block].equals(0), 1)
        return replace(staged, block_cols=block_cols, count=kept.get())

    def _unstage(
        self, ctx: SparseContext, values: Pointer, first: Value, end: Value, adds: Value
    ) -> None:
        k, spec = ctx.k, self.spec
        staged, taken = Matrix(ctx.scratch.staged, self._width), k.variable(0)
        with k.loop(end, start=first, name="unstage") as block:
            gate = ctx.gate[block] if spec.gated else k.constant(1, spec.real)
            block_values = Matrix(values + block * spec.size, spec.rows)
            with k.when(gate.equals(0) & ~adds), k.loop(spec.cols) as col:
                block_values.at(col).store(k.constant(0, spec.real, spec.rows))
            with k.when(~gate.equals(0)), k.loop(spec.cols) as col:
                scaled = k.variable(staged.at(taken).load(spec.rows) * gate)
                _ValuesSink(block_values.from_(col), adds, k.index(0)).write([scaled])
                taken += 1


def _narrow_panel(panel: Panel, rows: Value) -> None:
    """Each column of a tile becomes words, in the first half of its place."""
    k = panel.k
    with k.loop(panel.tiles_for(rows)) as index, k.loop(panel.cols, name="narrow") as col:
        column = panel.tile(index).at(panel.first_col + col)
        column.to(i16).store(bfloat16.narrow(column.load(panel.height)))


TileEmitter = Callable[[list[Pointer], "_ValuesSink"], None]
"""Emits one tile, given its columns in the panel and where it goes."""


@dataclass(frozen=True)
class _ValuesSink:
    to: Matrix
    adds: Value
    repeated: Value

    def write(self, totals: list[Variable], col: Index = 0) -> None:
        k, to = self.adds.k, self.to.from_(0, col)
        with k.when(self.adds):
            with k.when(self.repeated > 0, likely=False):
                for i, total in enumerate(totals):
                    total.set(total.where(self.repeated <= i, 0))
            for i, total in enumerate(totals):
                total += to.at(i).load(total.lanes)
        for i, total in enumerate(totals):
            to.at(i).store(total)
