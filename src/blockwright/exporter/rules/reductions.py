"""Reductions, and the normalisations and softmaxes that are made of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.exporter.symbols import UnsupportedError
from blockwright.exporter.translation import Translation, translates
from blockwright.program.graph import NUMBERS, Value
from blockwright.program.operators import CumSum, Iota, Reduce
from blockwright.program.sizes import product

_FUNCTIONS = {"sum": "sum", "mean": "mean", "prod": "product", "amax": "max", "amin": "min"}
_FUNCTIONS |= {"any": "max", "all": "min"}

Axes = int | Sequence[int] | None


def _as_rows(t: Translation, x: Value, axes: Axes) -> Value:
    """With these axes merged into a last one. None, or no axes, stands for all."""
    rank = x.type.rank
    given = [axes] if isinstance(axes, int) else axes
    last = sorted({axis % rank for axis in given}) if given and rank else list(range(rank))
    kept = [axis for axis in range(rank) if axis not in last]
    x = t.transpose(x if x.dtype in NUMBERS else t.cast(x, "int32"), kept + last)
    return t.reshape(x, (*x.shape[: len(kept)], product(x.shape[len(kept) :])))


def _as_result(t: Translation, rows: Value) -> Value:
    return t.reshape(t.cast(rows, t.result.dtype), t.shape)


@translates(*_FUNCTIONS)
def reduce(t: Translation, x: Value, dim: Axes = None, *_: Any, **__: Any) -> Value:
    x = t.cast(x, "bool" if t.name in ("any", "all") else t.result.dtype)
    return _as_result(t, t.add(Reduce(_FUNCTIONS[t.name]), _as_rows(t, x, dim)))


def _place_of(t: Translation, rows: Value, function: str) -> Value:
    """The first place of the extreme, which a NaN is."""
    is_there = t.apply("equal", rows, t.add(Reduce(function), rows))
    is_there = t.apply("or", is_there, t.apply("not", t.apply("equal", rows, rows)))
    return t.add(Reduce("min"), t.apply("where", is_there, t.add(Iota(rows.shape[-1])), 2**62))


@translates("argmax", "argmin")
def place(t: Translation, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return _as_result(t, _place_of(t, _as_rows(t, x, dim), t.name[3:]))


@translates("max", "min")
def extreme(t: Translation, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value):
        return t.apply(f"{t.name}imum", *(t.cast(own, t.result.dtype) for own in (x, dim)))
    rows = _as_rows(t, x, dim)
    found = _as_result(t, t.add(Reduce(t.name), rows))
    return found if dim is None else [found, t.reshape(_place_of(t, rows, t.name), t.shape)]


def _centred(t: Translation, rows: Value) -> Value:
    return t.apply("sub", rows, t.add(Reduce("mean"), rows))


@translates("var")
def variance(
    t: Translation,
    x: Value,
    dim: Axes = None,
    unbiased: Any = None,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    lost = next((own for own in (correction, unbiased) if own is not None), 1)
    rows = _centred(t, _as_rows(t, x, dim))
    count = t.apply("maximum", t.apply("sub", t.value(rows.shape[-1], "float32"), float(lost)), 0)
    return _as_result(t, t.apply("div", t.add(Reduce("sum"), t.apply("mul", rows, rows)), count))


@translates("linalg_vector_norm")
def norm(t: Translation, x: Value, ord: float = 2, dim: Axes = None, *_: Any, **__: Any) -> Value:
    rows = _as_rows(t, x, dim)
    if ord == 2:
        return _as_result(t, t.apply("sqrt", t.add(Reduce("sum"), t.apply("mul", rows, rows))))
    size = t.apply("abs", rows)
    if ord in (np.inf, -np.inf):
        return _as_result(t, t.add(Reduce("max" if ord > 0 else "min"), size))
    if ord in (0, 1):
        terms = size if ord else t.cast(t.cast(size, "bool"), "float32")
        return _as_result(t, t.add(Reduce("sum"), terms))
    return _as_result(t, t.apply("pow", t.add(Reduce("sum"), t.apply("pow", size, ord)), 1 / ord))


@translates("cumsum")
def cumsum(t: Translation, x: Value, dim: int, **_: Any) -> Value:
    x = t.cast(x, t.result.dtype)
    return t.cast(t.move(t.add(CumSum(), _as_rows(t, x, dim)), -1, dim), x.dtype) if x.shape else x


def softmax_of_rows(t: Translation, rows: Value, *, as_log: bool = False) -> Value:
    below = t.apply("sub", rows, t.add(Reduce("max"), rows))
    total = t.add(Reduce("sum"), shares := t.apply("exp", below))
    if as_log:
        return t.apply("sub", below, t.apply("log", total))
    return t.apply("mul", shares, t.apply("div", 1, total))


@translates("softmax", "_softmax", "log_softmax", "_log_softmax")
def softmax(t: Translation, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    rows = softmax_of_rows(t, _as_rows(t, t.cast(x, t.result.dtype), dim), as_log="log" in t.name)
    return t.move(rows, -1, dim) if x.shape else t.reshape(rows, ())


def _scaled(
    t: Translation, x: Value, weight: Value | None, bias: Value | None, after: int = 0
) -> Value:
    """`after` axes of `x` follow those that the weight and bias have."""
    for function, own in (("mul", weight), ("add", bias)):
        if own is not None:
            x = t.apply(function, x, t.reshape(own, (*own.shape, *[1] * after)))
    return x


def _normalised(t: Translation, rows: Value, eps: float) -> Value:
    spread = t.apply("add", t.add(Reduce("mean"), t.apply("mul", rows, rows)), eps)
    return t.reshape(t.apply("mul", rows, t.apply("div", 1, t.apply("sqrt", spread))), t.shape)


@translates("layer_norm")
def layer_norm(
    t: Translation,
    x: Value,
    shape: Sequence[Any],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    rows = _centred(t, _as_rows(t, x, range(-len(shape), 0)))
    return _scaled(t, _normalised(t, rows, eps), weight, bias)


@translates("rms_norm")
def rms_norm(
    t: Translation,
    x: Value,
    shape: Sequence[Any],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    rows = _as_rows(t, x, range(-len(shape), 0))
    return _scaled(t, _normalised(t, rows, 2.0**-23 if eps is None else eps), weight, None)


@translates("group_norm")
def group_norm(
    t: Translation,
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    rows = t.reshape(x, (x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])))
    return _scaled(t, _normalised(t, _centred(t, rows), eps), weight, bias, x.type.rank - 2)


@translates("_native_batch_norm_legit_no_training")
def batch_norm(
    t: Translation,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    _: float,
    eps: float,
) -> list[Value]:
    """As a scale and a shift, which fold into a product before it."""
    if t.uses_later_results:
        raise UnsupportedError("its statistics are used")
    scale = _scaled(
        t, t.apply("div", 1, t.apply("sqrt", t.apply("add", variance, eps))), weight, None
    )
    shift = _scaled(t, t.apply("neg", mean), scale, bias)
    return [_scaled(t, x, scale, shift, x.type.rank - 2)] * 3
