"""Elementwise operators, with PyTorch's type promotion spelt out. They serve Python numbers too."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from blockwright.exporter.symbols import UnsupportedError
from blockwright.exporter.translation import Translation, dtype_name, translates
from blockwright.program.build.simplify import scalar_constant
from blockwright.program.graph import NUMBERS, Value

_RENAMED = {"mul": "mul", "maximum": "maximum", "minimum": "minimum", "neg": "neg", "abs": "abs"}
_RENAMED |= {"sym_max": "maximum", "sym_min": "minimum"}
_BITWISE = {f"bitwise_{name}": name for name in ("and", "or", "xor", "not")}
_BITWISE |= {"and_": "and", "or_": "or", "sym_not": "not", "not_": "not"}
_REAL = "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "silu"
_ROUNDING = "round", "floor", "ceil", "trunc"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def _both(*names: str) -> list[str]:
    return [f"{space}.{name}" for name in names for space in ("aten", "python")]


def _computed(t: Translation, function: Callable[..., Value], *given: Any) -> Value:
    """In the result's dtype, or in int32 where that is narrower."""
    dtype = t.result.dtype
    wide = dtype if dtype in NUMBERS else "int32"
    return t.cast(function(*(t.value(t.value(own, dtype), wide) for own in given)), dtype)


@translates(*_both(*_RENAMED))
def plain(t: Translation, *given: Any) -> Value:
    return _computed(t, lambda *values: t.apply(_RENAMED[t.name], *values), *given)


@translates(*_both(*_BITWISE))
def bitwise(t: Translation, *given: Any) -> Value:
    if t.result.dtype == "bool":
        return t.apply(_BITWISE[t.name], *(t.value(own, "bool") for own in given))
    return _computed(t, lambda *values: t.apply(_BITWISE[t.name], *values), *given)


@translates("logical_and", "logical_or", "logical_xor", "logical_not")
def logical(t: Translation, *given: Value) -> Value:
    return t.apply(t.name.removeprefix("logical_"), *(t.value(own, "bool") for own in given))


