"""Chains of elementwise functions and reductions become one kernel each."""

from dataclasses import dataclass
from typing import Any

from blockwright.program.graph import Graph, Node, Value
from blockwright.program.operators import Elementwise, Fused, Reduce
from blockwright.program.operators.fused import MAX_FUSED
from blockwright.program.sizes import Size

_MOST_NODES = MAX_FUSED // 2  # which leaves room for the operands of any mix of functions


@dataclass(eq=False)
class _Group:
    nodes: list[Node]
    """From the result backwards."""
    widths: set[Size]


def _widths(node: Node) -> set[Size]:
    return {own.shape[-1] for own in node.inputs if own and own.shape} - {1}


def _groups(graph: Graph) -> dict[Node, _Group]:
    """A node joins its users if it has their rows. A smaller one would be computed many times."""
    groups: dict[Node, _Group] = {}
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Elementwise | Reduce):
            continue
        value = node.outputs[0]
        group, *others = {groups.get(user) if user else None for user in graph.users[value]}
        if (
            group is None
            or others
            or len(group.nodes) >= _MOST_NODES - 1
            or value.shape[:-1] != group.nodes[0].outputs[0].shape[:-1]
            or len(group.widths | _widths(node)) > 1
        ):
            group = _Group([], set())
        group.nodes.append(node)
        group.widths |= _widths(node)
        groups[node] = group
    return groups


def _fused(nodes: list[Node], new: dict[Value | None, Any]) -> Node:
    inside: dict[Value, Value] = {}
    given: dict[Value, Value] = {}

    def find(value: Value) -> Value:
        if value.array is not None and not value.shape:
            return value
        return inside.get(value) or given.setdefault(value, Value(value.type))

    for node in reversed(nodes):
        operands = [find(own) for own in node.inputs if own]
        inside[node.outputs[0]] = Node(node.op, operands).outputs[0]
    body = Graph(tuple(given.values()), (inside[nodes[0].outputs[0]],))
    return Node(Fused(body), [new.get(own, own) for own in given], nodes[0].layer)


def fuse_rows(graph: Graph) -> Graph:
    groups, new = _groups(graph), dict[Value | None, Any]()
    for node in graph.nodes:
        members = groups[node].nodes if node in groups else [node]
        if node is not members[0]:
            continue
        operands = [new.get(own, own) for own in node.inputs]
        made = _fused(members, new) if len(members) > 1 else Node(node.op, operands, node.layer)
        new.update(zip(node.outputs, made.outputs, strict=True))
    return Graph(graph.inputs, tuple(new.get(own, own) for own in graph.outputs))
