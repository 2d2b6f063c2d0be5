"""The dense and packed products on tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.view import View
from blockwright.cpu.dense import matmul as products
from blockwright.cpu.packed import PackedWeight
from blockwright.interop import compat
from blockwright.jit.scalars import Scalar
from blockwright.ops import checks, devices, machine, on_cpu, repeat, transforms


class _TorchBackend:
    def common_type(self, **arrays: Any) -> Scalar:
        dtype = checks.check_operand_types(None, **arrays)
        for name, array in arrays.items():
            if array.is_cuda:
                raise ValueError(f"{name} is on {array.device}, but a packed weight is on the CPU")
        return dtype

    def view(self, array: Tensor) -> View | None:
        if array.is_neg() or compat.is_zero_tensor(array):
            return None
        return View(checks.SCALARS[array.dtype], tuple(array.shape), array.stride())

    def address(self, array: Tensor) -> int:
        return on_cpu.address(array, on_cpu.storage_span(array))

    def empty(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return on_cpu.advise_huge_pages(like.new_empty(shape))

    def machine(self) -> Machine:
        return machine.current()


_TORCH = _TorchBackend()


def _multiply_on_gpu(a: Tensor, b: Tensor, alpha: float) -> Any:
    checks.check_operand_types(None, a=a, b=b)
    products.result_shape(tuple(a.shape), tuple(b.shape))
    if (tuned_product := devices.gpu_module("on_gpu").matmul(a, b, alpha)) is not None:
        return tuned_product
    if alpha == 1:
        return torch.matmul(a, b).contiguous()
    # Scaled before it is rounded, since the product alone may overflow 16 bits.
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (t.expand(*batch, -1, -1).reshape(math.prod(batch), *t.shape[-2:]) for t in (a, b))
    result = a.new_empty(*batch, a.shape[1], b.shape[2])
    result.view(len(a), *result.shape[-2:]).baddbmm_(a, b, beta=0, alpha=alpha)
    return result


class _MatmulRules:
    """The operator's rules, for operands of two or more dimensions."""

    name = "matmul"
    signature = "(Tensor a, Tensor b, float alpha) -> Tensor"

    @staticmethod
    def real(a: Tensor, b: Tensor, alpha: float) -> Any:
        _MatmulRules.check(a, b)
        if devices.is_on_gpu(a):
            return _multiply_on_gpu(a, b, alpha)
        return products.matmul(_TORCH, a, b, None, alpha, 0.0)

    @staticmethod
    def check(a: Tensor, b: Tensor) -> None:
        if a.dim() < 2 or b.dim() < 2:
            raise ValueError(
                f"a and b must be matrices, got shapes {tuple(a.shape)}, {tuple(b.shape)}"
            )

    @staticmethod
    def fake(a: Tensor, b: Tensor, alpha: float) -> Tensor:
        _MatmulRules.check(a, b)
        checks.check_operand_types(None, a=a, b=b)
        products.check_inner_sizes(a.shape, b.shape)
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return a.new_empty((*batch, a.shape[-2], b.shape[-1]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, ctx.alpha = inputs
        ctx.save_for_backward(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        da = db = None
        if ctx.needs_input_grad[0]:
            da = _product(grad, b.mT, ctx.alpha).sum_to_size(a.shape)
        if ctx.needs_input_grad[1]:
            if b.dim() == 2:
                # One product over the whole batch, not one for each item and then their sum.
                a, grad = (t.reshape(math.prod(t.shape[:-1]), t.shape[-1]) for t in (a, grad))
            db = _product(a.mT, grad, ctx.alpha).sum_to_size(b.shape)
        return da, db, None

    @staticmethod
    def jvp(ctx: Any, da: Tensor, db: Tensor, _: None) -> Tensor:
        a, b = ctx.saved_tensors
        terms = _product(da, b, ctx.alpha), _product(a, db, ctx.alpha)
        return transforms.sum_of_tangents(terms)


_product: Callable[[Tensor, Tensor, float], Tensor] = transforms.define_operator(
    _MatmulRules, casts=2
)


def matmul(a: Any, b: Any, out: Any, alpha: float, beta: float) -> Tensor:
    if not is_dynamo_compiling():
        repeated = repeat.RepeatedMatmul.try_call(a, b, out, alpha, beta)
        if repeated is not None:
            return repeated
    checks.check_are_tensors(a=a, b=b, **({} if out is None else {"out": out}))
    records = checks.records_gradients(a, b, out)
    if records and out is not None:
        raise ValueError("out= cannot record gradients; leave it out, or use torch.no_grad()")
    if not records and compat.is_unobserved(a, b, out) and a.is_cpu:
        if out is not None and out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(
                "out is an inference tensor, so it is read-only outside inference mode"
            )
        remember = partial(repeat.RepeatedMatmul.remember, a, b, out, (alpha, beta))
        result = products.matmul(_TORCH, a, b, out, alpha, beta, remember)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return cast(Tensor, result)

    products.check_factors(alpha, beta, has_out=out is not None)
    products.check_inner_sizes(a.shape, b.shape)
    if out is not None:
        return _multiply_and_copy(a, b, out, alpha, beta)
    is_direct = a.is_cuda and not records and compat.is_unobserved(a, b)
    product: Tensor = (_multiply_on_gpu if is_direct else _product)(
        a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None], float(alpha)
    )
    if a.dim() == 1:
        product = product.squeeze(-2)
    return product.squeeze(-1) if b.dim() == 1 else product


def _multiply_and_copy(a: Tensor, b: Tensor, out: Tensor, alpha: float, beta: float) -> Tensor:
    """`out=` in operators that a graph can record. As in PyTorch, autocast does not apply."""
    checks.check_operand_types(None, a=a, b=b, out=out)
    if beta and a.element_size() < 4:  # the product may not be rounded before out is added
        a, b = a.float(), b.float()
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        result = matmul(a, b, None, alpha, 0.0)
    if result.shape != out.shape:
        raise ValueError(
            f"out has shape {tuple(out.shape)}, but the product has shape {tuple(result.shape)}"
        )
    return out.copy_(torch.add(result, out, alpha=beta) if beta else result)


def multiply_packed(weight: PackedWeight, x: Any) -> Tensor:
    if is_dynamo_compiling():
        return torch.compiler.disable(multiply_packed)(weight, x)  # type: ignore[no-any-return]
    if checks.records_gradients(x) or compat.is_transformed(x):
        raise ValueError(
            "a PackedLinear has no gradients; use torch.no_grad(), or bw.nn.Linear to train"
        )
    if type(x) not in compat.PLAIN_TYPES or x.is_meta or compat.is_traced():
        raise TypeError("a PackedLinear takes only real, plain tensors, and cannot be traced")
    return weight.multiply(_TORCH, x)  # type: ignore[no-any-return]
