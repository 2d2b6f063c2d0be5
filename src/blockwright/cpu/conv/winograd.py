"""A dense 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3), in a quarter of the products.

A *patch* is 4x4 output pixels, and the 6x6 inputs that they read. Those are transformed into 36
*points*, each point is multiplied by its own matrix, and the 36 sums are transformed back. A task
is a run of patches by a run of strips. The inputs are padded, and have whole vectors of channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.dtypes import aligned_empty
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.microkernel import TileSums
from blockwright.cpu.common.prefetch import Prefetcher
from blockwright.cpu.common.tiles import DenseTile
from blockwright.cpu.conv.dense import ConvCall, store_pixel
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.scalars import f32, i8
from blockwright.jit.values import Value
from blockwright.weights.blocks import STRIP

PATCH, _READ = 4, 6
POINTS = _READ * _READ
CHANNEL_MULTIPLE = 16
# The polynomials are taken at 0, at infinity, and at plus and minus these. The usual 1 and 2 give
# twice the error.
_NEAR, _FAR = 0.625, 1.5
_GAP = 16  # elements after a patch's channels, and after a point's patches: a shift in cache sets


def transform_weight(strips: np.ndarray) -> np.ndarray:
    """From [strip, 3 x 3 x channel, STRIP] to [strip, 6, 6, channel, STRIP]."""
    finite = np.array([0, _NEAR, -_NEAR, _FAR, -_FAR])
    divisors = (finite[:, None] - finite + np.eye(len(finite))).prod(1)
    matrix = np.vstack([finite[:, None] ** np.arange(3) / divisors[:, None], [0, 0, 1]])
    both = np.kron(matrix, matrix)
    result = aligned_empty((len(strips), POINTS, strips[0].size // 9), np.dtype(np.float32))
    with np.errstate(all="ignore"):
        for strip, transformed in zip(strips, result, strict=True):
            transformed[...] = both @ strip.reshape(9, -1)
    return result


def _transform_inputs(d: Sequence[Value]) -> list[Value]:
    near, far = _NEAR**2, _FAR**2
    first, last = (d[i] * (near * far) + (d[i + 4] - d[i + 2] * (near + far)) for i in (0, 1))
    middle = []
    for place, other in ((_NEAR, far), (_FAR, near)):
        even, odd = d[4] - d[2] * other, d[3] - d[1] * other
        middle += [even + odd * place, even + odd * -place]
    return [first, *middle, last]


def _transform_sums(m: Sequence[Value]) -> list[Value]:
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + even[0] + even[1],
        odd[0] * _NEAR + odd[1] * _FAR,
        even[0] * _NEAR**2 + even[1] * _FAR**2,
        odd[0] * _NEAR**3 + (odd[1] * _FAR**3 + m[5]),
    ]


def _transform_square(
    k: Builder,
    transform: Callable[[Sequence[Value]], list[Value]],
    load: Callable[[Value, int], Value],
    store: Callable[[int, Value, Value], None],
    size: int,
) -> None:
    """Along each of six rows, and then down each of the `size` columns that gives."""
    lanes = k.target.lanes(f32)
    halfway = Matrix(k.array(f32, _READ * size * lanes), size * lanes)
    with k.loop(_READ, name="across") as row:
        for col, vector in enumerate(transform([load(row, col) for col in range(_READ)])):
            halfway.at(row, col * lanes).store(vector)
    with k.loop(size, name="down") as across:
        column = [halfway.at(down, across * lanes).load(lanes) for down in range(_READ)]
        for down, vector in enumerate(transform(column)):
            store(down, across, vector)


class WinogradPlan(NamedTuple, Generic[Field]):
    """It follows a `ConvCall`, whose `pixels` and `task_pixels` count patches."""

    height: Field
    width: Field
    """Of the result."""
    channels: Field
    parts: Field
    """The tasks that share a run of patches."""
    scratch_stride: Field
    scratch: Ptr[Field]


def scratch_elements(task_patches: int, channels: int) -> int:
    return POINTS * (task_patches * (channels + _GAP + STRIP) + 2 * _GAP)


def count_patches(height: int, width: int) -> int:
    return ceil_div(height, PATCH) * ceil_div(width, PATCH)


@dataclass(frozen=True)
class WinogradConvolve:
    activation: str | None
    tile: DenseTile

    @property
    def name(self) -> str:
        return f"winograd_{self.activation or 'plain'}_tile{self.tile.height}x{self.tile.width}"

    def emit(self, k: Builder) -> None:
        task = _WinogradTask(k, self)
        padded = (task.patches.count + (self.tile.height - 1)) // self.tile.height
        with k.loop(padded * self.tile.height, name="patch") as patch:
            task.read_patch(patch)
        with k.loop(task.end_strip, start=task.first_strip, name="strip") as strip:
            with k.loop(POINTS, name="point") as point:
                task.multiply(strip, point, padded)
            with k.loop(task.patches.count, name="patch") as patch:
                task.write_patch(patch, strip)


class _WinogradTask:
    def __init__(self, k: Builder, kernel: WinogradConvolve) -> None:
        arguments, task, member = add_task_parameters(k)
        self.k, self.kernel = k, kernel
        self.call = call = read_record(ConvCall[Value], arguments)
        self.plan = plan = read_record(WinogradPlan[Value], arguments + len(ConvCall._fields))
        first, strips = task // plan.parts * call.task_pixels, (call.outs + (STRIP - 1)) // STRIP
        self.patches = Range(first, first, (call.pixels - first).at_most(call.task_pixels))
        self.first_strip, self.end_strip = (
            strips * (task % plan.parts + i) // plan.parts for i in (0, 1)
        )
        scratch = (Pointer(plan.scratch, i8) + member * plan.scratch_stride).to(f32)
        # Each has a row for each point.
        self.inputs = Matrix(scratch, call.task_pixels * (plan.channels + _GAP) + _GAP)
        self.sums = Matrix(self.inputs.at(POINTS), call.task_pixels * STRIP + _GAP)

    def _locate(self, patch: Value) -> tuple[Value, Value, Value]:
        """Its image, and its first row and column. The last patch stands in for any after it."""
        number = self.patches.first + patch.at_most(self.patches.count - 1)
        down, across = ((side + (PATCH - 1)) // PATCH for side in self.plan[:2])
        line = number // across
        return line // down, line % down * PATCH, number % across * PATCH

    def read_patch(self, patch: Value) -> None:
        """Pixels past the edge repeat the last. Only results that are not stored depend on them."""
        k, (height, width, channels, *_), lanes = self.k, self.plan, self.kernel.tile.lanes
        image, top, left = self._locate(patch)
        lines = Matrix(Pointer(self.call.inputs, f32), (width + 2) * channels)
        lines = lines.from_(image * (height + 2))
        offsets = [(left + col).at_most(width + 1) * channels for col in range(_READ)]
        with k.loop(channels, step=lanes, name="channel") as channel:
            to = self.inputs.from_(0, patch * (channels + _GAP) + channel)

            def load(row: Value, col: int) -> Value:
                return lines.at((top + row).at_most(height + 1), offsets[col] + channel).load(lanes)

            def store(row: int, col: Value, vector: Value) -> None:
                to.at(col + row * _READ).store(vector)

            _transform_square(k, _transform_inputs, load, store, _READ)

    def multiply(self, strip: Value, point: Value, tiles: Value) -> None:
        k, tile, channels = self.k, self.kernel.tile, self.plan.channels
        size = channels * STRIP
        weights = Matrix(Pointer(self.call.weight, f32) + (strip * POINTS + point) * size, STRIP)
        inputs = Matrix(self.inputs.at(point), channels + _GAP)
        lines = ceil_div(tile.unroll * tile.width * f32.size, CACHE_LINE)
        turns = tiles * (STRIP // tile.width) * (channels // tile.unroll)
        next_weights = Prefetcher(weights.start + size, size, turns * lines, level=2)
        with (
            k.loop(tiles * tile.height, step=tile.height, name="tile") as patch,
            k.loop(STRIP, step=tile.width, name="chunk") as col,
        ):
            rows = [inputs.at(patch + row) for row in range(tile.height)]
            totals = TileSums(k, f32, tile.height, tile.vectors, tile.lanes, 1)
            with k.loop(channels, step=tile.unroll, name="inner") as first:

                def input_of(turn: int, row: int) -> Value:
                    return (rows[row] + first)[turn]

                next_weights.fetch(lines)
                for turn in range(tile.unroll):
                    totals.add(turn, weights.from_(first, col).at(turn), partial(input_of, turn))
            totals.store(Matrix(self.sums.at(point), STRIP).from_(patch, col))

    def write_patch(self, patch: Value, strip: Value) -> None:
        k, (height, width, *_), lanes = self.k, self.plan, self.kernel.tile.lanes
        pixels = Matrix(k.array(f32, PATCH * PATCH * STRIP), STRIP)
        with k.loop(STRIP, step=lanes, name="outs") as out:
            sums = self.sums.from_(0, patch * STRIP + out)

            def load(row: Value, col: int) -> Value:
                return sums.at(row * _READ + col).load(lanes)

            def store(row: int, col: Value, vector: Value) -> None:
                pixels.at(col + row * PATCH, out).store(vector)

            _transform_square(k, _transform_sums, load, store, PATCH)
        image, top, left = self._locate(patch)
        with (
            k.loop((height - top).at_most(PATCH), name="row") as row,
            k.loop((width - left).at_most(PATCH), name="col") as col,
        ):
            pixel = (image * height + top + row) * width + left + col
            total = pixels.at(row * PATCH + col).load(STRIP)
            store_pixel(self.call, self.kernel.activation, total, pixel, strip * STRIP)
