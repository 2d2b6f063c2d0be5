"""The dense product: a block of w is packed into L2, and x streams past it a tile at a time.

x is the larger operand. Where its rows are contiguous fp32, it is read in place and only once for
each block of columns. Packing it too, as a BLAS does, would take as long as a small product's
arithmetic. The next rows of x are prefetched throughout, so that memory and FMAs overlap.
"""

from collections.abc import Callable
from dataclasses import dataclass

from blockwright.cpu import panels
from blockwright.cpu.dense_job import DenseAreas, DenseJob, Form
from blockwright.cpu.job import Matrix, Run
from blockwright.cpu.microkernel import TileSums
from blockwright.cpu.panels import Panel
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Cursor, Pointer
from blockwright.jit.values import Index, Value
from blockwright.layout.geometry import ceil_div, round_up
from blockwright.tuning.dense import BAND_TILES, DenseBlocking, DenseTile

_LINE = 16  # steps of the depth between prefetches: one cache line of fp32

InputAt = Callable[[Value, int, int], Value]
"""Loads x for (a depth, a constant step past it, a row of the tile)."""


@dataclass(frozen=True)
class Gemm:
    form: Form
    tile: DenseTile

    @property
    def name(self) -> str:
        return f"gemm_{self.form.name}_tile{self.tile.height}x{self.tile.width}"

    @property
    def _band(self) -> int:
        """The rows that are copied, and finished, together."""
        return BAND_TILES * self.tile.height

    @property
    def _copies_rows(self) -> bool:
        return self.tile.copies or self.form.x_type is not self.form.real

    def scratch(self, cuts: DenseBlocking) -> DenseAreas[int]:
        width, depth = self.tile.width, cuts.depth_step
        packed = Panel.size(width, ceil_div(cuts.task_cols, width), depth)
        copied = self._band * depth if self.form.x_transposed else 0
        if self._copies_rows and not self.form.x_transposed:
            copied = self.tile.height * round_up(depth, _LINE)
        sums = round_up(cuts.task_rows, self._band) * round_up(cuts.task_cols, width)
        return DenseAreas(packed, copied, sums + 2 * CACHE_LINE)

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        job, tile = DenseJob(k, self.form), self.tile
        pitch = (job.cols.count + (tile.width - 1)) // tile.width * tile.width
        zeros = k.array(self.form.real, tile.width)
        zeros.store(k.constant(0, self.form.real, tile.width))
        with job.depths() as (depth, opens, closes):
            packed = Panel(k, job.scratch.packed, tile.width, depth.count)
            fill = packed.fill if self.form.w_transposed else packed.fill_from_columns
            fill(job.w_from(depth.first), job.cols.count, depth.count)
            with k.loop(job.rows.count, step=self._band, name="band") as first:
                band = Run(first, first, (job.rows.count - first).at_most(self._band))
                sums = Matrix(job.scratch.sums, pitch).from_(first.where(~(opens & closes), 0))
                self._emit_band(job, band, depth, packed, sums, zeros, opens)
                with k.when(closes):
                    job.finish(sums, band.first, band.count)

    def _emit_band(
        self,
        job: DenseJob,
        band: Run,
        depth: Run,
        packed: Panel,
        sums: Matrix,
        zeros: Pointer,
        opens: Value,
    ) -> None:
        k, tile = job.k, self.tile
        if self.form.x_transposed:
            self._copy_band(job, band, depth)
        with k.loop(band.count, step=tile.height, name="tile") as row:
            find = self._from_band if self.form.x_transposed else self._from_rows
            input_at, ahead = find(job, band, row, depth)
            with k.loop(job.cols.count, step=tile.width, name="chunk") as col:
                sink, weights = sums.from_(row, col), packed.tile(col // tile.width)
                source = Matrix(zeros, 0).where(opens, sink)
                following = sums.from_(row + tile.height, col)
                for i in range(tile.height):
                    following.at(i).prefetch(write=True)
                left = job.cols.count - col
                for narrower, vectors in zip((0, *tile.widths), tile.widths, strict=False):
                    fits = left > narrower * tile.lanes
                    if vectors < tile.vectors:
                        fits = fits & (left <= vectors * tile.lanes)
                    with k.when(fits, likely=vectors == tile.vectors):
                        ways = tile.ways(vectors)
                        totals = TileSums(k, source, tile.height, vectors, tile.lanes, ways)
                        self._multiply(k, totals, weights, input_at, depth.count, ahead)
                        totals.store(sink)
                ahead.stop()

    def _multiply(
        self,
        k: Builder,
        totals: TileSums,
        weights: Matrix,
        input_at: InputAt,
        depth: Value,
        ahead: "_NextInputs",
    ) -> None:
        def step(first: Value, count: int) -> None:
            for turn in range(count):
                at = weights.from_(first).at(turn)
                totals.add(turn, at, lambda row, turn=turn: input_at(first, turn, row))  # type: ignore[misc]

        whole, unroll = depth // _LINE * _LINE, self.tile.unroll
        with k.loop(whole, step=_LINE, name="line") as line:
            ahead.fetch()
            with k.loop(line + _LINE, start=line, step=unroll, name="inner") as first:
                step(first, unroll)
        with k.loop(depth, start=whole, name="inner.tail") as first:
            step(first, 1)

    def _copy_band(self, job: DenseJob, band: Run, depth: Run) -> None:
        k, source = job.k, job.x_from(band.first, depth.first)
        to = Matrix(job.scratch.copied, self._band)
        with k.when(band.count.equals(self._band), likely=True):
            panels.copy(k, source, depth.count, self._band, to, self._band)
        with k.when(band.count < self._band), k.loop(self._band, step=_LINE) as row:
            count = (band.count - row).at_least(0)
            panels.copy(k, source.from_(0, row), depth.count, count, to.from_(0, row), _LINE)

    def _from_band(
        self, job: DenseJob, band: Run, row: Value, depth: Run
    ) -> tuple[InputAt, "_NextInputs"]:
        inputs = Matrix(job.scratch.copied + row, self._band)
        # Each tile fetches its share of the next band's stored rows.
        share = row // self.tile.height * (depth.count // _LINE)
        following = job.x_from(band.first + self._band, depth.first + share)
        per_line = CACHE_LINE // self.form.x_type.size
        lines = Matrix(following.start, per_line)
        ahead = _NextInputs(lines, ceil_div(self._band, per_line), following.stride)
        return lambda first, turn, r: inputs.from_(first).at(turn)[r], ahead

    def _from_rows(
        self, job: DenseJob, band: Run, row: Value, depth: Run
    ) -> tuple[InputAt, "_NextInputs"]:
        k, height = job.k, self.tile.height
        source = job.x_from(band.first, depth.first)
        lines = panels.row_pointers(source, row, band.count, height)
        if self._copies_rows:
            pitch = (depth.count + (_LINE - 1)) // _LINE * _LINE
            copies = Matrix(job.scratch.copied, pitch)
            with k.loop(height, name="copy") as r, k.loop(depth.count, step=_LINE) as first:
                line = source.at((row + r).at_most(band.count - 1), first)
                copies.at(r, first).store(line.load_first(depth.count - first, _LINE))
            lines = [copies.at(r) for r in range(height)]
        ahead = _NextInputs(source.from_(row + height), height, _LINE)
        return lambda first, turn, r: (lines[r] + first)[turn], ahead


class _NextInputs:
    """Each `fetch` asks for the start of `count` rows of `lines`, and moves on by `step`."""

    def __init__(self, lines: Matrix, count: int, step: Index) -> None:
        self._at, self._stride, self._count = Cursor(lines.start), lines.stride, count
        self._step = lines.start.k.variable(step)

    def fetch(self) -> None:
        for line in range(self._count):
            Matrix(self._at, self._stride).at(line).prefetch()
        self._at.advance(self._step)

    def stop(self) -> None:
        """Later fetches ask for the same lines again."""
        self._step.set(0)
