"""Elementwise operators."""

import math
from functools import partial, reduce
from typing import Any

from blockwright.importer.tensors import dtype_of, type_name
from blockwright.importer.translation import Translation, translates
from blockwright.program.build import elementwise
from blockwright.program.build.builder import GraphBuilder, UnsupportedError
from blockwright.program.build.elementwise import Computation, compute_in
from blockwright.program.graph import Value
from blockwright.program.operators import Elementwise


def _divide(g: GraphBuilder, a: Value, b: Value) -> Value:
    """A norm's division becomes a product, as in the norms that are not spelt out."""
    if b.op == Elementwise("sqrt") and b.shape[-1:] == (1,) != a.shape[-1:]:
        return g.apply("mul", a, g.apply("div", 1, b))
    return g.apply("div" if a.dtype == "float32" else "trunc_div", a, b)


def _softplus(g: GraphBuilder, x: Value) -> Value:
    tail = g.apply("log1p", g.apply("exp", g.apply("neg", g.apply("abs", x))))
    return g.apply("add", g.apply("relu", x), tail)


def _hyperbolic(g: GraphBuilder, x: Value, *, is_odd: bool) -> Value:
    up, down = (g.apply("expm1" if is_odd else "exp", z) for z in (x, g.apply("neg", x)))
    return g.apply("mul", g.apply("sub" if is_odd else "add", up, down), 0.5)


def _atanh(g: GraphBuilder, x: Value) -> Value:
    return g.apply(
        "mul", g.apply("sub", g.apply("log1p", x), g.apply("log1p", g.apply("neg", x))), 0.5
    )


_FUNCTIONS: dict[str, Computation] = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Neg", "Abs", "Sqrt", "Exp", "Log")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tanh", "Erf", "Sigmoid", "Log1p", "Expm1")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor", "Not")},
    "Div": _divide,
    "Sign": elementwise.sign,
    "Relu": elementwise.relu,
    "Softplus": _softplus,
    "Reciprocal": lambda g, x: g.apply("div", 1, x),
    "Tan": lambda g, x: g.apply("div", g.apply("sin", x), g.apply("cos", x)),
    "Sinh": partial(_hyperbolic, is_odd=True),
    "Cosh": partial(_hyperbolic, is_odd=False),
    "Atanh": _atanh,
}
_RELATIONS = {
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
}
_JOINS = {"Max": "maximum", "Min": "minimum", "Sum": "add", "Mean": "add"}


def _with_plain_numbers(t: Translation, operands: tuple[Value, ...]) -> list[Value]:
    """A stored number loses its axes if they change nothing, since the passes look for none."""
    rank = max((x.type.rank for x in operands if x.array is None), default=-1)
    return [
        t.reshape(x, ()) if x.array is not None and x.array.size == 1 and x.type.rank <= rank else x
        for x in operands
    ]


@translates(*_FUNCTIONS)
def apply(t: Translation, *operands: Value) -> Value:
    return compute_in(t, operands[0].dtype, _FUNCTIONS[t.name], *_with_plain_numbers(t, operands))


@translates("And", "Or", "Xor", "Not")
def logical(t: Translation, *operands: Value) -> Value:
    return t.apply(t.name.lower(), *_with_plain_numbers(t, operands))


@translates("Floor", "Ceil", "Round")
def round_(t: Translation, x: Value) -> Value:
    return t.apply(t.name.lower(), x)


@translates(*_JOINS)
def join(t: Translation, *operands: Value) -> Value:
    y = reduce(partial(compute_in, t, operands[0].dtype, _JOINS[t.name]), operands)
    return t.apply("div", y, len(operands)) if t.name == "Mean" else y


@translates(*_RELATIONS)
def compare(t: Translation, a: Value, b: Value) -> Value:
    wide = a.dtype if a.dtype in ("float32", "int64") else "int32"
    a, b = (t.cast(x, wide) for x in _with_plain_numbers(t, (a, b)))
    return elementwise.compare(t, _RELATIONS[t.name], a, b)


@translates("Pow")
def power(t: Translation, base: Value, exponent: Value) -> Value:
    base, exponent = _with_plain_numbers(t, (base, exponent))
    return elementwise.power(t, base, t.cast(exponent, "float32"))


@translates("Mod")
def remainder(t: Translation, a: Value, b: Value, *, fmod: int = 0) -> Value:
    function = partial(elementwise.remainder, division="trunc_div" if fmod else "floor_div")
    return compute_in(t, a.dtype, function, a, b)


@translates("Where")
def where(t: Translation, condition: Value, a: Value, b: Value) -> Value:
    return t.apply("where", *_with_plain_numbers(t, (condition, a, b)))


@translates("Clip")
def clip(t: Translation, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return elementwise.clamp(t, x, *(limit and t.reshape(limit, ()) for limit in (low, high)))


@translates("IsNaN")
def is_nan(t: Translation, x: Value) -> Value:
    return elementwise.is_nan(t, x)


@translates("IsInf")
def is_inf(
    t: Translation, x: Value, *, detect_negative: int = 1, detect_positive: int = 1
) -> Value:
    limits = [-math.inf] * detect_negative + [math.inf] * detect_positive
    return t.combine("or", [t.apply("equal", x, limit) for limit in limits or [math.nan]])


@translates("Cast")
def cast(t: Translation, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    # Exporters do their arithmetic on sizes in float64.
    is_size = type_name(to) == "double" and t.state.shapes.read(x) is not None
    dtype = dtype_of(to, is_stored=is_size and t.consumers() != [None])
    return (
        t.state.real_products.get(x, t.cast(x, dtype)) if dtype == "float32" else t.cast(x, dtype)
    )


@translates("CastLike")
def cast_like(t: Translation, x: Value, like: Value, **_: Any) -> Value:
    if (stored := t.state.stored_types.get(like)) in ("double", "int4", "uint4"):
        raise UnsupportedError(f"it computes in {stored}")
    return t.cast(x, like.dtype)


@translates("LeakyRelu")
def leaky_relu(t: Translation, x: Value, *, alpha: float = 0.01) -> Value:
    return elementwise.leaky_relu(t, x, alpha)


@translates("Elu")
def elu(t: Translation, x: Value, *, alpha: float = 1.0) -> Value:
    return elementwise.elu(t, x, alpha)


@translates("Gelu", "com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(
    t: Translation, x: Value, bias: Value | None = None, *, approximate: str = "none"
) -> Value:
    is_tanh = approximate == "tanh" or t.name == "FastGelu"
    return t.apply("gelu_tanh" if is_tanh else "gelu", t.apply("add", x, bias) if bias else x)


@translates("com.microsoft.QuickGelu")
def quick_gelu(t: Translation, x: Value, *, alpha: float = 1.702) -> Value:
    return t.apply("mul", x, t.apply("sigmoid", t.apply("mul", x, alpha)))
