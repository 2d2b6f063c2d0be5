"""Reading the blocks of one segment.

Inner loops read plain input-major blocks. Anything else (gates, padding that may hold NaN, blocks
stored row by row) is dealt with here, by staging a cleaned copy of the segment in scratch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from blockwright.cpu.common import panels
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.prefetch import Prefetcher, fetch_row
from blockwright.cpu.sparse.arguments import SparseContext, SparseSpec
from blockwright.jit.pointers import Cursor, Pointer
from blockwright.jit.scalars import i32
from blockwright.jit.values import Index, Value

_COLUMNS_AHEAD = 8


@dataclass(frozen=True)
class Column:
    """Input number `base + offset`. Columns of one block share a base, and so an address."""

    base: Value
    offset: int

    def of(self, tile: Matrix) -> Pointer:
        return tile.from_(self.base).at(self.offset)


@dataclass(frozen=True)
class Segment:
    """`count` blocks, as weights of [count * block columns][width] and their block columns."""

    spec: SparseSpec
    weights: Pointer
    width: int
    block_cols: Pointer
    count: Value

    @property
    def depth(self) -> Value:
        return self.count * self.spec.cols

    def from_output(self, first: Index) -> "Segment":
        return replace(self, weights=self.weights + first)

    def by_column(self, scratch: Pointer) -> "Segment":
        """The same weights as blocks of one column, whose inputs are listed in `scratch`."""
        k, cols = self.count.k, self.spec.cols
        if cols == 1:
            return self
        inputs = scratch.to(i32)
        with k.loop(self.count, name="list") as block:
            first = (self.block_cols + block).load() * cols
            (inputs + block * cols).store(k.lane_numbers(cols) + first)
        spec = replace(self.spec, cols=1)
        return replace(self, spec=spec, block_cols=inputs, count=self.depth)

    def places(self, tile: Matrix, position: Value, count: int) -> list[Pointer]:
        """Where `count` columns from `position` lie in a panel's tile. Needs `by_column`."""
        return [tile.at((self.block_cols + position)[i]) for i in range(count)]

    def in_groups(self, size: int, emit_group: Callable[[Value, int, Value], None]) -> None:
        """Cover the depth with calls of `emit_group(first position, count, repeated)`.

        The last group moves back to stay whole, so its first `repeated` columns have been seen.
        """
        k, depth = self.count.k, self.depth
        with k.when(depth >= size, likely=True), k.loop(depth, step=size, name="columns") as next_:
            first = next_.at_most(depth - size)
            emit_group(first, size, next_ - first)
        with k.when(depth < size, likely=False), k.loop(depth, name="columns.few") as position:
            emit_group(position, 1, k.index(0))

    def walk(
        self,
        unroll: int,
        step: Callable[[Sequence[Column], Matrix], None],
        fetched: Matrix | None = None,
    ) -> None:
        """Call `step(columns, their weights)` over the whole depth, at most `unroll` at a time.

        Each column of the panel's tile `fetched` is prefetched a few steps before its turn.
        """
        k, cols = self.count.k, self.spec.cols
        weights, height = Cursor(self.weights), fetched.stride if fetched else 0
        assert isinstance(height, int)

        def emit_columns(columns: Sequence[Column]) -> None:
            step(columns, Matrix(weights, self.width))
            weights.advance(len(columns) * self.width)

        def emit_blocks(first: Value, count: int) -> None:
            bases = [(self.block_cols + first)[i] * cols for i in range(count)]
            if fetched is not None:
                ahead = self.block_cols + (first + _COLUMNS_AHEAD // cols).at_most(
                    self.count - count
                )
                for i in range(count):
                    fetch_row(fetched.at(ahead[i] * cols), cols * height)
            emit_columns([Column(base, offset) for base in bases for offset in range(cols)])

        if cols > unroll:
            whole = cols // unroll * unroll
            with k.loop(self.count, name="block") as block:
                base = self.block_cols[block] * cols
                with k.loop(base + whole, start=base, step=unroll, name="inner") as first:
                    if fetched is not None:
                        fetch_row(fetched.at(first + _COLUMNS_AHEAD), unroll * height)
                    emit_columns([Column(first, offset) for offset in range(unroll)])
                if whole < cols:
                    emit_columns([Column(base, offset) for offset in range(whole, cols)])
            return
        together = unroll // cols
        grouped = self.count // together * together
        with k.loop(grouped, step=together, name="inner") as block:
            emit_blocks(block, together)
        if together > 1:
            with k.loop(self.count, start=grouped, name="inner.tail") as block:
                emit_blocks(block, 1)


