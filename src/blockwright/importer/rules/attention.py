"""Attention as one operator: the standard's, and ONNX Runtime's."""

from collections.abc import Sequence
from typing import Any

from blockwright.importer.translation import Translation, translates
from blockwright.program.build.attention import attend
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.build.indexing import arange_on
from blockwright.program.build.products import matmul
from blockwright.program.graph import Value

_MASKED = -10000.0


def _split_heads(t: Translation, x: Value, heads: int) -> Value:
    if x.type.rank == 4:
        return x
    return t.move_axis(t.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _merge_heads(t: Translation, y: Value) -> Value:
    batch, heads, length, size = y.shape
    return t.reshape(t.move_axis(y, 1, 2), (batch, length, heads * size))


@translates("Attention")
def standard(
    t: Translation,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
) -> Any:
    """The rarer forms are left to the operator's definition."""
    has_odd_mask = mask and (is_causal or mask.shape[-1:] != k.shape[-2:-1])
    if softcap or has_odd_mask or any(map(t.consumers, (1, 2, 3))):
        return NotImplemented
    heads = (
        _split_heads(t, x, n) for x, n in ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
    )
    y = attend(t, *heads, mask, bool(is_causal), scale)  # type: ignore[call-arg, arg-type]
    return y if q.type.rank == 4 else _merge_heads(t, y)


def _read_padding(t: Translation, given: Value, k: Value) -> Value:
    """From lengths, or from ones and zeros, to whether each key may be seen."""
    batch, _, keys, _ = k.shape
    given = t.state.masks_of_lengths.get(given, given)
    if given.shape == (batch,):
        lengths = t.reshape(t.cast(given, "int64"), (batch, 1))
        given = t.apply("less", arange_on(t, keys, 0), lengths)
    if given.type.rank not in (2, 3):
        raise UnsupportedError(f"its mask is {given.type}")
    return t.reshape(
        t.cast(given, "bool"), (given.shape[0], *[1] * (4 - given.type.rank), *given.shape[1:])
    )


def attend_to_parts(
    t: Translation,
    parts: Sequence[Value],
    padding: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
    **others: Any,
) -> Value:
    if unusual := [name for name, value in others.items() if value]:
        raise UnsupportedError(f"it sets {unusual[0]}")
    q, k, v = (_split_heads(t, x, num_heads) for x in parts)
    mask = padding and _read_padding(t, padding, k)
    if unidirectional and (mask or bias):
        is_earlier = t.apply("less_equal", arange_on(t, k.shape[2], 0), arange_on(t, q.shape[2], 1))
        mask, unidirectional = t.apply("and", mask, is_earlier) if mask else is_earlier, 0
    if mask and (bias or mask_filter_value > _MASKED):
        mask = t.apply("where", mask, t.as_value(0.0), mask_filter_value)
    mask = t.apply("add", mask, bias) if mask and bias else mask or bias
    return _merge_heads(t, attend(t, q, k, v, mask, bool(unidirectional), scale or None))


def split_projections(t: Translation, x: Value, sizes: Sequence[int] | None) -> list[Value]:
    counts = sizes or t.integers([x.shape[-1] // 3] * 3, "width")
    return [t.slice(x, -1, sum(counts[:i]), count) for i, count in enumerate(counts)]


@translates("com.microsoft.Attention")
def with_projections(
    t: Translation,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] | None = None,
    **options: Any,
) -> Value:
    if past is not None:
        raise UnsupportedError("it has a KV cache")
    parts = split_projections(t, matmul(t, x, weight, bias), qkv_hidden_sizes)
    return attend_to_parts(t, parts, padding, score_bias, num_heads=num_heads, **options)


@translates("com.microsoft.MultiHeadAttention")
def multi_head(
    t: Translation,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> Value:
    parts = [q, k, v]
    if any(x is None or x.type.rank != 3 for x in parts):
        raise UnsupportedError("its queries, keys and values are packed, or split in heads")
    if bias is not None:
        biases = split_projections(t, bias, t.integers([x.shape[2] for x in parts], "width"))
        parts = [t.apply("add", *pair) for pair in zip(parts, biases, strict=True)]
    return attend_to_parts(t, parts, padding, score_bias, num_heads=num_heads, **options)
