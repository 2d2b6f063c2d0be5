"""Checks on the tensors of the sparse products. They read no data, so fake tensors pass too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockwright.cpu.common import checks
from blockwright.jit.scalars import Scalar, bf16, f16, f32, f64

SCALARS = {torch.float32: f32, torch.bfloat16: bf16, torch.float16: f16, torch.float64: f64}


def check_are_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if tensor is None and name in ("bias", "gate"):
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout != torch.strided:
            description = "a nested one" if tensor.is_nested else f"one with layout {tensor.layout}"
            raise TypeError(f"{name} must be an ordinary dense tensor, got {description}")


def check_operand_types(gate: Tensor | None, **operands: Tensor | None) -> Scalar:
    """Check that all share a device and `operands` a dtype, and return that element type."""
    check_are_tensors(**operands, gate=gate)
    tensors = {name: tensor for name, tensor in operands.items() if tensor is not None}
    (first_name, first), *others = {**tensors, **({} if gate is None else {"gate": gate})}.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device} but {first_name} is on {first.device}")
    if first.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(
            f"{first_name} is on {first.device}, but there are kernels only for cpu and cuda"
        )
    if gate is not None and gate.dtype.is_complex:
        raise TypeError(f"gate has dtype {gate.dtype}; it must be real")
    return checks.common_type({name: tensor.dtype for name, tensor in tensors.items()}, SCALARS)


def records_gradients(
    a: Tensor, b: Tensor | None = None, c: Tensor | None = None, d: Tensor | None = None
) -> bool:
    """Whether autograd records a call on these. A loop over them would be slower."""
    return torch.is_grad_enabled() and (
        a.requires_grad
        or (b is not None and b.requires_grad)
        or (c is not None and c.requires_grad)
        or (d is not None and d.requires_grad)
    )


def _shape_of(tensor: Tensor | None) -> Sequence[int] | None:
    return None if tensor is None else tensor.shape


def check_product(
    activations: Tensor,
    values: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    shape: Sequence[int],
    block: Sequence[int],
    nnz: int,
    *,
    transposed: bool = False,
) -> Scalar:
    """Check the operands of x @ W.T + bias, or of dy @ W, and return their element type."""
    name = "dy" if transposed else "x"
    dtype = check_operand_types(gate, **{name: activations}, values=values, bias=bias)
    checks.check_weight(nnz, block, values.shape, _shape_of(gate))
    checks.check_features(name, activations.shape, shape, 0 if transposed else 1)
    checks.check_bias(_shape_of(bias), shape)
    return dtype


def check_sampled(
    a: Tensor, b: Tensor, gate: Tensor | None, *, shape: Sequence[int], nnz: int
) -> Scalar:
    dtype = check_operand_types(gate, a=a, b=b)
    checks.check_factors(a.shape, b.shape, shape)
    checks.check_gate(_shape_of(gate), nnz)
    return dtype
