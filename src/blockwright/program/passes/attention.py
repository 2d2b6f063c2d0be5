"""Choosing the attention that may multiply in bytes."""

from typing import Any

from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node, Value
from blockwright.program.operators import Attention, Expand, IntegerAttention
from blockwright.program.passes.rewriting import rewrite_graph


def is_key_mask(mask: Value) -> bool:
    """Whether it is the same for every query."""
    source = mask.operands[0] if isinstance(mask.op, Expand) else mask
    return source.shape[-2:-1] in ((), (1,))


def narrow_attention(graph: Graph) -> Graph:
    """Only where all queries see the same keys, since a key's rounding depends on the others."""

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> tuple[Value, ...] | None:
        op, mask, slopes = node.op, *(None, None, *operands)[-2:]
        if type(op) is not Attention or op.causal or op.pattern or op.softcap or slopes:
            return None
        if node.outputs[1] in graph.users or (mask and not is_key_mask(mask)):
            return None
        return b.add(IntegerAttention(op.scale), *operands), node.outputs[1]

    return rewrite_graph(graph, rule)
