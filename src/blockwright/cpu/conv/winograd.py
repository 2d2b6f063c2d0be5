"""A dense 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3) or F(2x2, 3x3).

In the first, a *patch* is 4x4 output pixels, and the 6x6 inputs that they read. Those are
transformed into 36 *points*, each point is multiplied by its own matrix, and the 36 sums are
transformed back. That is a quarter of the products, and the second takes four ninths. A task is a
run of patches by a run of strips. The inputs have whole vectors of channels, and are not padded.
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

CHANNEL_MULTIPLE = 16
_NEAR, _FAR = 0.625, 1.5  # the usual 1 and 2 give twice the error
_PLACES = {4: (0, _NEAR, -_NEAR, _FAR, -_FAR), 2: (0, 1, -1)}
"""By the side of a patch, where the polynomials are taken. The last place is infinity."""
PATCH_SIDES = tuple(_PLACES)
_GAP = 16  # elements after a patch's channels, and after a point's patches: a shift in cache sets


def count_points(side: int) -> int:
    return (side + 2) ** 2


def count_patches(side: int, height: int, width: int) -> int:
    return ceil_div(height, side) * ceil_div(width, side)


def transform_weight(side: int, strips: np.ndarray) -> np.ndarray:
    """From [strip, 3 x 3 x channel, STRIP] to [strip, point, channel x STRIP]."""
    finite = np.array(_PLACES[side], float)
    divisors = (finite[:, None] - finite + np.eye(len(finite))).prod(1)
    matrix = np.vstack([finite[:, None] ** np.arange(3) / divisors[:, None], [0, 0, 1]])
    both = np.kron(matrix, matrix)
    result = aligned_empty((len(strips), len(both), strips[0].size // 9), np.dtype(np.float32))
    with np.errstate(all="ignore"):
        for strip, transformed in zip(strips, result, strict=True):
            transformed[...] = both @ strip.reshape(9, -1)
    return result


def _transform_inputs(d: Sequence[Value]) -> list[Value]:
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    near, far = _NEAR**2, _FAR**2
    first, last = (d[i] * (near * far) + (d[i + 4] - d[i + 2] * (near + far)) for i in (0, 1))
    middle = []
    for place, other in ((_NEAR, far), (_FAR, near)):
        even, odd = d[4] - d[2] * other, d[3] - d[1] * other
        middle += [even + odd * place, even + odd * -place]
    return [first, *middle, last]


def _transform_sums(m: Sequence[Value]) -> list[Value]:
    if len(m) == 4:
        return [m[0] + (m[1] + m[2]), (m[1] - m[2]) + m[3]]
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
    rows: int,
    size: int,
) -> None:
    """Along each of a square's `rows`, and then down each of the `size` columns that gives."""
    lanes = k.target.lanes(f32)
    halfway = Matrix(k.array(f32, rows * size * lanes), size * lanes)
    with k.loop(rows, name="across") as row:
        for col, vector in enumerate(transform([load(row, col) for col in range(rows)])):
            halfway.at(row, col * lanes).store(vector)
    with k.loop(size, name="down") as across:
        column = [halfway.at(down, across * lanes).load(lanes) for down in range(rows)]
        for down, vector in enumerate(transform(column)):
            store(down, across, vector)


def _clamp(index: Value, size: Value) -> tuple[Value, Value]:
    """The nearest index that exists, and whether this is it."""
    nearest = index.at_least(0).at_most(size - 1)
    return nearest, nearest.equals(index)


class FramedImages(NamedTuple, Generic[Field]):
    """The size of the inputs, and the rows and columns of zeros that are taken to precede them."""

    rows: Field
    cols: Field
    channels: Field
    top: Field
    left: Field


class WinogradPlan(NamedTuple, Generic[Field]):
    """It follows a `ConvCall`, whose `pixels` and `task_pixels` count patches.

    `FramedImages` come next.
    """

    height: Field
    width: Field
    """Of the result."""
    parts: Field
    """The tasks that share a run of patches."""
    scratch_stride: Field
    scratch: Ptr[Field]


def scratch_elements(side: int, task_patches: int, channels: int) -> int:
    return count_points(side) * (task_patches * (channels + _GAP + STRIP) + 2 * _GAP)


