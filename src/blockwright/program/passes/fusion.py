"""Chains of elementwise functions and reductions become one kernel each."""

from dataclasses import dataclass
from typing import Any

from blockwright.program.graph import Graph, Node, Value
from blockwright.program.operators import Elementwise, Fused, Reduce
from blockwright.program.operators.fused import MAX_FUSED
from blockwright.program.sizes import Size

_MAX_NODES = MAX_FUSED // 2  # which keeps the operands of any functions within the limit


@dataclass(eq=False)
class _FusionGroup:
    nodes: list[Node]
    """From the result backwards."""
    widths: set[Size]


def _row_widths(node: Node) -> set[Size]:
    return {value.shape[-1] for value in node.inputs if value and value.shape} - {1}


def _find_groups(graph: Graph) -> dict[Node, _FusionGroup]:
    """A node joins its users' group if it has their rows. One with fewer would be recomputed."""
    groups: dict[Node, _FusionGroup] = {}
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Elementwise | Reduce):
            continue
        value = node.outputs[0]
        group, *others = {groups.get(user) if user else None for user in graph.users[value]}
        if (
            group is None
            or others
            or len(group.nodes) >= _MAX_NODES - 1
            or value.shape[:-1] != group.nodes[0].outputs[0].shape[:-1]
            or len(group.widths | _row_widths(node)) > 1
        ):
            group = _FusionGroup([], set())
        group.nodes.append(node)
        group.widths |= _row_widths(node)
        groups[node] = group
    return groups


def _fuse_nodes(nodes: list[Node], remap: dict[Value | None, Any]) -> Node:
    body_values: dict[Value, Value] = {}
    body_inputs: dict[Value, Value] = {}

    def in_body(value: Value) -> Value:
        if value.array is not None and not value.shape:
            return value
        return body_values.get(value) or body_inputs.setdefault(value, Value(value.type))

    for node in reversed(nodes):
        operands = [in_body(value) for value in node.inputs if value]
        body_values[node.outputs[0]] = Node(node.op, operands).outputs[0]
    body = Graph(tuple(body_inputs.values()), (body_values[nodes[0].outputs[0]],))
    return Node(Fused(body), [remap.get(value, value) for value in body_inputs], nodes[0].layer)


def fuse_rows(graph: Graph) -> Graph:
    groups, remap = _find_groups(graph), dict[Value | None, Any]()
    for node in graph.nodes:
        members = groups[node].nodes if node in groups else [node]
        if node is not members[0]:
            continue
        operands = [remap.get(value, value) for value in node.inputs]
        is_chain = len(members) > 1
        rebuilt = _fuse_nodes(members, remap) if is_chain else Node(node.op, operands, node.layer)
        remap.update(zip(node.outputs, rebuilt.outputs, strict=True))
    return Graph(graph.inputs, tuple(remap.get(value, value) for value in graph.outputs))
