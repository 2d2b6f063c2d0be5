"""The arithmetic that a graph does on shapes, followed symbolically.

ONNX computes a shape as a small tensor. Here such a value is first built like any other, and its
operators are then applied to sizes in place of numbers.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.program import operators as ops
from blockwright.program import sizes
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.build.shapes import concat
from blockwright.program.graph import Value, constant
from blockwright.program.sizes import Expression, Size

_MOST_ELEMENTS = 64
_FINEST_FACTOR = 1 << 16  # a size times a finer fraction is rounded in float32


@dataclass(frozen=True)
class _Fraction:
    """A real number. The denominator is positive."""

    above: Size
    below: Size = 1


def as_fraction(number: float) -> tuple[int, int] | None:
    ratio = float(number).as_integer_ratio() if math.isfinite(number) else None
    return ratio if ratio and ratio[1] <= _FINEST_FACTOR else None


class _UnknownError(Exception):
    pass


def _max(a: Size, b: Size) -> Size:
    return sizes.call("max", a, b)


def _min(a: Size, b: Size) -> Size:
    return sizes.call("min", a, b)


class ShapeValues:
    def __init__(self) -> None:
        self._known: dict[Value, np.ndarray | None] = {}
        self.dimensions = set[Size]()
        """Sizes that some tensor has, and that therefore are not negative."""

    def is_not_negative(self, size: Size) -> bool:
        if sizes.is_never_negative(size) or size in self.dimensions:
            return True
        if not isinstance(size, Expression):
            return False
        if any(sizes.is_never_negative(size - known) for known in self.dimensions):
            return True
        return min(size.terms.values()) > 0 and all(
            (any if factor.function == "max" else all)(map(self.is_not_negative, factor.arguments))
            for factors in size.terms
            for factor in factors
        )

    def _is_less(self, a: Size, b: Size) -> Size:
        if self.is_not_negative(b - a - 1) or self.is_not_negative(a - b):
            return int(not self.is_not_negative(a - b))
        return _max(_min(b - a, 1), 0)

    def _truncate(self, a: Size, b: Size) -> Size:
        if isinstance(b, int) and b < 0:
            return -self._truncate(a, -b)
        if not self.is_not_negative(b):
            raise _UnknownError
        return a // b if self.is_not_negative(a) else _max(a, 0) // b - _max(-a, 0) // b

    def _divide(self, a: _Fraction, b: _Fraction) -> _Fraction:
        if not self.is_not_negative(b.above):
            raise _UnknownError
        return _Fraction(a.above * b.below, a.below * b.above)

    def _find_function(self, name: str, dtype: str) -> Callable[..., Any] | None:
        """`dtype` is the last operand's."""
        less = self._is_less
        functions: dict[str, Callable[..., Any]]
        if dtype == "float32":
            functions = {
                "mul": lambda a, b: _Fraction(a.above * b.above, a.below * b.below),
                "div": self._divide,
                "floor": lambda a: _Fraction(a.above // a.below),
                "ceil": lambda a: _Fraction(-(-a.above // a.below)),
                "to_int64": lambda a: self._truncate(a.above, a.below),
                "to_int32": lambda a: self._truncate(a.above, a.below),
            }
            return functions.get(name)
        functions = {
            **dict.fromkeys(("to_int32", "to_int64"), lambda a: a),
            "to_float32": _Fraction,
            "to_bool": lambda a: less(a, 0) + less(0, a),
            "equal": lambda a, b: 1 - less(a, b) - less(b, a),
            "where": lambda flag, a, b: b + flag * (a - b),
        }
        if dtype == "bool":
            functions |= {"not": lambda a: 1 - a, "and": _min, "or": _max}
            return functions.get(name)
        functions |= {
            "add": lambda a, b: a + b,
            "sub": lambda a, b: a - b,
            "mul": lambda a, b: a * b,
            "neg": lambda a: -a,
            "abs": lambda a: a if self.is_not_negative(a) else _max(a, -a),
            "floor_div": lambda a, b: a // b,
            "trunc_div": self._truncate,
            "minimum": _min,
            "maximum": _max,
            "less": less,
            "less_equal": lambda a, b: 1 - less(b, a),
        }
        return functions.get(name)

    def _compute(self, value: Value) -> Any:
        op, given = value.op, [x for x in value.operands if x]
        if value.array is not None:
            if value.dtype != "float32":
                return value.array.astype(np.int64).astype(object)
            ratios = [as_fraction(number) for number in value.array.flat]
            if None in ratios:
                return None
            return np.array([_Fraction(*ratio) for ratio in ratios if ratio]).reshape(
                value.type.dims
            )
        if isinstance(op, ops.SizeOf):
            return np.array(op.size, object)
        operands: list[Any] = list(map(self.read, given))
        if not given or any(operand is None for operand in operands):
            return None
        if isinstance(op, ops.Reshape | ops.Transpose | ops.Slice | ops.Concat | ops.Expand):
            return op.reference(*operands)
        if isinstance(op, ops.Gather) and given[1].array is not None:
            return op.reference(operands[0], given[1].array, None)
        if op in (ops.Reduce("product"), ops.Reduce("sum")) and value.dtype != "float32":
            return (np.prod if op == ops.Reduce("product") else np.sum)(
                operands[0], -1, keepdims=True
            )
        if isinstance(op, ops.Elementwise) and (
            function := self._find_function(op.function, given[-1].dtype)
        ):
            return np.frompyfunc(function, len(operands), 1)(*operands)
        return None

    def read(self, value: Value) -> np.ndarray | None:
        """An array of sizes, or None if the value depends on data."""
        if value not in self._known:
            is_fixed = all(isinstance(size, int) for size in value.shape)
            found = None
            if is_fixed and math.prod(value.type.dims) <= _MOST_ELEMENTS:
                # Not known, as with a slice that starts at a size.
                with suppress(_UnknownError, ValueError, TypeError):
                    found = self._compute(value)
            self._known[value] = None if found is None else np.asarray(found, object)
        return self._known[value]

    def build(self, g: GraphBuilder, array: Any, dtype: str = "int64") -> Value:
        """The plainest value that holds these sizes."""
        array = np.asarray(array, object)
        if all(isinstance(size, int) for size in array.flat):
            return constant(array.astype(np.int64).astype(dtype))
        parts = [g.reshape(g.as_value(size, dtype), (1,)) for size in array.flat]
        value = g.reshape(concat(g, parts, 0), array.shape)
        self._known[value] = array
        return value

    def simplify(self, g: GraphBuilder, value: Value) -> Value:
        """So the fixed part of a shape becomes a constant, though the rest of it varies."""
        found = None if value.array is not None or value.dtype == "float32" else self.read(value)
        return value if found is None else self.build(g, found, value.dtype)
