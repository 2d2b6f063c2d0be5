"""The attention implementation that transformers knows as "blockwright".

Each sequence, padded or packed, gets the result that it would get alone: its mask starts at its
first token.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.core.extras import require
from blockwright.layout import Mask
from blockwright.nn.hf import masks
from blockwright.nn.hf.masks import Request
from blockwright.ops.attention.checks import check_is_mask
from blockwright.ops.attention.fused import attention

Model = TypeVar("Model", bound=nn.Module)

NAME = "blockwright"
_ATTRIBUTE = "_blockwright_masks"
_POSITIONS = "blockwright_position_ids"
_REFUSED = (
    "output_attentions",
    "head_mask",
    "position_bias",
    "alibi",
    "s_aux",
    "sinks",
    "indices",
    "block_indices",
)


@dataclass(frozen=True)
class _Named:
    """A model's masks. Unpickling it imports this module, and so registers the implementation."""

    by_layer: tuple[Mask | None, ...]

    def of(self, module: nn.Module) -> Mask | None:
        if len(self.by_layer) == 1:
            return self.by_layer[0]
        layer = getattr(module, "layer_idx", None)
        if not isinstance(layer, int):
            raise ValueError(f"{type(module).__name__} has no layer_idx, so it takes only one mask")
        return self.by_layer[layer % len(self.by_layer)]


@dataclass(frozen=True)
class _PassPositions:
    """A hook. Many models keep `position_ids` from their attention, but pass other keywords on."""

    place: int

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args[self.place] if self.place < len(args) else kwargs.get("position_ids")
        if given is None or model.config._attn_implementation != NAME:
            return None
        return args, {**kwargs, _POSITIONS: given}

    @classmethod
    def add_to(cls, model: nn.Module) -> None:
        """Only the innermost model takes it, so that no task head meets the keyword."""
        if sum(isinstance(each, _transformers.PreTrainedModel) for each in model.modules()) > 1:
            return
        names = inspect.signature(model.forward).parameters
        if "position_ids" in names and any(own.kind is own.VAR_KEYWORD for own in names.values()):
            hook = cls(list(names).index("position_ids"))
            model.register_forward_pre_hook(hook, with_kwargs=True)