@dataclass(frozen=True)
class SegmentReader:
    """Reads segments with `width` weights to a column, which is at least the block's rows."""

    spec: SparseSpec
    width: int
    sums_over_outs: bool = False
    """The kernel broadcasts single weights and sums down a block, as the input gradient does."""
    widen: bool = False
    """16-bit weights must arrive as fp32, because widening them one by one would be slow."""

    @property
    def _padding_is_summed(self) -> bool:
        return self.spec.ragged_outs if self.sums_over_outs else self.spec.ragged_ins

    @property
    def _always_stages(self) -> bool:
        spec = self.spec
        changes_type = spec.stored is not spec.real and (self.widen or self._padding_is_summed)
        return spec.gated or spec.row_major or self.width != spec.rows or changes_type

    def scratch(self, segment_blocks: int) -> tuple[int, int]:
        """The elements needed for staged weights, and for their block columns."""
        if not (self._always_stages or self._padding_is_summed):
            return 0, 0
        return segment_blocks * self.spec.cols * self.width + 4, segment_blocks

    def read(self, ctx: SparseContext, span: Range, strip: Range) -> Segment:
        k, spec = ctx.k, self.spec
        first, end = ctx.bounds(span, strip.index)
        if self._always_stages:
            return self._stage(ctx, strip, first, end)
        weights, block_cols = Cursor(ctx.values + first * spec.size), ctx.block_cols + first
        if self._padding_is_summed:
            with k.when(end > first):
                last_col = (ctx.block_cols[end - 1] + 1) * spec.cols
                padded = strip.count < spec.rows if self.sums_over_outs else last_col > ctx.plan.ins
                with k.when(padded):
                    weights.set(self._stage(ctx, strip, first, end).weights)
        return Segment(spec, weights + 0, self.width, block_cols, end - first)

    def _stage(self, ctx: SparseContext, strip: Range, first: Value, end: Value) -> Segment:
        k, spec = ctx.k, self.spec
        block_cols = ctx.scratch.staged_cols.to(i32)
        kept = k.variable(0)
        with k.loop(end, start=first, name="stage") as block:
            gate = ctx.gate[block] if spec.gated else k.constant(1, spec.real)
            with k.when(~gate.equals(0)):
                to = Matrix(ctx.scratch.staged + kept * (spec.cols * self.width), self.width)
                self._copy_block(ctx, ctx.values + block * spec.size, gate, to)
                if self._padding_is_summed:
                    clear_padding(ctx, to, strip, ctx.block_cols[block])
                block_cols[kept] = ctx.block_cols[block]
                kept += 1
        return Segment(spec, ctx.scratch.staged, self.width, block_cols, kept.get())

    def _copy_block(self, ctx: SparseContext, block: Pointer, gate: Value, to: Matrix) -> None:
        k, spec = ctx.k, self.spec
        source = Matrix(block, spec.rows)
        if spec.row_major:
            stored, rows = Matrix(block, spec.cols), k.index(spec.rows)
            panels.transpose(k, stored, rows, spec.cols, to, self.width, zeros=False)
            if not spec.gated:
                return
            source = to
        with k.loop(spec.cols, name="stage.col") as col:
            to.at(col).store(source.at(col).load_first(spec.rows, self.width) * gate)


def clear_padding(ctx: SparseContext, block: Matrix, strip: Range, block_col: Value) -> None:
    """Zero whatever part of an input-major block lies past the matrix's edge."""
    k, spec = ctx.k, ctx.spec
    inside = ctx.plan.ins - block_col * spec.cols
    is_ragged = (inside < spec.cols) | (strip.count < spec.rows)
    with k.when(is_ragged, likely=False), k.loop(spec.cols, name="padding") as col:
        kept = strip.count.where(col < inside, 0)
        panels.clear(k, block.at(col, kept), spec.rows - kept)


class SegmentPrefetcher(Prefetcher):
    """Fetches the next strip's weights.

    Otherwise the first tile of a panel waits for memory, and the others leave it idle.
    """

    def __init__(self, ctx: SparseContext, span: Range, strip: Range, fetches: Value) -> None:
        size = ctx.spec.size
        first, end = ctx.bounds(span, (strip.index + 1).at_most(ctx.task.end_strip - 1))
        super().__init__(ctx.values + first * size, (end - first) * size, fetches)
