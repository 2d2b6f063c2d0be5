"""Dead rows: where only a slice of a value is ever used, only that slice is computed.

A classifier reads one token of its last layer, so most of that layer is dead.
"""

from typing import Any, NamedTuple

from blockwright.program.graph import Graph, Node, Value
from blockwright.program.operators import Elementwise, Linear, Reduce, Slice
from blockwright.program.passes.builder import GraphBuilder, rewritten
from blockwright.program.sizes import Size


class _Part(NamedTuple):
    axis: int
    """From the end, so that it broadcasts."""
    start: Size
    length: Size
    step: int


def _follows(node: Node, position: int, part: _Part) -> bool:
    """Whether this operand has the rows of the node's result."""
    own = node.inputs[position]
    if own is None or (isinstance(node.op, Linear) and position not in (0, 4)):
        return False
    return own.type.rank >= -part.axis and own.shape[part.axis] == node.outputs[0].shape[part.axis]


def _parts(graph: Graph) -> dict[Node, _Part]:
    """The nodes that can compute only a part, because every use wants that part."""
    parts: dict[Node, _Part] = {}

    def wanted(user: Node | None, value: Value) -> _Part | None:
        if user is not None and isinstance(op := user.op, Slice):
            return _Part(op.axis - value.type.rank, op.start, op.count, op.step)
        if user is None or user not in parts:
            return None
        places = [i for i, own in enumerate(user.inputs) if own is value]
        return parts[user] if all(_follows(user, i, parts[user]) for i in places) else None

    for node in reversed(graph.nodes):
        if not isinstance(node.op, Elementwise | Reduce | Linear):
            continue
        part, *others = {wanted(user, node.outputs[0]) for user in graph.users[node.outputs[0]]}
        if part is None or others or part.axis == -1:
            continue
        spread = [
            own.shape[part.axis] for own in node.inputs if own and own.type.rank >= -part.axis
        ]
        if isinstance(node.op, Linear) or {*spread} <= {1, node.outputs[0].shape[part.axis]}:
            parts[node] = part
    return parts


def hoist_slices(graph: Graph) -> Graph:
    parts = _parts(graph)

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Value | None:
        are_cut = [own is not None and own.node in parts for own in node.inputs]
        if node not in parts:
            return operands[0] if any(are_cut) else None
        for position, is_cut in enumerate(are_cut):
            if not is_cut and _follows(node, position, parts[node]):
                operands[position] = b.slice(operands[position], *parts[node])
        return b.add(node.op, *operands)

    return rewritten(graph, rule)