def _request_of(module: nn.Module, given: Any, options: dict[str, Any]) -> Request:
    for name, value in options.items():
        is_bias = isinstance(value, Tensor) and value.dim() > 3
        if is_bias or (name in _REFUSED and value is not None and value is not False):
            raise ValueError(f"Blockwright's attention cannot honour {name}; use 'eager' for it")
    if options.get("cu_seq_lens_q") is not None and options.get("position_ids") is None:
        raise ValueError("Blockwright's attention needs position_ids to find packed sequences")
    if given is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        return Request(causal=causal, window=options.get("sliding_window"))
    if not isinstance(given, Request):
        raise ValueError(
            "Blockwright's attention cannot honour a ready-made 4-D attention_mask; give a 2-D one "
            "for the padding, and the pattern to bw.set_attention"
        )
    return given


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("position_ids") is None:
        options["position_ids"] = options.get(_POSITIONS)
    request = _request_of(module, attention_mask, options)
    batch, heads, queries, _ = query.shape
    if attention_mask is None:
        request = replace(request, q_offset=max(key.shape[2] - queries, 0))
    q_offset, kv_offset, end = request.q_offset, request.kv_offset, request.q_offset + queries
    if kv_offset + key.shape[2] < end or (not request.causal and kv_offset + key.shape[2] > end):
        raise ValueError(
            f"Blockwright's attention cannot place {queries} queries among {key.shape[2]} keys; "
            "it serves self-attention only"
        )
    named = getattr(module, _ATTRIBUTE, _Named((None,))).of(module)
    sequences = request.sequences(batch, queries, options["position_ids"])

    def attend(own: masks.Sequence, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        first_key = max(own.start, kv_offset)
        key_mask = None
        if request.is_token is not None:
            key_mask = request.is_token[own.rows, first_key : own.end]
        return attention(
            q,
            k,
            v,
            request.mask(named, own.end - own.start),
            scale=scaling,
            dropout_p=dropout,
            key_mask=key_mask,
            softcap=options.get("softcap"),
            q_offset=max(q_offset - own.start, 0),
            kv_offset=first_key - own.start,
        ).transpose(1, 2)

    # Split, not sliced: the gradient of each slice would be as large as the whole.
    is_shared = all(own.rows == slice(None) for own in sequences)
    rows = [(t,) if is_shared else t.split(1) for t in (query, key, value)]
    results = [query.new_zeros(len(row), 0, heads, value.shape[3]) for row in rows[0]]
    for row, group in groupby(sequences, lambda own: own.rows.start or 0):
        current = [own for own in group if own.end > q_offset]
        edges = [*(own.start for own in current), end]
        pieces = (
            _split(tensors[row], edges, offset)
            for tensors, offset in zip(rows, (q_offset, kv_offset, kv_offset), strict=True)
        )
        results[row] = _joined([attend(*each) for each in zip(current, *pieces, strict=True)], 1)
    padded = [
        out if out.shape[1] == queries else F.pad(out, (0, 0, 0, 0, queries - out.shape[1], 0))
        for out in results
    ]
    return _joined(padded, 0).contiguous(), None


def _split(tensor: Tensor, edges: list[int], offset: int) -> Sequence[Tensor]:
    """The positions between these slots, of a tensor that begins at slot `offset`."""
    cuts = [0, *(max(edge - offset, 0) for edge in edges), tensor.shape[2]]
    if cuts[1:-1] == [0, tensor.shape[2]]:
        return [tensor]
    return torch.split(tensor, [high - low for low, high in pairwise(cuts)], 2)[1:-1]


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


_transformers = require("transformers", extra="hf", purpose="blockwright.set_attention")
# Both read the padding's values, which a graph cannot.
_transformers.AttentionInterface.register(NAME, torch.compiler.disable(_attend))
_transformers.AttentionMaskInterface.register(NAME, torch.compiler.disable(masks.make_request))


def set_attention(model: Model, mask: Mask | Sequence[Mask | None] | None = None) -> Model:
    """Run a transformers model's attention on `bw.attention`, in place, and return the model.

    A query sees what both `mask` and the model's own rule allow, so a decoder stays causal. The
    mask serves any length up to its own. The layers take a list of masks in turn.
    """
    target: Any = model
    if not hasattr(target, "set_attn_implementation"):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    by_layer = tuple(mask) if isinstance(mask, list | tuple) else (mask,)
    if not by_layer:
        raise ValueError("the list of masks is empty")
    for each in filter(lambda each: each is not None, by_layer):
        _check_mask(each, target.config)
    masks.check_model(target.config)
    if any(getattr(target.config, name, None) is not None for name in target.config.sub_configs):
        raise ValueError(
            f"{type(model).__name__} is made of several models; pass the one that takes the mask"
        )
    target.set_attn_implementation(NAME)
    if target.config._attn_implementation != NAME:
        raise ValueError(
            f"{type(model).__name__} computes attention itself, not through transformers' "
            "AttentionInterface, so it cannot take another implementation"
        )
    for module in model.modules():
        if isinstance(module, _transformers.PreTrainedModel) and not hasattr(module, _ATTRIBUTE):
            _PassPositions.add_to(module)
        setattr(module, _ATTRIBUTE, _Named(by_layer))
    return model


def _check_mask(mask: Any, config: Any) -> None:
    check_is_mask(mask)
    batch, heads, q_len, kv_len = mask.shape
    if batch != 1 or q_len != kv_len or mask.block[0] != mask.block[1]:
        raise ValueError(
            f"a model's mask must be square, in square blocks, and shared by the batch, got {mask}"
        )
    if heads not in (1, own := getattr(config, "num_attention_heads", heads)):
        raise ValueError(f"the mask has {heads} heads, but the model has {own}")
