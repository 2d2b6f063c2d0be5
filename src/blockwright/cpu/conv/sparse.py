"""A sparse convolution and its gradients, on planes of pixels. See `layout/window.py`.

Nothing is unfolded: a tap is an offset into a plane. A *column* is one input channel of one block,
and its weights are [tap][output]. Planes have whole blocks of channels, and margins that cover
every shift and a tile more.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple

from blockwright.cpu.common import panels
from blockwright.cpu.common.microkernel import TileSums
from blockwright.cpu.conv.tiles import PlanesTile
from blockwright.cpu.sparse.arguments import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, i32, i64
from blockwright.jit.team import Field, read_record
from blockwright.jit.values import Value, concatenate

_RUN_BYTES = 16 << 10  # of a strip's output gradient, which stays in L1
_NARROW_RUN = 2048  # pixels between sums across the lanes
_NARROW_TILE = 3  # outputs, by as many columns


class PlanesCall(NamedTuple, Generic[Field]):
    pixels: Field
    task_pixels: Field
    parts: Field
    """The tasks that share a run of pixels, or in the weight gradient a strip."""
    strips: Field
    ins: Field
    outs: Field
    starts: Field
    """int64: each strip's first column."""
    ends: Field
    """int64: the column after each strip's last that is not padding."""
    channels: Field
    """int32: each column's input."""
    links: Field
    """int64 pairs: a tap, and its offset in the planes that are read through it."""
    link_count: Field
    inputs: Field
    inputs_stride: Field
    values: Field
    outputs: Field
    outputs_stride: Field


@dataclass(frozen=True)
class _Kernel:
    real: Scalar
    rows: int
    taps: int
    tile: PlanesTile

    @property
    def name(self) -> str:
        shape = f"{self.rows}x{self.taps}_tile{self.tile.channels}x{self.tile.width}"
        return f"planes_{type(self).__name__.lower()}_{self.real}_{shape}"


