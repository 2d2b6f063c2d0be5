"""Passes on what is stored: tied tables, and 16-bit and int8 weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from blockwright.cpu.conv.dense import STRIP
from blockwright.cpu.packed import PackedWeight
from blockwright.jit.scalars import Scalar
from blockwright.layout import Layout
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node, Operator, Value, constant
from blockwright.program.operators import Conv, Gather, Linear, weights
from blockwright.program.passes.rewriting import map_nodes, rewrite_graph

_LEAST_NARROWED_TABLE = 1 << 12  # elements; a smaller one is seldom learned, and saves nothing


def _table_of(node: Node) -> np.ndarray | None:
    table = node.inputs[0] if isinstance(node.op, Gather) else None
    is_real = table is not None and table.dtype == "float32" and table.type.rank == 2
    return table.array if table is not None and is_real else None


def share_tables(graph: Graph) -> Graph:
    """An embedding that is tied to a dense layer reads that layer's weight."""
    dense: list[Any] = [
        own for own in graph.nodes if isinstance(own.op, Linear) and not own.op.layout
    ]

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Value | None:
        table = _table_of(node)
        for layer in dense if table is not None else ():
            assert table is not None
            values = layer.inputs[1]
            if (layer.op.outs, values.shape[1]) == table.shape and all(
                np.array_equal(table[first : first + STRIP], strip.T[: len(table) - first])
                for first, strip in zip(range(0, len(table), STRIP), values.array, strict=True)
            ):
                return b.add(replace(node.op, packed_rows=len(table)), values, *operands[1:])  # type: ignore[call-arg]
        return None

    return rewrite_graph(graph, rule)


def _stored(values: np.ndarray, layout: Layout, storage: Scalar) -> tuple[Value, Value | None]:
    blocks, starts = values.reshape(layout.nnz, *layout.block[::-1]), layout.row_starts
    packed = PackedWeight(layout, lambda a, b: blocks[starts[a] : starts[b]], storage, None, None)
    scales = None if packed.scales is None else constant(packed.scales.ravel()[: layout.shape[0]])
    return constant(packed.values.reshape(values.shape)), scales


def narrow_weights(graph: Graph, of_weights: Scalar, of_tables: Scalar) -> Graph:
    """A tied table is a weight."""
    known: dict[object, tuple[Value, Value | None]] = {}

    def stored(values: Value, layout: Layout, storage: Scalar) -> tuple[Value, Value | None]:
        assert values.array is not None
        if (values, layout) not in known:
            known[values, layout] = _stored(values.array, layout, storage)
        return known[values, layout]

    def change(node: Node, operands: list[Any]) -> Operator:
        op, table = node.op, _table_of(node)
        try:
            if isinstance(op, Linear | Conv) and operands[1].array is not None:
                layout = getattr(op, "layout", None)
                layout = layout or weights.full_layout(op.outs, operands[1].shape[1])
                operands[1:3] = stored(operands[1], layout, of_weights)
            elif isinstance(op, Gather) and op.packed_rows is not None:
                layout = weights.full_layout(op.packed_rows, operands[0].shape[1])
                operands[::2] = stored(operands[0], layout, of_weights)
            elif table is not None and table.size >= _LEAST_NARROWED_TABLE:
                layout = weights.full_layout(*table.shape, 1)
                operands[::2] = stored(operands[0], layout, of_tables)
        except ValueError as error:
            raise ValueError(f"layer {node.layer!r} cannot be stored so: {error}") from None
        return op

    return map_nodes(graph, change)
