"""Dead rows: where only a slice of a value is ever used, only that slice is computed.

A classifier reads one token of its last layer, so most of that layer is dead.
"""

from typing import Any, NamedTuple

from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node, Value
from blockwright.program.operators import (
    Attention,
    Elementwise,
    Linear,
    Reduce,
    Reshape,
    Slice,
    Transpose,
)
from blockwright.program.passes.rewriting import rewrite_graph
from blockwright.program.sizes import Size


class _Part(NamedTuple):
    axis: int
    """From the end, so that it broadcasts."""
    start: Size
    length: Size
    step: int


_FOLLOWING = {Linear: (0, 4), Attention: (0, 3)}


def _follows(node: Node, position: int, part: _Part) -> bool:
    """Whether this operand has the rows of the node's result."""
    own = node.inputs[position]
    if own is None or position not in _FOLLOWING.get(type(node.op), [position]):
        return False
    return own.type.rank >= -part.axis and own.shape[part.axis] == node.outputs[0].shape[part.axis]


def _before_view(node: Node, part: _Part) -> _Part | None:
    """The same part of a view's operand, if one of its axes is that axis."""
    (operand,), shape = node.inputs, node.outputs[0].shape
    assert operand is not None
    if isinstance(node.op, Transpose):
        return part._replace(axis=node.op.axes[part.axis] - len(shape))
    leading = len(shape) + part.axis + 1
    is_kept = operand.shape[:leading] == shape[:leading]
    return part._replace(axis=leading - 1 - operand.type.rank) if is_kept else None


def _can_compute(node: Node, part: _Part) -> bool:
    op, size = node.op, node.outputs[0].shape[part.axis]
    if isinstance(op, Reshape | Transpose):
        return _before_view(node, part) is not None
    if isinstance(op, Attention):  # anything else would need the queries' positions
        return part.axis == -2 and not (op.causal or op.pattern or node.inputs[4])
    spread = {own.shape[part.axis] for own in node.inputs if own and own.type.rank >= -part.axis}
    is_by_rows = isinstance(op, Linear) or (
        isinstance(op, Elementwise | Reduce) and spread <= {1, size}
    )
    return is_by_rows and part.axis != -1


def _parts(graph: Graph) -> dict[Node, _Part]:
    """The nodes that can compute only a part, because every use wants that part."""
    parts: dict[Node, _Part] = {}

    def wanted(user: Node | None, value: Value) -> _Part | None:
        if user is not None and isinstance(op := user.op, Slice):
            return _Part(op.axis - value.type.rank, op.start, op.count, op.step)
        if user is None or user not in parts:
            return None
        if isinstance(user.op, Reshape | Transpose):
            return _before_view(user, parts[user])
        places = [i for i, own in enumerate(user.inputs) if own is value]
        return parts[user] if all(_follows(user, i, parts[user]) for i in places) else None

    for node in reversed(graph.nodes):
        if not any(own in graph.users for own in node.outputs[1:]):
            part, *others = {wanted(user, node.outputs[0]) for user in graph.users[node.outputs[0]]}
            if part is not None and not others and _can_compute(node, part):
                parts[node] = part
    return parts


def hoist_slices(graph: Graph) -> Graph:
    parts = _parts(graph)

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Any:
        are_cut = [own is not None and own.node in parts for own in node.inputs]
        if node not in parts:
            return operands[0] if any(are_cut) else None
        op, part = node.op, parts[node]
        if isinstance(op, Reshape):
            op = Reshape((*op.shape[: part.axis], part.length, *op.shape[part.axis :][1:]))
        inner = _before_view(node, part) if isinstance(op, Reshape | Transpose) else None
        for position, is_cut in enumerate(are_cut):
            if not is_cut and (inner or _follows(node, position, part)):
                operands[position] = b.slice(operands[position], *(inner or part))
        return b.add_all(op, *operands)

    return rewrite_graph(graph, rule)
