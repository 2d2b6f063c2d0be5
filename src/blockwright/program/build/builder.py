"""Building a graph, while constants fold, equal nodes merge and simple cases simplify."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from blockwright.program.build.simplify import simplify_node
from blockwright.program.graph import Node, Operator, Value, as_tuple, constant
from blockwright.program.operators import (
    Elementwise,
    Expand,
    Pad,
    Reshape,
    SizeOf,
    Slice,
    Transpose,
)
from blockwright.program.sizes import Expression, Size

_SMALL = 1 << 12  # elements; a result may outgrow its operands this far and still be stored
_MOST_PADDING = 8  # so that a weight that is filled out with zeros stays stored

Operand = Value | Size | float


class UnsupportedError(Exception):
    """A program cannot do this. The message is a clause, such as "its step varies", to which the
    front end adds the operator's name and where the model uses it."""


def require_constant(value: Value, role: str) -> np.ndarray:
    """The array of a value that must be known when the graph is built."""
    if value.array is None:
        raise UnsupportedError(f"its {role} is computed, and must be stored")
    return value.array


class GraphBuilder:
    """Makes values. A `Graph` is then just those that are its inputs and outputs."""

    def __init__(self) -> None:
        self.layer = ""
        """The model's layer that new nodes are said to come from."""
        self.packed_weights: dict[object, Value] = {}
        """By what they were packed from, so that a layer that is called twice is stored once."""
        self._results: dict[object, tuple[Value, ...]] = {}
        self._scalars: dict[object, Value] = {}

    def add_all(self, op: Operator, *operands: Value | None) -> tuple[Value, ...]:
        """Apply an operator, and give all its results."""
        operands = tuple(map(self._intern_scalar, operands))
        if (op, operands) not in self._results:
            node = Node(op, operands, self.layer)
            results = _fold_constants(node) or simplify_node(self.add, node) or node.outputs
            self._results[op, operands] = as_tuple(results)
        return self._results[op, operands]

    def add(self, op: Operator, *operands: Value | None) -> Value:
        """Apply an operator, and give its first result."""
        return self.add_all(op, *operands)[0]

    def _intern_scalar(self, value: Value | None) -> Value | None:
        if value is None or value.array is None or value.shape:
            return value
        return self._scalars.setdefault((value.dtype, value.array.tobytes()), value)

    def as_value(self, operand: Operand, dtype: str | None = None) -> Value:
        """A value, size or Python number as a value, converted to `dtype` if that is given."""
        if isinstance(operand, Expression):
            operand = self.add(SizeOf(operand))
        elif not isinstance(operand, Value):
            usual = "float32" if isinstance(operand, float) else type(operand)
            with np.errstate(all="ignore"):  # a number that is out of range wraps, or is infinite
                operand = constant(np.array(operand).astype(dtype or usual))
        return self.cast(operand, dtype or operand.dtype)

    def apply(self, function: str, *operands: Value | float) -> Value:
        """An elementwise function. A Python number takes the dtype of the last value."""
        dtype = [x.dtype for x in operands if isinstance(x, Value)][-1]
        values = (x if isinstance(x, Value) else constant(x, dtype) for x in operands)
        return self.add(Elementwise(function), *values)

    def combine(self, function: str, values: Sequence[Value]) -> Value:
        """Join any number of values with an elementwise function of two, from the left."""
        return functools.reduce(functools.partial(self.apply, function), values)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.apply(f"to_{dtype}", x)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        return self.add(Reshape(tuple(shape)), x)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        return self.add(Expand(tuple(shape)), x)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        return self.add(Transpose(tuple(axes)), x)

    def move_axis(self, x: Value, axis: int, to: int) -> Value:
        axes = list(range(x.type.rank))
        axes.insert(to % len(axes), axes.pop(axis))
        return self.transpose(x, axes)

    def slice(self, x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        return self.add(Slice(axis % x.type.rank, start, count, step), x)


def _fold_constants(node: Node) -> tuple[Value, ...] | None:
    operands = list(filter(None, node.inputs))
    if any(x.array is None for x in operands) or node.op.bodies or isinstance(node.op, Expand):
        return None
    try:
        node.op.bind_sizes({})
    except KeyError:  # it depends on a size
        return None
    largest = max(_SMALL, sum(math.prod(operand.type.dims) for operand in operands))
    largest *= _MOST_PADDING if isinstance(node.op, Pad) else 1
    if any(math.prod(output.type.dims) > largest for output in node.outputs):
        return None
    try:
        results = node.op.reference(*(operand and operand.array for operand in node.inputs))
    except ValueError:  # the failure belongs to the request
        return None
    return tuple(map(constant, as_tuple(results)))
