"""Direct calls: those on plain tensors, which skip the dispatcher.

Through it, a call with gradients takes longer than a small layer's kernels do, and must check the
layout's indices again. So where `compat.is_unobserved` holds, calls are made directly.

They save the same tensors as the registered operators, indices included, because checkpointing may
run a call by one route and recompute it by the other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockwright.interop import compat
from blockwright.layout import Layout
from blockwright.ops import activations, devices, gradients, repeat, transforms
from blockwright.ops.library import RegisteredProducts


class _DirectProducts(NamedTuple):
    """The `Products` that record no gradients."""

    layout: Layout

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    @property
    def indices(self) -> tuple[Tensor, Tensor]:
        return self.layout._index_tensors  # type: ignore[no-any-return]

    def linear(self, x: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
        return devices.products(x).linear(x, values, self.layout, None, None, gate)

    def transposed(self, dy: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
        return devices.products(dy).transposed_linear(dy, values, self.layout, gate)

    def sampled(self, a: Tensor, b: Tensor, gate: Tensor | None) -> Tensor:
        return devices.products(a).sampled_matmul(a, b, self.layout, gate)


def is_plain_gradient(grad: Tensor) -> bool:
    """Whether a backward pass may hand `grad` straight to the kernels."""
    return (
        not torch.is_grad_enabled()
        and compat.is_unobserved(grad)
        and compat.has_storage(grad)
        and not compat.is_zero_tensor(grad)
    )


def _products_for(grad: Tensor, layout: Layout) -> gradients.Products:
    if is_plain_gradient(grad):
        return _DirectProducts(layout)
    products = (
        transforms.TransformableProducts if compat.may_be_transformed() else RegisteredProducts
    )
    return products(layout._index_tensors, layout.shape, layout.block)


class _DirectLinear(torch.autograd.Function):
    """With no activation, or relu, whose derivative needs only the result."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, values, gate, bias, ctx.layout, activation, repeated = inputs
        y: Tensor
        if repeated is None:
            y = devices.products(x).linear(x, values, ctx.layout, bias, activation, gate)
        else:
            y = repeated(x, values, bias)
        ctx.save_for_backward(
            x, values, *ctx.layout._index_tensors, gate, y if activation else None
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, values, _, _, gate, y = ctx.saved_tensors
        if y is not None:
            dy = activations.gradient("relu", dy, y)
        layout, needs = ctx.layout, ctx.needs_input_grad
        dbias = gradients.of_bias(dy) if needs[3] else None
        repeated = layout._derived.get(repeat.RepeatedBackward)
        if gate is None and repeated is not None and repeated.matches(needs, dy, x, values):
            return *repeated(dy, x, values), None, dbias, None, None, None
        products = _products_for(dy, layout)
        grads = gradients.of_linear(products, dy, x, values, gate, needs)
        if gate is None and isinstance(products, _DirectProducts) and not devices.is_on_gpu(x):
            repeat.RepeatedBackward.remember(layout, needs, dy, x, values)
        return *grads, dbias, None, None, None


class _DirectSampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(a, b, *layout._index_tensors)
        return devices.products(a).sampled_matmul(a, b, layout, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, _, _ = ctx.saved_tensors
        products = _products_for(grad, ctx.layout)
        return gradients.of_sampled(products, grad, a, b, None, ctx.needs_input_grad)


apply_linear: Callable[..., Tensor] = compat.unchecked_apply(_DirectLinear)
apply_sampled: Callable[..., Tensor] = compat.unchecked_apply(_DirectSampled)
