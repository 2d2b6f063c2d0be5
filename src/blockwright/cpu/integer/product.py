"""outputs = activation(quantised inputs @ int8 W.T x scales + bias + residual)

Four bytes of neighbouring inputs make a *word*, so a 16x4 block runs as a 16x1 block of words does
in `SparseForward`. `values` is [block][word][output][4], with zeros past the matrix's edges, or if
it is uint8, groups of nibbles that stand for those bytes. There is one span.

Nothing should wait for L3. A tile's rows are packed just before their first use, and are fetched
during the tile before. The weights of each group of strips are fetched during the group before.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.activations import ACTIVATIONS, rough_gelu
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.common.prefetch import Prefetcher, fetch_row
from blockwright.cpu.conv.windows import WindowGeometry
from blockwright.cpu.integer import quantising, sums
from blockwright.cpu.integer.handover import ROW_GAP, Handover
from blockwright.cpu.integer.inputs import InputArguments, InputForm
from blockwright.cpu.integer.sums import RoundedTile
from blockwright.cpu.sparse import epilogue
from blockwright.cpu.sparse.arguments import Extents, SparseAreas, SparseContext, SparseSpec
from blockwright.cpu.sparse.row_tiles import RowTiles
from blockwright.cpu.sparse.tiles import ForwardTile
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i8, i32
from blockwright.jit.values import Index, Value
from blockwright.weights.int8_dot import WORD

_CHUNK = 128  # outputs that are finished together, so that each row is written in long runs
_FINISHED_VECTORS = 4


class IntegerArguments(NamedTuple, Generic[Field]):
    """They follow the `SparseOperands`. Then come the inputs' arguments, and the handover's."""

    weight_sums: Ptr[Field]
    """int32: each output's sum of weights, for whole strips."""
    strips_together: Field
    """The strips whose weights stay in L2 while the tiles of a panel pass."""


_INPUTS_AT = len(IntegerArguments._fields)
_HANDOVER_AT = _INPUTS_AT + len(InputArguments._fields) + len(WindowGeometry._fields)


def _read_arguments(ctx: SparseContext) -> IntegerArguments[Value]:
    return read_record(IntegerArguments, ctx.extra_arguments)


def _fetch_chunk(ctx: SparseContext, strip: Value) -> None:
    """Prefetch the sums and the scales of the chunk that begins with this strip."""
    for address in _read_arguments(ctx).weight_sums, ctx.operands.scales:
        fetch_row(Pointer(address, f32) + strip * ctx.spec.rows, _CHUNK)


