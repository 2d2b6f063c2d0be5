"""The sparse convolution, as a sum of sparse products: one for each row of its window."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.exporter.rules.products import stored_blocks
from blockwright.exporter.rules.shapes import padded
from blockwright.exporter.symbols import UnsupportedError
from blockwright.exporter.translation import Translation, stored, translates
from blockwright.layout import Layout
from blockwright.layout.window import Window
from blockwright.program import sizes
from blockwright.program.graph import Value, constant
from blockwright.program.operators import Concat, Linear


def _with_zeros_between(t: Translation, x: Value, axis: int, stride: int) -> Value:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    lines = t.reshape(x, (sizes.product((*before, size)), 1, sizes.product(after)))
    lines = padded(t, lines, (0, 0, 0), (0, stride - 1, 0), 0)
    return t.reshape(lines, (*before, size * stride, *after))


def _weights(layout: Layout, blocks: np.ndarray, window: Window) -> tuple[Layout, list[Value]]:
    """For the channels of a row's taps side by side, each padded to whole blocks."""
    length, (height, width) = window.kernel[-1], layout.block
    rows = np.repeat(layout.block_rows, length)
    cols = (layout.block_cols[:, None] + np.arange(length) * layout.grid[1]).ravel()
    shape, order = (layout.shape[0], length * layout.grid[1] * width), np.lexsort((cols, rows))
    by_tap = np.stack([stored_blocks(layout, own) for own in np.moveaxis(blocks, 3, 0)], 1)
    lines = np.split(by_tap, window.taps // length, 1)
    values = [constant(own.reshape(-1, width, height)[order]) for own in lines]
    return Layout.from_indices(rows, cols, shape, layout.block), values


@translates("blockwright.convolve")
def convolve(
    t: Translation,
    x: Value,
    values: Value,
    bias: Value | None,
    row_starts: Value,
    block_cols: Value,
    shape: Sequence[Any],
    numbers: Sequence[int],
    transposed: bool,
    _: Any,
    backward: bool,
) -> Value:
    if backward:
        raise UnsupportedError("it is a gradient")
    window, blocks, counts = Window.from_numbers(numbers), stored(values, "weight"), t.shape[2:]
    block = blocks.shape[1], blocks.shape[2] // window.taps
    indices = stored(row_starts, "layout"), stored(block_cols, "layout")
    layout = Layout.from_compressed(*indices, shape, block)
    x, blocks = t.move(x, 1, -1), blocks.reshape(layout.nnz, *block, window.taps)
    reach = [(own - 1) * gap for own, gap in zip(window.kernel, window.dilation, strict=True)]
    strides, before = window.stride, list(window.padding)
    if transposed:
        for axis, stride in enumerate(strides):
            x = _with_zeros_between(t, x, axis + 1, stride) if stride > 1 else x
            before[axis] = reach[axis] - before[axis]
        strides, blocks = (1,) * len(strides), blocks[..., ::-1]
    after = [
        sizes.call("max", (counts[i] - 1) * strides[i] + reach[i] + 1 - x.shape[i + 1] - own, 0)
        for i, own in enumerate(before)
    ]
    margins = (0, *(max(own, 0) for own in before), 0), (0, *after, -layout.shape[1] % block[1])
    x = padded(t, x, *margins, 0)

    def seen(place: Sequence[int]) -> Value:
        view = x
        for i, tap in enumerate(place):
            first = tap * window.dilation[i] + max(-before[i], 0)
            view = t.slice(view, i + 1, first, counts[i], strides[i])
        return view

    wide, weights = _weights(layout, blocks, window)
    sums = []
    for row, own in zip(itertools.product(*map(range, window.kernel[:-1])), weights, strict=True):
        taps = [seen((*row, tap)) for tap in range(window.kernel[-1])]
        inputs = t.add(Concat(x.type.rank - 1), *taps) if len(taps) > 1 else taps[0]
        weight = t.shared.setdefault((values, row_starts, block_cols, transposed, row), own)
        sums.append(t.add(Linear(layout.shape[0], wide), inputs, weight, None, None, None))
    if bias is not None:
        sums[-1] = t.apply("add", sums[-1], bias)
    return t.move(functools.reduce(functools.partial(t.apply, "add"), sums), -1, 1)
