"""One product for the gradient of a weight that every time step uses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.nn.dense import has_hooks
from blockwright.nn.linear import Linear
from blockwright.ops import transforms
from blockwright.ops.functional import linear, sampled_matmul
from blockwright.ops.lstm import refuse_second_derivatives
from blockwright.ops.on_cpu import on_huge_pages


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, which on a long sequence spends most of its time on faults of small pages."""
    room = parts[0].new_empty(sum(map(len, parts)), parts[0].shape[1])
    if type(room) is not Tensor or not room.is_cpu or transforms.are_active():
        return torch.cat(list(parts))
    return torch.cat(list(parts), out=on_huge_pages(room))


class _Collect(torch.autograd.Function):
    """Cuts up a term that is added to every step's product, and so has their gradients."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, values: Tensor, bias: Tensor | None, *known: Any) -> Any:
        ctx.layout, ctx.rows, ctx.inputs = known
        return term.split(list(ctx.rows))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        grad = _joined(grads)
        needs, d_values = ctx.needs_input_grad, None
        if needs[1]:
            inputs = []
            for step, rows in enumerate(ctx.rows):
                x, version = ctx.inputs.get(step) or (grad.new_zeros(rows, ctx.layout.shape[1]), 0)
                if x._version != version:
                    raise RuntimeError(f"the input of step {step} was changed in place after use")
                inputs.append(x.to(grad.dtype))
            d_values = sampled_matmul(grad.T, _joined(inputs).T, ctx.layout)
        return grad, d_values, grad.sum(0) if needs[2] else None, None, None, None


class Reused:
    """A layer for one pass through a sequence, in which step `i` gives it `rows[i]` rows.

    `plus`, [all rows, out], is added to the results. A sparse layer's weight then gets its gradient
    from one product. A dense one, or one with hooks or an activation, is simply called.
    """

    def __init__(self, layer: nn.Module, rows: Sequence[int], plus: Tensor | None = None) -> None:
        self._layer, self._rows = layer, rows
        self._inputs: dict[int, tuple[Tensor, int]] = {}
        self._weights: tuple[Any, ...] | None = None
        if isinstance(layer, Linear) and _can_collect(layer):
            values, bias, layout = layer._effective_values(), layer.bias, layer.layout
            if plus is None:
                plus = values.new_zeros(()).expand(sum(rows), layer.out_features)
            if plus.shape != (sum(rows), layer.out_features):
                raise ValueError(
                    f"plus has shape {tuple(plus.shape)}, but needs {sum(rows), layer.out_features}"
                )
            self._terms = _Collect.apply(plus, values, bias, layout, rows, self._inputs)  # type: ignore[no-untyped-call]
            self._weights = values.detach(), layout, None if bias is None else bias.detach()
        else:
            self._terms = None if plus is None else plus.split(list(rows))

    def __call__(self, step: int, x: Tensor) -> Tensor:
        """`x` is [rows[step], in]. Each step may be called once, in any order."""
        product, term = self._both_terms(step, x)
        return product if term is None else product + term.to(product.dtype)

    def _both_terms(self, step: int, x: Tensor) -> tuple[Tensor, Any]:
        """The caller must use only their sum."""
        if not 0 <= step < len(self._rows) or x.dim() != 2 or x.shape[0] != self._rows[step]:
            raise ValueError(f"x of shape {tuple(x.shape)} is not for step {step} of {self._rows}")
        term = None if self._terms is None else self._terms[step]
        if self._weights is None:
            return self._layer(x), term
        if step in self._inputs:
            raise ValueError(f"step {step} has been called already")
        self._inputs[step] = x.detach(), x._version
        product = linear(x, *self._weights)
        if product.requires_grad:
            product.register_hook(refuse_second_derivatives)
        return product, term


def _can_collect(layer: Linear) -> bool:
    return (
        torch.is_grad_enabled()
        and not (torch.compiler.is_compiling() or transforms.are_active())
        and layer.activation is None
        and type(layer).forward is Linear.forward
        and not has_hooks(layer)
    )
