"""Dense and block-sparse convolution of [batch, channel, ...], with a stored weight."""

import numpy as np

from blockwright.layout import Layout
from blockwright.layout.window import Window
from blockwright.program.build.builder import GraphBuilder, UnsupportedError, require_constant
from blockwright.program.build.shapes import concat, pad
from blockwright.program.build.windows import as_one_row, slice_taps
from blockwright.program.graph import Operator, Value, constant
from blockwright.program.operators import Conv, Linear, SparseConv
from blockwright.program.sizes import Shape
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
        window, filters, counts = as_one_row(window), filters[:, :, None], (1, *counts)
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
    """`layout` connects the channels, and `values` holds [block, out, in, *window.kernel]."""
    (height, width), outs, counts = layout.block, layout.shape[0], shape[2:]
    blocks = require_constant(values, "weight").reshape(layout.nnz, height, width, window.taps)
    by_tap = np.stack([order_blocks(layout, tap) for tap in np.moveaxis(blocks, 3, 0)], 2)
    weight = constant(by_tap.reshape(-1, width, height))
    weight = g.packed_weights.setdefault((values, layout, window.taps), weight)
    x = g.move_axis(x, 1, -1)
    op: Operator = SparseConv(outs, layout, tuple(window.numbers), counts, transposed)
    if window.taps == 1 and not any(window.padding) and (window.is_pointwise or not transposed):
        op, x = Linear(outs, layout), slice_taps(g, x, window, counts)[0]
    y = g.add(op, x, weight, None, None, None)
    return g.move_axis(y if bias is None else g.apply("add", y, bias), -1, 1)
