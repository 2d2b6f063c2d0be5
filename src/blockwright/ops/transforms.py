"""The sparse products under `torch.func` and forward-mode differentiation.

An operator's registered gradient serves neither.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from blockwright.ops import gradients
from blockwright.ops.library import Registered, autocast

_FORMULAS = {
    "linear": gradients.of_linear,
    "transposed": gradients.of_transposed,
    "sampled": gradients.of_sampled,
}


def are_active() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


@dataclass(frozen=True)
class _Kind:
    name: str
    shape: Sequence[int]
    block: Sequence[int]


@dataclass(frozen=True)
class Transformable:
    """The `Products` that transforms see through."""

    indices: tuple[Tensor, Tensor]
    shape: Sequence[int]
    block: Sequence[int]

    def apply(self, name: str, *operands: Any) -> Tensor:
        first, second, gate = operands
        first, second = autocast(first), autocast(second)
        kind = _Kind(name, self.shape, self.block)
        result: Tensor = _Product.apply(first, second, gate, *self.indices, kind)  # type: ignore[no-untyped-call]
        return result

    def linear(self, x: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
        return self.apply("linear", x, values, gate)

    def transposed(self, dy: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
        return self.apply("transposed", dy, values, gate)

    def sampled(self, a: Tensor, b: Tensor, gate: Tensor | None) -> Tensor:
        return self.apply("sampled", a, b, gate)


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        *operands, row_starts, block_cols, kind = inputs
        products = Registered((row_starts, block_cols), kind.shape, kind.block)
        return getattr(products, kind.name)(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.kind = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first, second, gate, row_starts, block_cols = ctx.saved_tensors
        products = Transformable((row_starts, block_cols), ctx.kind.shape, ctx.kind.block)
        formula = _FORMULAS[ctx.kind.name]
        return *formula(products, grad, first, second, gate, ctx.needs_input_grad), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        *operands, row_starts, block_cols = ctx.saved_tensors
        products = Transformable((row_starts, block_cols), ctx.kind.shape, ctx.kind.block)
        # Each product is linear in each operand, and in the gate.
        return sum_of_tangents(
            [
                products.apply(ctx.kind.name, *operands[:i], tangent, *operands[i + 1 :])
                for i, tangent in enumerate(tangents[:3])
                if tangent is not None
            ]
        )


def sum_of_tangents(terms: Sequence[Tensor]) -> Tensor:
    # PyTorch turns forward mode off within a jvp, which would drop an outer jvp's tangents.
    with forward_ad._set_fwd_grad_enabled(True):
        return sum(terms[1:], terms[0])
