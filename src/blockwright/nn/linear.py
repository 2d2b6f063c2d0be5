"""The block-sparse linear layer."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from blockwright.interop.compat import buffers_of, parameters_of, version_of
from blockwright.layout import Layout
from blockwright.nn import nested
from blockwright.nn.dense import copy_parameter, dense_linear, dense_weight
from blockwright.nn.layer import Device, SparseLayer, full_type_name, require_layout
from blockwright.nn.stand_in import stand_in
from blockwright.ops.activations import check_activation
from blockwright.ops.functional import linear, linear_from_indices


class Linear(SparseLayer):
    """A linear layer that stores and multiplies only the blocks that its layout names.

    It computes `activation(x @ W.T + bias)`. The weights start as those of `torch.nn.Linear` do,
    except that each output is scaled by the number of inputs that it really has.

    The pattern is part of the `state_dict`, and `load_state_dict` adopts the stored pattern and
    block shape. If the stored indices are bad, or are for another matrix shape, it raises
    `RuntimeError` and leaves this layer as it was.

    Args:
        in_features, out_features: The sizes of the input's and the output's last axis.
        layout: Which blocks of W are present. Its shape is `(out_features, in_features)`.
        bias: Whether to learn a bias.
        activation: A function that the kernel applies to its result: `"relu"`, `"gelu"`,
            `"gelu_tanh"`, `"fast_gelu"`, `"silu"` or None.
        device: Where the parameters and buffers are made.
        dtype: float32, bfloat16, float16 or float64. None means PyTorch's default.

    Attributes:
        in_features, out_features, activation: As given.

    Raises:
        TypeError: `layout` is not a `bw.Layout`, or `dtype` is none of the four.
        ValueError: `layout` has another shape, or `activation` is unknown.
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
        """Make a sparse copy of a dense layer, with only the blocks that `layout` names.

        Args:
            linear: A `torch.nn.Linear` or a transformers `Conv1D`. It is not changed.
            layout: The blocks to keep, of an `(out, in)` matrix.
            activation: As for the constructor.

        Returns:
            A layer with the device, dtype and training mode of `linear`. What was frozen there
            is frozen here.

        Raises:
            TypeError: `linear` is another kind of module.
            ValueError: `layout` has another shape than the weight.
        """
        weight = dense_weight(linear)
        if weight is None:
            raise TypeError(
                "linear must be a torch.nn.Linear or a transformers Conv1D, "
                f"got {full_type_name(linear)}"
            )
        bias: Any = linear.bias
        return cls.from_weight(weight, bias, layout, activation=activation).train(linear.training)

    @classmethod
    def from_weight(
        cls, weight: Tensor, bias: Tensor | None, layout: Layout, *, activation: str | None = None
    ) -> Self:
        """Make a layer from copies of a bias and of some blocks of a dense weight.

        Args:
            weight: An `[out, in]` tensor.
            bias: An `[out]` tensor, or None.
            layout: The blocks to keep.
            activation: As for the constructor.

        Returns:
            A layer with the device and dtype of `weight`. Its parameters are trainable, except
            for a copy of a frozen `nn.Parameter` or of a view of one.

        Raises:
            TypeError: `weight` or `bias` is not a tensor, or the dtype is not supported.
            ValueError: The shapes of `weight`, `bias` and `layout` do not agree.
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
        layer._materialize(layout.pack(weight.detach()), weight, bias)
        return layer

    def to_dense(self) -> nn.Linear:
        """Make a `torch.nn.Linear` that computes the same.

        Returns:
            A copy with zeros for the absent blocks, and with any weight normalisation folded in.

        Raises:
            ValueError: The layer has an activation. `layer.weight.to_dense()` gives the matrix.
        """
        if self.activation is not None:
            raise ValueError(
                f"a torch.nn.Linear cannot hold the activation {self.activation!r}; "
                "for the matrix alone, use layer.weight.to_dense()"
            )
        with torch.no_grad():
            weight = self.weight.to_dense().clone(memory_format=torch.contiguous_format)
        weight.requires_grad_(self.values.requires_grad)
        return dense_linear(weight, copy_parameter(self.bias)).train(self.training)

    @property
    def weight(self) -> Tensor:
        """A stand-in with the dense weight's shape, dtype and device, but without its numbers.

        `F.linear(x, layer.weight, bias)` runs the sparse kernel, and `layer.weight.to_dense()`
        builds the matrix. Any other arithmetic on it raises `RuntimeError`.
        """
        return stand_in((self.out_features, self.in_features), self.values, self)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        """Apply the layer.

        Args:
            x: The input, `[..., in_features]`. It may be a nested tensor with the strided layout.
            gate: A factor for each block, `[nnz]`, or None.

        Returns:
            The output, `[..., out_features]`.

        Raises:
            TypeError: `x` is not a tensor or, outside autocast, has another dtype than the layer.
            ValueError: `x` or `gate` has the wrong shape, or a buffer holds an invalid index.
        """
        if is_dynamo_compiling():
            return self._multiply(x, self.bias, self.activation, gate)
        # Small layers spend most of their time in Python, and Module.__getattr__ is slow.
        try:
            parameters = parameters_of(self)
            values, bias = parameters["values"], parameters["bias"]
            is_plain = parameters["gain"] is None and not x.is_nested
        except (KeyError, AttributeError):  # parametrised, or x is no tensor
            is_plain = False
        if is_plain:
            layout, starts, cols, starts_version, cols_version = self._layout_cache
            buffers = buffers_of(self)
            if (
                buffers["row_starts"] is starts
                and buffers["block_cols"] is cols
                and version_of(starts) == starts_version
                and version_of(cols) == cols_version
            ):
                return linear(x, values, layout, bias, activation=self.activation, gate=gate)
        return self._multiply(x, self.bias, self.activation, gate)

    def _multiply(
        self, x: Tensor, bias: Tensor | None, activation: str | None, gate: Tensor | None
    ) -> Tensor:
        if isinstance(x, Tensor) and x.is_nested:
            return nested.map_rows(lambda rows: self._multiply(rows, bias, activation, gate), x)
        values = self._effective_values()
        layout = None if is_dynamo_compiling() else self._read_indices()
        if layout is not None:
            return linear(x, values, layout, bias, activation=activation, gate=gate)
        return linear_from_indices(
            x, values, *self._structure(), bias, activation=activation, gate=gate
        )

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, {super().extra_repr()}"


def require_linear(module: object, name: str) -> None:
    if not isinstance(module, Linear):
        raise TypeError(f"{name} must be a blockwright.nn.Linear, got {full_type_name(module)}")
