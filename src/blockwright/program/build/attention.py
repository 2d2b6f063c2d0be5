"""Attention on [..., head, token, feature]. Several heads of queries may share one of keys.

A `scale` of None is one over the root of the head's size.
"""

import math

from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE
from blockwright.program.build.builder import GraphBuilder, Operand
from blockwright.program.build.reductions import softmax
from blockwright.program.graph import Value
from blockwright.program.operators import Attention, BiasedAttention, Iota, MatMul, Reduce
from blockwright.program.sizes import Shape, Size, product


def resolve_scale(g: GraphBuilder, q: Value, scale: Operand | None) -> tuple[Value, float]:
    """The queries and a fixed scale. A scale that varies goes into the queries."""
    if scale is None and isinstance(q.shape[-1], int):
        scale = q.shape[-1] ** -0.5
    elif scale is None:
        scale = g.apply("pow", g.as_value(q.shape[-1], "float32"), -0.5)
    if isinstance(scale, float | int):
        return q, float(scale)
    return g.apply("mul", q, g.as_value(scale, "float32")), 1.0


def _attend_with_products(
    g: GraphBuilder, op: Attention, q: Value, k: Value, v: Value, mask: Value | None
) -> Value:
    """For heads that are too large for the kernel."""
    (batch, key_heads, keys, _), (_, heads, queries, _) = k.shape, q.shape

    def repeat_heads(x: Value) -> Value:
        x = g.reshape(x, (batch, key_heads, 1, *x.shape[2:]))
        x = g.expand(x, (batch, key_heads, heads // key_heads, *x.shape[3:]))
        return g.reshape(x, (batch, heads, *x.shape[3:]))

    scores = g.apply("mul", g.add(MatMul(), q, g.move_axis(repeat_heads(k), -1, -2)), op.scale)
    if op.causal:
        query_positions = g.reshape(g.add(Iota(queries)), (queries, 1))
        mask = g.apply("less_equal", g.add(Iota(keys)), query_positions)
    if mask is not None and mask.dtype == "bool":
        scores = g.apply("where", mask, scores, -math.inf)
    elif mask is not None:
        scores = g.apply("add", scores, mask)
    sees_nothing = g.apply("equal", g.add(Reduce("max"), scores), -math.inf)
    weights = g.apply("where", sees_nothing, 0, softmax(g, scores, -1))
    return g.add(MatMul(), weights, repeat_heads(v))


def attend(
    g: GraphBuilder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    causal: bool = False,
    scale: Operand | None = None,
    shape: Shape | None = None,
) -> Value:
    """Dense attention. A bool `mask` says what may be seen, and a real one is added to the scores.

    `shape` is needed only if the leading axes of `q` broadcast.
    """
    shape = shape or (*q.shape[:-1], v.shape[-1])
    *batch, heads = (1, 1, *shape[:-2])[-max(len(shape) - 2, 2) :]

    def with_four_axes(x: Value, heads: Size | None = None) -> Value:
        x = g.reshape(x, (1,) * (len(batch) + 3 - x.type.rank) + x.shape)
        x = g.expand(x, (*batch, heads or x.shape[-3], *x.shape[-2:]))
        return g.reshape(x, (product(batch), *x.shape[-3:]))

    q, k, v = with_four_axes(q, heads), with_four_axes(k), with_four_axes(v)
    if mask is not None and len(batch) > 1:
        mask = with_four_axes(mask)
    q, scale = resolve_scale(g, q, scale)
    op = Attention(scale, causal)
    if all(isinstance(size, int) and size <= MAX_HEAD_SIZE for size in (q.shape[3], v.shape[3])):
        return g.reshape(g.add(op, q, k, v, mask, None), shape)
    return g.reshape(_attend_with_products(g, op, q, k, v, mask), shape)


def attend_sparse(
    g: GraphBuilder,
    op: Attention,
    q: Value,
    k: Value,
    v: Value,
    key_mask: Value | None = None,
    slopes: Value | None = None,
    bias: Value | None = None,
) -> tuple[Value, Value]:
    """`bw.attention` on four axes: its result, and each query's log-sum-exp.

    `op` holds the pattern and the other fixed options; `resolve_scale` gives its scale.
    """
    if key_mask is not None:
        shape = product(key_mask.shape[:-1]), 1, 1, key_mask.shape[-1]
        key_mask = g.reshape(g.cast(key_mask, "bool"), shape)
    operands = [q, k, v, key_mask, slopes and g.expand(slopes, q.shape[:2])]
    if bias is not None:
        op = BiasedAttention(**op.attributes)
        operands.append(bias if bias.type.rank == 2 else g.move_axis(bias, -1, -2))
    out, statistics = g.add_all(op, *operands)
    top_score, total = (g.slice(statistics, 2, row, 1) for row in (0, 1))
    return out, g.reshape(g.apply("add", top_score, g.apply("log", total)), q.shape[:3])
