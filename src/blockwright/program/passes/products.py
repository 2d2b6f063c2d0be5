"""Passes on products with stored weights: packing, epilogues, and merging Q, K and V."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from blockwright.cpu.common.activations import ACTIVATIONS
from blockwright.layout import Layout
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node, Operator, Value, constant
from blockwright.program.operators import (
    Conv,
    Elementwise,
    Linear,
    MatMul,
    RoutedLinear,
    SparseConv,
)
from blockwright.program.passes.rewriting import rewrite_graph
from blockwright.weights.blocks import STRIP, cut_into_strips, order_blocks, scale_outputs
from blockwright.weights.zero_blocks import cut_into_blocks, find_layout


def _is_stored_product(op: Operator, operands: Sequence[Any]) -> bool:
    if not isinstance(op, MatMul):
        return False
    weight = operands[1]
    return weight.array is not None and weight.type.rank == 2 and weight.array.size > 0


def _find_lone_weights(graph: Graph) -> set[Value | None]:
    """The constants that nothing needs once they are packed."""
    weights: set[Value | None] = set()
    others: set[Value | None] = set(graph.outputs)
    for node in graph.all_nodes():
        is_packed = _is_stored_product(node.op, node.inputs)
        weights.update(node.inputs[1:] if is_packed else ())
        others.update(node.inputs[:1] if is_packed else node.inputs)
        others.update(*(body.outputs for body in node.op.bodies.values()))
    return weights - others


def pack_weights(graph: Graph, *, consumes: bool = False) -> Graph:
    """A product with a constant matrix becomes a `linear`, and a sparse one if blocks are zero."""
    consumed = _find_lone_weights(graph) if consumes else set()

    @functools.cache
    def pack(weight: Any) -> tuple[Layout | None, Value]:
        matrix = weight.array.T
        if weight in consumed:  # NaN takes no memory this way, and a later use cannot go unnoticed
            object.__setattr__(weight, "array", np.broadcast_to(np.float32("nan"), weight.shape))
        if (layout := find_layout(matrix)) is None:
            return None, constant(cut_into_strips(matrix))
        return layout, constant(order_blocks(layout, cut_into_blocks(matrix, layout)))

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Value | None:
        if not _is_stored_product(node.op, operands):
            return None
        x, weight = operands
        layout, values = pack(weight)
        return b.add(Linear(weight.shape[1], layout), x, values, None, None, None)

    return rewrite_graph(graph, rule)


def _per_output(value: Value, product: Value) -> np.ndarray | None:
    """The constant as one number for each of the product's outputs, if it is one."""
    if value.array is None or value.type.rank > product.type.rank:
        return None
    is_row = all(size == 1 for size in value.shape[:-1])
    if not is_row or value.shape[-1:] not in ((), (1,), product.shape[-1:]):
        return None
    return np.broadcast_to(value.array.reshape(-1), product.type.dims[-1:])


def _extend_epilogue(
    b: GraphBuilder, product: Value, function: str, other: Value | None
) -> Value | None:
    """The product with one more function in its epilogue."""
    op = product.op
    if not isinstance(op, Linear | Conv | SparseConv) or op.activation or product.node is None:
        return None
    if isinstance(op, RoutedLinear) and other is not None:  # its outputs are many experts'
        return None
    x, values, scales, bias, residual = product.operands
    per_output = None if other is None else _per_output(other, product)
    is_stored = values.array is not None and (bias is None or bias.array is not None)
    if other is None and function in ACTIVATIONS:
        op = replace(op, activation=function)
    elif function == "add" and per_output is not None and is_stored:
        bias = constant(per_output + (bias.array if bias else np.float32(0)))
    elif function == "add" and other is not None and other.type == product.type and not residual:
        residual = other
    elif function == "mul" and per_output is not None and is_stored and not residual:
        with np.errstate(all="ignore"):
            values = constant(
                scale_outputs(values.array, per_output, op.weight(x, values, None).layout)
            )
            bias = bias and constant(bias.array * per_output)
        if not np.isfinite(np.asarray(values.array)).all():
            return None
    else:
        return None
    layer, b.layer = b.layer, product.node.layer
    extended = b.add(op, x, values, scales, bias, residual)
    b.layer = layer
    return extended


def fuse_epilogues(graph: Graph) -> Graph:
    """Bias, residual and activation join the product. So does a scale, which folds batch norm."""

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Value | None:
        if not isinstance(node.op, Elementwise) or len(operands) > 2:
            return None
        for side, (old, product) in enumerate(zip(node.inputs, operands, strict=True)):
            other = operands[1 - side] if len(operands) == 2 else None
            is_only_use = old is not None and len(graph.users[old]) == 1
            if is_only_use and (extended := _extend_epilogue(b, product, node.op.function, other)):
                return extended
        return None

    return rewrite_graph(graph, rule)


def _stack_layouts(layouts: list[Layout]) -> Layout:
    counts = np.concatenate([np.diff(layout.row_starts) for layout in layouts])
    cols = np.concatenate([layout.block_cols for layout in layouts])
    shape = sum(layout.shape[0] for layout in layouts), layouts[0].shape[1]
    return Layout.from_compressed(np.r_[0, np.cumsum(counts)], cols, shape, layouts[0].block)


def merge_siblings(graph: Graph) -> Graph:
    """Layers with one input become one layer, whose result is sliced.

    If their activations differ, as in a gated layer, each is applied to its own slice.
    """
    families: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(op := node.op, Linear):
            x, values, _, bias, residual = node.inputs
            block = op.layout and op.layout.block
            is_stored = all(value is None or value.array is not None for value in (values, bias))
            if is_stored and not residual and op.outs % (block[0] if block else STRIP) == 0:
                families[x, block].append(node)
    family_of = {node: nodes for nodes in families.values() if len(nodes) > 1 for node in nodes}
    merged: dict[Node, Value] = {}

    @functools.cache
    def concatenate(parts: tuple[Value, ...]) -> Value:
        """Cached, so that layers that share their weights still do."""
        arrays: list[Any] = [part.array for part in parts]
        whole = np.concatenate(arrays)
        # The old graph lives until the pass ends, and would hold a second copy of most weights.
        ends = np.cumsum([len(array) for array in arrays])
        for part, view in zip(parts, np.split(whole, ends[:-1]), strict=True):
            object.__setattr__(part, "array", view)
        return constant(whole)

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Value | None:
        if node not in family_of:
            return None
        family: list[Any] = family_of[node]
        ops = [sibling.op for sibling in family]
        differ = len({op.activation for op in ops}) > 1
        if family[0] not in merged:
            layout = ops[0].layout and _stack_layouts([op.layout for op in ops])
            op = Linear(sum(op.outs for op in ops), layout, None if differ else ops[0].activation)
            biases = [sibling.inputs[3] for sibling in family]
            zeros = (constant(np.zeros(op.outs), "float32") for op in ops)
            filled = tuple(bias or zero for bias, zero in zip(biases, zeros, strict=True))
            bias = concatenate(filled) if any(biases) else None
            suffixes = (sibling.layer.rpartition(".")[2] for sibling in family[1:])
            b.layer = "+".join([family[0].layer, *suffixes]).strip("+")
            values = concatenate(tuple(sibling.inputs[1] for sibling in family))
            merged[family[0]] = b.add(op, operands[0], values, None, bias, None)
        index = family.index(node)
        own = b.slice(merged[family[0]], -1, sum(op.outs for op in ops[:index]), ops[index].outs)
        return b.apply(ops[index].activation, own) if differ and ops[index].activation else own

    return rewrite_graph(graph, rule)
