"""What the linear layer and the convolutions share: parameters, loading, and changing layout."""

from typing import Any

import torch
from torch import Tensor, nn

from blockwright.interop import compat, shards
from blockwright.layout import Layout
from blockwright.layout.arrays import input_major
from blockwright.nn import blocks, fan_in
from blockwright.nn.hooks import replicas, tracking
from blockwright.nn.layer_state import INDEX_NAMES, stored_layout
from blockwright.nn.matrix import SparseMatrix

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Device = torch.device | str | int | None


class SparseLayer(SparseMatrix):
    """A sparse matrix with a bias, which the hooks in `nn/hooks/` watch.

    Attributes:
        bias: The bias parameter, `[out]`, or None.
        gain: The parameter that `bw.nn.weight_norm` adds, `[out]`, or None.
    """

    bias: nn.Parameter | None
    gain: nn.Parameter | None

    def __init__(
        self, layout: Layout, taps: int, bias: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__(layout.shape, taps)
        if dtype is not None and dtype not in DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(map(str, DTYPES))}, got {dtype}")
        like = torch.empty(0, device=device, dtype=dtype)
        self.values = nn.Parameter(blocks.new_blocks(like, self._values_shape(layout)))
        self.register_parameter(
            "bias", nn.Parameter(like.new_empty(layout.shape[0])) if bias else None
        )
        self.register_parameter("gain", None)
        self._write_indices(layout)
        self.reset_parameters()
        tracking.track(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the weights and the bias again, as PyTorch's dense layer does.

        Each output is scaled by the number of inputs that it really has. On the meta device this
        does nothing.
        """
        if self.values.is_meta:
            return
        fan_in.draw_values_(self.values, self.layout, self._taps, gain=3**-0.5)
        if self.bias is not None:
            fan_in.draw_bias_(self.bias, self.layout, self._taps)
        if self.gain is not None:
            self.gain.copy_(self._output_norms())

    def _values_shape(self, layout: Layout) -> tuple[int, int, int]:
        return layout.nnz, layout.block[0], layout.block[1] * self._taps

    def _dense_weight(self) -> Tensor:
        """The weight as the dense layer would hold it."""
        return self.layout.unpack(self._effective_values())

    def _materialize(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """Leave the meta device, with these `values` of a dense `weight` and a copy of `bias`."""
        layout = self.layout
        self.values = nn.Parameter(values, _is_trainable(weight))
        if bias is not None:
            self.bias = nn.Parameter(bias.detach().to(weight, copy=True), _is_trainable(bias))
        self._write_indices(layout)

    def _effective_values(self) -> Tensor:
        if self.gain is None:
            return self.values
        return blocks.apply_weight_norm(self.values, self.gain, *self._structure())

    def _output_norms(self) -> Tensor:
        return blocks.output_norms(self.values.detach(), *self._structure()).to(self.values.dtype)

    def _switch_layout(self, layout: Layout, values: Tensor | None = None) -> None:
        """Take another layout and its `values`, or zeros. The parameter stays the same object."""
        values = self._zero_values(layout) if values is None else values
        if values.shape != self.values.shape:
            # So that torch.compile compiles once more, and not for every new number of blocks.
            compat.mark_sizes_dynamic(parameter="values", buffer="block_cols")
        replace_data(self.values, values)
        for layer in tracking.layers_sharing_values(self):
            layer._write_indices(layout)

    def _zero_values(self, layout: Layout) -> Tensor:
        """Zeros for `layout` that can take the place of `values`, even in inference mode."""
        if shards.is_sharded(self.values):
            return shards.zeros_like(self.values, self._values_shape(layout), self.values.dtype)
        with torch.inference_mode(self.values.is_inference()):
            return blocks.new_blocks(self.values.detach(), self._values_shape(layout))

    def _stored_layout(self, state: dict[str, Any], prefix: str) -> Layout:
        """The layout that loading `state` gives. Raises ValueError or TypeError if it is unfit."""
        if any(prefix + name in state for name in INDEX_NAMES):
            return stored_layout(state, prefix, self._shape, self._taps)
        return self.layout

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        layout, error_messages = self.layout, rest[-1]
        try:
            stored = self._stored_layout(state_dict, prefix)
        except (ValueError, TypeError) as error:
            error_messages.append(f"sparse layer {prefix[:-1]!r} was left as it was: {error}")
            return
        if stored != layout:
            layout = stored
            replicas.before_new_layout(self)
            self._switch_layout(layout)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
        if local_metadata.get("assign_to_params_buffers"):
            if not shards.is_sharded(self.values):
                self.values.data = input_major(self.values.detach())
            self._write_indices(layout)
        else:
            self._cache_layout(layout)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        tracking.track(self)

    def extra_repr(self) -> str:
        layout, activation = self.layout, getattr(self, "activation", None)
        return (
            f"bias={self.bias is not None}, block={layout.block}, density={layout.density:.3g}"
            + (f", activation={activation!r}" if activation else "")
            + (", weight_norm=True" if self.gain is not None else "")
        )


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Give a parameter other contents, of any shape. Optimisers hold the object, so that stays."""
    parameter.grad = None
    if shards.is_sharded(parameter):
        torch.utils.swap_tensors(parameter, nn.Parameter(data, parameter.requires_grad))
        return
    if data.shape != parameter.shape:
        # While any old graph lives, so does the node that accumulates this parameter's
        # gradient, and it insists on the old shape. Only a change of dtype discards it.
        other_dtype = torch.float32 if parameter.dtype == torch.float64 else torch.float64
        parameter.data = parameter.new_empty(0, dtype=other_dtype)
    parameter.data = data
    # A backward pass still pending must fail, not read other blocks.
    torch.autograd.graph.increment_version(parameter)


def full_type_name(module: object) -> str:
    """With its package, since our layers and PyTorch's share their names."""
    return f"{type(module).__module__}.{type(module).__name__}"


def require_sparse(module: object, name: str) -> None:
    if not isinstance(module, SparseLayer):
        raise TypeError(
            f"{name} must be a blockwright.nn.Linear or one of its convolutions, "
            f"got {full_type_name(module)}"
        )


def require_layout(layout: object, shape: tuple[int, int], unit: str = "features") -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a blockwright.Layout, got {type(layout).__name__}")
    if layout.shape != shape:
        raise ValueError(
            f"layout has shape {layout.shape}, but the layer needs (out_{unit}, in_{unit}), "
            f"which is {shape}"
        )


def _is_trainable(source: Tensor) -> bool:
    base = compat.base_of(source)
    return base.requires_grad or not isinstance(base, nn.Parameter)
