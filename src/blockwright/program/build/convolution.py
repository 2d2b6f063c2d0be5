"""Dense and block-sparse convolution of [batch, channel, ...], with a stored weight."""

import itertools

import numpy as np

from blockwright.layout import Layout
from blockwright.layout.window import Window
from blockwright.program.build.builder import GraphBuilder, UnsupportedError, require_constant
from blockwright.program.build.shapes import concat, pad
from blockwright.program.build.windows import find_end_padding, slice_tap, slice_taps
from blockwright.program.graph import Value, constant
from blockwright.program.operators import Conv, Linear
from blockwright.program.sizes import Shape, product
from blockwright.weights.blocks import cut_into_strips, order_blocks


def convolve(
    g: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    window: Window,
    shape: Shape,
    groups: int = 1,
    transposed: bool = False,
) -> Value:
    """`weight` is [out, in / groups, *window.kernel]. The padding goes on both sides."""
    if transposed or weight.type.rank > 4 or x.dtype != "float32":
        raise UnsupportedError("it is transposed, in 3 dimensions or of integers")
    filters, counts = require_constant(weight, "weight"), shape[2:]
    if filters.ndim == 3:  # as an image of one row
        x = g.reshape(x, (*x.shape[:2], 1, x.shape[2]))
        window = Window(*((first, *rest) for first, rest in zip((1, 1, 1, 0), window, strict=True)))
        filters, counts = filters[:, :, None], (1, *counts)
    margins, (outs, ins) = (0, *window.padding, 0), filters.shape[:2]
    x = pad(g, g.move_axis(x, 1, -1), margins, margins)
    if groups == outs > 1 == ins:  # depthwise
        taps = zip(slice_taps(g, x, window, counts), filters.reshape(outs, -1).T, strict=True)
        y = g.combine("add", [g.apply("mul", pixels, constant(scale)) for pixels, scale in taps])
    else:
        op, parts = Conv(outs // groups, window.kernel, window.stride, window.dilation), []
        for group, matrix in enumerate(np.split(filters.transpose(0, 2, 3, 1), groups)):
            values = constant(cut_into_strips(matrix.reshape(len(matrix), -1)))
            parts.append(g.add(op, g.slice(x, 3, group * ins, ins), values, None, None, None))
        y = concat(g, parts, 3)
    return g.reshape(g.move_axis(y if bias is None else g.apply("add", y, bias), -1, 1), shape)


def _insert_zeros(g: GraphBuilder, x: Value, axis: int, stride: int) -> Value:
    """Put `stride - 1` zeros after each element along an axis."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    lines = g.reshape(x, (product((*before, size)), 1, product(after)))
    return g.reshape(pad(g, lines, (0, 0, 0), (0, stride - 1, 0)), (*before, size * stride, *after))


def _pack_window_rows(
    layout: Layout, blocks: np.ndarray, row_taps: int
) -> tuple[Layout, list[Value]]:
    """One layout, and a weight for each row of the window, from [block, out, in, tap].

    A weight's inputs are the channels of the row's taps side by side, each padded to whole blocks.
    """
    height, width = layout.block
    rows = np.repeat(layout.block_rows, row_taps)
    cols = (layout.block_cols[:, None] + np.arange(row_taps) * layout.grid[1]).ravel()
    shape, order = (layout.shape[0], row_taps * layout.grid[1] * width), np.lexsort((cols, rows))
    by_tap = np.stack([order_blocks(layout, tap) for tap in np.moveaxis(blocks, 3, 0)], 1)
    by_row = np.split(by_tap, blocks.shape[3] // row_taps, 1)
    values = [constant(row.reshape(-1, width, height)[order]) for row in by_row]
    return Layout.from_indices(rows, cols, shape, layout.block), values


def convolve_sparse(
    g: GraphBuilder,
    x: Value,
    layout: Layout,
    values: Value,
    bias: Value | None,
    window: Window,
    shape: Shape,
    transposed: bool = False,
) -> Value:
    """A sum of sparse products, one for each row of the window.

    `layout` connects the channels, and `values` holds [block, out, in, *window.kernel].
    """
    blocks = require_constant(values, "weight").reshape(layout.nnz, *layout.block, window.taps)
    x, counts = g.move_axis(x, 1, -1), shape[2:]
    if transposed:  # which is a plain convolution of a spread-out image, with the window reversed
        for axis, stride in enumerate(window.stride):
            x = _insert_zeros(g, x, axis + 1, stride) if stride > 1 else x
        padding = tuple((n - 1) * gap - before for n, _, gap, before in zip(*window, strict=True))
        window = window._replace(stride=(1,) * len(counts), padding=padding)
        blocks = blocks[..., ::-1]
    before = tuple(max(margin, 0) for margin in window.padding)
    skip = tuple(max(-margin, 0) for margin in window.padding)
    spare_channels = -layout.shape[1] % layout.block[1]
    x = pad(g, x, (0, *before, 0), (0, *find_end_padding(x, window, counts), spare_channels))
    *other_axes, row_taps = window.kernel
    row_layout, row_weights = _pack_window_rows(layout, blocks, row_taps)
    op, sums = Linear(layout.shape[0], row_layout), []
    for row, weight in zip(itertools.product(*map(range, other_axes)), row_weights, strict=True):
        taps = [slice_tap(g, x, window, counts, (*row, col), skip) for col in range(row_taps)]
        weight = g.packed_weights.setdefault((values, layout, transposed, row), weight)
        sums.append(g.add(op, concat(g, taps, -1), weight, None, None, None))
    if bias is not None:
        sums[-1] = g.apply("add", sums[-1], bias)
    return g.move_axis(g.combine("add", sums), -1, 1)
