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
from blockwright.cpu.fused.rows import Function, Instruction
from blockwright.jit.values import Value
from blockwright.program.graph import INTEGERS, NUMBERS, VALUE_TYPES, Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.sizes import broadcast

_REAL, _BITS = ("float32",), ("bool", *INTEGERS)


class Rule(NamedTuple):
    operands: int
    dtypes: tuple[str, ...]
    reference: Callable[..., Any]
    """Real operands come as float64."""
    emit: Callable[..., Value]
    result: str | None = None
    """If it is not the operands' dtype."""
    divides: bool = False


def _same(operands: int, dtypes: tuple[str, ...], both: Any, result: str | None = None) -> Rule:
    """For a function that reads the same on arrays and in a kernel."""
    return Rule(operands, dtypes, both, both, result)


def _real(reference: Callable[..., Any], emit: Callable[..., Value]) -> Rule:
    return Rule(1, _REAL, reference, emit)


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


FUNCTIONS: dict[str, Rule] = {
    "add": _same(2, NUMBERS, operator.add),
    "sub": _same(2, NUMBERS, operator.sub),
    "mul": _same(2, NUMBERS, operator.mul),
    "div": _same(2, _REAL, operator.truediv),
    "pow": Rule(2, _REAL, np.power, functions.power),
    "floor_div": Rule(2, INTEGERS, np.floor_divide, functions.floor_quotient, divides=True),
    "trunc_div": Rule(2, INTEGERS, _quotient, functions.quotient, divides=True),
    "maximum": Rule(2, NUMBERS, np.maximum, functions.maximum),
    "minimum": Rule(2, NUMBERS, np.minimum, functions.minimum),
    "neg": Rule(1, NUMBERS, np.negative, functions.negate),
    "abs": Rule(1, NUMBERS, np.abs, _absolute),
    "equal": Rule(2, VALUE_TYPES, np.equal, Value.equals, "bool"),
    "less": _same(2, NUMBERS, operator.lt, "bool"),
    "less_equal": _same(2, NUMBERS, operator.le, "bool"),
    "and": _same(2, _BITS, operator.and_),
    "or": _same(2, _BITS, operator.or_),
    "xor": _same(2, _BITS, operator.xor),
    "not": _same(1, _BITS, operator.invert),
    "where": Rule(3, VALUE_TYPES, np.where, lambda holds, a, b: a.where(holds, b)),
    "sqrt": _real(np.sqrt, functions.sqrt),
    "exp": _real(np.exp, functions.exp),
    "expm1": _real(np.expm1, functions.expm1),
    "log": _real(np.log, functions.log),
    "log1p": _real(np.log1p, functions.log1p),
    "sin": _real(np.sin, functions.sin),
    "cos": _real(np.cos, functions.cos),
    "tanh": _real(np.tanh, tanh),
    "erf": _real(np.vectorize(math.erf, otypes=[float]), functions.erf),
    "sigmoid": _real(_sigmoid, functions.sigmoid),
    "round": _real(np.rint, functions.nearest),
    "floor": _real(np.floor, functions.floor),
    "ceil": _real(np.ceil, functions.ceil),
    "trunc": _real(np.trunc, functions.trunc),
    "relu": _real(lambda x: np.maximum(x, 0), ACTIVATIONS["relu"]),
    "gelu": _real(lambda x: x * _erfc(-x / math.sqrt(2)) / 2, ACTIVATIONS["gelu"]),
    "gelu_tanh": _real(_gelu_tanh, ACTIVATIONS["gelu_tanh"]),
    "fast_gelu": _real(lambda x: x * _sigmoid(1.702 * x), ACTIVATIONS["fast_gelu"]),
    "silu": _real(lambda x: x * _sigmoid(x), ACTIVATIONS["silu"]),
    **{
        f"to_{dtype}": Rule(
            1, VALUE_TYPES, np.asarray, partial(functions.convert, to=SCALARS[dtype]), dtype
        )
        for dtype in VALUE_TYPES
    },
}


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype == np.float32 else array


@dataclass(frozen=True)
class Elementwise(Operator):
    function: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.function

    def infer(self, *operands: Type) -> Type:
        rule, dtypes = FUNCTIONS[self.function], [own.dtype for own in operands]
        require(len(operands) == rule.operands, f"it takes {rule.operands} operands")
        require(self.function != "where" or dtypes.pop(0) == "bool", "the condition must be bool")
        if len(set(dtypes)) > 1 or dtypes[0] not in rule.dtypes:
            raise ValueError(f"it takes operands of one dtype among {', '.join(rule.dtypes)}")
        return Type(rule.result or dtypes[0], broadcast(*(own.shape for own in operands)))

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        rule = FUNCTIONS[self.function]
        with np.errstate(all="ignore"):
            result = np.asarray(rule.reference(*map(widened, operands)))
            require(
                not (rule.divides and result.size) or operands[1].all(),
                "an integer was divided by zero",
            )
            return result.astype(rule.result or operands[-1].dtype)

    def instruction(self, result: Type, operands: tuple[int, ...]) -> Instruction:
        rule = FUNCTIONS[self.function]
        fails = (lambda a, b: b.equals(0)) if rule.divides else None
        return Instruction(
            Function(self.function, rule.emit, fails), SCALARS[result.dtype], operands
        )

    def lower(self, plan: Lowering, result: Type, *operands: Region) -> Region:
        own = self.instruction(result, tuple(range(len(operands))))
        return plan.rows((own,), operands, plan.empty(result))
