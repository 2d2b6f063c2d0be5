"""The block-sparse linear layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from blockwright.interop.indices import layout_of
from blockwright.layout import Layout
from blockwright.nn import blocks, init, nested, tracking
from blockwright.nn.dense import dense_linear, dense_weight
from blockwright.nn.layer_state import INDEX_NAMES, stored_layout
from blockwright.nn.recompiling import expect_new_patterns
from blockwright.nn.stand_in import stand_in
from blockwright.ops.activations import check_activation
from blockwright.ops.functional import linear, linear_from_indices

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Device = torch.device | str | int | None


class Linear(nn.Module):
    """`activation(x @ W.T + bias)`, where only the blocks of W that `layout` names exist.

    The parameter `values` holds those blocks, as [nnz, block rows, block columns]. The buffers
    `row_starts` and `block_cols` hold the pattern; change it with `blockwright.set_layout`.
    """

    values: nn.Parameter
    bias: nn.Parameter | None
    gain: nn.Parameter | None
    row_starts: Tensor
    block_cols: Tensor
    matrix_shape: Tensor

    # The last known layout, then the two buffers that held it and their versions at the time.
    _seen: tuple[Layout, Tensor | None, Tensor | None, int, int]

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
        super().__init__()
        require_layout(layout, (out_features, in_features))
        check_activation(activation)
        if dtype is not None and dtype not in DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(map(str, DTYPES))}, got {dtype}")
        self.out_features, self.in_features = layout.shape
        self.activation = activation
        like = torch.empty(0, device=device, dtype=dtype)
        self.values = nn.Parameter(blocks.new_blocks(like, (layout.nnz, *layout.block)))
        self.register_parameter(
            "bias", nn.Parameter(like.new_empty(out_features)) if bias else None
        )
        self.register_parameter("gain", None)
        self._write_indices(layout)
        self.reset_parameters()
        tracking.track(self)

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
        layer.values = nn.Parameter(layout.pack(weight.detach()), _is_trainable(weight))
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().to(weight, copy=True), _is_trainable(bias))
        layer._write_indices(layout)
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

    def reset_parameters(self) -> None:
        """Draw weights and bias as `nn.Linear` does, counting only the inputs present."""
        if self.values.is_meta:
            return
        init.reset(self)
        if self.gain is not None:
            self.gain.detach().copy_(self._output_norms())

    @property
    def layout(self) -> Layout:
        """Which blocks are present."""
        return self._read_indices() or self._seen[0]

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

    def _matrix(self) -> tuple[Tensor, Tensor, tuple[int, int]]:
        return self.row_starts, self.block_cols, (self.out_features, self.in_features)

    def _effective_values(self) -> Tensor:
        if self.gain is None:
            return self.values
        return blocks.normalised(self.values, self.gain, *self._matrix())

    def _output_norms(self) -> Tensor:
        return blocks.output_norms(self.values.detach(), *self._matrix()).to(self.values.dtype)

    def _read_indices(self) -> Layout | None:
        """The layout that the buffers hold now, or None if they are meta or being traced."""
        starts, cols, shape = self._matrix()
        known, seen_starts, seen_cols, *versions = self._seen
        same_tensors = starts is seen_starts and cols is seen_cols
        if same_tensors and [starts._version, cols._version] == versions:
            return known
        if not (_is_readable(starts) and _is_readable(cols)):
            return None
        layout = layout_of(starts, cols, shape, self.values.shape[1:])
        # An equal layout that is already in use has its kernels' plans.
        self._remember(known if layout == known else layout, starts, cols)
        return self._seen[0]

    def _remember(self, layout: Layout, starts: Tensor, cols: Tensor) -> None:
        # Inference tensors keep no version, so they are read again on every call.
        if all(_is_readable(index) and not index.is_inference() for index in (starts, cols)):
            self.__dict__["_seen"] = layout, starts, cols, starts._version, cols._version
        else:
            self.__dict__["_seen"] = layout, None, None, 0, 0

    def _write_indices(self, layout: Layout) -> None:
        """Make new buffers for `layout`, on the device of `values`."""
        contents = layout.row_starts, layout.block_cols, layout.shape
        with torch.inference_mode(False):
            for name, content in zip(INDEX_NAMES, contents, strict=True):
                tensor = torch.tensor(content, dtype=torch.int32, device=self.values.device)
                self.register_buffer(name, tensor)
        self._remember(layout, self.row_starts, self.block_cols)

    def _adopt(self, layout: Layout, data: Tensor) -> None:
        """Switch to another layout and its values, keeping the parameter object."""
        values = self.values
        values.grad = None
        if data.shape != values.shape:
            # While any old graph lives, so does the node that accumulates this parameter's
            # gradient, and it insists on the old shape. Only a change of dtype discards it.
            other_dtype = torch.float32 if values.dtype == torch.float64 else torch.float64
            values.data = values.new_empty(0, dtype=other_dtype)
            expect_new_patterns()
        values.data = data
        # A backward pass still pending must fail, not read other blocks.
        torch.autograd.graph.increment_version(values)
        for layer in tracking.layers_sharing_values(self):
            layer._write_indices(layout)

    def _new_values(self, layout: Layout) -> Tensor:
        """Zeros for `layout` that can take the place of `values`, even in inference mode."""
        with torch.inference_mode(self.values.is_inference()):
            return blocks.new_blocks(self.values.detach(), (layout.nnz, *layout.block))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        layout, before = self.layout, self.block_cols
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        # to_empty() leaves the buffers blank, and type() makes them floating-point.
        if self.block_cols is not before:
            self._write_indices(layout)
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        layout = self.layout
        if any(prefix + name in state_dict for name in INDEX_NAMES):
            try:
                stored = stored_layout(state_dict, prefix, layout.shape)
            except (ValueError, TypeError) as error:
                error_msgs.append(f"sparse layer {prefix[:-1]!r} was left as it was: {error}")
                return
            if stored != layout:
                layout = stored
                self._adopt(layout, self._new_values(layout))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if local_metadata.get("assign_to_params_buffers"):
            self.values.data = blocks.input_major(self.values.detach())
            self._write_indices(layout)
        else:
            self._remember(layout, self.row_starts, self.block_cols)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # The copied buffers count their versions afresh.
        self._seen = self._seen[0], None, None, 0, 0
        tracking.track(self)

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


def require_layout(layout: object, shape: tuple[int, int]) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a blockwright.Layout, got {type(layout).__name__}")
    if layout.shape != shape:
        raise ValueError(
            f"layout has shape {layout.shape}, but the layer needs (out_features, in_features), "
            f"which is {shape}"
        )


def _is_trainable(source: Tensor) -> bool:
    owner = source if source._base is None else source._base
    return owner.requires_grad or not isinstance(owner, nn.Parameter)


def _is_readable(index: Tensor) -> bool:
    """Whether `index` has numbers that Python may look at now."""
    return (
        type(index) is Tensor
        and not index.is_meta
        and not torch._C._functorch.is_functorch_wrapped_tensor(index)
    )
