"""Passes on what is stored: tied tables, and the formats of weights."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from blockwright.cpu.integer import rotation
from blockwright.layout import Layout
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node, Operator, Value, constant
from blockwright.program.operators import (
    BFloat16Linear,
    Conv,
    Gather,
    IntegerLinear,
    Linear,
    RoutedBFloat16Linear,
    RoutedIntegerLinear,
    RoutedLinear,
    SparseConv,
)
from blockwright.program.passes.rewriting import map_nodes, rewrite_graph
from blockwright.weights.base import StoredWeight, WeightFormat
from blockwright.weights.blocks import STRIP, cut_into_strips, divide_inputs
from blockwright.weights.int8_dot import WORD

_MIN_TABLE_ELEMENTS = 1 << 12  # a smaller table is seldom learned, and narrowing it saves nothing
_LINEAR_BY_ACTIVATIONS = {cls.activations: cls for cls in (Linear, BFloat16Linear, IntegerLinear)}
_ROUTED_BY_ACTIVATIONS = {
    cls.activations: cls for cls in (RoutedLinear, RoutedBFloat16Linear, RoutedIntegerLinear)
}


class LayerChoice(NamedTuple):
    """How the layers with some weight multiply, where integers were asked for."""

    factors: np.ndarray | None = None
    """What each input is multiplied by before it is rounded."""
    is_float: bool = False
    rotation: int = 0
    """Only for a dense weight."""
    stored: StoredWeight | None = None
    """The weight, if it has been transformed and rounded already."""

    def store(
        self,
        wanted: WeightFormat,
        blocks: np.ndarray,
        outs: int,
        layout: Layout | None,
        moments: np.ndarray | None = None,
    ) -> StoredWeight:
        """The weight that gives the same products from smoothed and rotated inputs."""
        blocks = blocks if self.factors is None else divide_inputs(blocks, self.factors, layout)
        blocks = _mix_inputs(blocks, self.rotation) / self.rotation if self.rotation else blocks
        if moments is not None:
            for _ in range(2):  # along both axes
                smoothed = moments if self.factors is None else moments * self.factors
                moments = rotation.multiply(smoothed, self.rotation).T
        return wanted.store(blocks, outs, layout, moments)

    def restore(self, blocks: np.ndarray, layout: Layout | None) -> np.ndarray:
        """The weight for plain inputs, from the blocks of a stored one."""
        blocks = _mix_inputs(blocks, self.rotation) if self.rotation else blocks
        return blocks if self.factors is None else divide_inputs(blocks, 1 / self.factors, layout)


def _mix_inputs(strips: np.ndarray, size: int) -> np.ndarray:
    with np.errstate(all="ignore"):  # what is not finite is refused when it is rounded
        return np.reshape(rotation.matrix(size) @ strips.reshape(-1, size, STRIP), strips.shape)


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


@contextmanager
def naming_layer(node: Node) -> Iterator[None]:
    """For storing its weight."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"layer {node.layer!r} cannot be stored so: {error}") from None


def _as_operands(stored: StoredWeight) -> tuple[Value, Value | None]:
    return constant(stored.values), None if stored.scales is None else constant(stored.scales)


def store_weights(
    graph: Graph,
    weights: WeightFormat,
    tables: WeightFormat,
    linears: WeightFormat,
    choices: Mapping[Value, LayerChoice],
) -> Graph:
    """Put float32 weights in these formats.

    `linears` is for linear layers, `tables` for lookup tables, and `weights` for convolutions and
    for layers that stay in float. `choices` are by a linear layer's float32 values.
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
        choice = choices.get(values, LayerChoice())
        if choice.factors is None and not choice.rotation and not choice.stored:
            return *store(values, weights if choice.is_float else linears, outs, layout), []
        stored = choice.stored or choice.store(linears, values.array, outs, layout)
        if stored.format.activations != linears.activations:  # its blocks do not suit integers
            return *store(values, weights, outs, layout), []
        return (
            stored,
            _as_operands(stored),
            [] if choice.factors is None else [constant(choice.factors)],
        )

    def store_tied(op: Gather, operands: list[Any], outs: int) -> Gather:
        """It reads its layer's bytes, if that has any."""
        values = operands[0]
        if linears.activations == IntegerLinear.activations and values.shape[1] % WORD == 0:
            stored, table, factors = store_linear(values, outs, None)
            if stored.layout and stored.format.dtype == "int8":
                operands[::2], operands[3:] = table, factors
                size = choices.get(values, LayerChoice()).rotation
                return replace(op, layout=stored.layout, rotation=size)
        _, operands[::2] = store(values, weights, outs, None)
        return op

    def change(node: Node, operands: list[Any]) -> Operator:
        op, table = node.op, _float_table(node)
        with naming_layer(node):
            if isinstance(op, Linear) and operands[1].array is not None:
                size = choices.get(operands[1], LayerChoice()).rotation
                stored, operands[1:3], operands[5:] = store_linear(operands[1], op.outs, op.layout)
                kind, attributes = (
                    stored.format.activations,
                    (op.outs, stored.layout, op.activation),
                )
                if isinstance(op, RoutedLinear):
                    op = _ROUTED_BY_ACTIVATIONS[kind](*attributes, experts=op.experts)
                else:
                    op = _LINEAR_BY_ACTIVATIONS[kind](*attributes)
                return replace(op, rotation=size) if isinstance(op, IntegerLinear) else op
            if isinstance(op, Conv | SparseConv) and operands[1].array is not None:
                _, operands[1:3] = store(operands[1], weights, op.outs, op.weight(*operands).layout)
            elif isinstance(op, Gather) and op.packed_rows is not None:
                return store_tied(op, operands, op.packed_rows)
            elif table is not None and table.size >= _MIN_TABLE_ELEMENTS:
                _, operands[::2] = store(operands[0], tables, None, None)
        return op

    return map_nodes(graph, change)
