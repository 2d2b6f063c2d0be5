"""Pooling over the last axes of [batch, channel, ...], or of one such image."""

import math

from blockwright.layout.window import Window
from blockwright.program.build.builder import GraphBuilder, UnsupportedError
from blockwright.program.build.shapes import concat, pad
from blockwright.program.build.windows import find_end_padding, slice_taps
from blockwright.program.graph import Value
from blockwright.program.operators import Reduce
from blockwright.program.sizes import Shape, product


def _pool_windows(g: GraphBuilder, function: str, x: Value, window: Window, shape: Shape) -> Value:
    """The "add" or "maximum" of each window, with the channels last."""
    counts = shape[-len(window.kernel) :]
    x = g.move_axis(g.reshape(x, (1, *x.shape)[-len(counts) - 2 :]), 1, -1)
    after, fill = find_end_padding(x, window, counts), 0 if function == "add" else -math.inf
    x = pad(g, x, (0, *window.padding, 0), (0, *after, 0), fill)
    return g.combine(function, slice_taps(g, x, window, counts))


def max_pool(g: GraphBuilder, x: Value, window: Window, shape: Shape) -> Value:
    y = _pool_windows(g, "maximum", g.cast(x, "float32"), window, shape)
    return g.cast(g.reshape(g.move_axis(y, -1, 1), shape), x.dtype)


def count_pixels(
    g: GraphBuilder, x: Value, window: Window, shape: Shape, counted_padding: Shape | None
) -> Value:
    """How many pixels each window holds, as a divisor for `average_pool`.

    With `counted_padding`, the window's own padding counts too, and so does that much at the end.
    """
    sides = x.shape[-len(window.kernel) :]
    if counted_padding is not None:
        sides = tuple(map(sum, zip(sides, window.padding, counted_padding, strict=True)))
        window = window._replace(padding=(0,) * len(sides))
    ones = g.move_axis(g.expand(g.as_value(1.0), (1, *sides, 1)), -1, 1)
    return _pool_windows(g, "add", ones, window, shape)


def average_pool(
    g: GraphBuilder, x: Value, window: Window, shape: Shape, divisor: Value | int
) -> Value:
    """Each window's sum over `divisor`: a number such as `window.taps`, or `count_pixels`."""
    y = g.apply("div", _pool_windows(g, "add", x, window, shape), divisor)
    return g.reshape(g.move_axis(y, -1, 1), shape)


def adaptive_pool(g: GraphBuilder, function: str, x: Value, counts: Shape) -> Value:
    """Cut the last `len(counts)` axes into that many bins each, and take the "mean" or "max"."""
    op = Reduce(function)
    if counts == (1, 1):
        x = g.reshape(x, (*x.shape[:-2], 1, product(x.shape[-2:])))
    for axis, count in enumerate(counts, -len(counts)):
        size, rows = x.shape[axis], g.move_axis(x, axis, -1)
        if size == count:
            pooled = rows
        elif size // count * count == size:
            bins = g.reshape(rows, (*rows.shape[:-1], count, size // count))
            pooled = g.reshape(g.add(op, bins), bins.shape[:-1])
        elif isinstance(count, int):
            edges = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
            parts = [g.add(op, g.slice(rows, -1, start, end - start)) for start, end in edges]
            pooled = concat(g, parts, -1)
        else:
            raise UnsupportedError("its output's size varies")
        x = g.move_axis(pooled, -1, axis)
    return x
