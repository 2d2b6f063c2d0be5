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
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.microkernel import TileSums
from blockwright.cpu.conv.tiles import PlanesTile
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, i32, i64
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
    starts: Ptr[Field]
    """int64: each strip's first column."""
    ends: Ptr[Field]
    """int64: the column after each strip's last that is not padding."""
    channels: Ptr[Field]
    """int32: each column's input."""
    links: Ptr[Field]
    """int64 pairs: a tap, and its offset in the planes that are read through it."""
    link_count: Field
    inputs: Ptr[Field]
    inputs_stride: Field
    values: Ptr[Field]
    outputs: Ptr[Field]
    outputs_stride: Field


@dataclass(frozen=True)
class _PlanesKernel:
    real: Scalar
    rows: int
    taps: int
    tile: PlanesTile

    @property
    def name(self) -> str:
        shape = f"{self.rows}x{self.taps}_tile{self.tile.channels}x{self.tile.width}"
        conv_pass = type(self).__name__.replace("Conv", "").lower()
        return f"planes_{conv_pass}_{self.real}_{shape}"


class _PlanesContext:
    def __init__(self, k: Builder, kernel: _PlanesKernel) -> None:
        arguments, self.task, _ = add_task_parameters(k)
        self.call: PlanesCall[Value] = read_record(PlanesCall, arguments)
        call, self.k, self._kernel = self.call, k, kernel
        self.inputs = Matrix(Pointer(call.inputs, kernel.real), call.inputs_stride)
        self.outputs = Matrix(Pointer(call.outputs, kernel.real), call.outputs_stride)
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
        return (self.call.outs - strip * self._kernel.rows).at_most(self._kernel.rows)

    def link(self, index: Value) -> tuple[Value, Value]:
        at = Pointer(self.call.links, i64) + index * 2
        return at[0], at[1]

    def weights(self, column: Value, tap: Value) -> Matrix:
        """With a row for each column from this one on."""
        rows, taps = self._kernel.rows, self._kernel.taps
        start = Pointer(self.call.values, self._kernel.real) + (column * taps + tap) * rows
        return Matrix(start, rows * taps)

    def in_groups(
        self, first: Value, end: Value, size: int, emit_group: Callable[[Value, int], None]
    ) -> None:
        """Call `emit_group(first column, count)` with groups of `size`, then smaller ones."""
        whole = end - (end - first) % size
        with self.k.loop(whole, start=first, step=size, name="columns") as column:
            emit_group(column, size)
        column = self.k.variable(whole)
        for bit in reversed(range((size - 1).bit_length())):
            with self.k.when(end - column >= 1 << bit):
                emit_group(column.get(), 1 << bit)
                column += 1 << bit


@dataclass(frozen=True)
class ConvForward(_PlanesKernel):
    """Vectors run along the pixels, and weights are broadcast. The outputs are never read."""

    def emit(self, k: Builder) -> None:
        ctx, tile = _PlanesContext(k, self), self.tile
        first, end = ctx.pixels()
        first_strip, end_strip = ctx.share(k.index(0), ctx.call.strips)
        whole = self.rows // tile.channels * tile.channels
        with (
            k.loop(end, start=first, step=tile.width, name="tile") as pixel,
            k.loop(end_strip, start=first_strip, name="strip") as strip,
        ):
            with k.loop(whole, step=tile.channels, name="outs") as out:
                self._emit_tile(ctx, pixel, strip, out, tile.channels)
            if whole < self.rows:
                self._emit_tile(ctx, pixel, strip, k.index(whole), self.rows - whole)

    def _emit_tile(
        self, ctx: _PlanesContext, pixel: Value, strip: Value, out: Value, count: int
    ) -> None:
        k, (first, end) = ctx.k, ctx.columns(strip)
        sums = TileSums(k, self.real, count, self.tile.vectors, self.tile.lanes, 1)
        with k.loop(end, start=first, name="column") as column:
            plane = ctx.inputs.at(ctx.channels[column], pixel)
            with k.loop(ctx.call.link_count, name="inner") as index:
                tap, offset = ctx.link(index)
                sums.add(0, plane + offset, ctx.weights(column, tap).at(0, out).__getitem__)
        sums.store(ctx.outputs.from_(strip * self.rows + out, pixel))


@dataclass(frozen=True)
class ConvInputGrad(_PlanesKernel):
    """A tile sums a few columns over a strip's outputs and taps, and adds each to its channel."""

    def emit(self, k: Builder) -> None:
        ctx, tile = _PlanesContext(k, self), self.tile
        first, end = ctx.pixels()
        with k.loop(end, start=first, step=tile.width, name="tile") as pixel:
            with k.loop(ctx.call.ins, name="clear") as channel:
                ctx.inputs.at(channel, pixel).store(k.constant(0, self.real, tile.width))
            with k.loop(ctx.call.strips, name="strip") as strip:
                emit_group = partial(self._emit_tile, ctx, pixel, strip)
                ctx.in_groups(*ctx.columns(strip), tile.channels, emit_group)

    def _emit_tile(
        self, ctx: _PlanesContext, pixel: Value, strip: Value, column: Value, count: int
    ) -> None:
        k, tile = ctx.k, self.tile
        sums = TileSums(k, self.real, count, tile.vectors, tile.lanes, 1)
        with k.loop(ctx.call.link_count, name="link") as index:
            tap, offset = ctx.link(index)
            planes = ctx.outputs.from_(strip * self.rows, pixel + offset)
            weights = ctx.weights(column, tap)
            with k.loop(ctx.outs_of(strip), name="inner") as out:
                sums.add(0, planes.at(out), lambda i: weights.from_(0, out).at(i).load())
        sums.add_to([ctx.inputs.at(ctx.channels[column + i], pixel) for i in range(count)])


