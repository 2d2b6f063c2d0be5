"""PyTorch's attention and ours."""

import math
from typing import Any

from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE
from blockwright.exporter.rules.reductions import softmax_of_rows
from blockwright.exporter.symbols import UnsupportedError
from blockwright.exporter.translation import Translation, known, stored, translates
from blockwright.layout import Mask
from blockwright.program.graph import Value
from blockwright.program.operators import Attention, Iota, MatMul, Reduce
from blockwright.program.sizes import product


def _scale(t: Translation, q: Value, scale: Any) -> tuple[Value, float]:
    """A scale that varies goes into the queries."""
    if scale is None:
        size = q.shape[-1]
        scale = (
            size**-0.5 if isinstance(size, int) else t.apply("pow", t.value(size, "float32"), -0.5)
        )
    if isinstance(scale, float | int):
        return q, float(scale)
    return t.apply("mul", q, t.value(scale, "float32")), 1.0


def _spelt_out(
    t: Translation, q: Value, k: Value, v: Value, mask: Value | None, op: Attention
) -> Value:
    """For heads too large for the kernel."""
    (batch, key_heads, keys, _), group = k.shape, q.shape[1] // k.shape[1]

    def repeated(x: Value) -> Value:
        spread = t.expand(
            t.reshape(x, (batch, key_heads, 1, *x.shape[2:])),
            (batch, key_heads, group, *x.shape[2:]),
        )
        return t.reshape(spread, (batch, q.shape[1], *x.shape[2:]))

    scores = t.apply("mul", t.add(MatMul(), q, t.move(repeated(k), -1, -2)), op.scale)
    if op.causal:
        mask = t.apply(
            "less_equal", t.add(Iota(keys)), t.reshape(t.add(Iota(q.shape[2])), (q.shape[2], 1))
        )
    if mask is not None:
        scores = (
            t.apply("where", mask, scores, -math.inf)
            if mask.dtype == "bool"
            else t.apply("add", scores, mask)
        )
    sees_nothing = t.apply("equal", t.add(Reduce("max"), scores), -math.inf)
    return t.add(
        MatMul(), t.apply("where", sees_nothing, 0, softmax_of_rows(t, scores)), repeated(v)
    )


@translates("scaled_dot_product_attention")
def dense(
    t: Translation,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise UnsupportedError("it uses dropout")
    leading = (1, 1, *t.shape[:-2])[-max(t.result.rank - 2, 2) :]

    def with_four_axes(x: Value, heads: Any = None) -> Value:
        x = t.reshape(x, (1,) * (len(leading) + 2 - x.type.rank) + x.shape)
        x = t.expand(x, (*leading[:-1], heads or x.shape[-3], *x.shape[-2:]))
        return t.reshape(x, (product(leading[:-1]), *x.shape[-3:]))

    q, k, v = with_four_axes(q, leading[-1]), with_four_axes(k), with_four_axes(v)
    if attn_mask is not None and len(leading) > 2:
        attn_mask = with_four_axes(attn_mask)
    q, scale = _scale(t, q, scale)
    op = Attention(scale, bool(is_causal))
    fits = all(isinstance(own, int) and own <= MAX_HEAD_SIZE for own in (q.shape[3], v.shape[3]))
    out = t.add(op, q, k, v, attn_mask, None) if fits else _spelt_out(t, q, k, v, attn_mask, op)
    return t.reshape(out, t.shape)


@translates("blockwright.attention")
def sparse(
    t: Translation, q: Value, k: Value, v: Value, table: Value, *options: Any
) -> list[Value]:
    key_mask, slopes, _, scale, softcap, dropout_p, q_offset, kv_offset = options
    if dropout_p:
        raise UnsupportedError("it uses dropout")
    pattern = Mask._from_table(stored(table, "mask").tobytes())
    if key_mask is not None:
        shape = product(key_mask.shape[:-1]), 1, 1, key_mask.shape[-1]
        key_mask = t.reshape(t.cast(key_mask, "bool"), shape)
    slopes = slopes and t.expand(slopes, q.shape[:2])
    q, scale = _scale(t, q, scale)
    offsets = known(q_offset or 0), known(kv_offset or 0)
    op = Attention(scale, False, pattern, *offsets, softcap and float(softcap))
    out, statistics = t.add_all(op, q, k, v, key_mask, slopes)
    most, total = (t.slice(statistics, 2, row, 1) for row in (0, 1))
    return [out, t.reshape(t.apply("add", most, t.apply("log", total)), q.shape[:3])]
