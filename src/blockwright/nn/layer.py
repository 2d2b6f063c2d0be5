"""What sparse layers share: blocks of values, and a layout that follows their state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from blockwright.interop import shards
from blockwright.interop.indices import layout_of
from blockwright.layout import Layout
from blockwright.nn import blocks, init
from blockwright.nn.hooks import replicas, tracking
from blockwright.nn.hooks.recompiling import expect_new_patterns
from blockwright.nn.layer_state import INDEX_NAMES, index_state, stored_layout

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Device = torch.device | str | int | None


class SparseLayer(nn.Module):
    """`values` is [nnz, block rows, block columns x taps]. A linear layer has one tap."""

    values: nn.Parameter
    bias: nn.Parameter | None
    gain: nn.Parameter | None
    row_starts: Tensor
    block_cols: Tensor
    matrix_shape: Tensor

    # The last known layout, then the two buffers that held it and their versions at the time.
    _seen: tuple[Layout, Tensor | None, Tensor | None, int, int]

    def __init__(
        self, layout: Layout, taps: int, bias: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        if dtype is not None and dtype not in DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(map(str, DTYPES))}, got {dtype}")
        self._shape, self._taps = layout.shape, taps
        like = torch.empty(0, device=device, dtype=dtype)
        self.values = nn.Parameter(blocks.new_blocks(like, self._values_shape(layout)))
        self.register_parameter(
            "bias", nn.Parameter(like.new_empty(layout.shape[0])) if bias else None
        )
        self.register_parameter("gain", None)
        self._write_indices(layout)
        self.reset_parameters()
        tracking.track(self)

    def reset_parameters(self) -> None:
        """Draw weights and bias as the dense layer does, counting only the inputs present."""
        if self.values.is_meta:
            return
        init.reset(self)
        if self.gain is not None:
            self.gain.detach().copy_(self._output_norms())

    @property
    def layout(self) -> Layout:
        """Which blocks are present."""
        return self._read_indices() or self._seen[0]

    def _values_shape(self, layout: Layout) -> tuple[int, int, int]:
        return layout.nnz, layout.block[0], layout.block[1] * self._taps

    def _dense_weight(self) -> Tensor:
        """As the dense layer would hold it."""
        return self.layout.unpack(self._effective_values())

    def _take(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """Leave the meta device, with these values of `weight` and a copy of `bias`."""
        layout = self.layout
        self.values = nn.Parameter(values, _is_trainable(weight))
        if bias is not None:
            self.bias = nn.Parameter(bias.detach().to(weight, copy=True), _is_trainable(bias))
        self._write_indices(layout)

    def _matrix(self) -> tuple[Tensor, Tensor, tuple[int, int]]:
        return self.row_starts, self.block_cols, (self._shape[0], self._shape[1] * self._taps)

    def _effective_values(self) -> Tensor:
        if self.gain is None:
            return self.values
        return blocks.normalised(self.values, self.gain, *self._matrix())

    def _output_norms(self) -> Tensor:
        return blocks.output_norms(self.values.detach(), *self._matrix()).to(self.values.dtype)

    def _read_indices(self) -> Layout | None:
        """The layout that the buffers hold now, or None if they are meta or being traced."""
        starts, cols = self.row_starts, self.block_cols
        known, seen_starts, seen_cols, *versions = self._seen
        same_tensors = starts is seen_starts and cols is seen_cols
        if same_tensors and [starts._version, cols._version] == versions:
            return known
        if not (_is_readable(starts) and _is_readable(cols)):
            return None
        block = self.values.shape[1], self.values.shape[2] // self._taps
        layout = layout_of(starts, cols, self._shape, block)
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
        with torch.inference_mode(False):
            for name, tensor in index_state(layout, self.values.device).items():
                self.register_buffer(name, tensor)
        self._remember(layout, self.row_starts, self.block_cols)

    def _adopt(self, layout: Layout, data: Tensor) -> None:
        """Switch to another layout and its values, keeping the parameter object."""
        values = self.values
        if data.shape != values.shape:
            expect_new_patterns()
        replace_data(values, data)
        for layer in tracking.layers_sharing_values(self):
            layer._write_indices(layout)

    def _new_values(self, layout: Layout) -> Tensor:
        """Zeros for `layout` that can take the place of `values`, even in inference mode."""
        if shards.is_sharded(self.values):
            return shards.zeros_like(self.values, self._values_shape(layout), self.values.dtype)
        with torch.inference_mode(self.values.is_inference()):
            return blocks.new_blocks(self.values.detach(), self._values_shape(layout))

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
                stored = stored_layout(state_dict, prefix, layout.shape, self._taps)
            except (ValueError, TypeError) as error:
                error_msgs.append(f"sparse layer {prefix[:-1]!r} was left as it was: {error}")
                return
            if stored != layout:
                layout = stored
                replicas.before_new_layout(self)
                self._adopt(layout, self._new_values(layout))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if local_metadata.get("assign_to_params_buffers"):
            if not shards.is_sharded(self.values):
                self.values.data = blocks.input_major(self.values.detach())
            self._write_indices(layout)
        else:
            self._remember(layout, self.row_starts, self.block_cols)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # The copied buffers count their versions afresh.
        self._seen = self._seen[0], None, None, 0, 0
        tracking.track(self)


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Give it other contents, of any shape. Optimisers hold the object, so that stays."""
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


def require_sparse(module: object, name: str) -> None:
    if not isinstance(module, SparseLayer):
        kind = type(module)
        raise TypeError(
            f"{name} must be a blockwright.nn.Linear or one of its convolutions, "
            f"got {kind.__module__}.{kind.__name__}"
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
    owner = source if source._base is None else source._base
    return owner.requires_grad or not isinstance(owner, nn.Parameter)


def _is_readable(index: Tensor) -> bool:
    """Whether `index` has numbers that Python may look at now."""
    return (
        type(index) is Tensor
        and not index.is_meta
        and not torch._C._functorch.is_functorch_wrapped_tensor(index)
    )
