"""Building a graph, while constants fold, equal nodes merge and simple cases simplify."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from blockwright.program.build import simplify
from blockwright.program.graph import Graph, Node, Operator, Value, as_tuple, constant
from blockwright.program.operators import Elementwise, Expand, Reshape, Slice, Transpose
from blockwright.program.sizes import Size

_SMALL = 1 << 12  # elements; a result may outgrow its operands this far and still be stored


class GraphBuilder:
    def __init__(self) -> None:
        self.layer = ""
        self._made: dict[object, tuple[Value, ...]] = {}
        self._numbers: dict[object, Value] = {}

    def add_all(self, op: Operator, *operands: Value | None) -> tuple[Value, ...]:
        operands = tuple(map(self._merged, operands))
        if (op, operands) not in self._made:
            node = Node(op, operands, self.layer)
            found = self._folded(node) or simplify.simplified(self, node) or node.outputs
            self._made[op, operands] = as_tuple(found)
        return self._made[op, operands]

    def add(self, op: Operator, *operands: Value | None) -> Value:
        return self.add_all(op, *operands)[0]

    def _merged(self, value: Value | None) -> Value | None:
        if value is None or value.array is None or value.shape:
            return value
        return self._numbers.setdefault((value.dtype, value.array.tobytes()), value)

    def _folded(self, node: Node) -> tuple[Value, ...] | None:
        given = [own for own in node.inputs if own is not None]
        if any(own.array is None for own in given) or node.op.bodies or isinstance(node.op, Expand):
            return None
        try:
            node.op.bound({})
        except KeyError:  # it depends on a size
            return None
        largest = max([_SMALL, sum(math.prod(own.type.dims) for own in given)])
        if any(math.prod(own.type.dims) > largest for own in node.outputs):
            return None
        try:
            results = node.op.reference(*(own and own.array for own in node.inputs))
        except ValueError:  # the failure belongs to the request
            return None
        return tuple(map(constant, as_tuple(results)))

    def apply(self, function: str, *operands: Value | float) -> Value:
        """An elementwise function. A Python number takes the dtype of the last value."""
        dtype = [own.dtype for own in operands if isinstance(own, Value)][-1]
        values = (own if isinstance(own, Value) else constant(own, dtype) for own in operands)
        return self.add(Elementwise(function), *values)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.apply(f"to_{dtype}", x)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        return self.add(Reshape(tuple(shape)), x)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        return self.add(Expand(tuple(shape)), x)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        return self.add(Transpose(tuple(axes)), x)

    def move(self, x: Value, axis: int, to: int) -> Value:
        axes = list(range(x.type.rank))
        axes.insert(to % len(axes), axes.pop(axis))
        return self.transpose(x, axes)

    def slice(self, x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        return self.add(Slice(axis % x.type.rank, start, count, step), x)
