"""Dead rows: where only a slice of a value is ever used, only that slice is computed.

A classifier reads one token of its last layer, so most of that layer is dead.
"""

from typing import Any, NamedTuple

from blockwright.program import operators as ops
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node, Value
from blockwright.program.passes.rewriting import rewrite_graph
from blockwright.program.sizes import Size


class _AxisSlice(NamedTuple):
    """The part of a value that is used."""

    axis: int
    """Counted from the end, as broadcasting does."""
    start: Size
    length: Size
    step: int


# The operands whose rows are those of the result. For other operators, any may be.
_ROW_OPERANDS = {ops.Linear: (0, 4), ops.Attention: (0, 3)}


def _shares_rows(node: Node, position: int, part: _AxisSlice) -> bool:
    """Whether this operand has the rows of the node's result."""
    operand = node.inputs[position]
    if operand is None or position not in _ROW_OPERANDS.get(type(node.op), [position]):
        return False
    size = node.outputs[0].shape[part.axis]
    return operand.type.rank >= -part.axis and operand.shape[part.axis] == size


def _undo_view(node: Node, part: _AxisSlice) -> _AxisSlice | None:
    """The same part of a view's operand, if one of its axes is that axis."""
    (operand,), shape = node.inputs, node.outputs[0].shape
    assert operand is not None
    if isinstance(node.op, ops.Transpose):
        return part._replace(axis=node.op.axes[part.axis] - len(shape))
    leading = len(shape) + part.axis + 1
    is_kept = operand.shape[:leading] == shape[:leading]
    return part._replace(axis=leading - 1 - operand.type.rank) if is_kept else None


def _can_compute_slice(node: Node, part: _AxisSlice) -> bool:
    op, size = node.op, node.outputs[0].shape[part.axis]
    if isinstance(op, ops.Reshape | ops.Transpose):
        return _undo_view(node, part) is not None
    if isinstance(op, ops.Attention):  # anything else would need the queries' positions
        return part.axis == -2 and not (op.causal or op.pattern or node.inputs[4])
    sizes = {arg.shape[part.axis] for arg in node.inputs if arg and arg.type.rank >= -part.axis}
    is_by_rows = isinstance(op, ops.Elementwise | ops.Reduce) and sizes <= {1, size}
    is_layer = isinstance(op, ops.Linear) and not isinstance(op, ops.RoutedLinear)
    return (is_by_rows or is_layer) and part.axis != -1


def _find_slices(graph: Graph) -> dict[Node, _AxisSlice]:
    """The nodes that can compute only a part, because every use wants that part."""
    parts: dict[Node, _AxisSlice] = {}

    def wanted(user: Node | None, value: Value) -> _AxisSlice | None:
        if user is not None and isinstance(op := user.op, ops.Slice):
            return _AxisSlice(op.axis - value.type.rank, op.start, op.count, op.step)
        if user is None or user not in parts:
            return None
        if isinstance(user.op, ops.Reshape | ops.Transpose):
            return _undo_view(user, parts[user])
        positions = [i for i, operand in enumerate(user.inputs) if operand is value]
        return parts[user] if all(_shares_rows(user, i, parts[user]) for i in positions) else None

    for node in reversed(graph.nodes):
        if not any(value in graph.users for value in node.outputs[1:]):
            part, *others = {wanted(user, node.outputs[0]) for user in graph.users[node.outputs[0]]}
            if part is not None and not others and _can_compute_slice(node, part):
                parts[node] = part
    return parts


def hoist_slices(graph: Graph) -> Graph:
    parts = _find_slices(graph)

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Any:
        are_sliced = [operand is not None and operand.node in parts for operand in node.inputs]
        if node not in parts:
            return operands[0] if any(are_sliced) else None
        op, part = node.op, parts[node]
        if isinstance(op, ops.Reshape):
            op = ops.Reshape((*op.shape[: part.axis], part.length, *op.shape[part.axis :][1:]))
        inner = _undo_view(node, part) if isinstance(op, ops.Reshape | ops.Transpose) else None
        for position, is_sliced in enumerate(are_sliced):
            if not is_sliced and (inner or _shares_rows(node, position, part)):
                operands[position] = b.slice(operands[position], *(inner or part))
        return b.add_all(op, *operands)

    return rewrite_graph(graph, rule)
