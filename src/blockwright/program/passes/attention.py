"""Passes on attention: finding it where a model spells it out, and narrowing its products."""

import math
from dataclasses import fields
from typing import Any

from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.build.simplify import scalar_constant
from blockwright.program.graph import Graph, Node, Value
from blockwright.program.operators import (
    Attention,
    BFloat16Attention,
    Elementwise,
    Expand,
    IntegerAttention,
    MatMul,
    Reduce,
)
from blockwright.program.passes.rewriting import rewrite_graph


def _scores_under_softmax(weights: Value) -> Value | None:
    """The operand of `build.reductions.softmax`, if that made these weights."""
    if weights.op != Elementwise("mul"):
        return None
    powers, reciprocal = weights.operands
    if (powers.op, reciprocal.op) != (Elementwise("exp"), Elementwise("div")):
        return None
    (shifted,), (one, total) = powers.operands, reciprocal.operands
    is_normalised = scalar_constant(one) == 1 and (total.op, total.operands) == (
        Reduce("sum"),
        (powers,),
    )
    if not is_normalised or shifted.op != Elementwise("sub"):
        return None
    scores, top = shifted.operands
    return scores if (top.op, top.operands) == (Reduce("max"), (scores,)) else None


def _as_attention(b: GraphBuilder, weights: Value, v: Value) -> Value | None:
    scores, addends, scale = _scores_under_softmax(weights), [], 1.0
    while scores and scores.op == Elementwise("add"):
        scores, addend = scores.operands
        addends.append(addend)
    while scores and scores.op in (Elementwise("mul"), Elementwise("div")):
        if not (factor := scalar_constant(scores.operands[1])):
            return None
        scale *= factor if scores.op == Elementwise("mul") else 1 / factor
        scores = scores.operands[0]
    if scores is None or scores.op != MatMul() or scores.shape != weights.shape:
        return None
    q, by_feature = scores.operands
    are_alike = all(x.type.rank == 4 and x.shape[:2] == q.shape[:2] for x in (q, by_feature, v))
    sizes = q.shape[-1], v.shape[-1]
    fits = all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in sizes)
    if not (are_alike and fits and v.shape[2] != 0 and math.isfinite(scale)):
        return None
    mask = b.combine("add", addends[::-1]) if addends else None
    return b.add(Attention(scale), q, b.move_axis(by_feature, -1, -2), v, mask, None)


def fuse_attention(graph: Graph) -> Graph:
    """softmax(scale x q k.T + biases) v becomes one operator, unless its weights are used again."""

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Value | None:
        weights = node.inputs[0] if isinstance(node.op, MatMul) else None
        return _as_attention(b, *operands) if weights and len(graph.users[weights]) == 1 else None

    return rewrite_graph(graph, rule)


def _unexpanded(mask: Value) -> Value:
    return mask.operands[0] if isinstance(mask.op, Expand) else mask


def drop_open_masks(graph: Graph) -> Graph:
    """A stored mask that hides nothing, as transformers makes for a model that is given none."""

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> tuple[Value, ...] | None:
        if not isinstance(node.op, Attention) or operands[3] is None:
            return None
        mask = _unexpanded(operands[3]).array
        is_open = mask is not None and (mask.all() if mask.dtype == bool else not mask.any())
        return b.add_all(node.op, *operands[:3], None, operands[4]) if is_open else None

    return rewrite_graph(graph, rule)


def is_key_mask(mask: Value) -> bool:
    """Whether it is the same for every query."""
    return _unexpanded(mask).shape[-2:-1] in ((), (1,))


def narrow_attention(graph: Graph, activations: str) -> Graph:
    """Attention multiplies in the type of the `activations`, as far as it can."""
    if activations == "bfloat16":
        return _narrow_to_bfloat16(graph)
    return _narrow_to_bytes(graph) if activations == "int8" else graph


def _narrow_to_bfloat16(graph: Graph) -> Graph:
    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> tuple[Value, ...] | None:
        if type(node.op) is not Attention:
            return None
        options = {field.name: getattr(node.op, field.name) for field in fields(node.op)}
        return b.add_all(BFloat16Attention(**options), *operands)

    return rewrite_graph(graph, rule)


def _narrow_to_bytes(graph: Graph) -> Graph:
    """Only where all queries see the same keys, since a key's rounding depends on the others."""

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> tuple[Value, ...] | None:
        op = node.op
        if type(op) is not Attention or op.causal or op.pattern or op.softcap:
            return None
        mask, slopes = operands[-2:]
        if slopes or node.outputs[1] in graph.users or (mask and not is_key_mask(mask)):
            return None
        return b.add(IntegerAttention(op.scale), *operands), node.outputs[1]

    return rewrite_graph(graph, rule)
