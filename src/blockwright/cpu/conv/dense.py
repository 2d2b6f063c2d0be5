"""A dense convolution of padded [image, row, column, channel] inputs, which it reads in place.

The weight is [strip, window row, window column, channel, STRIP]. A task is one strip by a run of
output pixels, and a tile is a few consecutive pixels, each with its own address in the input.
"""

from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple

from blockwright.cpu.common.activations import ACTIVATIONS
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.microkernel import TileSums
from blockwright.cpu.common.prefetch import fetch_stream
from blockwright.cpu.common.tiles import DenseTile
from blockwright.cpu.conv.windows import WindowGeometry, find_corners, window_runs
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Cursor, Pointer
from blockwright.jit.scalars import Scalar, f32, q8
from blockwright.jit.values import Index, Value
from blockwright.weights.blocks import STRIP


class ConvCall(NamedTuple, Generic[Field]):
    """A `WindowGeometry` follows it."""

    pixels: Field
    task_pixels: Field
    outs: Field
    inputs: Ptr[Field]
    weight: Ptr[Field]
    scales: Ptr[Field]
    bias: Ptr[Field]
    residual: Ptr[Field]
    outputs: Ptr[Field]


@dataclass(frozen=True)
class Convolve:
    stored: Scalar
    activation: str | None
    tile: DenseTile

    @property
    def name(self) -> str:
        tile = self.tile
        return f"conv_{self.stored}_{self.activation or 'plain'}_tile{tile.height}x{tile.width}"

    def emit(self, k: Builder) -> None:
        arguments, task, _ = add_task_parameters(k)
        call: ConvCall[Value] = read_record(ConvCall, arguments)
        windows = read_record(WindowGeometry[Value], arguments + len(ConvCall._fields))
        tile, strips = self.tile, (call.outs + (STRIP - 1)) // STRIP
        strip, first = task % strips, task // strips * call.task_pixels
        end = (first + call.task_pixels).at_most(call.pixels)
        size = windows.tap_rows * windows.tap_cols * windows.contiguous * STRIP
        weight, outs = Pointer(call.weight, self.stored) + strip * size, call.outs - strip * STRIP
        sums = Matrix(k.array(f32, tile.height * STRIP), STRIP)
        sums.start.store(k.constant(0, f32, tile.height * STRIP))
        with k.loop(end, start=first, step=tile.height, name="tile") as pixel:
            count = (end - pixel).at_most(tile.height)
            corners = find_corners(windows, pixel, count, tile.height)
            with k.loop(outs.at_most(STRIP), step=tile.width, name="chunk") as col:
                self._multiply(Pointer(call.inputs, f32), windows, corners, weight + col).store(
                    sums.from_(0, col)
                )
            with k.loop(count, name="finish") as row:
                total = sums.at(row).load(STRIP)
                if self.stored is q8:
                    total *= (Pointer(call.scales, f32) + strip * STRIP).load_first(outs, STRIP)
                store_pixel(call, self.activation, total, pixel + row, strip * STRIP)

    def _multiply(
        self, inputs: Pointer, windows: WindowGeometry[Value], corners: Pointer, weight: Pointer
    ) -> TileSums:
        k, tile, weights = inputs.k, self.tile, Cursor(weight)
        totals = TileSums(k, f32, tile.height, tile.vectors, tile.lanes, 1)
        with window_runs(windows, inputs) as (tap, _):
            lines = [tap + corners[row] for row in range(tile.height)]

            def input_of(first: Index, turn: int, row: int) -> Value:
                return (lines[row] + first)[turn]

            def step(first: Index, count: int) -> None:
                fetch_stream(weights, count * STRIP)
                for turn in range(count):
                    totals.add(turn, weights + turn * STRIP, partial(input_of, first, turn))
                weights.advance(count * STRIP)

            whole = windows.contiguous // tile.unroll * tile.unroll
            with k.loop(whole, step=tile.unroll, name="inner") as first:
                step(first, tile.unroll)
            with k.loop(windows.contiguous, start=whole, name="inner.tail") as first:
                step(first, 1)
        return totals


def store_pixel(
    call: ConvCall[Value], activation: str | None, sums: Value, pixel: Value, first: Value
) -> None:
    """Finish the sums of one strip's outputs, from `first` on."""
    k, place, count = sums.k, pixel * call.outs + first, call.outs - first
    total = k.variable(sums)
    for address, offset in ((call.bias, first), (call.residual, place)):
        with k.when(~address.equals(0)):
            total += (Pointer(address, f32) + offset).load_first(count, STRIP)
    (Pointer(call.outputs, f32) + place).store_first(count, ACTIVATIONS[activation](total.get()))
