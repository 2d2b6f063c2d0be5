"""One product for the gradient of a weight that every time step uses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.interop import compat
from blockwright.nn.linear import Linear
from blockwright.ops.functional import linear, sampled_matmul
from blockwright.ops.lstm import refuse_second_derivatives
from blockwright.ops.on_cpu import advise_huge_pages


def _concatenate(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, which on a long sequence spends most of its time on faults of small pages."""
    out = parts[0].new_empty(sum(map(len, parts)), parts[0].shape[1])
    if type(out) is not Tensor or not out.is_cpu or compat.may_be_transformed():
        return torch.cat(list(parts))
    return torch.cat(list(parts), out=advise_huge_pages(out))


class _BatchedGradient(torch.autograd.Function):
    """Splits `plus` by step. Its gradient is then that of all the steps' products at once."""

    @staticmethod
    def forward(ctx: Any, plus: Tensor, values: Tensor, bias: Tensor | None, *context: Any) -> Any:
        ctx.layout, ctx.rows, ctx.inputs = context
        return plus.split(list(ctx.rows))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        grad = _concatenate(grads)
        needs_grad, d_values = ctx.needs_input_grad, None
        if needs_grad[1]:
            inputs = []
            for step, rows in enumerate(ctx.rows):
                x, version = ctx.inputs.get(step) or (grad.new_zeros(rows, ctx.layout.shape[1]), 0)
                if compat.count_writes(x) != version:
                    raise RuntimeError(f"the input of step {step} was changed in place after use")
                inputs.append(x.to(grad.dtype))
            d_values = sampled_matmul(grad.T, _concatenate(inputs).T, ctx.layout)
        return grad, d_values, grad.sum(0) if needs_grad[2] else None, None, None, None


class Reused:
    """A layer during one pass through a sequence, for writing a recurrent cell of your own.

    Calling a layer at every time step makes one small product for its weight's gradient at each.
    Through this object, a `bw.nn.Linear` gets that gradient from one product over all the steps.
    Any other module is simply called, and so is a sparse layer that has hooks or an activation.

    Make a new one for each sequence. It has no second derivative. For activation checkpointing,
    checkpoint the whole sequence and not single steps.

    Args:
        layer: The module to call at each step.
        rows: The number of input rows at each step.
        plus: A term to add to the results, with all the steps' rows in order: `[sum(rows), out]`.

    Raises:
        ValueError: `plus` has another shape than the sparse layer's results.
    """

    def __init__(self, layer: nn.Module, rows: Sequence[int], plus: Tensor | None = None) -> None:
        self._layer, self._rows = layer, rows
        self._inputs: dict[int, tuple[Tensor, int]] = {}
        self._weights: tuple[Any, ...] | None = None
        if isinstance(layer, Linear) and can_batch_gradient(layer):
            values, bias, layout = layer._effective_values(), layer.bias, layer.layout
            if plus is None:
                plus = values.new_zeros(()).expand(sum(rows), layer.out_features)
            if plus.shape != (sum(rows), layer.out_features):
                raise ValueError(
                    f"plus has shape {tuple(plus.shape)}, but needs {sum(rows), layer.out_features}"
                )
            self._terms = _BatchedGradient.apply(plus, values, bias, layout, rows, self._inputs)  # type: ignore[no-untyped-call]
            self._weights = values.detach(), layout, None if bias is None else bias.detach()
        else:
            self._terms = None if plus is None else plus.split(list(rows))

    def __call__(self, step: int, x: Tensor) -> Tensor:
        """Apply the layer for one time step. Each step may be called once, in any order.

        Args:
            step: The step's index in `rows`.
            x: Its input, `[rows[step], in]`. Do not change it in place before the backward pass.

        Returns:
            `layer(x)`, with the step's rows of `plus` added.

        Raises:
            ValueError: `x` does not fit the step, or the step's input is recorded already.
        """
        product, term = self._product_and_term(step, x)
        return product if term is None else product + term.to(product.dtype)

    def _product_and_term(self, step: int, x: Tensor) -> tuple[Tensor, Any]:
        """The step's product and its part of `plus`. Gradients are right only for their sum."""
        if not 0 <= step < len(self._rows) or x.dim() != 2 or x.shape[0] != self._rows[step]:
            raise ValueError(f"x of shape {tuple(x.shape)} is not for step {step} of {self._rows}")
        term = None if self._terms is None else self._terms[step]
        if self._weights is None:
            return self._layer(x), term
        if step in self._inputs:
            raise ValueError(f"step {step} has been called already")
        self._inputs[step] = x.detach(), compat.count_writes(x)
        product = linear(x, *self._weights)
        if product.requires_grad:
            product.register_hook(refuse_second_derivatives)
        return product, term


def can_batch_gradient(layer: Linear) -> bool:
    return (
        torch.is_grad_enabled()
        and not (torch.compiler.is_compiling() or compat.may_be_transformed())
        and layer.activation is None
        and type(layer).forward is Linear.forward
        and not compat.runs_hooks(layer)
    )
