"""What a transformers model asks of its attention, read without building its dense mask."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from blockwright.core.integers import next_power_of_two
from blockwright.layout import Mask, masks

_LEAST_LENGTH = 256


class SequenceSpan(NamedTuple):
    """The slots of one sequence, in some rows of the batch. Its first token is position 0."""

    rows: slice
    start: int
    end: int


class _NotATensorError(ValueError, AttributeError):
    """A refusal that `hasattr` understands too."""


@dataclass
class MaskRequest:
    """What a model asks of its attention. It stands in for the [batch, 1, queries, keys] mask.

    A slot is a column of the batch, counted from the first that the model saw, whether or not the
    KV cache still holds it.
    """

    causal: bool = False
    window: int | None = None
    q_offset: int = 0
    kv_offset: int = 0
    is_token: Tensor | None = None
    """[batch, slots]: False for padding."""
    documents: Tensor | None = None
    """[batch, queries]: changes where a packed sequence begins."""

    ndim = 4

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotATensorError(
            f"Blockwright's attention cannot serve a model that reads its dense mask ({name})"
        )

    def __getitem__(self, index: object) -> NoReturn:
        self.__getattr__("its elements")

    def add_mask_function(self, function: Callable[..., Any]) -> None:
        """Add the meaning of one of transformers' mask functions, which are known by name."""
        name = getattr(function, "__qualname__", repr(function)).partition(".")[0]
        is_built_in = getattr(function, "__module__", None) == "transformers.masking_utils"
        closure = inspect.getclosurevars(function).nonlocals if is_built_in else {}
        match name if is_built_in else None:
            case "causal_mask_function":
                self.causal = True
            case "bidirectional_mask_function":
                pass
            case "and_masks":
                for part in closure["mask_functions"]:
                    self.add_mask_function(part)
            case "sliding_window_overlay":
                self.window = closure["sliding_window"]
            case "sliding_window_bidirectional_overlay":
                self.window = closure["sliding_window"] + 1
            case "packed_sequence_mask_function":
                self.documents = closure["packed_sequence_mask"]
            case "remap_positions_for_packed_sequence":
                self.add_mask_function(closure["mask_function"])
            case _:
                raise ValueError(f"Blockwright's attention cannot honour this model's {name} mask")

    def find_sequences(
        self, batch: int, queries: int, position_ids: Tensor | None
    ) -> list[SequenceSpan]:
        """The sequences of the batch. Padding before a row's first token belongs to none."""
        end = self.q_offset + queries
        is_token = torch.ones(batch, end, dtype=torch.bool)
        if self.is_token is not None:
            is_token = self.is_token[:, :end].cpu()
        is_start = is_token & (is_token.cumsum(1) == 1)
        if self.documents is not None:
            is_start[:, self.q_offset + 1 :] |= self.documents.diff().cpu() != 0
        shapes = (batch, queries), (1, queries), (queries,)
        if position_ids is not None and position_ids.shape in shapes:
            positions = position_ids.cpu().expand(batch, queries)
            is_start[:, self.q_offset :] |= (positions == 0) & is_token[:, self.q_offset :]
            if self.q_offset == 0:
                is_start |= _find_position_resets(positions, is_token)
        if bool((is_start == is_start[:1]).all()):
            return list(_split_at_starts(slice(None), is_start[0])) if batch else []
        rows = (_split_at_starts(slice(row, row + 1), is_start[row]) for row in range(batch))
        return list(chain.from_iterable(rows))

    def build_mask(self, user_mask: Mask | None, length: int) -> Mask:
        """The model's own rule and `user_mask` together, for at least `length` tokens."""
        if user_mask is None:
            length = max(next_power_of_two(length), _LEAST_LENGTH)
            return _build_model_mask(self.causal, self.window, length, 64)
        if length > (covered := user_mask.shape[2]):
            raise ValueError(
                f"a sequence has {length} tokens, but the attention mask covers {covered}"
            )
        key = MaskRequest, self.causal, self.window
        if key not in user_mask._derived:
            model_mask = _build_model_mask(self.causal, self.window, covered, user_mask.block[0])
            user_mask._derived[key] = user_mask & model_mask
        return user_mask._derived[key]  # type: ignore[no-any-return]


def _find_position_resets(positions: Tensor, is_token: Tensor) -> Tensor:
    """The tokens whose position falls back to their row's first. RoBERTa's count from 2."""
    is_reset = torch.zeros_like(is_token)
    for row, row_is_token in enumerate(is_token):
        slots = row_is_token.nonzero()[:, 0]
        numbers = positions[row, slots]
        is_reset[row, slots[1:]] = (numbers[1:] == numbers[:1]) & (numbers[1:] <= numbers[:-1])
    return is_reset


def _split_at_starts(rows: slice, is_start: Tensor) -> Iterator[SequenceSpan]:
    for start, end in pairwise([*is_start.nonzero()[:, 0].tolist(), len(is_start)]):
        yield SequenceSpan(rows, start, end)


@functools.lru_cache(8)
def _build_model_mask(causal: bool, window: int | None, length: int, block: int) -> Mask:
    if window is not None:
        return masks.sliding_window(length, window, causal=causal, block=block)
    return (masks.causal if causal else masks.full)(length, block=block)


def is_t5(config: Any) -> bool:
    return getattr(config, "model_type", None) in ("t5", "mt5")


def check_model(config: Any) -> None:
    has_cross = any(
        getattr(config, name, False) for name in ("is_encoder_decoder", "add_cross_attention")
    )
    if has_cross and not is_t5(config):
        raise ValueError(
            "this model has cross-attention, which Blockwright serves only in T5 and mT5"
        )


def make_mask_request(
    *,
    q_length: int,
    mask_function: Callable[..., Any],
    kv_length: int = 0,
    q_offset: int = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    config: Any = None,
    **_: Any,
) -> MaskRequest:
    """What transformers calls for the mask, once for each forward pass and kind of layer."""
    if isinstance(attention_mask, MaskRequest):  # `generate` made it beforehand
        return attention_mask
    check_model(config)
    request = MaskRequest(q_offset=int(q_offset), kv_offset=int(kv_offset))
    request.add_mask_function(mask_function)
    if attention_mask is not None:
        slots = request.q_offset + q_length
        if not request.causal and is_t5(config):
            slots = kv_length  # the keys may be the encoder's
        if attention_mask.dim() != 2 or attention_mask.shape[1] < slots:
            raise ValueError(
                f"attention_mask has shape {tuple(attention_mask.shape)}, but needs "
                f"[batch, {slots}]: the cached tokens and the new ones"
            )
        if not attention_mask[:, :slots].all():
            request.is_token = attention_mask.bool()
    return request
