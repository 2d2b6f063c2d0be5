"""Convolution and pooling. They work with channels last, and the transposes between them cancel."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.exporter.rules.shapes import padded
from blockwright.exporter.symbols import UnsupportedError
from blockwright.exporter.translation import Translation, stored, translates
from blockwright.program import sizes
from blockwright.program.graph import Value, constant
from blockwright.program.operators import Concat, Conv, Reduce, weights
from blockwright.program.sizes import Size

Pair = Sequence[int]

_MOST_TAPS = 1024


def _pair(given: Any) -> tuple[int, ...]:
    return (*given, *given)[:2] if isinstance(given, Sequence) else (given, given)


def _channels_last(t: Translation, x: Value) -> Value:
    return t.transpose(x if x.type.rank == 4 else t.reshape(x, (1, *x.shape)), (0, 2, 3, 1))


def _channels_first(t: Translation, y: Value) -> Value:
    return t.reshape(t.transpose(y, (0, 3, 1, 2)), t.shape)


def _taps(
    t: Translation, x: Value, counts: Sequence[Size], window: Pair, stride: Pair, dilation: Pair
) -> list[Value]:
    """What each place in the window sees."""
    if math.prod(window) > _MOST_TAPS:
        raise UnsupportedError(f"its window has over {_MOST_TAPS} places")
    return [
        t.slice(
            t.slice(x, 1, row * dilation[0], counts[0], stride[0]),
            2,
            col * dilation[1],
            counts[1],
            stride[1],
        )
        for row, col in itertools.product(*map(range, window))
    ]


def _combined(t: Translation, function: str, parts: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(t.apply, function), parts)


@translates("convolution")
def convolution(
    t: Translation,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    transposed: bool,
    _: Pair,
    groups: int,
) -> Value:
    if transposed or weight.type.rank > 4 or x.dtype != "float32":
        raise UnsupportedError("it is transposed, in 3 dimensions or of integers")
    kernel, counts = stored(weight, "weight"), t.shape[2:]
    if kernel.ndim == 3:
        x, kernel, counts = (
            t.reshape(x, (*x.shape[:2], 1, x.shape[2])),
            kernel[:, :, None],
            (1, *counts),
        )
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    stride, dilation, margins = _pair(stride), _pair(dilation), (0, *_pair(padding), 0)
    x, (outs, ins, *window) = padded(t, _channels_last(t, x), margins, margins, 0), kernel.shape
    if groups == outs > 1 == ins:
        taps = _taps(t, x, counts, window, stride, dilation)
        factors = map(constant, kernel.reshape(outs, -1).T)
        y = _combined(t, "add", [t.apply("mul", *own) for own in zip(taps, factors, strict=True)])
    else:
        op, parts = Conv(outs // groups, tuple(window), stride, dilation), []
        for group, own in enumerate(np.split(kernel.transpose(0, 2, 3, 1), groups)):
            values = constant(weights.pack_dense(own.reshape(len(own), -1)))
            parts.append(t.add(op, t.slice(x, 3, group * ins, ins), values, None, None, None))
        y = t.add(Concat(3), *parts) if groups > 1 else parts[0]
    return _channels_first(t, y if bias is None else t.apply("add", y, bias))


def _pooled(
    t: Translation,
    x: Value,
    window: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    fill: float,
    function: str,
) -> Value:
    """`x` has channels last. It is padded as far as the last window reaches."""
    counts = t.shape[-2:]
    after = [
        sizes.call(
            "max",
            (counts[i] - 1) * stride[i]
            + (window[i] - 1) * dilation[i]
            + 1
            - x.shape[i + 1]
            - padding[i],
            0,
        )
        for i in (0, 1)
    ]
    x = padded(t, x, (0, *padding, 0), (0, *after, 0), fill)
    return _combined(t, function, _taps(t, x, counts, window, stride, dilation))


@translates("max_pool2d")
def max_pool(
    t: Translation,
    x: Value,
    window: Pair,
    stride: Pair = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    x, window, stride = (
        _channels_last(t, t.cast(x, "float32")),
        _pair(window),
        _pair(stride or window),
    )
    most = _pooled(t, x, window, stride, _pair(padding), _pair(dilation), -math.inf, "maximum")
    return t.cast(_channels_first(t, most), t.result.dtype)


@translates("max_pool2d_with_indices")
def max_pool_with_indices(t: Translation, *given: Any, **named: Any) -> list[Value]:
    if t.uses_later_results:
        raise UnsupportedError("its indices are used")
    return [max_pool(t, *given, **named)] * 2


@translates("avg_pool2d")
def average_pool(
    t: Translation,
    x: Value,
    window: Pair,
    stride: Pair = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    x, window, stride, padding = (
        _channels_last(t, x),
        *map(_pair, (window, stride or window, padding)),
    )
    total = _pooled(t, x, window, stride, padding, (1, 1), 0, "add")
    divisor: Any = divisor_override or math.prod(window)
    if not divisor_override and (ceil_mode or not count_include_pad):
        counted = [
            size + 2 * own * count_include_pad
            for size, own in zip(x.shape[1:3], padding, strict=True)
        ]
        ones = t.expand(t.value(1.0), (1, *counted, 1))
        divisor = _pooled(
            t, ones, window, stride, (0, 0) if count_include_pad else padding, (1, 1), 0, "add"
        )
    return _channels_first(t, t.apply("div", total, divisor))


@translates(
    "_adaptive_avg_pool2d", "adaptive_avg_pool2d", "adaptive_avg_pool1d", "adaptive_max_pool2d"
)
def adaptive_pool(t: Translation, x: Value, _: Pair) -> Any:
    op = Reduce("max" if "max" in t.name else "mean")
    if op.function == "max" and t.uses_later_results:
        raise UnsupportedError("its indices are used")
    axes = int(t.name[-2])
    if t.shape[-axes:] == (1, 1):
        x = t.reshape(x, (*x.shape[:-2], 1, sizes.product(x.shape[-2:])))
    for axis in range(-axes, 0):
        size, count, rows = x.shape[axis], t.shape[axis], t.move(x, axis, -1)
        if size == count:
            pooled = rows
        elif size // count * count == size:
            rows = t.reshape(rows, (*rows.shape[:-1], count, size // count))
            pooled = t.reshape(t.add(op, rows), rows.shape[:-1])
        elif isinstance(count, int):
            edges = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
            parts = [t.add(op, t.slice(rows, -1, a, b - a)) for a, b in edges]
            pooled = t.add(Concat(rows.type.rank - 1), *parts)
        else:
            raise UnsupportedError("its output's size varies")
        x = t.move(pooled, -1, axis)
    return [x, x] if op.function == "max" else x
