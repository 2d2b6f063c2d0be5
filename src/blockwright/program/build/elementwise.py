"""Arithmetic and activations that take several of a program's elementwise functions."""

import math
from collections.abc import Callable

from blockwright.program.build.builder import GraphBuilder, Operand, UnsupportedError
from blockwright.program.build.simplify import scalar_constant
from blockwright.program.graph import NUMBERS, Value

Computation = str | Callable[..., Value]
"""The name of an elementwise function, or a decomposition such as those in this file."""


def compute_in(g: GraphBuilder, dtype: str, function: Computation, *operands: Operand) -> Value:
    """Convert the operands to `dtype` and apply `function`. A narrow dtype goes through int32."""
    wide = dtype if dtype in NUMBERS else "int32"
    values = [g.cast(g.as_value(operand, dtype), wide) for operand in operands]
    result = g.apply(function, *values) if isinstance(function, str) else function(g, *values)
    return g.cast(result, dtype)


def floor_divide(g: GraphBuilder, a: Value, b: Value) -> Value:
    if a.dtype != "float32":
        return g.apply("floor_div", a, b)
    # A quotient just under a whole number can round up to it.
    quotient = g.apply("floor", g.apply("div", a, b))
    left_over = g.apply("sub", a, g.apply("mul", quotient, b))
    is_too_large = g.apply("less", g.apply("mul", left_over, b), 0)
    return g.apply("where", is_too_large, g.apply("sub", quotient, 1), quotient)


def trunc_divide(g: GraphBuilder, a: Value, b: Value) -> Value:
    is_real = a.dtype == "float32"
    return g.apply("trunc", g.apply("div", a, b)) if is_real else g.apply("trunc_div", a, b)


def remainder(g: GraphBuilder, a: Value, b: Value, division: str = "floor_div") -> Value:
    """It has the sign of `b`, or with "trunc_div" that of `a`."""
    if a.dtype != "float32":
        return g.apply("sub", a, g.apply("mul", g.apply(division, a, b), b))
    rest = g.apply("fmod", a, b)
    if division == "trunc_div":
        return rest
    has_other_sign = g.apply("less", g.apply("mul", rest, sign(g, b)), 0)
    return g.apply("where", has_other_sign, g.apply("add", rest, b), rest)


def power(g: GraphBuilder, base: Value, exponent: Value) -> Value:
    number = scalar_constant(exponent)
    if number in (1, 2, 3, 4):
        return g.combine("mul", [base] * int(number))
    if base.dtype != "float32":
        raise UnsupportedError("it raises integers to a power")
    if number in (0.5, -0.5):
        return g.apply("sqrt", base) if number > 0 else rsqrt(g, base)
    return g.apply("pow", base, exponent)


def rsqrt(g: GraphBuilder, x: Value) -> Value:
    return g.apply("div", 1, g.apply("sqrt", x))


def logarithm(g: GraphBuilder, x: Value, base: float) -> Value:
    return g.apply("div", g.apply("log", x), math.log(base))


def sign(g: GraphBuilder, x: Value) -> Value:
    is_positive, is_negative = g.apply("less", 0, x), g.apply("less", x, 0)
    return g.apply("sub", g.cast(is_positive, x.dtype), g.cast(is_negative, x.dtype))


def compare(g: GraphBuilder, relation: str, a: Value, b: Value) -> Value:
    """`relation` is "eq", "ne", "lt", "le", "gt" or "ge"."""
    if relation in ("eq", "ne"):
        is_equal = g.apply("equal", a, b)
        return is_equal if relation == "eq" else g.apply("not", is_equal)
    low, high = (a, b) if relation in ("lt", "le") else (b, a)
    return g.apply("less" if relation in ("lt", "gt") else "less_equal", low, high)


def is_nan(g: GraphBuilder, x: Value) -> Value:
    return compare(g, "ne", x, x)


def is_inf(g: GraphBuilder, x: Value) -> Value:
    return g.apply("equal", g.apply("abs", x), math.inf)


def clamp(g: GraphBuilder, x: Value, low: Operand | None, high: Operand | None) -> Value:
    """The limits are converted to the dtype of `x`. None is no limit."""
    x = x if low is None else compute_in(g, x.dtype, "maximum", x, low)
    return x if high is None else compute_in(g, x.dtype, "minimum", x, high)


def relu(g: GraphBuilder, x: Value) -> Value:
    return g.apply("relu", x) if x.dtype == "float32" else clamp(g, x, 0, None)


def leaky_relu(g: GraphBuilder, x: Value, slope: float = 0.01) -> Value:
    return g.apply("where", g.apply("less", x, 0), g.apply("mul", x, slope), x)


def elu(g: GraphBuilder, x: Value, alpha: float = 1, scale: float = 1, rate: float = 1) -> Value:
    """`scale` times `x` where that is positive, and times `alpha * expm1(rate * x)` elsewhere."""
    below_zero = g.apply("mul", g.apply("expm1", g.apply("mul", x, rate)), alpha)
    return g.apply("mul", g.apply("where", g.apply("less", 0, x), x, below_zero), scale)
