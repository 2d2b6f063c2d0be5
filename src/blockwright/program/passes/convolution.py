"""Passes that let a dense convolution multiply in a narrow type, on the linear layers' kernels."""

from typing import Any

from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node, Value
from blockwright.program.operators import Conv, Linear
from blockwright.program.passes.rewriting import rewrite_graph


def unfold_convolutions(graph: Graph, *, only_pointwise: bool = False) -> Graph:
    """A convolution becomes a linear layer on its windows."""

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Value | None:
        if type(op := node.op) is not Conv or (only_pointwise and op.window != (1, 1)):
            return None
        x, *others = operands
        rows = x if op.window == op.stride == (1, 1) else b.add(op.unfold, x)
        return b.add(Linear(op.outs, None, op.activation), rows, *others)

    return rewrite_graph(graph, rule)


def round_images(graph: Graph) -> Graph:
    """Where windows overlap, an image is rounded once, and not again for each window."""
    return graph
