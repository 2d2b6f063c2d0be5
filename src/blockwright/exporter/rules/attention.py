"""PyTorch's attention and ours."""

from typing import Any

from blockwright.exporter.translation import Translation, require_size, translates
from blockwright.layout import Mask
from blockwright.program.build.attention import attend, attend_sparse, resolve_scale
from blockwright.program.build.builder import UnsupportedError, require_constant
from blockwright.program.graph import Value
from blockwright.program.operators import Attention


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
    return attend(t, q, k, v, attn_mask, bool(is_causal), scale, t.shape)


@translates("blockwright.attention", "blockwright.attention_biased")
def sparse(t: Translation, q: Value, k: Value, v: Value, table: Value, *options: Any) -> Any:
    key_mask, slopes, _, scale, softcap, dropout_p, q_offset, kv_offset, *bias = options
    if dropout_p:
        raise UnsupportedError("it uses dropout")
    pattern = Mask._from_table(require_constant(table, "mask").tobytes())
    q, scale = resolve_scale(t, q, scale)
    offsets = require_size(q_offset or 0), require_size(kv_offset or 0)
    op = Attention(scale, False, pattern, *offsets, softcap and float(softcap))
    return attend_sparse(t, op, q, k, v, key_mask, slopes, *bias)
