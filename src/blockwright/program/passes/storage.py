"""Passes on what is stored: tied tables, and the formats of weights."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from blockwright.layout import Layout
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node, Operator, Value, constant
from blockwright.program.operators import (
    BFloat16Linear,
    Conv,
    Gather,
    IntegerLinear,
    Linear,
    SparseConv,
)
from blockwright.program.passes.rewriting import map_nodes, rewrite_graph
from blockwright.weights.base import StoredWeight, WeightFormat
from blockwright.weights.blocks import STRIP, cut_into_strips, divide_inputs

_MIN_TABLE_ELEMENTS = 1 << 12  # a smaller table is seldom learned, and narrowing it saves nothing
_LINEAR_BY_ACTIVATIONS = {cls.activations: cls for cls in (Linear, BFloat16Linear, IntegerLinear)}


class InputChoice(NamedTuple):
    """How the layers with some weight take their inputs, where integers were asked for."""

    factors: np.ndarray | None = None
    """What each input is multiplied by before it is rounded."""
    is_float: bool = False


def _float_table(node: Node) -> np.ndarray | None:
    table = node.inputs[0] if isinstance(node.op, Gather) else None
    return table.array if table and table.dtype == "float32" and table.type.rank == 2 else None


def _holds_table(strips: np.ndarray, table: np.ndarray) -> bool:
    """Strip by strip, since a table can be a quarter of its model."""
    parts = (table[first : first + STRIP] for first in range(0, len(table), STRIP))
    return all(map(np.array_equal, strips[:, None], map(cut_into_strips, parts)))


def share_tables(graph: Graph) -> Graph:
    """An embedding that is tied to a dense layer reads that layer's weight."""
    layers: list[Any] = [node for node in graph.nodes if isinstance(node.op, Linear)]
    weights = [layer.op.weight(*layer.inputs) for layer in layers]

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Value | None:
        if (table := _float_table(node)) is None:
            return None
        for weight in weights:
            is_alike = weight.layout is None and weight.matrix_shape == table.shape
            if is_alike and _holds_table(weight.values.array, table):
                return b.add(replace(node.op, packed_rows=len(table)), weight.values, *operands[1:])  # type: ignore[call-arg]
        return None

    return rewrite_graph(graph, rule)


def _as_operands(stored: StoredWeight) -> tuple[Value, Value | None]:
    return constant(stored.values), None if stored.scales is None else constant(stored.scales)


def store_weights(
    graph: Graph,
    weights: WeightFormat,
    tables: WeightFormat,
    linears: WeightFormat,
    choices: Mapping[Value, InputChoice],
) -> Graph:
    """Put float32 weights in these formats.

    `linears` is for linear layers, `tables` for lookup tables, and `weights` for convolutions and
    for tables that are tied to a layer. `choices` are by a linear layer's float32 values.
    """

    @functools.cache  # so that layers that share their weights still do
    def store(values: Any, wanted: WeightFormat, outs: int | None, layout: Layout | None) -> Any:
        """The `StoredWeight`, and its values and scales as operands. A table has no `outs`."""
        if outs is None:
            stored = wanted.store(values.array[..., None], values.shape[0], None)
            stored = stored._replace(values=stored.values[..., 0])
        else:
            stored = wanted.store(values.array, outs, layout)
        return stored, _as_operands(stored)

    @functools.cache
    def store_linear(values: Any, outs: int, layout: Layout | None) -> Any:
        """As `store` gives them, and then the operands that follow a `Linear`'s."""
        factors, is_float = choices.get(values, InputChoice())
        if factors is not None:
            stored = linears.store(divide_inputs(values.array, factors, layout), outs, layout)
            if stored.format is linears:  # or else its blocks do not suit integers
                return stored, _as_operands(stored), [constant(factors)]
        return *store(values, weights if is_float else linears, outs, layout), []

    def change(node: Node, operands: list[Any]) -> Operator:
        op, table = node.op, _float_table(node)
        try:
            if isinstance(op, Linear) and operands[1].array is not None:
                stored, operands[1:3], operands[5:] = store_linear(operands[1], op.outs, op.layout)
                cls = _LINEAR_BY_ACTIVATIONS[stored.format.activations]
                return cls(op.outs, stored.layout, op.activation)
            if isinstance(op, Conv | SparseConv) and operands[1].array is not None:
                _, operands[1:3] = store(operands[1], weights, op.outs, op.weight(*operands).layout)
            elif isinstance(op, Gather) and op.packed_rows is not None:
                _, operands[::2] = store(operands[0], weights, op.packed_rows, None)
            elif table is not None and table.size >= _MIN_TABLE_ELEMENTS:
                _, operands[::2] = store(operands[0], tables, None, None)
        except ValueError as error:
            raise ValueError(f"layer {node.layer!r} cannot be stored so: {error}") from None
        return op

    return map_nodes(graph, change)
