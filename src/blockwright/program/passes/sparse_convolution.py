"""The pass that lets a sparse convolution multiply in integers, on the linear layers' kernel."""

import functools
from typing import Any

import numpy as np

from blockwright.layout import Layout
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.build.shapes import pad
from blockwright.program.build.windows import as_one_row, find_end_padding
from blockwright.program.graph import Graph, Node, Value, constant
from blockwright.program.operators import Linear, SparseConv, Unfold
from blockwright.program.passes.rewriting import rewrite_graph
from blockwright.weights.base import WeightFormat


def _order_by_tap(layout: Layout, values: np.ndarray, taps: int) -> tuple[Layout, np.ndarray]:
    """The weight with [tap, channel] for its inputs, and the channels padded to whole blocks."""
    height, width = layout.block
    rows = np.repeat(layout.block_rows, taps)
    cols = (layout.block_cols[:, None] + np.arange(taps) * layout.grid[1]).ravel()
    shape = layout.shape[0], taps * layout.grid[1] * width
    blocks = values.reshape(-1, width, taps, height).swapaxes(1, 2).reshape(-1, width, height)
    return Layout.from_indices(rows, cols, shape, layout.block), blocks[np.lexsort((cols, rows))]


def unfold_sparse_convolutions(graph: Graph, wanted: WeightFormat) -> Graph:
    """One of one or two axes becomes a linear layer on its windows, if its blocks suit `wanted`."""

    @functools.cache  # so that layers that share their weights still do
    def reorder(values: Any, layout: Layout, taps: int) -> tuple[Layout, Value] | None:
        by_tap, blocks = _order_by_tap(layout, values.array, taps)
        suits = wanted.store(blocks, layout.shape[0], by_tap).format is wanted
        return (by_tap, constant(blocks)) if suits else None

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Value | None:
        op = node.op
        if not isinstance(op, SparseConv) or op.transposed or len(op.size) > 2:
            return None
        (x, values, _, bias, residual), layout = operands, op.channel_layout
        window, counts = op.geometry, op.size
        try:
            weight = reorder(values, layout, window.taps)
        except ValueError:  # `store_weights` will name the layer
            return None
        if weight is None:
            return None
        if len(counts) == 1:
            window, counts = as_one_row(window), (1, *counts)
            x, residual = (y and b.reshape(y, (y.shape[0], 1, *y.shape[1:])) for y in (x, residual))
        spare_channels = -layout.shape[1] % layout.block[1]
        after = 0, *find_end_padding(x, window, counts), spare_channels
        x = pad(b, x, (0, *window.padding, 0), after)
        rows = b.add(Unfold(window.kernel, window.stride, window.dilation), x)
        y = b.add(Linear(op.outs, weight[0], op.activation), rows, weight[1], None, bias, residual)
        return b.reshape(y, node.outputs[0].shape)

    return rewrite_graph(graph, rule)
