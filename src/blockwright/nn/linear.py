"""The block-sparse linear layer."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from blockwright.layout import Layout
from blockwright.nn import nested
from blockwright.nn.dense import dense_linear, dense_weight
from blockwright.nn.layer import Device, SparseLayer, require_layout
from blockwright.nn.stand_in import stand_in
from blockwright.ops.activations import check_activation
from blockwright.ops.functional import linear, linear_from_indices


class Linear(SparseLayer):
    """`activation(x @ W.T + bias)`, where only the blocks of W that `layout` names exist.

    The parameter `values` holds those blocks, as [nnz, block rows, block columns]. The buffers
    `row_starts` and `block_cols` hold the pattern; change it with `blockwright.set_layout`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        layout: Layout,
        bias: bool = True,
        *,
        activation: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_layout(layout, (out_features, in_features))
        check_activation(activation)
        super().__init__(layout, 1, bias, device, dtype)
        self.out_features, self.in_features = layout.shape
        self.activation = activation

    @classmethod
    def from_dense(
        cls, linear: nn.Module, layout: Layout, *, activation: str | None = None
    ) -> Self:
        """A copy of the blocks that `layout` names of an `nn.Linear` or a transformers `Conv1D`."""
        weight = dense_weight(linear)
        if weight is None:
            raise TypeError(
                "linear must be a torch.nn.Linear or a transformers Conv1D, "
                f"got {type(linear).__module__}.{type(linear).__name__}"
            )
        bias: Any = linear.bias
        return cls.from_weight(weight, bias, layout, activation=activation).train(linear.training)

    @classmethod
    def from_weight(
        cls, weight: Tensor, bias: Tensor | None, layout: Layout, *, activation: str | None = None
    ) -> Self:
        """A layer with copies of `bias` and of the blocks of an [out, in] `weight` in `layout`.

        A frozen `nn.Parameter`, or a view of one, gives a frozen copy.
        """
        if not isinstance(weight, Tensor):
            raise TypeError(f"weight must be a tensor, got {type(weight).__name__}")
        if not isinstance(bias, Tensor | None):
            raise TypeError(f"bias must be a tensor or None, got {type(bias).__name__}")
        if weight.ndim != 2:
            raise ValueError(f"weight must have shape [out, in], got {tuple(weight.shape)}")
        outputs, inputs = weight.shape
        if bias is not None and bias.shape != (outputs,):
            raise ValueError(f"bias must have shape {(outputs,)}, got {tuple(bias.shape)}")
        layer = cls(
            inputs, outputs, layout, False, activation=activation, device="meta", dtype=weight.dtype
        )
        layer._take(layout.pack(weight.detach()), weight, bias)
        return layer

    def to_dense(self) -> nn.Linear:
        """An `nn.Linear` that computes the same, with zeros for the absent blocks."""
        if self.activation is not None:
            raise ValueError(
                f"a torch.nn.Linear cannot hold the activation {self.activation!r}; "
                "for the matrix alone, use layer.weight.to_dense()"
            )
        with torch.no_grad():
            weight = self.weight.to_dense().clone(memory_format=torch.contiguous_format)
            bias = None
            if self.bias is not None:
                bias = self.bias.clone().requires_grad_(self.bias.requires_grad)
        dense = dense_linear(weight.requires_grad_(self.values.requires_grad), bias)
        return dense.train(self.training)

    @property
    def weight(self) -> Tensor:
        """A stand-in with the dense weight's shape, dtype and device, but without its numbers."""
        return stand_in((self.out_features, self.in_features), self.values, self)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        """Apply the layer to `x`, [..., in]. `gate`, [nnz], scales each block."""
        # Small layers spend most of their time in Python, and Module.__getattr__ is slow.
        try:
            parameters = self._parameters
            values: Any = parameters["values"]
            bias = parameters["bias"]
            plain = parameters["gain"] is None and not x.is_nested and not is_dynamo_compiling()
        except (KeyError, AttributeError):  # parametrised, or x is no tensor
            plain = False
        if plain:
            layout, starts, cols, starts_version, cols_version = self._seen
            buffers = self._buffers
            if (
                buffers["row_starts"] is starts
                and buffers["block_cols"] is cols
                and starts._version == starts_version  # type: ignore[union-attr]
                and cols._version == cols_version  # type: ignore[union-attr]
            ):
                return linear(x, values, layout, bias, activation=self.activation, gate=gate)
        return self._product(x, self.bias, self.activation, gate)

    def _product(
        self, x: Tensor, bias: Tensor | None, activation: str | None, gate: Tensor | None
    ) -> Tensor:
        if isinstance(x, Tensor) and x.is_nested:
            return nested.map_rows(lambda rows: self._product(rows, bias, activation, gate), x)
        values = self._effective_values()
        layout = None if is_dynamo_compiling() else self._read_indices()
        if layout is not None:
            return linear(x, values, layout, bias, activation=activation, gate=gate)
        return linear_from_indices(
            x, values, *self._matrix(), bias, activation=activation, gate=gate
        )

    def extra_repr(self) -> str:
        layout = self.layout
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={layout.block}, density={layout.density:.3g}"
            + (f", activation={self.activation!r}" if self.activation else "")
            + (", weight_norm=True" if self.gain is not None else "")
        )


def require_linear(module: object, name: str) -> None:
    if not isinstance(module, Linear):
        kind = type(module)
        raise TypeError(
            f"{name} must be a blockwright.nn.Linear, got {kind.__module__}.{kind.__name__}"
        )
