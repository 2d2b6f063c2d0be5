"""Operators under `torch.func` and forward-mode differentiation.

An operator's registered gradient serves neither.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blockwright.interop import compat
from blockwright.ops import gradients, library
from blockwright.ops.library import RegisteredProducts, autocast

_FORMULAS = {
    "linear": gradients.of_linear,
    "transposed": gradients.of_transposed,
    "sampled": gradients.of_sampled,
}


@dataclass(frozen=True)
class _ProductSpec:
    name: str
    shape: Sequence[int]
    block: Sequence[int]


@dataclass(frozen=True)
class TransformableProducts:
    """The `Products` that transforms see through."""

    indices: tuple[Tensor, Tensor]
    shape: Sequence[int]
    block: Sequence[int]

    def apply(self, name: str, *operands: Any) -> Tensor:
        first, second, gate = operands
        first, second = autocast(first), autocast(second)
        spec = _ProductSpec(name, self.shape, self.block)
        result: Tensor = _TransformableProduct.apply(first, second, gate, *self.indices, spec)  # type: ignore[no-untyped-call]
        return result

    def linear(self, x: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
        return self.apply("linear", x, values, gate)

    def transposed(self, dy: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
        return self.apply("transposed", dy, values, gate)

    def sampled(self, a: Tensor, b: Tensor, gate: Tensor | None) -> Tensor:
        return self.apply("sampled", a, b, gate)


class _TransformableProduct(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        *operands, row_starts, block_cols, spec = inputs
        products = RegisteredProducts((row_starts, block_cols), spec.shape, spec.block)
        return getattr(products, spec.name)(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.spec = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first, second, gate, row_starts, block_cols = ctx.saved_tensors
        products = TransformableProducts((row_starts, block_cols), ctx.spec.shape, ctx.spec.block)
        formula = _FORMULAS[ctx.spec.name]
        return *formula(products, grad, first, second, gate, ctx.needs_input_grad), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        *operands, row_starts, block_cols = ctx.saved_tensors
        products = TransformableProducts((row_starts, block_cols), ctx.spec.shape, ctx.spec.block)
        # Each product is linear in each operand, and in the gate.
        return sum_of_tangents(
            [
                products.apply(ctx.spec.name, *operands[:i], tangent, *operands[i + 1 :])
                for i, tangent in enumerate(tangents[:3])
                if tangent is not None
            ]
        )


def sum_of_tangents(terms: Sequence[Tensor]) -> Tensor:
    # PyTorch turns forward mode off within a jvp, which would drop an outer jvp's tangents.
    with compat.enable_forward_ad(True):
        return sum(terms[1:], terms[0])


def define_operator(rules: Any, *, casts: int) -> Callable[..., Any]:
    """Define and register an operator, and return a function that transforms can see through.

    `rules` is as `library.register` takes it, with a `signature`. For forward mode it needs a
    `jvp`, which finds the first `casts` arguments saved. Autocast applies to those.
    """
    operator = library.define(rules.name + rules.signature)
    library.register(rules, batches_first_operand=False, casts=casts)

    class TransformableOperator(torch.autograd.Function):
        generate_vmap_rule = True
        backward = staticmethod(rules.backward)

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return operator(*arguments)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            rules.setup_context(ctx, inputs, output)
            if hasattr(rules, "jvp"):
                ctx.save_for_forward(*inputs[:casts])

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            if not hasattr(rules, "jvp"):
                family = rules.name.partition("_")[0]
                raise NotImplementedError(f"{family} has no forward-mode derivative")
            return rules.jvp(ctx, *tangents)

    def call(*arguments: Any) -> Any:
        if not compat.may_be_transformed():
            return operator(*arguments)
        arguments = (*map(autocast, arguments[:casts]), *arguments[casts:])
        return TransformableOperator.apply(*arguments)  # type: ignore[no-untyped-call]

    return call
