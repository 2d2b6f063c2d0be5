"""Eager calls on plain tensors, which go round the dispatcher.

Through it, a call with gradients takes longer than a small layer's kernels do, and must check the
layout's indices again. So where nothing is watching or rewriting calls, they are made directly.

They save the same tensors as the registered operators, indices included, because checkpointing may
run a call by one route and recompute it by the other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from blockwright.layout import Layout
from blockwright.ops import activations, devices, gradients, repeat, transforms
from blockwright.ops.library import Registered

_C = torch._C


def is_unobserved() -> bool:
    """Whether no mode, transform, tracer, profiler or autocast has a say in this thread's calls."""
    return not (
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


class _Direct(NamedTuple):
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


def _products_for(grad: Tensor, layout: Layout) -> gradients.Products:
    ordinary = type(grad) is Tensor and _C._has_storage(grad) and not grad._is_zerotensor()
    if ordinary and not torch.is_grad_enabled() and is_unobserved():
        return _Direct(layout)
    kind = transforms.Transformable if transforms.are_active() else Registered
    return kind(layout._index_tensors, layout.shape, layout.block)


class _Linear(torch.autograd.Function):
    """With no activation, or relu, whose derivative needs only the result."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, values, gate, bias, ctx.layout, activation, again = inputs
        y: Tensor
        if again is None:
            y = devices.products(x).linear(x, values, ctx.layout, bias, activation, gate)
        else:
            y = again(x, values, bias)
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
        again = layout._derived.get(repeat.Backward)
        if gate is None and again is not None and again.matches(needs, dy, x, values):
            return *again(dy, x, values), None, dbias, None, None, None
        products = _products_for(dy, layout)
        grads = gradients.of_linear(products, dy, x, values, gate, needs)
        if gate is None and isinstance(products, _Direct) and not devices.is_on_gpu(x):
            repeat.Backward.remember(layout, needs, dy, x, values)
        return *grads, dbias, None, None, None


class _Sampled(torch.autograd.Function):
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


# Function.apply first looks for transforms, which `is_unobserved` has ruled out.
apply_linear: Callable[..., Tensor] = super(torch.autograd.Function, _Linear).apply
apply_sampled: Callable[..., Tensor] = super(torch.autograd.Function, _Sampled).apply
