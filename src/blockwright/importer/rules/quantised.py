"""Quantised graphs, read as the float32 graphs that they stand for.

Stored weights are dequantised. Rounding to a fixed range is computed as the graph says, unless the
program's own int8 takes its place. Rounding to a range that is found at run time is always left
out, since it only approximates, and it makes an item's result depend on its batch.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.importer.rules import attention, images, products
from blockwright.importer.rules.reductions import embed_and_norm
from blockwright.importer.tensors import dtype_of
from blockwright.importer.translation import Translation, translates
from blockwright.program.build import reductions
from blockwright.program.build.builder import UnsupportedError, require_constant
from blockwright.program.build.elementwise import clamp
from blockwright.program.build.indexing import take
from blockwright.program.build.products import matmul
from blockwright.program.build.shapes import arange
from blockwright.program.graph import Value, constant

_EXACT_DEPTH = 256  # so many products of bytes add up exactly in float32
_BEFORE_RELU = "Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "BatchNormalization"
_RELU6 = 6.0


@dataclass(frozen=True)
class _Unrounded:
    """What a `QuantizeLinear` hands on to the `DequantizeLinear` that undoes it."""

    value: Value


def _along(t: Translation, numbers: Value, x: Value, axis: int, block: int = 0) -> Value:
    """One number for all of `x`, one for each place on an axis, or one for each block of them."""
    if block:
        owners = t.apply("floor_div", arange(t, 0, x.shape[axis], 1, "int64"), block)
        if numbers.array is not None and owners.array is not None:
            return constant(numbers.array.take(owners.array, axis))
        return take(t, numbers, {axis: owners}, wraps=False)
    if numbers.shape in ((), (1,)):
        return t.reshape(numbers, ())
    later = x.type.rank - 1 - axis % x.type.rank
    return t.reshape(numbers, (*numbers.shape, *[1] * later)) if numbers.type.rank == 1 else numbers


def _centre(t: Translation, x: Value, zero: Value | None, axis: int = -1, block: int = 0) -> Value:
    t.state.is_quantised = True
    x = t.cast(x, "float32")
    if zero is None or (zero.array is not None and not zero.array.any()):
        return x
    return t.apply("sub", x, _along(t, t.cast(zero, "float32"), x, axis, block))


@translates("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    t: Translation,
    x: Any,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    if isinstance(x, _Unrounded):
        return x.value
    return t.apply(
        "mul", _centre(t, x, zero, axis, block_size), _along(t, scale, x, axis, block_size)
    )


def _round(t: Translation, x: Value, scale: Value, zero: Value | None, dtype: str) -> Value:
    levels, limits = t.apply("round", t.apply("div", x, scale)), np.iinfo(dtype)
    levels = t.apply("add", levels, t.cast(zero, "float32")) if zero else levels
    return t.cast(clamp(t, levels, float(limits.min), float(limits.max)), dtype)


def _keep_folded_relu(
    t: Translation, x: Value, scale: Value, zero: Value | None, dtype: str
) -> Value:
    """Quantisers remove a relu where the range starts at zero, since clipping does its work."""
    limits, source = np.iinfo(dtype), t.frame.producers.get(t.node.input[0])
    offset = require_constant(zero, "zero point") if zero else np.zeros(())
    if not (offset == limits.min).all() or source is None or source.op_type not in _BEFORE_RELU:
        return x
    top = require_constant(scale, "scale") * (limits.max - limits.min)
    return clamp(t, t.apply("relu", x), None, _RELU6 if np.allclose(top, _RELU6, 1e-3) else None)


def _is_undone_by(t: Translation, consumer: Any) -> bool:
    if consumer is None or consumer.op_type != "DequantizeLinear":
        return False
    ours, theirs = (list(map(t.look_up, node.input[1:])) for node in (t.node, consumer))
    return len(ours) == len(theirs) and all(
        isinstance(a, Value)
        and isinstance(b, Value)
        and a.array is not None
        and np.array_equal(a.array, b.array)  # type: ignore[arg-type]
        for a, b in zip(ours, theirs, strict=True)
    )


@translates("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    t: Translation,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Any:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else "uint8"
    if (stored := t.state.stored_types.get(zero or x, dtype)) != dtype and zero:
        raise UnsupportedError(f"it computes in {stored}")
    t.state.is_quantised = True
    if (
        t.state.drops_rounding
        and x.array is None
        and all(_is_undone_by(t, node) for node in t.consumers())
    ):
        return _Unrounded(_keep_folded_relu(t, x, scale, zero, dtype))
    scale, zero = (
        _along(t, scale, x, axis, block_size),
        zero and _along(t, zero, x, axis, block_size),
    )
    return _round(t, t.cast(x, "float32"), scale, zero, dtype)


def _only_feeds_products(t: Translation) -> bool:
    """Whether the bytes only go into products that are then scaled back."""

    def are(nodes: list[Any], *names: str) -> bool:
        return all(node is not None and node.op_type in names for node in nodes)

    users = t.consumers(0)
    layers = "MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "QAttention"
    if not (
        users and are(users + t.consumers(2), *layers) and are(t.consumers(1), "Mul", *layers[2:])
    ):
        return False
    return all(are(t.consumers(0, node), "Cast") for node in users if node.op_type in layers[:2])


@translates("DynamicQuantizeLinear")
def quantize_dynamically(t: Translation, x: Value) -> Any:
    if _only_feeds_products(t):
        return x, t.as_value(1.0), t.as_value(0, "uint8")
    low, high = (t.reshape(reductions.reduce(t, end, x, None), ()) for end in ("min", "max"))
    low = t.apply("minimum", low, 0)
    scale = t.apply("div", t.apply("sub", t.apply("maximum", high, 0), low), 255)
    scale = t.apply("where", t.apply("equal", scale, 0), 1, scale)
    zero = _round(t, t.apply("neg", low), scale, None, "uint8")
    return _round(t, x, scale, zero, "uint8"), scale, zero


@translates("MatMulInteger")
def integer_matmul(
    t: Translation, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    rows, cols = _centre(t, a, a_zero, -2), _centre(t, b, b_zero)
    real = matmul(t, rows, cols)
    if a.dtype == "float32":  # its rounding was left out
        return real
    (depth,), axis = t.integers(a.shape[-1], "depth"), -min(b.type.rank, 2)
    spans = [(start, min(_EXACT_DEPTH, depth - start)) for start in range(0, depth, _EXACT_DEPTH)]
    parts = (matmul(t, t.slice(rows, -1, *span), t.slice(cols, axis, *span)) for span in spans)
    exact = t.combine("add", [t.cast(part, "int32") for part in parts])
    t.state.real_products[exact] = real
    return exact


@translates("ConvInteger")
def integer_conv(
    t: Translation,
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    **options: Any,
) -> Value:
    y = images.convolution(t, _centre(t, x, x_zero), _centre(t, weight, weight_zero, 0), **options)
    if x.dtype == "float32":
        return y
    is_cast = all(node is not None and node.op_type == "Cast" for node in t.consumers())
    if not is_cast and np.prod(t.integers(weight.shape[1:], "kernel's size")) > _EXACT_DEPTH:
        raise UnsupportedError("its sums are used as integers, and float32 could round them")
    return t.cast(t.apply("round", y), "int32")


def _requantize(t: Translation, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return _round(t, y, scale, zero, (zero or like).dtype)


@translates("QLinearMatMul", "com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def on_two_quantised(t: Translation, *inputs: Any) -> Value:
    a, b = dequantize(t, *inputs[:3], axis=-2), dequantize(t, *inputs[3:6], axis=-1)
    y = matmul(t, a, b) if t.name == "QLinearMatMul" else t.apply(t.name[7:].lower(), a, b)
    return _requantize(t, y, inputs[6], (*inputs, None)[7], inputs[0])


@translates("QLinearConv")
def quantised_conv(t: Translation, *inputs: Any, **options: Any) -> Value:
    x, weight = dequantize(t, *inputs[:3]), dequantize(t, *inputs[3:6], axis=0)
    bias = (*inputs, None)[8] and dequantize(
        t, inputs[8], t.apply("mul", inputs[1], inputs[4]), axis=0
    )
    return _requantize(
        t, images.convolution(t, x, weight, bias, **options), inputs[6], inputs[7], inputs[0]
    )


@translates("com.microsoft.QLinearGlobalAveragePool")
def quantised_pool(t: Translation, *inputs: Any, channels_last: int = 0) -> Value:
    if channels_last:
        raise UnsupportedError("its channels lie last")
    return _requantize(
        t, images.global_pool(t, dequantize(t, *inputs[:3])), inputs[3], inputs[4], inputs[0]
    )


@translates("com.microsoft.QGemm")
def quantised_gemm(
    t: Translation, *inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    a, b = dequantize(t, *inputs[:3]), dequantize(t, *inputs[3:6], axis=1 - transB)
    bias, scale, zero = (*inputs, None, None, None)[6:9]
    bias = bias and dequantize(t, bias, t.apply("mul", inputs[1], inputs[4]), axis=-1)
    y = products.gemm(t, a, b, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _requantize(t, y, scale, zero, inputs[0]) if scale else y


@translates("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    t: Translation,
    a: Value,
    b: Value,
    scale: Value,
    zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    return matmul(t, a, dequantize(t, b, scale, zero, axis=-1), bias)


@translates("com.microsoft.MatMulIntegerToFloat")
def scaled_matmul(
    t: Translation, a: Value, b: Value, a_scale: Value, b_scale: Value, *rest: Any
) -> Value:
    a_zero, b_zero, bias = (*rest, None, None, None)[:3]
    return dynamic_matmul(t, dequantize(t, a, a_scale, a_zero, axis=-2), b, b_scale, b_zero, bias)


@translates("com.microsoft.QAttention")
def quantised_attention(
    t: Translation,
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    *rest: Any,
    num_heads: int,
    **options: Any,
) -> Value:
    padding, x_zero, weight_zero, past = (*rest, *[None] * 4)[:4]
    x, weight = dequantize(t, x, x_scale, x_zero), dequantize(t, weight, weight_scale, weight_zero)
    return attention.with_projections(
        t, x, weight, bias, padding, past, num_heads=num_heads, **options
    )


def _unpack_fields(packed: np.ndarray, bits: int, rows: int) -> np.ndarray:
    """The low bits of a byte come first."""
    fields = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(fields & (1 << bits) - 1).reshape(rows, -1)


@translates("com.microsoft.MatMulNBits")
def narrow_matmul(
    t: Translation,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    if groups is not None or bits not in (2, 4, 8):
        raise UnsupportedError("its inputs are reordered, or its weights do not divide a byte")
    t.state.is_quantised = True
    levels = _unpack_fields(require_constant(b, "weight"), bits, N).reshape(N, -1, block_size)
    offsets = (
        require_constant(zeros, "zero point")
        if zeros
        else np.full(levels.shape[:2], 2.0 ** (bits - 1))
    )
    offsets = (
        _unpack_fields(offsets, bits, N) if offsets.dtype == np.uint8 else offsets.reshape(N, -1)
    )
    centred = levels.astype(np.float32) - offsets[:, : levels.shape[1], None].astype(np.float32)
    weight = (centred * require_constant(scales, "scale").reshape(N, -1, 1)).reshape(N, -1)[:, :K]
    return matmul(t, a, constant(weight.T), bias)


@translates("com.microsoft.QEmbedLayerNormalization")
def quantised_embedding(t: Translation, *inputs: Any, epsilon: float = 1e-12) -> Any:
    given: tuple[Any, ...] = (*inputs, *[None] * 5)
    stored = zip(given[2:7], given[8:13], given[13:18], strict=True)
    weights = (table and dequantize(t, table, scale, zero) for table, scale, zero in stored)
    return embed_and_norm(t, *given[:2], *weights, given[7], epsilon=epsilon)
