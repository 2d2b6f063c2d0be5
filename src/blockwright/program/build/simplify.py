"""Rules that need only a node and what it was made from. Views move outwards, where they cancel."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from blockwright.program.graph import Node, Value, constant
from blockwright.program.operators import Elementwise, Expand, Iota, Reshape, Slice, Transpose

if TYPE_CHECKING:
    from blockwright.program.build.builder import GraphBuilder

_X = "x"
_CUBIC = "add", _X, ("mul", ("mul", ("mul", _X, _X), _X), 0.044715)
_GATE = "add", ("tanh", ("mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0
# Activations as models spell them out.
_SPELLINGS = [
    ("gelu_tanh", ("mul", ("mul", _X, 0.5), _GATE)),
    ("silu", ("mul", _X, ("sigmoid", _X))),
    ("fast_gelu", ("mul", _X, ("sigmoid", ("mul", _X, 1.702)))),
]


def scalar_constant(value: Value) -> Any:
    """None unless it is a constant with no axes."""
    return None if value.array is None or value.shape else value.array.item()


def _spells(value: Value, pattern: Any, x: Value) -> bool:
    if pattern is _X:
        return value is x
    if isinstance(pattern, float):
        return value.dtype == "float32" and scalar_constant(value) == float(np.float32(pattern))
    return value.op == Elementwise(pattern[0]) and any(
        all(_spells(own, part, x) for own, part in zip(operands, pattern[1:], strict=True))
        for operands in (value.operands, value.operands[::-1])
    )


def is_arange(value: Value) -> bool:
    """Whether its elements are 0, 1, 2 and so on."""
    return isinstance((value.operands[0] if isinstance(value.op, Reshape) else value).op, Iota)


def _without_effect(function: str, operands: tuple[Any, ...]) -> Value | None:
    if function == "where":
        holds = scalar_constant(operands[0])
        return None if holds is None else operands[1 if holds else 2]
    if function == "less_equal" and scalar_constant(operands[0]) == 0 and is_arange(operands[1]):
        return constant(True)
    is_real, is_bool = (operands[0].dtype == own for own in ("float32", "bool"))
    # Adding a real zero would turn -0 into 0.
    neutral = {"mul": 1, "add": None if is_real else 0, "or": 0, "and": 1 if is_bool else -1}
    for kept, other in (operands, operands[::-1]) if neutral.get(function) is not None else ():
        if scalar_constant(other) == neutral[function]:
            return kept  # type: ignore[no-any-return]
    return None


def _through_transposes(
    b: GraphBuilder, op: Elementwise, operands: tuple[Any, ...]
) -> Value | None:
    computed = [own for own in operands if own.array is None]
    turn = computed[0].op if computed else None
    if not isinstance(turn, Transpose) or any(own.op != turn for own in computed):
        return None
    rank, back = len(turn.axes), np.argsort(turn.axes).tolist()
    if any(own.type.rank > rank for own in operands):
        return None

    def unturned(own: Value) -> Value:
        whole = (1,) * (rank - own.type.rank) + own.shape
        return b.transpose(b.reshape(own, whole), back) if own.shape else own

    return b.transpose(b.add(op, *map(unturned, operands)), turn.axes)


def _elementwise(b: GraphBuilder, op: Elementwise, node: Node) -> Value | None:
    operands: tuple[Any, ...] = node.inputs
    result = node.outputs[0]
    if any(isinstance(own.op, Expand) for own in operands):
        inner = (own.operands[0] if isinstance(own.op, Expand) else own for own in operands)
        return b.expand(b.add(op, *inner), result.shape)
    if (kept := _without_effect(op.function, operands)) is not None:
        return b.expand(kept, result.shape)
    if op.function == "mul":
        for x in (*operands, *(inner for own in operands for inner in own.operands if inner)):
            for activation, pattern in _SPELLINGS:
                if _spells(result, pattern, x):
                    return b.apply(activation, x)
    return _through_transposes(b, op, operands)


def simplified(b: GraphBuilder, node: Node) -> Value | None:
    op = node.op
    if isinstance(op, Elementwise):
        return _elementwise(b, op, node)
    if not isinstance(op, Reshape | Expand | Slice | Transpose):
        return None
    (x,) = node.inputs
    assert x is not None
    if isinstance(op, Transpose):
        if isinstance(x.op, Transpose):
            return b.transpose(x.operands[0], [x.op.axes[axis] for axis in op.axes])
        return x if list(op.axes) == sorted(op.axes) else None
    if isinstance(op, Slice):
        return x if (op.start, op.count, op.step) == (0, x.shape[op.axis], 1) else None
    if op.shape == x.shape:
        return x
    return b.add(op, *x.operands) if type(x.op) is type(op) else None
