"""Reductions, softmax and normalisation layers."""

from typing import Any

from blockwright.exporter.translation import Translation, require_size, translates
from blockwright.program.build import norms, reductions
from blockwright.program.build.reductions import Axes
from blockwright.program.graph import Value
from blockwright.program.sizes import Shape

_FUNCTIONS = {"sum": "sum", "mean": "mean", "prod": "product", "amax": "max", "amin": "min"}
_FUNCTIONS |= {"any": "max", "all": "min"}


@translates(*_FUNCTIONS)
def reduce(t: Translation, x: Value, dim: Axes = None, *_: Any, **__: Any) -> Value:
    x = t.cast(x, "bool" if t.name in ("any", "all") else t.dtype)
    return t.as_result(reductions.reduce(t, _FUNCTIONS[t.name], x, dim))


@translates("argmax", "argmin")
def arg_extreme(t: Translation, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return t.as_result(reductions.find_extreme(t, t.name.removeprefix("arg"), x, dim))


@translates("max", "min")
def extreme(t: Translation, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value):  # the overload for two tensors
        return t.apply(f"{t.name}imum", t.cast(x, t.dtype), t.cast(dim, t.dtype))
    values = t.as_result(reductions.reduce(t, t.name, x, dim))
    if dim is None:
        return values
    return values, t.reshape(reductions.find_extreme(t, t.name, x, dim), t.shape)


@translates("sort")
def sort(t: Translation, x: Value, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return reductions.sort(t, x, dim, descending=descending)


@translates("topk")
def top_k(t: Translation, x: Value, k: Any, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    return reductions.sort(t, x, dim, require_size(k), descending=largest)


@translates("var")
def variance(
    t: Translation, x: Value, dim: Axes = None, unbiased: Any = None, *_: Any, **options: Any
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = next(n for n in (options.get("correction"), unbiased, 1) if n is not None)
    return t.as_result(reductions.variance(t, x, dim, float(correction)))


@translates("linalg_vector_norm")
def norm(t: Translation, x: Value, ord: float = 2, dim: Axes = None, *_: Any, **__: Any) -> Value:
    return t.as_result(reductions.vector_norm(t, x, dim, ord))


@translates("cumsum")
def cumsum(t: Translation, x: Value, dim: int, **_: Any) -> Value:
    return reductions.cumsum(t, t.cast(x, t.dtype), dim)


@translates("softmax", "_softmax", "log_softmax", "_log_softmax")
def softmax(t: Translation, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    return reductions.softmax(t, t.cast(x, t.dtype), dim, log="log" in t.name)


@translates("layer_norm")
def layer_norm(
    t: Translation,
    x: Value,
    shape: Shape,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    y = t.as_result(norms.layer_norm(t, x, len(shape), eps))
    return norms.scale_and_shift(t, y, weight, bias)


@translates("rms_norm")
def rms_norm(t: Translation, x: Value, shape: Any, weight: Any = None, eps: Any = None) -> Value:
    y = t.as_result(norms.rms_norm(t, x, len(shape), 2.0**-23 if eps is None else eps))
    return norms.scale_and_shift(t, y, weight, None)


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
    y = t.as_result(norms.group_norm(t, x, groups, eps))
    return norms.scale_and_shift(t, y, weight, bias, x.type.rank - 2)


@translates("_native_batch_norm_legit_no_training")
def batch_norm(t: Translation, x: Value, *options: Any) -> list[Value]:
    weight, bias, mean, variance, _, eps = options
    t.refuse_later_results("statistics")
    return [norms.batch_norm(t, x, weight, bias, mean, variance, eps)] * 3
