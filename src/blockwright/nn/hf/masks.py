"""What a transformers model asks of its attention, read without building its dense mask."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from blockwright.layout import Mask, masks

_LEAST_LENGTH = 256


class Sequence(NamedTuple):
    """The slots of one sequence, in some rows of the batch. Its first token is position 0."""

    rows: slice
    start: int
    end: int


class _NotATensorError(ValueError, AttributeError):
    """A refusal that `hasattr` understands too."""


@dataclass
class Request:
    """Stands where the model expects its [batch, 1, queries, keys] mask. Slots count from the
    first token that the model saw, whether or not the cache still holds it."""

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

    def read(self, function: Callable[..., Any]) -> None:
        """Add the meaning of one of transformers' mask functions, which are known by name."""
        name = getattr(function, "__qualname__", repr(function)).partition(".")[0]
        known = getattr(function, "__module__", None) == "transformers.masking_utils"
        held = inspect.getclosurevars(function).nonlocals if known else {}
        match name if known else None:
            case "causal_mask_function":
                self.causal = True
            case "bidirectional_mask_function":
                pass
            case "and_masks":
                for part in held["mask_functions"]:
                    self.read(part)
            case "sliding_window_overlay":
                self.window = held["sliding_window"]
            case "sliding_window_bidirectional_overlay":
                self.window = held["sliding_window"] + 1
            case "packed_sequence_mask_function":
                self.documents = held["packed_sequence_mask"]
            case "remap_positions_for_packed_sequence":
                self.read(held["mask_function"])
            case _:
                raise ValueError(f"Blockwright's attention cannot honour this model's {name} mask")

    def sequences(self, batch: int, queries: int, position_ids: Tensor | None) -> list[Sequence]:
        """Those that hold the queries. Padding before a row's first token is in none."""
        end = self.q_offset + queries
        is_token = torch.ones(batch, end, dtype=torch.bool)
        if self.is_token is not None:
            is_token = self.is_token[:, :end].cpu()
        begins = is_token & (is_token.cumsum(1) == 1)
        if self.documents is not None:
            begins[:, self.q_offset + 1 :] |= self.documents.diff().cpu() != 0
        shapes = (batch, queries), (1, queries), (queries,)
        if position_ids is not None and position_ids.shape in shapes:
            positions = position_ids.cpu().expand(batch, queries)
            begins[:, self.q_offset :] |= (positions == 0) & is_token[:, self.q_offset :]
            if self.q_offset == 0:
                begins |= _returns_to_first(positions, is_token)
        if bool((begins == begins[:1]).all()):
            return list(_cut(slice(None), begins[0])) if batch else []
        return [own for row in range(batch) for own in _cut(slice(row, row + 1), begins[row])]

    def mask(self, named: Mask | None, length: int) -> Mask:
        """The model's own rule and the `named` one together, for at least `length` tokens."""
        if named is None:
            length = max(1 << (length - 1).bit_length(), _LEAST_LENGTH)
            return _own_mask(self.causal, self.window, length, 64)
        if length > named.shape[2]:
            raise ValueError(
                f"a sequence has {length} tokens, but the attention mask covers {named.shape[2]}"
            )
        key = Request, self.causal, self.window
        if key not in named._derived:
            own = _own_mask(self.causal, self.window, named.shape[2], named.block[0])
            named._derived[key] = named & own
        return named._derived[key]  # type: ignore[no-any-return]


def _returns_to_first(positions: Tensor, is_token: Tensor) -> Tensor:
    """The tokens whose position falls back to their row's first. RoBERTa's count from 2."""
    returns = torch.zeros_like(is_token)
    for row, own in enumerate(is_token):
        slots = own.nonzero()[:, 0]
        seen = positions[row, slots]
        returns[row, slots[1:]] = (seen[1:] == seen[:1]) & (seen[1:] <= seen[:-1])
    return returns


def _cut(rows: slice, begins: Tensor) -> Iterator[Sequence]:
    for start, end in pairwise([*begins.nonzero()[:, 0].tolist(), len(begins)]):
        yield Sequence(rows, start, end)


@functools.lru_cache(8)
def _own_mask(causal: bool, window: int | None, length: int, block: int) -> Mask:
    if window is not None:
        return masks.sliding_window(length, window, causal=causal, block=block)
    return (masks.causal if causal else masks.full)(length, block=block)


def check_model(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False) or getattr(
        config, "add_cross_attention", False
    ):
        raise ValueError(
            "Blockwright's attention serves self-attention only, and this model has cross-attention"
        )


def make_request(
    *,
    q_length: int,
    mask_function: Callable[..., Any],
    q_offset: int = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    config: Any = None,
    **_: Any,
) -> Request:
    """What transformers calls for the mask, once for each forward pass and kind of layer."""
    if isinstance(attention_mask, Request):  # `generate` made it beforehand
        return attention_mask
    check_model(config)
    request = Request(q_offset=int(q_offset), kv_offset=int(kv_offset))
    request.read(mask_function)
    if attention_mask is not None:
        slots = request.q_offset + q_length
        if attention_mask.dim() != 2 or attention_mask.shape[1] < slots:
            raise ValueError(
                f"attention_mask has shape {tuple(attention_mask.shape)}, but needs "
                f"[batch, {slots}]: the cached tokens and the new ones"
            )
        if not attention_mask[:, :slots].all():
            request.is_token = attention_mask.bool()
    return request
