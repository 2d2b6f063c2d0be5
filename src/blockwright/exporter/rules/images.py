"""Convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from blockwright.exporter.rules.products import read_layout
from blockwright.exporter.translation import Translation, translates
from blockwright.layout.window import Window
from blockwright.program.build import pooling
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.build.convolution import convolve, convolve_sparse
from blockwright.program.graph import Value

PerAxis = int | Sequence[int]
"""One number may stand for all the axes."""


def _make_window(axes: int, *fields: PerAxis) -> Window:
    tuples = (tuple(field) if isinstance(field, Sequence) else (field,) for field in fields)
    return Window(*((numbers * axes)[:axes] for numbers in tuples))


@translates("convolution")
def convolution(
    t: Translation, x: Value, weight: Value, bias: Value | None, *options: Any
) -> Value:
    stride, padding, dilation, transposed, _, groups = options
    window = _make_window(weight.type.rank - 2, weight.type.dims[2:], stride, dilation, padding)
    return convolve(t, x, weight, bias, window, t.shape, groups, transposed)


@translates("blockwright.convolve")
def sparse_convolution(t: Translation, x: Value, values: Value, *options: Any) -> Value:
    bias, row_starts, block_cols, shape, numbers, transposed, _, backward = options
    if backward:
        raise UnsupportedError("it is a gradient")
    window, (_, height, columns) = Window.from_numbers(numbers), values.type.dims
    layout = read_layout(row_starts, block_cols, shape, (height, columns // window.taps))
    return convolve_sparse(t, x, layout, values, bias, window, t.shape, transposed)


@translates("max_pool2d", "max_pool2d_with_indices")
def max_pool(
    t: Translation,
    x: Value,
    kernel: PerAxis,
    stride: PerAxis = (),
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value | list[Value]:
    if has_indices := t.name.endswith("indices"):
        t.refuse_later_results("indices")
    window = _make_window(2, kernel, stride or kernel, dilation, padding)
    y = pooling.max_pool(t, x, window, t.shape)
    return [y, y] if has_indices else y


@translates("avg_pool2d")
def average_pool(
    t: Translation,
    x: Value,
    kernel: PerAxis,
    stride: PerAxis = (),
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    window = _make_window(2, kernel, stride or kernel, 1, padding)
    divisor: Value | int = divisor_override or window.taps
    if not divisor_override and (ceil_mode or not count_include_pad):
        divisor = pooling.count_pixels(t, x, window, t.shape, with_padding=count_include_pad)
    return pooling.average_pool(t, x, window, t.shape, divisor)


@translates("_adaptive_avg_pool2d", "adaptive_avg_pool2d", "adaptive_avg_pool1d")
def adaptive_average_pool(t: Translation, x: Value, _: PerAxis) -> Value:
    return pooling.adaptive_pool(t, "mean", x, t.shape[-1 if t.name.endswith("1d") else -2 :])


@translates("adaptive_max_pool2d")
def adaptive_max_pool(t: Translation, x: Value, _: PerAxis) -> list[Value]:
    t.refuse_later_results("indices")
    return [pooling.adaptive_pool(t, "max", x, t.shape[-2:])] * 2
