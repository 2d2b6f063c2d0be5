"""Finding a convolution's windows in padded [image, row, column, channel] inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple

from blockwright.cpu.common import panels
from blockwright.cpu.common.matrix import ListedRows, Range
from blockwright.cpu.common.view import View
from blockwright.jit.call import Field
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i64
from blockwright.jit.values import Value


class WindowGeometry(NamedTuple, Generic[Field]):
    """There is a window for each output pixel. Steps count elements of the input."""

    height: Field
    width: Field
    image_step: Field
    row_step: Field
    col_step: Field
    tap_rows: Field
    tap_row_step: Field
    tap_cols: Field
    tap_col_step: Field
    contiguous: Field
    """The elements that lie together: a whole row of the window, unless it is dilated."""


def describe_windows(view: View) -> WindowGeometry[int]:
    """From a view of [image, row, column, window row, window column, channel]."""
    _, height, width, tap_rows, tap_cols, channels = view.shape
    image_step, row_step, col_step, tap_row_step, tap_col_step, _ = view.strides
    joined = tap_cols if tap_col_step == channels else 1
    taps = tap_rows, tap_row_step, tap_cols // joined, tap_col_step, joined * channels
    return WindowGeometry(height, width, image_step, row_step, col_step, *taps)


class PixelCursor:
    """An output pixel, which moves on to the next without dividing again."""

    def __init__(self, windows: WindowGeometry[Value], pixel: Value) -> None:
        k, line, self._windows = pixel.k, pixel // windows.width, windows
        self.image, self.row = k.variable(line // windows.height), k.variable(line % windows.height)
        self.col = k.variable(pixel % windows.width)

    @property
    def corner(self) -> Value:
        """Where its window begins."""
        windows = self._windows
        line = self.image * windows.image_step + self.row * windows.row_step
        return line + self.col * windows.col_step

    def advance(self) -> None:
        zero, ends_row = self.col.like(0), (self.col + 1).equals(self._windows.width)
        ends_image = ends_row & (self.row + 1).equals(self._windows.height)
        self.col.set(zero.where(ends_row, self.col + 1))
        self.row.set(zero.where(ends_image, (self.row + 1).where(ends_row, self.row)))
        self.image.set((self.image + 1).where(ends_image, self.image))


@contextmanager
def window_runs(windows: WindowGeometry[Value], corner: Pointer) -> Iterator[tuple[Pointer, Value]]:
    """Each contiguous run of one window: where it lies, and its place in the flattened window."""
    k = corner.k
    with (
        k.loop(windows.tap_rows, name="tap.row") as row,
        k.loop(windows.tap_cols, name="tap") as col,
    ):
        start = corner + (row * windows.tap_row_step + col * windows.tap_col_step)
        yield start, (row * windows.tap_cols + col) * windows.contiguous


def find_corners(
    windows: WindowGeometry[Value], pixel: Value, count: Value, height: int
) -> Pointer:
    """Where `height` windows begin, of which `count` exist. The last stands in for any after it."""
    k = pixel.k
    corners, cursor = k.array(i64, height), PixelCursor(windows, pixel)
    with k.loop(count, name="corner") as i:
        corners[i] = cursor.corner
        cursor.advance()
    with k.loop(height, start=count, name="spare") as i:
        corners[i] = corners[count - 1]
    return corners


def pack_windows(
    windows: WindowGeometry[Value], images: Pointer, pixels: Range, span: Range, panel: panels.Panel
) -> None:
    """Fill the panel's tile number `pixels.index` with a span of these pixels' windows."""
    k, tile = images.k, panel.tile(pixels.index)
    corners = find_corners(windows, pixels.first, pixels.count, panel.height)
    with window_runs(windows, images) as (start, place):
        first = place.at_least(span.first)
        count = (place + windows.contiguous).at_most(span.first + span.count) - first
        with k.when(count > 0):
            rows, to = ListedRows(start + (first - place), corners), tile.from_(first)
            panels.transpose(k, rows, k.index(panel.height), count, to, panel.height, zeros=False)
    panel.pad(tile.from_(span.first), span.count)