@dataclass(frozen=True)
class IntegerForward:
    spec: SparseSpec
    activation: str | None
    tile: ForwardTile
    inputs: InputForm = InputForm()  # noqa: RUF009 (it is frozen)
    handover: Handover = Handover()  # noqa: RUF009
    streams: bool = False
    """There is one tile of rows, so each weight is used once, as it comes from memory."""

    @property
    def name(self) -> str:
        shape, activation = f"tile{self.tile.height}x{self.tile.width}", self.activation or "plain"
        return (
            f"integer{self.inputs.name}_{self.spec.name}_{activation}{self.handover.name}_{shape}"
        )

    def scratch(self, extents: Extents) -> SparseAreas[int]:
        """`staged` holds a tile's bytes by rows, and `staged_cols` the rows' steps and zeros.

        After a chunk's sums come a tile's normalised rows, and a panel's results.
        """
        height, words = self.tile.panel_height, extents.span_cols // WORD
        tiles = ceil_div(extents.rows, self.tile.height)
        kept_rows = (height + extents.rows) * self.handover.needs_whole_rows
        totals = height * _CHUNK + kept_rows * (extents.strips * self.spec.rows + ROW_GAP)
        staged = height * (words + quantising.SLACK)
        return SparseAreas(
            Panel.size(height, tiles, words), tiles + 1, totals, staged, 2 * tiles * height
        )

    def emit(self, k: Builder) -> None:
        ctx, per_chunk = SparseContext(k, self.spec), _CHUNK // self.spec.rows
        task, strips_together = ctx.task, _read_arguments(ctx).strips_together
        with sums.prepared(k, self.tile), ctx.panels() as rows, ctx.spans() as span:
            tiles = RowTiles(ctx, rows, self.tile.heights)
            panel = Panel(
                k, ctx.scratch.panel, self.tile.panel_height, ctx.whole_blocks(span) // WORD
            )
            groups = k.loop(
                task.end_strip, start=task.first_strip, step=strips_together, name="group"
            )
            with groups as start:
                group_end = (start + strips_together).at_most(task.end_strip)
                is_first = start.equals(task.first_strip)
                blocks = ctx.bounds(span, group_end - 1)[1] - ctx.bounds(span, start)[0]
                # How often each prefetcher is called in a tile.
                steps = blocks * (self.spec.size // WORD // self.tile.width) // self.tile.vectors
                next_weights = self._prefetch_next_group(ctx, span, group_end, steps * tiles.count)
                with k.loop(tiles.count, name="tile") as index:
                    row_tile = _RowTile(self, ctx, rows, tiles, index, panel)
                    with k.when(is_first):
                        if self.streams:
                            weights = ctx.values + ctx.bounds(span, start)[0] * sums.block_bytes(
                                self.spec
                            )
                            fetch_row(weights.to(i8), sums.LONE_STREAM_BYTES_AHEAD)
                            _fetch_chunk(ctx, start)
                        row_tile.fill()
                    ahead = (
                        []
                        if self.streams
                        else [next_weights, row_tile.prefetch_next(is_first, steps)]
                    )
                    with k.loop(group_end, start=start, step=per_chunk, name="chunk") as first:
                        end = (first + per_chunk).at_most(group_end)
                        if self.streams:
                            _fetch_chunk(ctx, end)
                        for height in self.tile.heights:
                            with k.when(row_tile.height.equals(height)):
                                strips = Range(first, first, end - first)
                                row_tile.add_up(span, strips, height, ahead)
                        outs = first * self.spec.rows
                        count = (end * self.spec.rows).at_most(ctx.plan.outs) - outs
                        row_tile.finish(Range(first, outs, count))
                    if self.handover.needs_whole_rows:
                        with k.when(group_end.equals(task.end_strip)):
                            row_tile.hand_over()

    def _prefetch_next_group(
        self, ctx: SparseContext, span: Range, start: Value, steps: Value
    ) -> Prefetcher:
        """After the last group, the next panel begins again with the first."""
        task = ctx.task
        start = start.where(start < task.end_strip, task.first_strip)
        last = (start + _read_arguments(ctx).strips_together).at_most(task.end_strip) - 1
        first, end = ctx.bounds(span, start)[0], ctx.bounds(span, last)[1]
        size = sums.block_bytes(self.spec)
        return Prefetcher(ctx.values + first * size, (end - first) * size, steps, level=2)


class _RowTile:
    """One tile of a panel's rows."""

    def __init__(
        self,
        kernel: IntegerForward,
        ctx: SparseContext,
        rows: Range,
        tiles: RowTiles,
        index: Value,
        panel: Panel,
    ) -> None:
        self.kernel, self.ctx, self.k, self.tile = kernel, ctx, ctx.k, kernel.tile
        self.index, self.panel = index, panel
        start, end = tiles.starts[index], tiles.starts[index + 1]
        self.first, self.count = rows.first + start, end.at_most(rows.count) - start
        self.height = end - start
        self.steps = ctx.scratch.staged_cols + index * (2 * panel.height)
        self.zeros = (self.steps + panel.height).to(i32)
        """Negated."""
        self.sums = Matrix(ctx.scratch.sums.to(i32), _CHUNK)
        self.normalised = ctx.scratch.sums + panel.height * _CHUNK
        self.results = ctx.outputs.from_(self.first)
        if not kernel.handover.stores_results:
            # With one group, a tile is done with before the next begins.
            has_groups = _read_arguments(ctx).strips_together < ctx.plan.strips
            kept = Matrix(self.normalised, ctx.plan.outs + ROW_GAP).from_(panel.height)
            self.results = kept.from_(start.where(has_groups, 0))

    @property
    def _rows(self) -> Range:
        return Range(self.index, self.first, self.count)

    def fill(self) -> None:
        """Put the rows' bytes into the panel."""
        panel, at = self.panel, self.ctx.extra_arguments + _INPUTS_AT
        steps = Matrix(self.steps, panel.height)
        words = self.kernel.inputs.read(self.ctx, at, self._rows, self.k.index(panel.cols), steps)
        sums.pack(self.tile, panel, self.index, words, self.count)

    def hand_over(self) -> None:
        at = self.ctx.extra_arguments + _HANDOVER_AT
        self.kernel.handover.emit(self.ctx, at, self._rows, self.results, self.normalised)

    def prefetch_next(self, is_wanted: Value, steps: Value) -> Prefetcher:
        """The next tile's rows, if they lie together."""
        ctx, first, stride = self.ctx, self.first + self.count, self.ctx.plan.inputs_stride
        rows = (ctx.task.end_row - first).at_most(self.tile.height)
        is_wanted = is_wanted & (rows > 0) & (stride > 0)
        if not self.kernel.inputs.rounded:
            is_wanted = is_wanted & stride.equals(ctx.plan.ins)
        start = ctx.inputs.at(first).where(is_wanted, self.steps)
        return Prefetcher(start, (rows * stride).where(is_wanted, 0), steps, level=2)

    def add_up(self, span: Range, strips: Range, height: int, ahead: Sequence[Prefetcher]) -> None:
        """Store the sums of a chunk's strips."""
        totals = Pointer(_read_arguments(self.ctx).weight_sums, i32)
        rows = RoundedTile(self.panel.tile(self.index), height, self.zeros)
        sums.add_up(self.ctx, self.tile, rows, span, strips, totals, self.sums, ahead)

    def finish(self, outs: Range) -> None:
        """Turn a chunk's sums into results."""
        k, ctx, lanes = self.k, self.ctx, _FINISHED_VECTORS * self.k.target.lanes(f32)
        name, whole = self.kernel.activation, outs.count // lanes * lanes
        # The exact one takes nearly as long as a sparse layer's sums, whose error is far larger.
        activation = rough_gelu if name == "gelu" else ACTIVATIONS[name]
        residual = Matrix(Pointer(ctx.operands.residual, f32), ctx.outputs.stride)

        def write(col: Value, count: Index) -> None:
            first = outs.first + col
            scales = (Pointer(ctx.operands.scales, f32) + first).load_first(count, lanes)
            bias = epilogue.load_bias(ctx, first, count, lanes)
            with k.loop(self.count, name="finish") as row:
                total = self.sums.at(row, col).load(lanes).cast("sitofp", f32) * self.steps[row]
                total = total * scales + bias
                if ctx.spec.residual:
                    total = total + residual.at(self.first + row, first).load_first(count, lanes)
                self.results.at(row, first).store_first(count, activation(total))

        with k.loop(whole, step=lanes, name="columns") as col:
            write(col, lanes)
        with k.when(whole < outs.count):
            write(whole, outs.count - whole)
