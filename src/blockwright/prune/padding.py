"""Telling real tokens from padding in the input of a layer."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.interop import compat

# Each stream's mask arguments. In transformers 0 marks padding; in torch.nn, True or -inf does.
_SOURCE_MASKS = (
    "attention_mask",
    "src_key_padding_mask",
    "memory_key_padding_mask",
    "key_padding_mask",
)
_TARGET_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")

_CROSS_ATTENTION = {
    "EncDecAttention",
    "cross_attn",
    "crossattention",
    "encoder_attn",
    "multihead_attn",
}
_KEYS_AND_VALUES = {"c_attn", "k", "k_proj", "key", "v", "v_proj", "value"}


def named_arguments(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments by name, as far as the signature of `forward` names them."""
    names = [
        parameter.name
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    return {**dict(zip(names, args, strict=False)), **kwargs}


class PaddingFilter:
    """Drops the padding from what the layer of `model` called `name` receives."""

    def __init__(self, model: nn.Module, name: str) -> None:
        path = name.split(".")
        ancestors = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        reads_memory = bool(_CROSS_ATTENTION.intersection(path)) and path[-1] in _KEYS_AND_VALUES
        in_decoder = any(
            isinstance(module, nn.TransformerDecoderLayer)
            or (child == "decoder" and "encoder" in compat.children_of(module))
            for module, child in zip(ancestors, path, strict=True)
        )
        self._mask_names = _TARGET_MASKS if in_decoder and not reads_memory else _SOURCE_MASKS
        self._length_first = any(
            getattr(getattr(module, "self_attn", module), "batch_first", None) is False
            for module in ancestors
        )

    def real_rows(self, x: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        """`x` as [rows, features]. Every row counts as real unless a mask of its shape says no."""
        if x.is_nested:
            return torch.cat(x.unbind())
        rows = x.reshape(-1, x.shape[-1])
        for name in self._mask_names:
            mask = arguments.get(name)
            if not isinstance(mask, Tensor) or mask.ndim not in (1, 2):
                continue
            is_real = _real_tokens(name, mask)
            is_real = is_real.t() if self._length_first else is_real
            if x.shape[:-1] in (is_real.shape, (is_real.numel(),)):
                return rows[is_real.flatten().to(rows.device)]
        return rows


def _real_tokens(name: str, mask: Tensor) -> Tensor:
    if name.endswith("attention_mask"):
        return mask != 0
    # An additive mask may use a large finite number for minus infinity.
    return mask > -1e3 if mask.is_floating_point() else mask == 0