@translates(*_both("add", "sub"))
def add(t: Translation, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _computed(
        t, lambda a, b, alpha: t.apply(t.name, a, t.apply("mul", b, alpha)), a, b, alpha
    )


@translates(*_REAL)
def real(t: Translation, x: Value) -> Value:
    return t.apply(t.name, t.value(x, t.result.dtype))


@translates("python.sqrt", "python._sym_sqrt", "python.sym_sqrt")
def root_of_number(t: Translation, x: Any) -> Value:
    return t.apply("sqrt", t.value(x, "float32"))


@translates(*_both(*_ROUNDING))
def rounded(t: Translation, x: Any, decimals: int = 0) -> Value:
    if decimals:
        raise UnsupportedError("it rounds to decimals")
    x = t.value(x)
    return t.cast(t.apply(t.name, x) if x.dtype == "float32" else x, t.result.dtype)


@translates("_to_copy", "python.sym_float", "python.sym_int", "python.float")
def converted(t: Translation, x: Any, **_: Any) -> Value:
    return t.value(x, t.result.dtype)


def _floored(t: Translation, a: Value, b: Value) -> Value:
    if a.dtype != "float32":
        return t.apply("floor_div", a, b)
    # A quotient just under a whole number can round up to it.
    near = t.apply("floor", t.apply("div", a, b))
    over = t.apply("less", t.apply("mul", t.apply("sub", a, t.apply("mul", near, b)), b), 0)
    return t.apply("where", over, t.apply("sub", near, 1), near)


@translates("div", "true_divide", "floor_divide", "python.truediv", "python.floordiv")
def divide(t: Translation, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    def quotient(a: Value, b: Value) -> Value:
        if rounding_mode == "floor" or t.name.startswith("floor"):
            return _floored(t, a, b)
        if a.dtype != "float32":
            return t.apply("trunc_div", a, b)
        return t.apply("trunc", t.apply("div", a, b)) if rounding_mode else t.apply("div", a, b)

    return _computed(t, quotient, a, b)


@translates("remainder", "fmod", "python.mod")
def remainder(t: Translation, a: Any, b: Any) -> Value:
    if t.result.dtype == "float32":
        raise UnsupportedError("it takes the remainder of real numbers")
    function = "trunc_div" if t.name == "fmod" else "floor_div"
    return _computed(
        t, lambda a, b: t.apply("sub", a, t.apply("mul", t.apply(function, a, b), b)), a, b
    )


@translates(*_both("pow"))
def power(t: Translation, base: Any, exponent: Any) -> Value:
    def raised(x: Value, y: Value) -> Value:
        number = scalar_constant(y)
        if number in (1, 2, 3, 4):
            total = x
            for _ in range(int(number) - 1):
                total = t.apply("mul", total, x)
            return total
        if x.dtype != "float32":
            raise UnsupportedError("it raises integers to a power")
        root = t.apply("sqrt", x) if number in (0.5, -0.5) else None
        if root is not None:
            return root if number > 0 else t.apply("div", 1, root)
        return t.apply("pow", x, y)

    return _computed(t, raised, base, exponent)


@translates(*_both(*_COMPARISONS))
def compare(t: Translation, a: Any, b: Any) -> Value:
    def example(given: Any) -> Any:
        own = given.meta["val"] if isinstance(given, fx.Node) else given
        return (
            own
            if isinstance(own, torch.Tensor)
            else getattr(torch, t.type_of(own).dtype).is_floating_point * 1.0 or 0
        )

    common = dtype_name(torch.result_type(*map(example, t.node.args[:2])))
    a, b = (t.value(own, common if common in NUMBERS else "int64") for own in (a, b))
    if t.name in ("eq", "ne"):
        return t.apply("equal", a, b) if t.name == "eq" else t.apply("not", t.apply("equal", a, b))
    function = "less" if t.name[1] == "t" else "less_equal"
    return t.apply(function, *((a, b) if t.name[0] == "l" else (b, a)))


@translates("where", "python.sym_ite")
def where(t: Translation, holds: Any, a: Any, b: Any) -> Value:
    return t.apply(
        "where", t.value(holds, "bool"), *(t.value(own, t.result.dtype) for own in (a, b))
    )


@translates("clamp", "hardtanh")
def clamp(t: Translation, x: Value, min: Any = None, max: Any = None) -> Value:
    if t.name == "hardtanh":
        min, max = -1 if min is None else min, 1 if max is None else max
    for function, limit in (("maximum", min), ("minimum", max)):
        if limit is not None:
            x = _computed(t, lambda *own, function=function: t.apply(function, *own), x, limit)
    return x


@translates("relu")
def relu(t: Translation, x: Value) -> Value:
    return t.apply("relu", x) if x.dtype == "float32" else clamp(t, x, 0)


@translates("gelu")
def gelu(t: Translation, x: Value, approximate: str = "none") -> Value:
    return t.apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


@translates("leaky_relu")
def leaky_relu(t: Translation, x: Value, slope: float = 0.01) -> Value:
    return t.apply("where", t.apply("less", x, 0), t.apply("mul", x, slope), x)


@translates("elu")
def elu(t: Translation, x: Value, alpha: float = 1, scale: float = 1, inner: float = 1) -> Value:
    below = t.apply("mul", t.apply("expm1", t.apply("mul", x, inner)), alpha)
    return t.apply("mul", t.apply("where", t.apply("less", 0, x), x, below), scale)


@translates("rsqrt", "reciprocal")
def inverse(t: Translation, x: Value) -> Value:
    x = t.value(x, t.result.dtype)
    return t.apply("div", 1, t.apply("sqrt", x) if t.name == "rsqrt" else x)


@translates("log2", "log10")
def logarithm(t: Translation, x: Value) -> Value:
    return t.apply("div", t.apply("log", t.value(x, "float32")), math.log(int(t.name[3:])))


@translates("sign")
def sign(t: Translation, x: Value) -> Value:
    def of(x: Value) -> Value:
        return t.apply("sub", *(t.cast(t.apply("less", *own), x.dtype) for own in ((0, x), (x, 0))))

    return _computed(t, of, x)


@translates("isnan", "isinf")
def classify(t: Translation, x: Value) -> Value:
    x = t.cast(x, "float32")
    if t.name == "isnan":
        return t.apply("not", t.apply("equal", x, x))
    return t.apply("equal", t.apply("abs", x), math.inf)