@dataclass(frozen=True)
class WinogradConvolve:
    side: int
    activation: str | None
    tile: DenseTile

    @property
    def name(self) -> str:
        shape = f"tile{self.tile.height}x{self.tile.width}"
        return f"winograd{self.side}_{self.activation or 'plain'}_{shape}"

    def emit(self, k: Builder) -> None:
        task = _WinogradTask(k, self)
        padded = (task.patches.count + (self.tile.height - 1)) // self.tile.height
        with k.loop(padded * self.tile.height, name="patch") as patch:
            task.read_patch(patch)
        with k.loop(task.end_strip, start=task.first_strip, name="strip") as strip:
            with k.loop(task.points, name="point") as point:
                task.multiply(strip, point, padded)
            with k.loop(task.patches.count, name="patch") as patch:
                task.write_patch(patch, strip)


class _WinogradTask:
    def __init__(self, k: Builder, kernel: WinogradConvolve) -> None:
        arguments, task, member = add_task_parameters(k)
        self.k, self.kernel, self.side = k, kernel, kernel.side
        self.read_side, self.points = kernel.side + 2, count_points(kernel.side)
        self.call = call = read_record(ConvCall[Value], arguments)
        self.plan = plan = read_record(WinogradPlan[Value], arguments + len(ConvCall._fields))
        frame_at = arguments + len(ConvCall._fields) + len(WinogradPlan._fields)
        self.images = images = read_record(FramedImages[Value], frame_at)
        first, strips = task // plan.parts * call.task_pixels, (call.outs + (STRIP - 1)) // STRIP
        self.patches = Range(first, first, (call.pixels - first).at_most(call.task_pixels))
        self.first_strip, self.end_strip = (
            strips * (task % plan.parts + i) // plan.parts for i in (0, 1)
        )
        scratch = (Pointer(plan.scratch, i8) + member * plan.scratch_stride).to(f32)
        # Each has a row for each point.
        self.inputs = Matrix(scratch, call.task_pixels * (images.channels + _GAP) + _GAP)
        self.sums = Matrix(self.inputs.at(self.points), call.task_pixels * STRIP + _GAP)

    def _locate(self, patch: Value) -> tuple[Value, Value, Value]:
        """Its image, and its first row and column. The last patch stands in for any after it."""
        number = self.patches.first + patch.at_most(self.patches.count - 1)
        down, across = ((size + (self.side - 1)) // self.side for size in self.plan[:2])
        line = number // across
        return line // down, line % down * self.side, number % across * self.side

    def read_patch(self, patch: Value) -> None:
        k, images, lanes, size = self.k, self.images, self.kernel.tile.lanes, self.read_side
        (image, top, left), channels = self._locate(patch), images.channels
        lines = Matrix(Pointer(self.call.inputs, f32), images.cols * channels)
        lines = lines.from_(image * images.rows)
        columns = [_clamp(left - images.left + col, images.cols) for col in range(size)]
        with k.loop(channels, step=lanes, name="channel") as channel:
            to = self.inputs.from_(0, patch * (channels + _GAP) + channel)

            def load(row: Value, col: int) -> Value:
                line, has_line = _clamp(top - images.top + row, images.rows)
                column, has_column = columns[col]
                pixel = lines.at(line, column * channels + channel).load(lanes)
                return pixel.where(has_line & has_column, 0)

            def store(row: int, col: Value, vector: Value) -> None:
                to.at(col + row * size).store(vector)

            _transform_square(k, _transform_inputs, load, store, size, size)

    def multiply(self, strip: Value, point: Value, tiles: Value) -> None:
        k, tile, channels = self.k, self.kernel.tile, self.images.channels
        size = channels * STRIP
        start = Pointer(self.call.weight, f32) + (strip * self.points + point) * size
        weights = Matrix(start, STRIP)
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
        side = self.side
        pixels = Matrix(k.array(f32, side * side * STRIP), STRIP)
        with k.loop(STRIP, step=lanes, name="outs") as out:
            sums = self.sums.from_(0, patch * STRIP + out)

            def load(row: Value, col: int) -> Value:
                return sums.at(row * self.read_side + col).load(lanes)

            def store(row: int, col: Value, vector: Value) -> None:
                pixels.at(col + row * side, out).store(vector)

            _transform_square(k, _transform_sums, load, store, self.read_side, side)
        image, top, left = self._locate(patch)
        with (
            k.loop((height - top).at_most(side), name="row") as row,
            k.loop((width - left).at_most(side), name="col") as col,
        ):
            pixel = (image * height + top + row) * width + left + col
            total = pixels.at(row * side + col).load(STRIP)
            store_pixel(self.call, self.kernel.activation, total, pixel, strip * STRIP)