@dataclass(frozen=True)
class ConvWeightGrad(_PlanesKernel):
    """Adds to the values. Vectors run along a block's outputs, and inputs are broadcast."""

    def emit(self, k: Builder) -> None:
        ctx, width = _PlanesContext(k, self), self.tile.width
        strip, run = ctx.task // ctx.call.parts, _RUN_BYTES // (width * self.real.size)
        first, end = ctx.share(*ctx.columns(strip), self.tile.channels)
        transposed, outs = Matrix(k.array(self.real, run * width + 4), width), ctx.outs_of(strip)
        with (
            k.when(end > first),
            k.loop(outs, step=width, name="outs") as out,
            k.loop(ctx.call.pixels, step=run, name="run") as pixel,
        ):
            count = (ctx.call.pixels - pixel).at_most(run)
            source = ctx.outputs.from_(strip * self.rows + out, pixel)
            panels.transpose(k, source, outs - out, count, transposed, width, zeros=False)

            def emit_group(column: Value, size: int) -> None:
                planes = [ctx.inputs.at(ctx.channels[column + i], pixel) for i in range(size)]
                with k.loop(ctx.call.link_count, name="link") as index:
                    tap, offset = ctx.link(index)
                    lines = [plane + offset for plane in planes]
                    totals = self._sum_over_pixels(k, transposed, lines, count)
                    for i, total in enumerate(totals):
                        at = ctx.weights(column, tap).at(i, out)
                        at.store_first(outs - out, at.load_first(outs - out, width) + total)

            ctx.in_groups(first, end, self.tile.channels, emit_group)

    def _sum_over_pixels(
        self, k: Builder, transposed: Matrix, lines: list[Pointer], count: Value
    ) -> list[Value]:
        """`count` is even, as the planes are followed by zeros."""
        k.require_registers((len(lines) + 1) * self.tile.vectors + 1)
        totals = [k.accumulator(self.real, self.tile.width) for _ in lines]
        with k.loop(count, step=2, name="inner") as pixel:
            for turn in range(2):
                vector = transposed.from_(pixel).at(turn).load_here(self.tile.width)
                for total, line in zip(totals, lines, strict=True):
                    total += vector * (line + pixel)[turn]
        return [total.get() for total in totals]


@dataclass(frozen=True)
class NarrowConvWeightGrad(_PlanesKernel):
    """For blocks with few outputs: vectors run along the pixels, and are summed across at last."""

    def emit(self, k: Builder) -> None:
        ctx = _PlanesContext(k, self)
        strip = ctx.task // ctx.call.parts
        first, end = ctx.share(*ctx.columns(strip), _NARROW_TILE)
        outs = ctx.outs_of(strip)
        with (
            k.loop(ctx.call.pixels, step=_NARROW_RUN, name="run") as pixel,
            k.loop(outs, step=_NARROW_TILE, name="outs") as out,
        ):
            planes, count = ctx.outputs.from_(strip * self.rows), min(self.rows, _NARROW_TILE)
            grads = panels.row_pointers(planes, out, outs, count)
            emit_group = partial(self._emit_tile, ctx, pixel, grads, out, outs - out)
            ctx.in_groups(first, end, _NARROW_TILE, emit_group)

    def _emit_tile(
        self,
        ctx: _PlanesContext,
        start: Value,
        grads: list[Pointer],
        out: Value,
        outs: Value,
        column: Value,
        size: int,
    ) -> None:
        k, lanes = ctx.k, self.tile.lanes
        with k.loop(ctx.call.link_count, name="link") as index:
            tap, offset = ctx.link(index)
            lines = [ctx.inputs.at(ctx.channels[column + i], offset) for i in range(size)]
            totals = [[k.accumulator(self.real, lanes) for _ in grads] for _ in lines]
            end = (start + _NARROW_RUN).at_most(ctx.call.pixels)
            with k.loop(end, start=start, step=lanes, name="inner") as pixel:
                vectors = [(grad + pixel).load_here(lanes) for grad in grads]
                for line, row in zip(lines, totals, strict=True):
                    inputs = (line + pixel).load_here(lanes)
                    for total, vector in zip(row, vectors, strict=True):
                        total += inputs * vector
            for i, row in enumerate(totals):
                at = ctx.weights(column, tap).at(i, out)
                sums = concatenate([total.fold(1) for total in row])
                at.store_first(outs, at.load_first(outs, sums.lanes) + sums)
