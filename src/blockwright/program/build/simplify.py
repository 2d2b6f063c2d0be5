"""Rules that need only a node and what it was made from. Views move outwards, where they cancel."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from blockwright.program.graph import Node, Value, constant
from blockwright.program.operators import Elementwise, Expand, Iota, Reshape, Slice, Transpose

AddNode = Callable[..., Value]
"""A builder's `add`, through which the nodes that a rule makes are simplified in their turn."""

_X = "x"
_CUBIC = "add", _X, ("mul", ("mul", ("mul", _X, _X), _X), 0.044715)
_TANH_GATE = "add", ("tanh", ("mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0
_ERF_GATES = [("add", ("erf", z), 1.0) for z in (("div", _X, 2**0.5), ("mul", _X, 0.5**0.5))]


def _half_of_product(gate: Any) -> list[Any]:
    """0.5 x gate, in each order."""
    return [
        ("mul", ("mul", a, b), c) for a, b, c in ((_X, 0.5, gate), (_X, gate, 0.5), (gate, 0.5, _X))
    ]


# Activations as models spell them out.
_ACTIVATION_PATTERNS = {
    "gelu": [pattern for gate in _ERF_GATES for pattern in _half_of_product(gate)],
    "gelu_tanh": _half_of_product(_TANH_GATE),
    "silu": [("mul", _X, ("sigmoid", _X))],
    "fast_gelu": [("mul", _X, ("sigmoid", ("mul", _X, 1.702)))],
}


def scalar_constant(value: Value) -> Any:
    """Its Python number, or None unless it is a constant with no axes."""
    return None if value.array is None or value.shape else value.array.item()


def is_arange(value: Value) -> bool:
    """Whether its elements are 0, 1, 2 and so on."""
    return isinstance((value.operands[0] if isinstance(value.op, Reshape) else value).op, Iota)


def _matches(value: Value, pattern: Any, x: Value) -> bool:
    if pattern is _X:
        return value is x
    if isinstance(pattern, float):
        number = scalar_constant(value) if value.dtype == "float32" else None
        return number is not None and math.isclose(number, pattern, rel_tol=1e-6)
    return value.op == Elementwise(pattern[0]) and any(
        all(_matches(operand, part, x) for operand, part in zip(order, pattern[1:], strict=True))
        for order in (value.operands, value.operands[::-1])[: 1 + (pattern[0] != "div")]
    )


def _find_trivial_result(function: str, operands: tuple[Any, ...]) -> Value | None:
    if function == "where":
        condition = scalar_constant(operands[0])
        return None if condition is None else operands[1 if condition else 2]
    if function == "less_equal" and scalar_constant(operands[0]) == 0 and is_arange(operands[1]):
        return constant(True)
    is_real, is_bool = operands[0].dtype == "float32", operands[0].dtype == "bool"
    # Adding a real zero would turn -0 into 0.
    neutral = {"mul": 1, "add": None if is_real else 0, "or": 0, "and": 1 if is_bool else -1}
    for kept, other in (operands, operands[::-1]) if neutral.get(function) is not None else ():
        if scalar_constant(other) == neutral[function]:
            return kept  # type: ignore[no-any-return]
    return None


def _move_transpose_out(add: AddNode, op: Elementwise, operands: tuple[Any, ...]) -> Value | None:
    computed = [operand for operand in operands if operand.array is None]
    transpose = computed[0].op if computed else None
    if not isinstance(transpose, Transpose) or any(value.op != transpose for value in computed):
        return None
    rank, inverse = len(transpose.axes), Transpose(tuple(np.argsort(transpose.axes).tolist()))
    if any(operand.type.rank > rank for operand in operands):
        return None

    def undo_transpose(x: Value) -> Value:
        with_all_axes = Reshape((1,) * (rank - x.type.rank) + x.shape)
        return add(inverse, add(with_all_axes, x)) if x.shape else x

    return add(transpose, add(op, *map(undo_transpose, operands)))


def _simplify_elementwise(add: AddNode, op: Elementwise, result: Value) -> Value | None:
    operands = result.operands
    if any(isinstance(operand.op, Expand) for operand in operands):
        unexpanded = (x.operands[0] if isinstance(x.op, Expand) else x for x in operands)
        return add(Expand(result.shape), add(op, *unexpanded))
    if (trivial := _find_trivial_result(op.function, operands)) is not None:
        return add(Expand(result.shape), trivial)
    if op.function == "mul":
        for x in (*operands, *(inner for factor in operands for inner in factor.operands if inner)):
            for activation, patterns in _ACTIVATION_PATTERNS.items():
                if any(_matches(result, pattern, x) for pattern in patterns):
                    return add(Elementwise(activation), x)
    return _move_transpose_out(add, op, operands)


def simplify_node(add: AddNode, node: Node) -> Value | None:
    """A simpler value that equals the node's result, if there is one."""
    op = node.op
    if isinstance(op, Elementwise):
        return _simplify_elementwise(add, op, node.outputs[0])
    if not isinstance(op, Reshape | Expand | Slice | Transpose):
        return None
    (x,) = node.inputs
    assert x is not None
    if isinstance(op, Transpose):
        if isinstance(x.op, Transpose):
            return add(Transpose(tuple(x.op.axes[axis] for axis in op.axes)), *x.operands)
        return x if list(op.axes) == sorted(op.axes) else None
    if isinstance(op, Slice):
        return x if (op.start, op.count, op.step) == (0, x.shape[op.axis], 1) else None
    if op.shape == x.shape:
        return x
    return add(op, *x.operands) if type(x.op) is type(op) else None
