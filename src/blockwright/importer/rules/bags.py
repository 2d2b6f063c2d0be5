"""The loop that torch.onnx writes for an embedding bag, whose slices' sizes depend on the data."""

from typing import Any

from onnx import numpy_helper

from blockwright.importer.translation import Translation
from blockwright.program.build.indexing import look_up, pool_bags
from blockwright.program.graph import Value
from blockwright.program.operators import Slice

_STEPS = ["Gather", "Gather", "Unsqueeze", "Unsqueeze", "Slice", "Gather"]
_POOLS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}


def _works_on_first_axes(t: Translation, body: Any, nodes: list[Any]) -> bool:
    """Every attribute is 0, `keepdims` among them, and so are the axes that are inputs."""
    constants = {n.output[0]: n.attribute[0].t for n in body.node if n.op_type == "Constant"}
    inputs = nodes[2].input[1:], nodes[3].input[1:], nodes[4].input[3:], nodes[6].input[1:]
    axes = [
        numpy_helper.to_array(constants[name]) if name in constants else t.look_up(name).array
        for names in inputs
        for name in names
    ]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    is_zero = all(a is not None and a.tolist() == [0] for a in axes) and not any(
        a.i or any(a.ints) for a in attributes
    )
    return is_zero and len(nodes[6].attribute) + len(nodes[6].input) >= 3


def as_embedding_bags(t: Translation, trips: Value, body: Any) -> Value | None:
    nodes = [node for node in body.node if node.op_type not in ("Constant", "Cast", "Identity")]
    if [node.op_type for node in nodes[:-1]] != _STEPS or nodes[-1].op_type not in _POOLS:
        return None
    first, last, start, end, cut, rows, pool = nodes
    links = [
        (first.input[1:], [body.input[0].name]),
        (last.input[1:], [body.input[0].name]),
        ([start.input[0], end.input[0]], [first.output[0], last.output[0]]),
        (cut.input[1:3], [start.output[0], end.output[0]]),
        ([rows.input[1], pool.input[0]], [cut.output[0], rows.output[0]]),
        ([output.name for output in body.output[1:]], pool.output),
    ]
    if any(list(a) != list(b) for a, b in links) or not _works_on_first_axes(t, body, nodes):
        return None
    starts, ends, indices, table = (t.look_up(node.input[0]) for node in (first, last, cut, rows))
    if starts.array is not None and ends.array is not None:
        is_next = starts.array[1:].tolist() == ends.array.tolist()
    else:
        is_next = isinstance(ends.op, Slice) and (ends.op.start, ends.op.step) == (1, 1)
        is_next = is_next and ends.operands[0] is starts
    if not is_next or (table.type.rank, indices.type.rank) != (2, 1):
        return None
    (bags,), found = t.sizes(trips, "number of turns"), look_up(t, table, [indices], wraps=True)
    return pool_bags(t, found, starts, bags, _POOLS[pool.op_type], None)
