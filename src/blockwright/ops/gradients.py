"""The gradients of the three sparse products, each written in terms of the three.

That closure gives derivatives of every order. The formulas serve eager calls and the registered
operators alike, which differ only in their `Products`.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
"""For a product's two operands and its gate."""


class Products(Protocol):
    """The products with one layout."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def indices(self) -> tuple[Tensor, Tensor]: ...
    def linear(self, x: Tensor, values: Tensor, gate: Tensor | None) -> Tensor: ...
    def transposed(self, dy: Tensor, values: Tensor, gate: Tensor | None) -> Tensor: ...
    def sampled(self, a: Tensor, b: Tensor, gate: Tensor | None) -> Tensor: ...


def of_linear(
    p: Products, dy: Tensor, x: Tensor, values: Tensor, gate: Tensor | None, needs: Sequence[bool]
) -> Gradients:
    # A broadcast gradient, as from sum, is copied once here and not by each product.
    dy = dy.contiguous()
    dx = p.transposed(dy, values, gate) if needs[0] else None
    return dx, *_of_weight(p, dy, x, values, gate, needs)


def of_transposed(
    p: Products, dx: Tensor, dy: Tensor, values: Tensor, gate: Tensor | None, needs: Sequence[bool]
) -> Gradients:
    ddy = p.linear(dx, values, gate) if needs[0] else None
    return ddy, *_of_weight(p, dy, dx, values, gate, needs)


def of_sampled(
    p: Products, grad: Tensor, a: Tensor, b: Tensor, gate: Tensor | None, needs: Sequence[bool]
) -> Gradients:
    da = p.linear(b.T, grad, gate).T if needs[0] else None
    db = p.transposed(a.T, grad, gate).T if needs[1] else None
    if gate is None or not needs[2]:
        return da, db, None
    return da, db, _block_dots(p, p.sampled(a, b, None), grad).to(gate.dtype)


def of_bias(dy: Tensor) -> Tensor:
    return _rows(dy).sum(0)


def _rows(tensor: Tensor) -> Tensor:
    *leading, width = tensor.shape
    return tensor if len(leading) == 1 else tensor.reshape(math.prod(leading), width)


def _of_weight(
    p: Products, dy: Tensor, x: Tensor, values: Tensor, gate: Tensor | None, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    if gate is None or not needs[2]:
        return p.sampled(_rows(dy).t(), _rows(x).t(), gate) if needs[1] else None, None
    ungated = p.sampled(_rows(dy).t(), _rows(x).t(), None)
    dgate = _block_dots(p, ungated, values).to(gate.dtype)
    if not needs[1]:
        return None, dgate
    scale = gate[:, None, None]
    # A closed gate passes nothing, not even 0 x NaN. Finite entries stay while a second
    # derivative may want them.
    closed = (scale == 0) & ~ungated.isfinite() if torch.is_grad_enabled() else scale == 0
    return (torch.where(closed, 0, ungated) * scale).to(values.dtype), dgate


def _block_dots(p: Products, sampled: Tensor, values: Tensor) -> Tensor:
    """Each block's sum of products, leaving out the padding of `values`."""
    (outs, ins), (nnz, rows, cols) = p.shape, values.shape
    if outs % rows or ins % cols:
        row_starts, block_cols = (indices.to(values.device) for indices in p.indices)
    if outs % rows:
        in_last_strip = torch.arange(nnz, device=values.device) >= row_starts[-2]
        past = torch.arange(rows, device=values.device) >= outs % rows
        values = torch.where(in_last_strip[:, None, None] & past[:, None], 0, values)
    if ins % cols:
        past = torch.arange(cols, device=values.device) >= ins % cols
        values = torch.where((block_cols == ins // cols)[:, None, None] & past, 0, values)
    real = torch.promote_types(values.dtype, torch.float32)
    return (sampled.to(real) * values).sum((1, 2))
