"""Sliding a window over an image, for convolution and pooling.

Both take and give [batch, channel, ...], but work with the channels last, as the functions here
do. The transposes between one such layer and the next cancel. A *tap* is one place in the window,
and `counts` says at how many places the window stands along each axis.
"""

import itertools
from collections.abc import Sequence

from blockwright.layout.window import Window
from blockwright.program import sizes
from blockwright.program.build.builder import GraphBuilder, UnsupportedError
from blockwright.program.graph import Value
from blockwright.program.sizes import Shape

_MOST_TAPS = 1024


def find_end_padding(x: Value, window: Window, counts: Shape) -> Shape:
    """How far the last window reaches past the end of each axis."""
    axes = zip(x.shape[1:-1], counts, *window, strict=True)
    return tuple(
        sizes.call("max", (count - 1) * stride + (length - 1) * gap + 1 - size - before, 0)
        for size, count, length, stride, gap, before in axes
    )


def as_one_row(window: Window) -> Window:
    """A window of one axis, for images of one row."""
    return Window(*((first, *rest) for first, rest in zip((1, 1, 1, 0), window, strict=True)))


def _slice_tap(
    g: GraphBuilder, x: Value, window: Window, counts: Shape, tap: Sequence[int]
) -> Value:
    for axis, index in enumerate(tap):
        x = g.slice(x, axis + 1, index * window.dilation[axis], counts[axis], window.stride[axis])
    return x


def slice_taps(g: GraphBuilder, x: Value, window: Window, counts: Shape) -> list[Value]:
    """What each tap sees of a padded image, in row-major order."""
    if window.taps > _MOST_TAPS:
        raise UnsupportedError(f"its window has over {_MOST_TAPS} places")
    taps = itertools.product(*map(range, window.kernel))
    return [_slice_tap(g, x, window, counts, tap) for tap in taps]
