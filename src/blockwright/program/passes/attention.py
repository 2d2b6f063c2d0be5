"""Passes on attention: finding it where a model spells it out, and narrowing its products."""

import math
from dataclasses import fields
from typing import Any, NamedTuple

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
    Reshape,
    Transpose,
)
from blockwright.program.passes.rewriting import rewrite_graph

_ABSORBING = -1e30  # whether this is put in a score's place or added to it, the result is the same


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


def _without_nan_guard(weights: Value) -> Value:
    """Exporters turn the NaN of a query that sees no key into zeros, as the operator does."""
    if weights.op != Elementwise("where") or scalar_constant(weights.operands[1]) != 0:
        return weights
    is_nan, _, guarded = weights.operands
    is_number = is_nan.operands[0] if is_nan.op == Elementwise("not") else is_nan
    tests_it = (is_number.op, is_number.operands) == (Elementwise("equal"), (guarded, guarded))
    return guarded if tests_it and is_number is not is_nan else weights


def _split_scale(b: GraphBuilder, x: Value) -> tuple[Value, float]:
    """`x` without the numbers that it was last multiplied or divided by, and their product."""
    if isinstance(x.op, Transpose | Reshape):
        inner, scale = _split_scale(b, x.operands[0])
        return b.add(x.op, inner), scale
    if x.op in (Elementwise("mul"), Elementwise("div")):
        is_product = x.op == Elementwise("mul")
        for other, number in (x.operands, x.operands[::-1])[: 1 + is_product]:
            if factor := scalar_constant(number):
                inner, scale = _split_scale(b, other)
                return inner, scale * (factor if is_product else 1 / factor)
    return x, 1.0


class _Scores(NamedTuple):
    product: Value
    scale: float
    softcap: float | None = None
    addends: tuple[Value, ...] = ()

    def plus(self, addend: Value) -> "_Scores":
        return self._replace(addends=(*self.addends, addend))


def _split_scores(b: GraphBuilder, scores: Value) -> _Scores | None:
    if scores.op == Elementwise("add"):
        for inner, addend in (scores.operands, scores.operands[::-1]):
            if found := _split_scores(b, inner):
                return found.plus(addend)
    if scores.op == Elementwise("where"):
        condition, first, second = scores.operands
        for inner, fill, terms in ((first, second, (0, second)), (second, first, (first, 0))):
            if (scalar_constant(fill) or 0) <= _ABSORBING and (found := _split_scores(b, inner)):
                return found.plus(b.apply("where", condition, *terms))
    product, scale = _split_scale(b, scores)
    softcap = None
    if product.op == Elementwise("tanh") and 0 < scale < math.inf:
        softcap, (product, inner) = scale, _split_scale(b, product.operands[0])
        scale = softcap * inner
    return _Scores(product, scale, softcap) if product.op == MatMul() else None


def _as_attention(b: GraphBuilder, weights: Value, v: Value) -> Value | None:
    scores = _scores_under_softmax(_without_nan_guard(weights))
    if not (found := scores and _split_scores(b, scores)) or found[0].shape != weights.shape:
        return None
    product, scale, softcap, addends = found
    (q, q_scale), (by_feature, k_scale) = (_split_scale(b, x) for x in product.operands)
    scale *= q_scale * k_scale
    are_alike = all(x.type.rank == 4 and x.shape[:2] == q.shape[:2] for x in (q, by_feature, v))
    sizes = q.shape[-1], v.shape[-1]
    fits = all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in sizes)
    if not (are_alike and fits and v.shape[2] != 0 and math.isfinite(scale)):
        return None
    mask = b.combine("add", addends) if addends else None
    return b.add(
        Attention(scale, softcap=softcap), q, b.move_axis(by_feature, -1, -2), v, mask, None
    )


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
        return b.add_all(node.op, *operands[:3], None, *operands[4:]) if is_open else None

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
