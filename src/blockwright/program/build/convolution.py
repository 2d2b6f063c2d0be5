"""Dense and block-sparse convolution of [batch, channel, ...]."""

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.layout import Layout
from blockwright.layout.window import MAX_TAPS, Window
from blockwright.program.build.builder import GraphBuilder, UnsupportedError, require_constant
from blockwright.program.build.products import matmul
from blockwright.program.build.shapes import concat, flip, pad, pad_or_crop
from blockwright.program.build.windows import as_one_row, slice_taps
from blockwright.program.graph import Operator, Value, constant
from blockwright.program.operators import Conv, Linear, SparseConv
from blockwright.program.sizes import Shape, product
from blockwright.weights.blocks import cut_into_strips, order_blocks
from blockwright.weights.zero_blocks import cut_into_blocks, find_layout


def _convolve_by_taps(
    g: GraphBuilder, x: Value, weight: Value, window: Window, counts: Shape, groups: int
) -> Value:
    """For a weight that is computed, or has three axes. The channels of `x` lie last."""
    taps, (outs, ins), parts = slice_taps(g, x, window, counts), weight.shape[:2], []
    matrices = g.reshape(g.move_axis(weight, 1, -1), (outs, window.taps * ins))
    for group in range(groups):
        rows = concat(g, [g.slice(tap, -1, group * ins, ins) for tap in taps], -1)
        matrix = g.slice(matrices, 0, group * (outs // groups), outs // groups)
        parts.append(matmul(g, rows, g.move_axis(matrix, 0, 1)))
    return concat(g, parts, -1)


def convolve_transposed(
    g: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    window: Window,
    shape: Shape,
    groups: int = 1,
) -> Value:
    """`weight` is [in, out / groups, *window.kernel]. The padding is cut from the result's start.

    It is one plain convolution, with an output for each phase of the stride, which are then
    interleaved. So no zero between the inputs is multiplied.
    """
    axes, (ins, outs), strides = len(window.kernel), weight.shape[:2], window.stride
    if axes > 2:
        raise UnsupportedError("it is transposed, and in 3 dimensions")
    filters, kernel = weight, []
    for axis, (length, stride, gap, _) in enumerate(zip(*window, strict=True), 2):
        extent, before, after = (
            (length - 1) * gap + 1,
            filters.shape[:axis],
            filters.shape[axis + 1 :],
        )
        kernel.append(ceil_div(extent, stride))
        columns = g.reshape(filters, (product(before), length, 1, product(after)))
        spaced = g.reshape(
            pad(g, columns, [0] * 4, [0, 0, gap - 1, 0]),
            (product(before), length * gap, product(after)),
        )
        spaced = pad_or_crop(g, spaced, [0] * 3, [0, kernel[-1] * stride - length * gap, 0])
        filters = g.reshape(spaced, (*before, kernel[-1] * stride, *after))
    paired = [size for pair in zip(kernel, strides, strict=True) for size in pair]
    filters = g.reshape(filters, (groups, ins // groups, outs, *paired))
    taps, phases = (list(range(first, 3 + 2 * axes, 2)) for first in (3, 4))
    filters = g.transpose(flip(g, filters, taps), [0, *phases, 2, 1, *taps])
    channels = groups * product(strides) * outs
    filters = g.reshape(filters, (channels, ins // groups, *kernel))
    if bias is not None:
        by_phase = g.apply(
            "add",
            g.reshape(bias, (groups, 1, outs)),
            constant(np.zeros((product(strides), 1)), "float32"),
        )
        bias = g.reshape(by_phase, (channels,))
    ends = zip(window.padding, shape[2:], strides, strict=True)
    counts = [(before + size + stride - 1) // stride for before, size, stride in ends]
    margins = [count - size for count, size in zip(counts, x.shape[2:], strict=True)]
    padded = pad_or_crop(
        g, g.move_axis(x, 1, -1), [0, *(n - 1 for n in kernel), 0], [0, *margins, 0]
    )
    plain = Window.pointwise(axes)._replace(kernel=tuple(kernel))
    y = convolve(
        g, g.move_axis(padded, -1, 1), filters, bias, plain, (shape[0], channels, *counts), groups
    )
    y = g.reshape(g.move_axis(y, 1, -1), (shape[0], *counts, groups, *strides, outs))
    interleaved = (axis for first in range(1, axes + 1) for axis in (first, first + axes + 1))
    y = g.transpose(y, [0, *interleaved, axes + 1, 2 * axes + 2])
    y = g.reshape(
        y, (shape[0], *(n * stride for n, stride in zip(counts, strides, strict=True)), shape[1])
    )
    for axis, (start, size) in enumerate(zip(window.padding, shape[2:], strict=True), 1):
        y = g.slice(y, axis, start, size)
    return g.move_axis(y, -1, 1)


def convolve(
    g: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    window: Window,
    shape: Shape,
    groups: int = 1,
) -> Value:
    """`weight` is [out, in / groups, *window.kernel]. The padding goes on both sides."""
    if x.dtype != "float32":
        raise UnsupportedError("it is of integers")
    filters, counts = weight.array, shape[2:]
    if filters is None or filters.ndim > 4:
        margins = 0, *window.padding, 0
        y = _convolve_by_taps(
            g, pad(g, g.move_axis(x, 1, -1), margins, margins), weight, window, counts, groups
        )
        return g.move_axis(y if bias is None else g.apply("add", y, bias), -1, 1)
    if groups == 1 and window.taps <= MAX_TAPS and (layout := find_layout(filters)):
        return convolve_sparse(
            g, x, layout, constant(cut_into_blocks(filters, layout)), bias, window, shape
        )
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
