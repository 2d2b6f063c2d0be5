"""Convolution, pooling and resizing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from blockwright.importer.rules.products import activate
from blockwright.importer.shape_values import as_fraction
from blockwright.importer.translation import Translation, translates
from blockwright.layout.window import Window
from blockwright.program import sizes
from blockwright.program.build import pooling, reductions, resizing, shapes
from blockwright.program.build.builder import UnsupportedError, require_constant
from blockwright.program.build.convolution import convolve, convolve_transposed
from blockwright.program.graph import Value
from blockwright.program.sizes import Size, product

Numbers = Sequence[int] | None


class _Sliding(NamedTuple):
    window: Window
    after: tuple[int, ...]
    """The padding at the end of each axis."""
    counts: tuple[Size, ...]


def _make_window(
    kernel: Sequence[int], strides: Numbers, dilations: Numbers, before: Numbers
) -> Window:
    ones = [1] * len(kernel)
    axes = zip(kernel, strides or ones, dilations or ones, before or [0] * len(kernel), strict=True)
    return Window.from_numbers([number for axis in axes for number in axis])


def _extents(window: Window) -> list[int]:
    return [(n - 1) * gap + 1 for n, gap in zip(window.kernel, window.dilation, strict=True)]


def _share_padding(t: Translation, totals: Sequence[Size], is_upper: bool) -> list[int]:
    """As `pads`. With `is_upper`, an odd one's extra pixel goes at the end."""
    known = t.integers(list(totals), "padding")
    small, large = [n // 2 for n in known], [n - n // 2 for n in known]
    return small + large if is_upper else large + small


def _slide(
    t: Translation,
    x: Value,
    kernel_shape: Sequence[int],
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **others: Any,
) -> _Sliding:
    if others:
        raise UnsupportedError(f"it has the attribute {min(others)}")
    window, axes = _make_window(kernel_shape, strides, dilations, None), len(kernel_shape)
    spans = list(zip(x.shape[2:], _extents(window), window.stride, strict=True))
    if auto_pad.startswith("SAME"):
        totals = [
            sizes.call("max", (n - 1) // step * step + extent - n, 0) for n, extent, step in spans
        ]
        pads = _share_padding(t, totals, auto_pad == "SAME_UPPER")
    pads, counts = pads if pads and auto_pad != "VALID" else [0] * 2 * axes, []
    for (size, extent, stride), before, after in zip(spans, pads[:axes], pads[axes:], strict=True):
        last = (size + before + after - extent + (stride - 1) * ceil_mode) // stride
        counts.append(
            1 + (sizes.call("min", last, (size + before - 1) // stride) if ceil_mode else last)
        )
    window = _make_window(kernel_shape, strides, dilations, pads[:axes])
    return _Sliding(window, tuple(pads[axes:]), tuple(counts))


@translates("Conv", "com.microsoft.FusedConv")
def convolution(
    t: Translation,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    group: int = 1,
    activation: str = "",
    **options: Any,
) -> Value:
    kernel = t.integers(weight.shape[2:], "kernel's size")
    options["kernel_shape"] = kernel
    window, after, counts = _slide(t, x, **options)
    # This fixes the number of channels.
    x = t.reshape(x, (x.shape[0], weight.shape[1] * group, *x.shape[2:]))
    if window.padding != after:
        x = t.move_axis(
            shapes.pad(t, t.move_axis(x, 1, -1), (0, *window.padding, 0), (0, *after, 0)), -1, 1
        )
        window = window._replace(padding=(0,) * len(after))
    y = convolve(t, x, weight, bias, window, (x.shape[0], weight.shape[0], *counts), group)
    return activate(t, t.apply("add", y, residual) if residual else y, activation)


@translates("ConvTranspose")
def transposed_convolution(
    t: Translation,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    auto_pad: str = "NOTSET",
    output_padding: Numbers = None,
    output_shape: Numbers = None,
) -> Value:
    kernel = t.integers(weight.shape[2:], "kernel's size")
    window, axes = _make_window(kernel, strides, dilations, None), len(kernel)
    spans = zip(
        x.shape[2:], window.stride, _extents(window), output_padding or [0] * axes, strict=True
    )
    whole = [(size - 1) * stride + extent + more for size, stride, extent, more in spans]
    if output_shape or auto_pad.startswith("SAME"):
        scaled = [size * stride for size, stride in zip(x.shape[2:], window.stride, strict=True)]
        counts: Sequence[Size] = output_shape[-axes:] if output_shape else scaled
        totals = [
            sizes.call("max", size - count, 0) for size, count in zip(whole, counts, strict=True)
        ]
        pads = _share_padding(t, totals, auto_pad == "SAME_UPPER")
    else:
        pads = pads or [0] * 2 * axes
        counts = [size - pads[axis] - pads[axis + axes] for axis, size in enumerate(whole)]
    window = _make_window(kernel, strides, dilations, pads[:axes])
    shape = x.shape[0], weight.shape[1] * group, *counts
    return convolve_transposed(t, x, weight, bias, window, shape, group)


@translates("MaxPool")
def max_pool(
    t: Translation, x: Value, *, kernel_shape: Any, storage_order: int = 0, **options: Any
) -> Value:
    window, _, counts = _slide(t, x, kernel_shape, **options)
    return pooling.max_pool(t, x, window, (*x.shape[:2], *counts))


@translates("AveragePool")
def average_pool(
    t: Translation, x: Value, *, kernel_shape: Any, count_include_pad: int = 0, **options: Any
) -> Value:
    window, after, counts = _slide(t, x, kernel_shape, **options)
    if options.get("ceil_mode") and count_include_pad and max(window.dilation) > 1:
        # No source framework writes this form, which would have settled it.
        raise UnsupportedError("runtimes disagree on its divisor where a window overhangs")
    shape, divisor = (*x.shape[:2], *counts), window.taps
    if options.get("ceil_mode") or (any(window.padding + after) and not count_include_pad):
        counted = pooling.count_pixels(t, x, window, shape, after if count_include_pad else None)
        return pooling.average_pool(t, x, window, shape, counted)
    return pooling.average_pool(t, x, window, shape, divisor)


@translates("LpPool")
def norm_pool(t: Translation, x: Value, *, kernel_shape: Any, p: int = 2, **options: Any) -> Value:
    window, _, counts = _slide(t, x, kernel_shape, **options)
    powers = t.apply("pow", t.apply("abs", x), p)
    return t.apply(
        "pow", pooling.average_pool(t, powers, window, (*x.shape[:2], *counts), 1), 1 / p
    )


@translates("GlobalAveragePool", "GlobalMaxPool")
def global_pool(t: Translation, x: Value) -> Value:
    rows = t.reshape(x, (*x.shape[:2], product(x.shape[2:])))
    y = reductions.reduce(t, "max" if "Max" in t.name else "mean", rows, -1)
    return t.reshape(y, (*x.shape[:2], *[1] * (x.type.rank - 2)))


def _scale_size(size: Size, factor: float) -> Size:
    if isinstance(size, int):
        return math.floor(size * factor)
    if (ratio := as_fraction(factor)) is None:
        raise UnsupportedError(f"it scales a size that varies by {factor:g}")
    return size * ratio[0] // ratio[1]


def _find_positions(
    t: Translation, old: Size, new: Size, factor: float | None, mapping: str
) -> Value:
    """Where each new element lies among the old."""
    before, after = (t.as_value(size, "float32") for size in (old, new))
    scale = t.apply("div", after, before) if factor is None else t.as_value(factor)
    if mapping == "align_corners":
        # The standard and ONNX Runtime disagree on whether the new size is rounded first.
        if (
            factor is not None
            and not float(factor * (old if isinstance(old, int) else 1)).is_integer()
        ):
            raise UnsupportedError("it aligns corners at a size that is not whole")
        spans = t.apply("sub", before, 1), t.apply("maximum", t.apply("sub", after, 1), 1)
        return t.apply(
            "div", t.apply("mul", shapes.arange(t, 0, new, 1, "float32"), spans[0]), spans[1]
        )
    if mapping not in ("asymmetric", "half_pixel", "pytorch_half_pixel"):
        raise UnsupportedError(f"its coordinates are {mapping}")
    half = 0.5 * (mapping != "asymmetric")
    positions = t.apply(
        "sub", t.apply("div", shapes.arange(t, half, new, 1, "float32"), scale), half
    )
    is_single = t.apply("equal", after, 1)
    return t.apply("where", is_single, 0, positions) if mapping.startswith("pytorch") else positions


def _round_positions(t: Translation, positions: Value, how: str) -> Value:
    """So that the whole part of each is the nearest element."""
    if how in ("ceil", "round_prefer_floor"):
        return t.apply("ceil", t.apply("sub", positions, 0.5 * (how != "ceil")))
    return t.apply("add", positions, 0.5 * (how == "round_prefer_ceil"))


@translates("Resize")
def resize(
    t: Translation,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    new_sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = resizing.CUBIC_SHARPNESS,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Numbers = None,
) -> Value:
    if antialias or keep_aspect_ratio_policy != "stretch":
        raise UnsupportedError("it antialiases, or keeps the aspect ratio")
    axes = t.axes(axes, x.type.rank) if axes else range(x.type.rank)
    factors: Sequence[Any] = [None] * len(axes)
    if scales is not None and product(scales.shape):
        factors = require_constant(scales, "scale").tolist()
        counts = [_scale_size(x.shape[axis], n) for axis, n in zip(axes, factors, strict=True)]
    else:
        counts = t.sizes(new_sizes, "size")
    positions = {
        axis: _find_positions(t, x.shape[axis], count, factor, coordinate_transformation_mode)
        for axis, count, factor in zip(axes, counts, factors, strict=True)
        if count != x.shape[axis] or factor not in (None, 1)
    }
    if mode == "nearest":
        rounded = {axis: _round_positions(t, at, nearest_mode) for axis, at in positions.items()}
        return resizing.resize(t, x, rounded, "floor")
    if x.dtype != "float32" or mode not in ("linear", "cubic"):
        raise UnsupportedError(f"it resizes {x.dtype} in the mode {mode!r}")
    return resizing.resize(
        t, x, positions, mode, cubic_coeff_a, drops_outside=bool(exclude_outside)
    )
