"""The two ways in which a pass walks a graph and makes a new one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node, Operator, Value


def rewrite_graph(graph: Graph, rule: Callable[[GraphBuilder, Node, list[Any]], Any]) -> Graph:
    """`rule` is given each old node with its new operands. None keeps the node as it is."""
    builder = GraphBuilder()

    def rebuild_node(node: Node, operands: list[Any]) -> Any:
        builder.layer = node.layer
        return rule(builder, node, operands) or builder.add_all(node.op, *operands)

    return Graph(graph.inputs, graph.evaluate(graph.inputs, rebuild_node))


def map_nodes(graph: Graph, change: Callable[[Node, list[Any]], Operator]) -> Graph:
    """`change` gives each node's operator, and may edit its operands. Bodies are visited too.

    Nothing folds or merges.
    """

    def rebuild_node(node: Node, operands: list[Any]) -> tuple[Value, ...]:
        op = change(node, operands)
        bodies = {name: map_nodes(body, change) for name, body in op.bodies.items()}
        return Node(replace(op, **bodies), operands, node.layer).outputs

    return Graph(graph.inputs, graph.evaluate(graph.inputs, rebuild_node))
