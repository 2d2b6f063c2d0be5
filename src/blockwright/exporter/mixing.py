"""Whether a graph computes across an axis. A trial run misses a branch that tests a sum."""

from blockwright.program.graph import Graph, Node
from blockwright.program.operators import Attention, Concat, CumSum, MatMul, Pad, Reduce, Slice
from blockwright.program.sizes import Shape, names_in


def _crossed(node: Node) -> Shape:
    op, shapes = node.op, [own.shape for own in node.inputs if own]
    if isinstance(op, Reduce | CumSum | MatMul):
        return shapes[0][-1:]
    if isinstance(op, Slice | Concat):
        return tuple(own[op.axis] for own in shapes)
    if isinstance(op, Pad):
        margins = zip(shapes[0], op.before, op.after, strict=True)
        return tuple(size for size, *own in margins if own != [0, 0])
    return shapes[1][2:3] if isinstance(op, Attention) else ()


def mixes_along(graph: Graph, name: str) -> bool:
    return any(name in names_in(size) for node in graph.all_nodes() for size in _crossed(node))