class _Job:
    def __init__(self, k: Builder, code: _Kernel) -> None:
        arguments, self.task, _ = (k.parameter(name) for name in ("arguments", "task", "member"))
        self.call: PlanesCall[Value] = read_record(PlanesCall, Pointer(arguments, i64))
        call, self.k, self._code = self.call, k, code
        self.inputs = Matrix(Pointer(call.inputs, code.real), call.inputs_stride)
        self.outputs = Matrix(Pointer(call.outputs, code.real), call.outputs_stride)
        self.channels = Pointer(call.channels, i32)

    def pixels(self) -> tuple[Value, Value]:
        first = self.task // self.call.parts * self.call.task_pixels
        return first, (first + self.call.task_pixels).at_most(self.call.pixels)

    def share(self, first: Value, end: Value, unit: int = 1) -> tuple[Value, Value]:
        """This task's part of a range, in whole units."""
        part, units = self.task % self.call.parts, (end - first + (unit - 1)) // unit
        start, stop = (first + units * (part + i) // self.call.parts * unit for i in (0, 1))
        return start, stop.at_most(end)

    def columns(self, strip: Value) -> tuple[Value, Value]:
        return Pointer(self.call.starts, i64)[strip], Pointer(self.call.ends, i64)[strip]

    def outs_of(self, strip: Value) -> Value:
        return (self.call.outs - strip * self._code.rows).at_most(self._code.rows)

    def link(self, index: Value) -> tuple[Value, Value]:
        at = Pointer(self.call.links, i64) + index * 2
        return at[0], at[1]

    def weights(self, column: Value, tap: Value) -> Matrix:
        """With a row for each column from this one on."""
        rows, taps = self._code.rows, self._code.taps
        start = Pointer(self.call.values, self._code.real) + (column * taps + tap) * rows
        return Matrix(start, rows * taps)

    def in_groups(
        self, first: Value, end: Value, size: int, take: Callable[[Value, int], None]
    ) -> None:
        """Call `take(first column, count)` with groups of `size`, and then with smaller ones."""
        whole = end - (end - first) % size
        with self.k.loop(whole, start=first, step=size, name="columns") as column:
            take(column, size)
        column = self.k.variable(whole)
        for bit in reversed(range((size - 1).bit_length())):
            with self.k.when(end - column >= 1 << bit):
                take(column.get(), 1 << bit)
                column += 1 << bit


@dataclass(frozen=True)
class Forward(_Kernel):
    """Vectors run along the pixels, and weights are broadcast. The outputs are never read."""

    def emit(self, k: Builder) -> None:
        job, tile = _Job(k, self), self.tile
        (first, end), (first_strip, end_strip) = (
            job.pixels(),
            job.share(k.index(0), job.call.strips),
        )
        whole = self.rows // tile.channels * tile.channels
        with (
            k.loop(end, start=first, step=tile.width, name="tile") as pixel,
            k.loop(end_strip, start=first_strip, name="strip") as strip,
        ):
            with k.loop(whole, step=tile.channels, name="outs") as out:
                self._emit_tile(job, pixel, strip, out, tile.channels)
            if whole < self.rows:
                self._emit_tile(job, pixel, strip, k.index(whole), self.rows - whole)

    def _emit_tile(self, job: _Job, pixel: Value, strip: Value, out: Value, count: int) -> None:
        k, (first, end) = job.k, job.columns(strip)
        sums = TileSums(k, self.real, count, self.tile.vectors, self.tile.lanes, 1)
        with k.loop(end, start=first, name="column") as column:
            plane = job.inputs.at(job.channels[column], pixel)
            with k.loop(job.call.link_count, name="inner") as index:
                tap, offset = job.link(index)
                sums.add(0, plane + offset, job.weights(column, tap).at(0, out).__getitem__)
        sums.store(job.outputs.from_(strip * self.rows + out, pixel))


@dataclass(frozen=True)
class InputGrad(_Kernel):
    """A tile sums a few columns over a strip's outputs and taps, and adds each to its channel."""

    def emit(self, k: Builder) -> None:
        job, tile = _Job(k, self), self.tile
        first, end = job.pixels()
        with k.loop(end, start=first, step=tile.width, name="tile") as pixel:
            with k.loop(job.call.ins, name="clear") as channel:
                job.inputs.at(channel, pixel).store(k.constant(0, self.real, tile.width))
            with k.loop(job.call.strips, name="strip") as strip:
                take = partial(self._emit_tile, job, pixel, strip)
                job.in_groups(*job.columns(strip), tile.channels, take)

    def _emit_tile(self, job: _Job, pixel: Value, strip: Value, column: Value, count: int) -> None:
        k, tile = job.k, self.tile
        sums = TileSums(k, self.real, count, tile.vectors, tile.lanes, 1)
        with k.loop(job.call.link_count, name="link") as index:
            tap, offset = job.link(index)
            planes, weights = (
                job.outputs.from_(strip * self.rows, pixel + offset),
                job.weights(column, tap),
            )
            with k.loop(job.outs_of(strip), name="inner") as out:
                sums.add(0, planes.at(out), lambda own: weights.from_(0, out).at(own).load())
        sums.add_to([job.inputs.at(job.channels[column + own], pixel) for own in range(count)])


@dataclass(frozen=True)
class WeightGrad(_Kernel):
    """Adds to the values. Vectors run along a block's outputs, and inputs are broadcast."""

    def emit(self, k: Builder) -> None:
        job, width = _Job(k, self), self.tile.width
        strip, run = job.task // job.call.parts, _RUN_BYTES // (width * self.real.size)
        first, end = job.share(*job.columns(strip), self.tile.channels)
        turned, outs = Matrix(k.array(self.real, run * width + 4), width), job.outs_of(strip)
        with (
            k.when(end > first),
            k.loop(outs, step=width, name="outs") as out,
            k.loop(job.call.pixels, step=run, name="run") as pixel,
        ):
            count, source = (
                (job.call.pixels - pixel).at_most(run),
                job.outputs.from_(strip * self.rows + out, pixel),
            )
            panels.transpose(k, source, outs - out, count, turned, width, zeros=False)

            def take(column: Value, size: int) -> None:
                planes = [job.inputs.at(job.channels[column + own], pixel) for own in range(size)]
                with k.loop(job.call.link_count, name="link") as index:
                    tap, offset = job.link(index)
                    totals = self._sums(k, turned, [own + offset for own in planes], count)
                    for own, total in enumerate(totals):
                        at = job.weights(column, tap).at(own, out)
                        at.store_first(outs - out, at.load_first(outs - out, width) + total)

            job.in_groups(first, end, self.tile.channels, take)

    def _sums(self, k: Builder, turned: Matrix, lines: list[Pointer], count: Value) -> list[Value]:
        """`count` is even, as the planes are followed by zeros."""
        k.require_registers((len(lines) + 1) * self.tile.vectors + 1)
        totals = [k.accumulator(self.real, self.tile.width) for _ in lines]
        with k.loop(count, step=2, name="inner") as pixel:
            for turn in range(2):
                vector = turned.from_(pixel).at(turn).load_here(self.tile.width)
                for total, line in zip(totals, lines, strict=True):
                    total += vector * (line + pixel)[turn]
        return [own.get() for own in totals]


@dataclass(frozen=True)
class NarrowWeightGrad(_Kernel):
    """For blocks with few outputs: vectors run along the pixels, and are summed across at last."""

    def emit(self, k: Builder) -> None:
        job = _Job(k, self)
        strip = job.task // job.call.parts
        first, end = job.share(*job.columns(strip), _NARROW_TILE)
        outs = job.outs_of(strip)
        with (
            k.loop(job.call.pixels, step=_NARROW_RUN, name="run") as pixel,
            k.loop(outs, step=_NARROW_TILE, name="outs") as out,
        ):
            planes, count = job.outputs.from_(strip * self.rows), min(self.rows, _NARROW_TILE)
            grads = panels.row_pointers(planes, out, outs, count)
            take = partial(self._emit_tile, job, pixel, grads, out, outs - out)
            job.in_groups(first, end, _NARROW_TILE, take)

    def _emit_tile(
        self,
        job: _Job,
        start: Value,
        grads: list[Pointer],
        out: Value,
        outs: Value,
        column: Value,
        size: int,
    ) -> None:
        k, lanes = job.k, self.tile.lanes
        with k.loop(job.call.link_count, name="link") as index:
            tap, offset = job.link(index)
            lines = [job.inputs.at(job.channels[column + own], offset) for own in range(size)]
            totals = [[k.accumulator(self.real, lanes) for _ in grads] for _ in lines]
            end = (start + _NARROW_RUN).at_most(job.call.pixels)
            with k.loop(end, start=start, step=lanes, name="inner") as pixel:
                vectors = [(own + pixel).load_here(lanes) for own in grads]
                for line, row in zip(lines, totals, strict=True):
                    given = (line + pixel).load_here(lanes)
                    for total, vector in zip(row, vectors, strict=True):
                        total += given * vector
            for own, row in enumerate(totals):
                at = job.weights(column, tap).at(own, out)
                sums = concatenate([total.fold(1) for total in row])
                at.store_first(outs, at.load_first(outs, sums.lanes) + sums)
