"""Following a known number through a graph, such as the 0 that a mask has at every padded place."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.program import operators as ops
from blockwright.program.graph import Operator

Known = np.ndarray | None
"""The one number that a value has at all the places in question, if there is one."""

MASKED = 1e4
"""Models hide a score by adding the negative of this, or anything lower."""


def reduces(op: Operator) -> bool:
    inner = (node.op for body in op.bodies.values() for node in body.nodes)
    return any(isinstance(part, ops.Reduce) for part in (op, *inner))


def _apply(op: ops.Elementwise, operands: Sequence[Any]) -> Known:
    if all(operand is not None for operand in operands):
        return np.asarray(op.reference(*operands)).reshape(())
    first, known = operands[0], next((x for x in operands if x is not None), None)
    if op.function == "where":
        return None if first is None else operands[1 if first else 2]
    if known is None:
        return None
    is_zero = known == 0 and (
        op.function in ("mul", "and") or (op.function == "div" and known is first)
    )
    is_masked = known <= -MASKED and (
        op.function == "add" or (op.function == "sub" and known is first)
    )
    return known if is_zero or is_masked else None


def follow(op: Operator, operands: Sequence[Known]) -> Known:
    """Through an operator that treats each of those places alone."""
    if isinstance(op, ops.Reshape | ops.Transpose | ops.Slice | ops.Expand):
        return operands[0]
    if isinstance(op, ops.Fused):
        known: Known = op.body.evaluate(
            operands, lambda node, x: follow(node.op, x), lambda value: value.array
        )[0]
        return known
    try:
        return _apply(op, operands) if isinstance(op, ops.Elementwise) else None
    except ValueError:  # an integer is divided by zero
        return None


def is_neutral(function: str, number: Known) -> bool:
    """Whether leaving such elements out of this reduction changes nothing."""
    if number is None:
        return False
    return bool(
        {"sum": number == 0, "max": number <= -MASKED, "min": number >= MASKED}.get(function)
    )
