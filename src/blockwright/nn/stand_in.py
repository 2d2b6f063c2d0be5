"""A tensor without numbers, for code that looks at a sparse layer's `.weight`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.interop import compat
from blockwright.nn.layer import SparseLayer

# Raised as a RuntimeError: operators such as * swallow a TypeError, and the advice with it.
_NOT_DENSE = (
    "a sparse layer's weight is not stored as a dense tensor; "
    "call the layer, work on layer.values, or build a copy with layer.weight.to_dense()"
)
_METADATA_QUERIES = (
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_cuda", "is_meta")
    ),
)


class StandIn(Tensor):
    """Has the shape, dtype and device of a dense tensor that is never built.

    Because it overrides `__torch_function__`, PyTorch's fused transformer paths decline it and
    call the layers one by one.
    """

    _layer: Any

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            arguments = {**dict(zip(("input", "weight", "bias"), args, strict=False)), **kwargs}
            weight = arguments["weight"]
            if isinstance(weight, StandIn) and weight._layer is not None:
                return weight._layer._multiply(
                    arguments["input"], arguments.get("bias"), None, None
                )
        if func is F.multi_head_attention_forward:
            raise TypeError(
                "torch.nn.MultiheadAttention needs dense weights, but was given a sparse layer; "
                "replace it with blockwright.nn.MultiheadAttention.from_dense(attention) first"
            )
        if cls is StandIn and func not in _METADATA_QUERIES:
            raise RuntimeError(_NOT_DENSE)
        with compat.disable_subclass_functions():
            return func(*args, **kwargs)

    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        """The dense weight, newly built. Gradients flow back to the layer."""
        if self._layer is None:
            raise TypeError("this tensor is not stored; use those of q_proj, k_proj and v_proj")
        weight: Tensor = self._layer._dense_weight()
        return weight.to_dense(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StandIn(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


class _EagerStandIn(StandIn):
    """Has no storage, so it can answer any question and refuse only what reaches a kernel."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        raise RuntimeError(f"cannot run {func}: {_NOT_DENSE}")


def stand_in(shape: tuple[int, ...], like: Tensor, layer: SparseLayer | None = None) -> Tensor:
    """A stand-in with `like`'s dtype and device; with `layer`, for that layer's weight."""
    tensor: Any
    if torch.compiler.is_dynamo_compiling() or compat.make_wrapper_subclass is None:
        # The compiler cannot trace the making of a tensor without storage.
        tensor = like.new_full((), torch.nan).expand(shape).as_subclass(StandIn)
    else:
        tensor = compat.make_wrapper_subclass(
            _EagerStandIn,
            shape,
            dtype=like.dtype,
            device=like.device,
            requires_grad=like.requires_grad,
        )
    tensor._layer = layer
    return cast(Tensor, tensor)
