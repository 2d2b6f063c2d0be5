"""Checks on the operands of the sparse products, for arrays and tensors alike."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from blockwright.cpu.common.activations import ACTIVATIONS
from blockwright.jit.scalars import Scalar

Shape = Sequence[int]
DType = TypeVar("DType")


def common_type(dtypes: Mapping[str, DType], supported: Mapping[DType, Scalar]) -> Scalar:
    (first, dtype), *others = dtypes.items()
    if dtype not in supported:
        raise TypeError(
            f"{first} has dtype {dtype}; it must be float32, bfloat16, float16 or float64"
        )
    for name, other in others:
        if other != dtype:
            raise TypeError(f"{name} has dtype {other} but {first} has {dtype}; they must match")
    return supported[dtype]


def check_activation(activation: object) -> None:
    if not (activation is None or isinstance(activation, str)) or activation not in ACTIVATIONS:
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation must be one of {names}, got {activation!r}")


def check_weight(nnz: int, block: Shape, values: Shape, gate: Shape | None) -> None:
    if tuple(values) != (nnz, *block):
        raise ValueError(
            f"values has shape {tuple(values)}, but the layout needs {(nnz, *block)}: "
            "[blocks, block rows, block columns]"
        )
    check_gate(gate, nnz)


def check_gate(gate: Shape | None, nnz: int) -> None:
    if gate is not None and tuple(gate) != (nnz,):
        raise ValueError(f"gate has shape {tuple(gate)}, but needs one entry per block: ({nnz},)")


def check_features(name: str, shape: Shape, weight: Shape, axis: int) -> None:
    if len(shape) == 0 or shape[-1] != weight[axis]:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but its last dimension must be {weight[axis]}, "
            f"the {('outputs', 'inputs')[axis]} of a layout of shape {tuple(weight)}"
        )


def check_bias(bias: Shape | None, weight: Shape) -> None:
    if bias is not None and tuple(bias) != (weight[0],):
        raise ValueError(
            f"bias has shape {tuple(bias)}, but needs one entry per output: ({weight[0]},)"
        )


def check_factors(a: Shape, b: Shape, weight: Shape) -> None:
    if len(a) != 2 or len(b) != 2 or a[0] != weight[0] or b[0] != weight[1] or a[1] != b[1]:
        raise ValueError(
            f"a has shape {tuple(a)} and b has {tuple(b)}, but a layout of shape {tuple(weight)} "
            f"needs ({weight[0]}, k) and ({weight[1]}, k)"
        )
