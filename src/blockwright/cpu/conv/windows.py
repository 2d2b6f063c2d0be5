"""Finding a convolution's windows in padded [image, row, column, channel] inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple

from blockwright.cpu.common.view import View
from blockwright.jit.call import Field
from blockwright.jit.pointers import Pointer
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
