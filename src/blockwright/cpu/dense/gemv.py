"""The dense product where w is a single column. It reads x once, in order, a vector at a time."""

from dataclasses import dataclass

from blockwright.cpu.common import panels
from blockwright.cpu.dense.arguments import DenseAreas, DenseJob, GemmSpec
from blockwright.cpu.dense.tiles import DenseBlocking, GemvTile
from blockwright.cpu.sparse.arguments import Matrix, Run
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.values import Index, Value


@dataclass(frozen=True)
class Gemv:
    form: GemmSpec
    tile: GemvTile

    @property
    def name(self) -> str:
        return f"gemv_{self.form.name}"

    def scratch(self, cuts: DenseBlocking) -> DenseAreas[int]:
        spare = 2 * self.tile.width + self.tile.streams
        return DenseAreas(cuts.depth_step + spare, 0, cuts.task_rows + spare)

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        job = DenseJob(k, self.form)
        panels.clear(k, job.scratch.sums, job.rows.count + self.tile.streams, self.tile.width)
        with job.depths() as (depth, _, _):
            self._pack(job, depth)
            if self.form.x_transposed:
                self._add_scaled_rows(job, depth)
            else:
                self._add_dot_products(job, depth)
        job.finish(Matrix(job.scratch.sums, 1), 0, job.rows.count, flat=True)

    def _pack(self, job: DenseJob, depth: Run) -> None:
        k, w, packed, width = job.k, job.w_from(depth.first), job.scratch.packed, self.tile.width
        if self.form.w_transposed:
            with k.loop(depth.count, step=width, name="pack") as i:
                (packed + i).store((w.start + i).load_first(depth.count - i, width))
        else:
            with k.loop(depth.count, name="pack") as i:
                packed[i] = w.at(i).load()

    def _fetch(self, at: Pointer) -> None:
        for line in range(0, self.tile.width, CACHE_LINE // at.element.size):
            (at + line).prefetch()

    def _add_dot_products(self, job: DenseJob, depth: Run) -> None:
        k, width, streams = job.k, self.tile.width, self.tile.streams
        x, whole = job.x_from(0, depth.first), depth.count // width * width
        k.require_registers((streams + 1) * self.tile.vectors + 1)
        with k.loop(job.rows.count, step=streams, name="rows") as first:
            lines = panels.row_pointers(x, first, job.rows.count, streams)
            totals = [k.accumulator(self.form.real, width) for _ in lines]
            with k.loop(whole, step=width, name="inner") as i:
                w = (job.scratch.packed + i).load(width)
                for total, line in zip(totals, lines, strict=True):
                    self._fetch(line + (i + x.stride * streams))
                    total += (line + i).load(width) * w
            with k.when(whole < depth.count):
                left = depth.count - whole
                w = (job.scratch.packed + whole).load_first(left, width)
                for total, line in zip(totals, lines, strict=True):
                    total += (line + whole).load_first(left, width) * w
            for row, total in enumerate(totals):
                sums = job.scratch.sums + first
                sums[row] = sums[row] + total.fold(1)

    def _add_scaled_rows(self, job: DenseJob, depth: Run) -> None:
        k, width, streams = job.k, self.tile.width, self.tile.streams
        x, rows = job.x_from(0, depth.first), job.rows.count
        whole, grouped = rows // width * width, depth.count // streams * streams
        k.require_registers(streams + 2 * self.tile.vectors)
        for start, stop, count in ((0, grouped, streams), (grouped, depth.count, 1)):
            with k.loop(stop, start=start, step=count, name="lines") as first:
                lines = [(x.at(first + i), job.scratch.packed[first + i]) for i in range(count)]

                def add(
                    at: Value, present: Index, lines: list[tuple[Pointer, Value]] = lines
                ) -> None:
                    total = (job.scratch.sums + at).load(width)
                    for line, w in lines:
                        self._fetch(line + (at + x.stride * streams))
                        total = total + (line + at).load_first(present, width) * w
                    (job.scratch.sums + at).store(total)

                with k.loop(whole, step=width, name="inner") as at:
                    add(at, width)
                with k.when(whole < rows):
                    add(whole, rows - whole)
