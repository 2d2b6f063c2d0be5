"""What a sentence-transformers model does after its encoder: pooling, and any further modules."""

import inspect
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.runtime.text import POOLING_MASK

_BEYOND_POSITIONS = 1 << 21  # and still exact in float32


def _pool_tokens(hidden: Tensor, mask: Tensor, mode: str, includes_prompt: bool) -> Tensor:
    is_token = mask[..., None].to(hidden.dtype)
    if mode == "cls" and includes_prompt:
        return hidden[:, 0]
    if mode == "max":
        return hidden.masked_fill(is_token == 0, -math.inf).amax(1)
    places = torch.arange(1, hidden.shape[1] + 1)[:, None]
    positions = places * is_token
    if mode == "cls":  # the first token after the prompt, if there is one
        priority = is_token * _BEYOND_POSITIONS - places
        is_token = (priority == priority.amax(1, keepdim=True)).to(hidden.dtype)
    if mode == "lasttoken":
        is_token = (positions == positions.amax(1, keepdim=True)) * is_token
    weights = positions if mode == "weightedmean" else is_token
    total = weights.sum(1).clamp(min=1e-9)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Dense(nn.Module):
    """Its members have the names under which sentence-transformers saves their weights."""

    def __init__(
        self, inputs: int, outputs: int, has_bias: bool, activation: nn.Module, has_residual: bool
    ) -> None:
        super().__init__()
        self.linear, self.activation_function = nn.Linear(inputs, outputs, has_bias), activation
        self.residual: nn.Module | None = None
        if has_residual:
            is_square = inputs == outputs
            self.residual = nn.Identity() if is_square else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x)


class EmbeddingHead(nn.Module):
    """From the tokens' states to a vector. The defaults are for an encoder that says nothing."""

    def __init__(self, modes: Sequence[str] = ("mean",), includes_prompt: bool = True) -> None:
        super().__init__()
        self.modes, self.includes_prompt = modes, includes_prompt
        self.after_pooling = nn.Sequential()
        self.truncate_dim: int | None = None

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """`mask` marks the tokens to pool."""
        pooled = [_pool_tokens(hidden, mask, mode, self.includes_prompt) for mode in self.modes]
        embedding: Tensor = self.after_pooling(torch.cat(pooled, 1))
        return embedding[:, : self.truncate_dim]


class SentenceEncoder(nn.Module):
    def __init__(self, encoder: nn.Module, head: EmbeddingHead) -> None:
        super().__init__()
        self.encoder, self.head, self.config = encoder, head, encoder.config
        has_cache = "use_cache" in inspect.signature(encoder.forward).parameters
        self._options = {"use_cache": False} if has_cache else {}

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        mask = inputs.pop(POOLING_MASK, inputs["attention_mask"])
        return {"embedding": self.head(self.encoder(**inputs, **self._options)[0], mask)}
