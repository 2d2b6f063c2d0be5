"""Functions of single elements. Operands broadcast, and are never converted unasked."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from blockwright.cpu.common import functions
from blockwright.cpu.common.activations import ACTIVATIONS
from blockwright.cpu.common.exponential import tanh
from blockwright.cpu.fused.rows import ElementFunction, Instruction
from blockwright.jit.values import Value
from blockwright.program.graph import INTEGERS, NUMBERS, VALUE_TYPES, Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.sizes import broadcast

_REAL, _BITS = ("float32",), ("bool", *INTEGERS)


class ElementRule(NamedTuple):
    """One function: what it takes, its NumPy reference, and how a kernel computes it."""

    operands: int
    dtypes: tuple[str, ...]
    reference: Callable[..., Any]
    """Real operands come as float64."""
    emit: Callable[..., Value]
    result: str | None = None
    """If it is not the operands' dtype."""
    divides: bool = False


def _shared_rule(
    operands: int, dtypes: tuple[str, ...], function: Any, result: str | None = None
) -> ElementRule:
    """For a function that reads the same on arrays and in a kernel."""
    return ElementRule(operands, dtypes, function, function, result)


def _real_rule(reference: Callable[..., Any], emit: Callable[..., Value]) -> ElementRule:
    return ElementRule(1, _REAL, reference, emit)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _erfc(x: Any) -> Any:
    return np.vectorize(math.erfc, otypes=[float])(x)


def _quotient(a: Any, b: Any) -> Any:
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


def _gelu_tanh(x: Any) -> Any:
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _absolute(x: Value) -> Value:
    return abs(x) if x.scalar.is_float else (0 - x).where(x < 0, x)


FUNCTIONS: dict[str, ElementRule] = {
    "add": _shared_rule(2, NUMBERS, operator.add),
    "sub": _shared_rule(2, NUMBERS, operator.sub),
    "mul": _shared_rule(2, NUMBERS, operator.mul),
    "div": _shared_rule(2, _REAL, operator.truediv),
    "pow": ElementRule(2, _REAL, np.power, functions.power),
    "fmod": ElementRule(2, _REAL, np.fmod, functions.truncated_remainder),
    "floor_div": ElementRule(2, INTEGERS, np.floor_divide, functions.floor_quotient, divides=True),
    "trunc_div": ElementRule(2, INTEGERS, _quotient, functions.quotient, divides=True),
    "maximum": ElementRule(2, NUMBERS, np.maximum, functions.maximum),
    "minimum": ElementRule(2, NUMBERS, np.minimum, functions.minimum),
    "neg": ElementRule(1, NUMBERS, np.negative, functions.negate),
    "abs": ElementRule(1, NUMBERS, np.abs, _absolute),
    "equal": ElementRule(2, VALUE_TYPES, np.equal, Value.equals, "bool"),
    "less": _shared_rule(2, NUMBERS, operator.lt, "bool"),
    "less_equal": _shared_rule(2, NUMBERS, operator.le, "bool"),
    "and": _shared_rule(2, _BITS, operator.and_),
    "or": _shared_rule(2, _BITS, operator.or_),
    "xor": _shared_rule(2, _BITS, operator.xor),
    "not": _shared_rule(1, _BITS, operator.invert),
    "where": ElementRule(3, VALUE_TYPES, np.where, lambda condition, a, b: a.where(condition, b)),
    "sqrt": _real_rule(np.sqrt, functions.sqrt),
    "exp": _real_rule(np.exp, functions.exp),
    "expm1": _real_rule(np.expm1, functions.expm1),
    "log": _real_rule(np.log, functions.log),
    "log1p": _real_rule(np.log1p, functions.log1p),
    "sin": _real_rule(np.sin, functions.sin),
    "cos": _real_rule(np.cos, functions.cos),
    "tanh": _real_rule(np.tanh, tanh),
    "erf": _real_rule(np.vectorize(math.erf, otypes=[float]), functions.erf),
    "sigmoid": _real_rule(_sigmoid, functions.sigmoid),
    "round": _real_rule(np.rint, functions.nearest),
    "floor": _real_rule(np.floor, functions.floor),
    "ceil": _real_rule(np.ceil, functions.ceil),
    "trunc": _real_rule(np.trunc, functions.trunc),
    "relu": _real_rule(lambda x: np.maximum(x, 0), ACTIVATIONS["relu"]),
    "gelu": _real_rule(lambda x: x * _erfc(-x / math.sqrt(2)) / 2, ACTIVATIONS["gelu"]),
    "gelu_tanh": _real_rule(_gelu_tanh, ACTIVATIONS["gelu_tanh"]),
    "fast_gelu": _real_rule(lambda x: x * _sigmoid(1.702 * x), ACTIVATIONS["fast_gelu"]),
    "silu": _real_rule(lambda x: x * _sigmoid(x), ACTIVATIONS["silu"]),
    **{
        f"to_{dtype}": ElementRule(
            1, VALUE_TYPES, np.asarray, partial(functions.convert, to=SCALARS[dtype]), dtype
        )
        for dtype in VALUE_TYPES
    },
}


def widen_floats(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype == np.float32 else array


@dataclass(frozen=True)
class Elementwise(Operator):
    function: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.function

    @classmethod
    def names(cls) -> list[str]:
        return list(FUNCTIONS)

    def infer(self, *operands: Type) -> Type:
        rule, dtypes = FUNCTIONS[self.function], [operand.dtype for operand in operands]
        require(len(operands) == rule.operands, f"it takes {rule.operands} operands")
        require(self.function != "where" or dtypes.pop(0) == "bool", "the condition must be bool")
        if len(set(dtypes)) > 1 or dtypes[0] not in rule.dtypes:
            raise ValueError(f"it takes operands of one dtype among {', '.join(rule.dtypes)}")
        return Type(rule.result or dtypes[0], broadcast(*(operand.shape for operand in operands)))

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        rule = FUNCTIONS[self.function]
        with np.errstate(all="ignore"):
            result = np.asarray(rule.reference(*map(widen_floats, operands)))
            if rule.divides and result.size:
                require(operands[1].all(), "an integer was divided by zero")
            return result.astype(rule.result or operands[-1].dtype)

    def instruction(self, result: Type, operands: tuple[int, ...]) -> Instruction:
        rule = FUNCTIONS[self.function]
        fails = (lambda a, b: b.equals(0)) if rule.divides else None
        return Instruction(
            ElementFunction(self.function, rule.emit, fails), SCALARS[result.dtype], operands
        )

    def lower(self, lowering: Lowering, result: Type, *operands: Region) -> Region:
        instruction = self.instruction(result, tuple(range(len(operands))))
        return lowering.fuse((instruction,), operands, lowering.empty(result))
