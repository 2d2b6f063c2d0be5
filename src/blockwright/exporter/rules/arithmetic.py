"""Elementwise operators, with PyTorch's type promotion spelt out. They serve Python numbers too."""

from functools import partial
from typing import Any

import torch
from torch import fx

from blockwright.exporter.translation import Translation, dtype_name, translates
from blockwright.program.build import elementwise
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.build.elementwise import Computation, compute_in
from blockwright.program.graph import NUMBERS, Value

# The functions that compute in their result's dtype, and so need no rule but `promote`.
_ON_TENSORS_AND_NUMBERS: dict[str, Computation] = {
    **{name: name for name in ("mul", "maximum", "minimum", "neg", "abs")},
    "sym_max": "maximum",
    "sym_min": "minimum",
    "pow": elementwise.power,
    "mod": elementwise.remainder,
    "floordiv": elementwise.floor_divide,
}
_ON_TENSORS: dict[str, Computation] = {
    **{name: name for name in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos")},
    **{name: name for name in ("tanh", "erf", "sigmoid", "silu")},
    "sign": elementwise.sign,
    "remainder": elementwise.remainder,
    "fmod": partial(elementwise.remainder, division="trunc_div"),
    "floor_divide": elementwise.floor_divide,
    "rsqrt": elementwise.rsqrt,
    "log2": partial(elementwise.logarithm, base=2),
    "log10": partial(elementwise.logarithm, base=10),
}
_BITWISE = {f"bitwise_{name}": name for name in ("and", "or", "xor", "not")}
_BITWISE |= {"and_": "and", "or_": "or", "sym_not": "not", "not_": "not"}
_BITWISE |= {"__and__": "and", "__or__": "or"}

translates("relu")(elementwise.relu)
translates("leaky_relu")(elementwise.leaky_relu)
translates("elu")(elementwise.elu)


def _in_aten_and_python(*names: str) -> list[str]:
    return [f"{namespace}.{name}" for name in names for namespace in ("aten", "python")]


@translates(*_in_aten_and_python(*_ON_TENSORS_AND_NUMBERS), *_ON_TENSORS)
def promote(t: Translation, *operands: Any) -> Value:
    function = _ON_TENSORS.get(t.name) or _ON_TENSORS_AND_NUMBERS[t.name]
    return compute_in(t, t.dtype, function, *operands)


@translates(*_in_aten_and_python(*_BITWISE))
def bitwise(t: Translation, *operands: Any) -> Value:
    if t.dtype == "bool":
        return t.apply(_BITWISE[t.name], *(t.as_value(operand, "bool") for operand in operands))
    return compute_in(t, t.dtype, _BITWISE[t.name], *operands)


@translates("logical_and", "logical_or", "logical_xor", "logical_not")
def logical(t: Translation, *operands: Value) -> Value:
    return t.apply(t.name.removeprefix("logical_"), *(t.cast(x, "bool") for x in operands))


@translates(*_in_aten_and_python("add", "sub"))
def add(t: Translation, a: Any, b: Any, alpha: Any = 1) -> Value:
    def add_scaled(_: Translation, a: Value, b: Value, alpha: Value) -> Value:
        return t.apply(t.name, a, t.apply("mul", b, alpha))

    return compute_in(t, t.dtype, add_scaled, a, b, alpha)


@translates("div", "true_divide", "python.truediv")
def divide(t: Translation, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    rounding = elementwise.floor_divide if rounding_mode == "floor" else elementwise.trunc_divide
    return compute_in(t, t.dtype, rounding if rounding_mode else "div", a, b)


@translates("reciprocal")
def reciprocal(t: Translation, x: Value) -> Value:
    return divide(t, 1, x)


@translates("python.sqrt", "python._sym_sqrt", "python.sym_sqrt")
def sqrt_of_number(t: Translation, x: Any) -> Value:
    return compute_in(t, "float32", "sqrt", x)


@translates(*_in_aten_and_python("round", "floor", "ceil", "trunc"))
def round_(t: Translation, x: Any, decimals: int = 0) -> Value:
    if decimals:
        raise UnsupportedError("it rounds to decimals")
    x = t.as_value(x)
    return t.cast(t.apply(t.name, x) if x.dtype == "float32" else x, t.dtype)


@translates("_to_copy", "scalar_tensor", "python.sym_float", "python.sym_int", "python.float")
@translates("to", "type_as")
def convert(t: Translation, x: Any, *_: Any, **__: Any) -> Value:
    return t.as_value(x, t.dtype)


@translates(*_in_aten_and_python("eq", "ne", "lt", "le", "gt", "ge"))
def compare(t: Translation, a: Any, b: Any) -> Value:
    def example_of(argument: Any) -> Any:
        """`result_type` takes no symbolic number, so a plain one of its kind stands in."""
        example = argument.meta["val"] if isinstance(argument, fx.Node) else argument
        if isinstance(example, torch.Tensor):
            return example
        return 1.0 if t.type_of(example).dtype == "float32" else 0

    common = dtype_name(torch.result_type(*map(example_of, t.node.args[:2])))
    common = common if common in NUMBERS else "int64"
    return elementwise.compare(t, t.name, t.as_value(a, common), t.as_value(b, common))


@translates("where", "python.sym_ite")
def where(t: Translation, holds: Any, a: Any = None, b: Any = None) -> Value:
    if a is None:  # it is then `nonzero`
        raise UnsupportedError("a size depends on the data")
    return t.apply("where", t.as_value(holds, "bool"), *(t.as_value(x, t.dtype) for x in (a, b)))


@translates("clamp", "clamp_min")
def clamp(t: Translation, x: Value, min: Any = None, max: Any = None) -> Value:
    return elementwise.clamp(t, t.cast(x, t.dtype), min, max)


@translates("hardtanh")
def hardtanh(t: Translation, x: Value, min: Any = -1, max: Any = 1) -> Value:
    return clamp(t, x, min, max)


@translates("gelu")
def gelu(t: Translation, x: Value, approximate: str = "none") -> Value:
    return t.apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


@translates("isnan", "isinf")
def classify(t: Translation, x: Value) -> Value:
    test = elementwise.is_nan if t.name == "isnan" else elementwise.is_inf
    return test(t, t.cast(x, "float32"))
