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
from blockwright.interop.compat import IMPLEMENTATION, attention_implementation
from blockwright.layout import Mask
from blockwright.nn.hf import masks
from blockwright.nn.hf.masks import MaskRequest
from blockwright.ops.attention.checks import check_is_mask
from blockwright.ops.attention.fused import attention

Model = TypeVar("Model", bound=nn.Module)

_MASKS_ATTRIBUTE = "_blockwright_masks"
_POSITIONS_KEYWORD = "blockwright_position_ids"
_CROSS_KEYWORD = "blockwright_is_cross_attention"
_UNSUPPORTED_OPTIONS = (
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
class _LayerMasks:
    """A model's masks. Unpickling it imports this module, and so registers the implementation."""

    by_layer: tuple[Mask | None, ...]

    def for_module(self, module: nn.Module) -> Mask | None:
        if len(self.by_layer) == 1:
            return self.by_layer[0]
        layer = getattr(module, "layer_idx", None)
        if not isinstance(layer, int):
            raise ValueError(f"{type(module).__name__} has no layer_idx, so it takes only one mask")
        return self.by_layer[layer % len(self.by_layer)]


_Named = _LayerMasks  # its name in the first release's pickles


@dataclass(frozen=True)
class _PassPositions:
    """A hook that repeats `position_ids` under another keyword, which reaches the attention.

    Many models do not pass `position_ids` itself on.
    """

    place: int
    """The index of `position_ids` among the model's positional arguments."""

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ids = args[self.place] if self.place < len(args) else kwargs.get("position_ids")
        if ids is None or attention_implementation(model.config) != IMPLEMENTATION:
            return None
        return args, {**kwargs, _POSITIONS_KEYWORD: ids}

    @classmethod
    def add_to(cls, model: nn.Module) -> None:
        """Only the innermost model takes it, so that no task head meets the keyword."""
        if sum(isinstance(part, _transformers.PreTrainedModel) for part in model.modules()) > 1:
            return
        parameters = inspect.signature(model.forward).parameters
        takes_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if "position_ids" in parameters and takes_keywords:
            hook = cls(list(parameters).index("position_ids"))
            model.register_forward_pre_hook(hook, with_kwargs=True)


def _pass_bias_table(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A hook on T5's attention, which would otherwise spread its table over every query and key.

    The model hands the first layer's bias on to the later ones.
    """
    if attention_implementation(module.config) != IMPLEMENTATION:
        return None
    if kwargs.get("position_bias") is None:
        reach, table = module.relative_attention_max_distance, args[0].new_zeros(1, 1)
        if module.has_relative_attention_bias:
            table = module.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0]
        kwargs = {**kwargs, "position_bias": table}
    return args, {**kwargs, _CROSS_KEYWORD: kwargs.get("key_value_states") is not None}


def _attend_across(q: Tensor, k: Tensor, v: Tensor, request: MaskRequest, **options: Any) -> Tensor:
    """The decoder sees all of the encoder's tokens."""
    mask = MaskRequest().build_mask(None, max(q.shape[2], k.shape[2]))
    key_mask = None if request.is_token is None else request.is_token[:, : k.shape[2]]
    out: Tensor = attention(q, k, v, mask, key_mask=key_mask, q_offset=0, **options)
    return out.transpose(1, 2)


def _resolve_request(module: nn.Module, mask: Any, options: dict[str, Any]) -> MaskRequest:
    for name, value in options.items():
        is_bias = isinstance(value, Tensor) and value.dim() > 3
        if is_bias or (name in _UNSUPPORTED_OPTIONS and value is not None and value is not False):
            raise ValueError(f"Blockwright's attention cannot honour {name}; use 'eager' for it")
    if options.get("cu_seq_lens_q") is not None and options.get("position_ids") is None:
        raise ValueError("Blockwright's attention needs position_ids to find packed sequences")
    if mask is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        return MaskRequest(causal=causal, window=options.get("sliding_window"))
    if not isinstance(mask, MaskRequest):
        raise ValueError(
            "Blockwright's attention cannot honour a ready-made 4-D attention_mask; give a 2-D one "
            "for the padding, and the pattern to bw.set_attention"
        )
    return mask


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
        options["position_ids"] = options.get(_POSITIONS_KEYWORD)
    bias = options.pop("position_bias") if _CROSS_KEYWORD in options else None
    request = _resolve_request(module, attention_mask, options)
    if options.get(_CROSS_KEYWORD):
        return _attend_across(query, key, value, request, scale=scaling, dropout_p=dropout), None
    batch, heads, queries, _ = query.shape
    if attention_mask is None:
        request = replace(request, q_offset=max(key.shape[2] - queries, 0))
    q_offset, kv_offset, end = request.q_offset, request.kv_offset, request.q_offset + queries
    if kv_offset + key.shape[2] < end or (not request.causal and kv_offset + key.shape[2] > end):
        raise ValueError(
            f"Blockwright's attention cannot place {queries} queries among {key.shape[2]} keys; "
            "it serves self-attention only"
        )
    user_mask = getattr(module, _MASKS_ATTRIBUTE, _LayerMasks((None,))).for_module(module)
    sequences = request.find_sequences(batch, queries, options["position_ids"])

    def attend(span: masks.SequenceSpan, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        first_key = max(span.start, kv_offset)
        key_mask = None
        if request.is_token is not None:
            key_mask = request.is_token[span.rows, first_key : span.end]
        return attention(
            q,
            k,
            v,
            request.build_mask(user_mask, span.end - span.start),
            scale=scaling,
            dropout_p=dropout,
            key_mask=key_mask,
            bias=bias,
            softcap=options.get("softcap"),
            q_offset=max(q_offset - span.start, 0),
            kv_offset=first_key - span.start,
        ).transpose(1, 2)

    # Split, not sliced: the gradient of each slice would be as large as the whole.
    is_shared = all(span.rows == slice(None) for span in sequences)
    rows = [(t,) if is_shared else t.split(1) for t in (query, key, value)]
    results = [query.new_zeros(len(row), 0, heads, value.shape[3]) for row in rows[0]]
    for row, group in groupby(sequences, lambda span: span.rows.start or 0):
        current = [span for span in group if span.end > q_offset]
        edges = [*(span.start for span in current), end]
        pieces = (
            _split(tensors[row], edges, offset)
            for tensors, offset in zip(rows, (q_offset, kv_offset, kv_offset), strict=True)
        )
        outputs = [attend(*arguments) for arguments in zip(current, *pieces, strict=True)]
        results[row] = _concatenate(outputs, 1)
    padded = [
        out if out.shape[1] == queries else F.pad(out, (0, 0, 0, 0, queries - out.shape[1], 0))
        for out in results
    ]
    return _concatenate(padded, 0).contiguous(), None


def _split(tensor: Tensor, edges: list[int], offset: int) -> Sequence[Tensor]:
    """The positions between these slots, of a tensor that begins at slot `offset`."""
    cuts = [0, *(max(edge - offset, 0) for edge in edges), tensor.shape[2]]
    if cuts[1:-1] == [0, tensor.shape[2]]:
        return [tensor]
    return torch.split(tensor, [high - low for low, high in pairwise(cuts)], 2)[1:-1]


def _concatenate(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


_transformers = require("transformers", extra="hf", purpose="blockwright.set_attention")
# Both read the padding's values, which a graph cannot.
_transformers.AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(_attend))
_transformers.AttentionMaskInterface.register(
    IMPLEMENTATION, torch.compiler.disable(masks.make_mask_request)
)


def set_attention(model: Model, mask: Mask | Sequence[Mask | None] | None = None) -> Model:
    """Run a transformers model's self-attention on `bw.attention`, under a sparse mask. In place.

    A query sees what both `mask` and the model's own rule allow, so a decoder stays causal and
    keeps its sliding window. Each sequence, padded or packed, gets the result that it would get
    alone: the mask starts at its first token. A model that was trained with dense attention loses
    quality under a sparse mask, so measure it.

    T5's relative bias stays a table, and learns. Its encoder and decoder both take `mask`, and the
    decoder sees all of the encoder's tokens.

    Neither `save_pretrained` nor `bw.save` stores the mask, so call this again after loading.
    `model.set_attn_implementation("sdpa")` goes back. It needs the `[hf]` extra.

    Later calls of the model raise `ValueError` for what this attention cannot do:
    `output_attentions`, head masks, position biases other than T5's, learned sinks, 4-D attention
    masks, a rule of the model's that is not causal, sliding or full, and a sequence that is longer
    than `mask`.

    Args:
        model: A transformers model that uses `AttentionInterface`.
        mask: A `bw.Mask` that is square, in square blocks, and shared by the batch. It serves any
            length up to its own. The layers take a list of masks in turn. None, alone or in a list,
            stands for the model's own rule.

    Returns:
        `model`.

    Raises:
        TypeError: `model` is not a transformers model, or a mask is not a `bw.Mask`.
        ValueError: A mask does not fit the model, or the list is empty; or the model has
            cross-attention and is no T5, is made of several models, or computes its attention
            itself.
    """
    target: Any = model
    if not hasattr(target, "set_attn_implementation"):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    by_layer = tuple(mask) if isinstance(mask, list | tuple) else (mask,)
    if not by_layer:
        raise ValueError("the list of masks is empty")
    for layer_mask in by_layer:
        if layer_mask is not None:
            _check_mask(layer_mask, target.config)
    masks.check_model(target.config)
    if any(getattr(target.config, name, None) is not None for name in target.config.sub_configs):
        raise ValueError(
            f"{type(model).__name__} is made of several models; pass the one that takes the mask"
        )
    target.set_attn_implementation(IMPLEMENTATION)
    parts = (part for part in model.modules() if isinstance(part, _transformers.PreTrainedModel))
    if any(attention_implementation(part.config) != IMPLEMENTATION for part in parts):
        raise ValueError(
            f"{type(model).__name__} computes attention itself, not through transformers' "
            "AttentionInterface, so it cannot take another implementation"
        )
    for module in model.modules():
        is_new = not hasattr(module, _MASKS_ATTRIBUTE)
        if is_new and isinstance(module, _transformers.PreTrainedModel):
            _PassPositions.add_to(module)
        if is_new and masks.is_t5(target.config) and hasattr(module, "has_relative_attention_bias"):
            module.register_forward_pre_hook(_pass_bias_table, with_kwargs=True)
        setattr(module, _MASKS_ATTRIBUTE, _LayerMasks(by_layer))
    return model


def _check_mask(mask: Any, config: Any) -> None:
    check_is_mask(mask)
    batch, heads, q_len, kv_len = mask.shape
    if batch != 1 or q_len != kv_len or mask.block[0] != mask.block[1]:
        raise ValueError(
            f"a model's mask must be square, in square blocks, and shared by the batch, got {mask}"
        )
    if heads not in (1, model_heads := getattr(config, "num_attention_heads", heads)):
        raise ValueError(f"the mask has {heads} heads, but the model has {model_heads}")
