"""Convolution, pooling and resizing."""

from collections.abc import Sequence
from typing import Any

from blockwright.exporter.rules.products import read_layout
from blockwright.exporter.translation import Translation, translates
from blockwright.layout.window import Window
from blockwright.program.build import pooling
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.build.convolution import convolve, convolve_sparse, convolve_transposed
from blockwright.program.build.resizing import resize
from blockwright.program.build.shapes import arange
from blockwright.program.graph import Value

PerAxis = int | Sequence[int]
"""One number may stand for all the axes."""


def _make_window(axes: int, *fields: PerAxis) -> Window:
    tuples = (tuple(field) if isinstance(field, Sequence) else (field,) for field in fields)
    return Window(*((numbers * axes)[:axes] for numbers in tuples))


def _count_axes(t: Translation) -> int:
    """From a name such as "max_pool2d"."""
    return int(next(filter(str.isdigit, t.name)))


@translates("convolution")
def convolution(
    t: Translation, x: Value, weight: Value, bias: Value | None, *options: Any
) -> Value:
    stride, padding, dilation, transposed, _, groups = options
    window = _make_window(weight.type.rank - 2, weight.type.dims[2:], stride, dilation, padding)
    return (convolve_transposed if transposed else convolve)(
        t, x, weight, bias, window, t.shape, groups
    )


@translates("blockwright.convolve")
def sparse_convolution(t: Translation, x: Value, values: Value, *options: Any) -> Value:
    bias, row_starts, block_cols, shape, numbers, transposed, _, backward = options
    if backward:
        raise UnsupportedError("it is a gradient")
    window, (_, height, columns) = Window.from_numbers(numbers), values.type.dims
    layout = read_layout(row_starts, block_cols, shape, (height, columns // window.taps))
    return convolve_sparse(t, x, layout, values, bias, window, t.shape, transposed)


@translates(*(f"max_pool{axes}d{kind}" for axes in "123" for kind in ("", "_with_indices")))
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
    window = _make_window(_count_axes(t), kernel, stride or kernel, dilation, padding)
    y = pooling.max_pool(t, x, window, t.shape)
    return [y, y] if has_indices else y


@translates("avg_pool2d", "avg_pool3d")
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
    window = _make_window(_count_axes(t), kernel, stride or kernel, 1, padding)
    divisor: Value | int = divisor_override or window.taps
    if not divisor_override and (ceil_mode or not count_include_pad):
        divisor = pooling.count_pixels(
            t, x, window, t.shape, window.padding if count_include_pad else None
        )
    return pooling.average_pool(t, x, window, t.shape, divisor)


@translates("_adaptive_avg_pool2d", "adaptive_avg_pool2d", "adaptive_avg_pool1d")
def adaptive_average_pool(t: Translation, x: Value, _: PerAxis) -> Value:
    return pooling.adaptive_pool(t, "mean", x, t.shape[-1 if t.name.endswith("1d") else -2 :])


@translates("adaptive_max_pool2d")
def adaptive_max_pool(t: Translation, x: Value, _: PerAxis) -> list[Value]:
    t.refuse_later_results("indices")
    return [pooling.adaptive_pool(t, "max", x, t.shape[-2:])] * 2


_NEAREST = [
    f"{name}{axes}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for axes in "123"
]


@translates(*_NEAREST, "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
@translates("upsample_bicubic2d")
def upsample(t: Translation, x: Value, _: Any, *options: Any) -> Value:
    method = "floor" if "nearest" in t.name else "cubic" if "cubic" in t.name else "linear"
    aligns_corners, *rest = (False, *options) if method == "floor" else options
    factors = dict(enumerate(rest[0] if rest and isinstance(rest[0], Sequence) else rest, 2))
    positions = {}
    for axis in range(2, x.type.rank):
        old, new = (t.as_value(shape[axis], "float32") for shape in (x.shape, t.shape))
        if aligns_corners:
            old, new = t.apply("sub", old, 1), t.apply("maximum", t.apply("sub", new, 1), 1)
        step = t.apply("div", old, new)
        if (factor := factors.get(axis)) and not aligns_corners:
            if isinstance(factor, Value):
                raise UnsupportedError("its scale varies")
            # At an unchanged size, all but the cubic kernel copy the axis whatever the factor.
            keeps_size = t.apply("and", t.apply("equal", old, new), method != "cubic")
            step = t.apply("where", keeps_size, step, 1 / factor)
        is_centred = not aligns_corners and (method != "floor" or "exact" in t.name)
        centres = t.apply("mul", arange(t, 0.5 * is_centred, t.shape[axis], 1, "float32"), step)
        positions[axis] = (
            t.apply("sub", centres, 0.5) if is_centred and method != "floor" else centres
        )
    if method != "floor" and x.dtype != "float32":
        raise UnsupportedError("it interpolates integers")
    return resize(t, x, positions, method)
