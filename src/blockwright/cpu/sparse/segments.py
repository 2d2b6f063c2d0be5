"""Reading the blocks of one segment.

Inner loops read plain input-major blocks. Anything else (gates, padding that may hold NaN, blocks
stored row by row) is dealt with here, by staging a cleaned copy of the segment in scratch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from blockwright.cpu.common import panels
from blockwright.cpu.sparse.arguments import Job, Matrix, Run, SparseSpec
from blockwright.jit.pointers import Cursor, Pointer
from blockwright.jit.scalars import i32
from blockwright.jit.values import Index, Value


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

    blocks: SparseSpec
    weights: Pointer
    width: int
    block_cols: Pointer
    count: Value

    @property
    def depth(self) -> Value:
        return self.count * self.blocks.cols

    def from_output(self, first: Index) -> "Segment":
        return replace(self, weights=self.weights + first)

    def by_column(self, room: Pointer) -> "Segment":
        """The same weights as blocks of one column, whose inputs are listed in `room`."""
        k, cols = self.count.k, self.blocks.cols
        if cols == 1:
            return self
        inputs = room.to(i32)
        with k.loop(self.count, name="list") as block:
            first = (self.block_cols + block).load() * cols
            (inputs + block * cols).store(k.lane_numbers(cols) + first)
        blocks = replace(self.blocks, cols=1)
        return replace(self, blocks=blocks, block_cols=inputs, count=self.depth)

    def places(self, tile: Matrix, position: Value, count: int) -> list[Pointer]:
        """Where `count` columns from `position` lie in a panel's tile. Needs `by_column`."""
        return [tile.at((self.block_cols + position)[i]) for i in range(count)]

    def in_groups(self, size: int, take: Callable[[Value, int, Value], None]) -> None:
        """Cover the depth with calls of `take(first position, count, repeated)`.

        The last group moves back to stay whole, so its first `repeated` columns have been seen.
        """
        k, depth = self.count.k, self.depth
        with k.when(depth >= size, likely=True), k.loop(depth, step=size, name="columns") as next_:
            first = next_.at_most(depth - size)
            take(first, size, next_ - first)
        with k.when(depth < size, likely=False), k.loop(depth, name="columns.few") as position:
            take(position, 1, k.index(0))

    def walk(self, unroll: int, step: Callable[[Sequence[Column], Matrix], None]) -> None:
        """Call `step(columns, their weights)` over the whole depth, at most `unroll` at a time."""
        k, cols = self.count.k, self.blocks.cols
        weights = Cursor(self.weights)

        def take(columns: Sequence[Column]) -> None:
            step(columns, Matrix(weights, self.width))
            weights.advance(len(columns) * self.width)

        def take_blocks(first: Value, count: int) -> None:
            bases = [(self.block_cols + first)[i] * cols for i in range(count)]
            take([Column(base, offset) for base in bases for offset in range(cols)])

        if cols > unroll:
            whole = cols // unroll * unroll
            with k.loop(self.count, name="block") as block:
                base = self.block_cols[block] * cols
                with k.loop(base + whole, start=base, step=unroll, name="inner") as first:
                    take([Column(first, offset) for offset in range(unroll)])
                if whole < cols:
                    take([Column(base, offset) for offset in range(whole, cols)])
            return
        together = unroll // cols
        grouped = self.count // together * together
        with k.loop(grouped, step=together, name="inner") as block:
            take_blocks(block, together)
        if together > 1:
            with k.loop(self.count, start=grouped, name="inner.tail") as block:
                take_blocks(block, 1)


@dataclass(frozen=True)
class SegmentReader:
    """Reads segments with `width` weights to a column, which is at least the block's rows."""

    blocks: SparseSpec
    width: int
    sums_over_outs: bool = False
    """The kernel broadcasts single weights and sums down a block, as the input gradient does."""
    widen: bool = False
    """16-bit weights must arrive as fp32, because widening them one by one would be slow."""

    @property
    def _padding_is_summed(self) -> bool:
        return self.blocks.ragged_outs if self.sums_over_outs else self.blocks.ragged_ins

    @property
    def _always_stages(self) -> bool:
        blocks = self.blocks
        changes_type = blocks.stored is not blocks.real and (self.widen or self._padding_is_summed)
        return blocks.gated or blocks.row_major or self.width != blocks.rows or changes_type

    def scratch(self, segment_blocks: int) -> tuple[int, int]:
        """The elements needed for staged weights, and for their block columns."""
        if not (self._always_stages or self._padding_is_summed):
            return 0, 0
        return segment_blocks * self.blocks.cols * self.width + 4, segment_blocks

    def read(self, job: Job, span: Run, strip: Run) -> Segment:
        k, blocks = job.k, self.blocks
        first, end = job.bounds(span, strip.index)
        if self._always_stages:
            return self._stage(job, strip, first, end)
        weights, block_cols = Cursor(job.values + first * blocks.size), job.block_cols + first
        if self._padding_is_summed:
            with k.when(end > first):
                last_col = (job.block_cols[end - 1] + 1) * blocks.cols
                padded = (
                    strip.count < blocks.rows if self.sums_over_outs else last_col > job.plan.ins
                )
                with k.when(padded):
                    weights.set(self._stage(job, strip, first, end).weights)
        return Segment(blocks, weights + 0, self.width, block_cols, end - first)

    def _stage(self, job: Job, strip: Run, first: Value, end: Value) -> Segment:
        k, blocks = job.k, self.blocks
        block_cols = job.scratch.staged_cols.to(i32)
        kept = k.variable(0)
        with k.loop(end, start=first, name="stage") as block:
            gate = job.gate[block] if blocks.gated else k.constant(1, blocks.real)
            with k.when(~gate.equals(0)):
                to = Matrix(job.scratch.staged + kept * (blocks.cols * self.width), self.width)
                self._copy_block(job, job.values + block * blocks.size, gate, to)
                if self._padding_is_summed:
                    clear_padding(job, to, strip, job.block_cols[block])
                block_cols[kept] = job.block_cols[block]
                kept += 1
        return Segment(blocks, job.scratch.staged, self.width, block_cols, kept.get())

    def _copy_block(self, job: Job, block: Pointer, gate: Value, to: Matrix) -> None:
        k, blocks = job.k, self.blocks
        source = Matrix(block, blocks.rows)
        if blocks.row_major:
            stored, rows = Matrix(block, blocks.cols), k.index(blocks.rows)
            panels.transpose(k, stored, rows, blocks.cols, to, self.width, zeros=False)
            if not blocks.gated:
                return
            source = to
        with k.loop(blocks.cols, name="stage.col") as col:
            to.at(col).store(source.at(col).load_first(blocks.rows, self.width) * gate)


def clear_padding(job: Job, block: Matrix, strip: Run, block_col: Value) -> None:
    """Zero whatever part of an input-major block lies past the matrix's edge."""
    k, blocks = job.k, job.blocks
    inside = job.plan.ins - block_col * blocks.cols
    is_ragged = (inside < blocks.cols) | (strip.count < blocks.rows)
    with k.when(is_ragged, likely=False), k.loop(blocks.cols, name="padding") as col:
        kept = strip.count.where(col < inside, 0)
        panels.clear(k, block.at(col, kept), blocks.rows - kept)
