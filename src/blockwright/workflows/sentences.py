"""What a sentence-transformers model does after its encoder: pooling, and any further modules."""

import inspect
import math

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from blockwright.formats.sentence_setup import Pooling, SavedModule
from blockwright.runtime.text import POOLING_MASK

_BEYOND_POSITIONS = 1 << 21  # and still exact in float32


def _pool_tokens(hidden: Tensor, mask: Tensor, mode: str, includes_prompt: bool) -> Tensor:
    is_token = mask[..., None].to(hidden.dtype)
    if mode == "cls" and includes_prompt:
        return hidden[:, 0]
    if mode == "max":
        return hidden.masked_fill(is_token == 0, -math.inf).amax(1)
    places = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)[:, None]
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
        self, inputs: int, outputs: int, has_bias: bool, activation: str, has_residual: bool
    ) -> None:
        super().__init__()
        function = getattr(nn, activation, None)
        if not (isinstance(function, type) and issubclass(function, nn.Module)):
            raise ValueError(f"its activation_function, {activation}, is not supported")
        self.linear, self.activation_function = nn.Linear(inputs, outputs, has_bias), function()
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


def _load_module(saved: SavedModule) -> nn.Module:
    if saved.weights is None:
        return Normalize()
    module: nn.Module = Dense(*saved.settings) if saved.kind == "Dense" else nn.Sequential()
    if saved.kind == "LayerNorm":
        module.add_module("norm", nn.LayerNorm(*saved.settings))
    if saved.weights.suffix == ".safetensors":
        state = load_file(saved.weights)
    else:
        state = torch.load(saved.weights, map_location="cpu", weights_only=True)
    shapes = [{k: v.shape for k, v in side.items()} for side in (state, module.state_dict())]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the weights of its module {saved.folder} do not fit its config.json")
    module.load_state_dict(state)
    return module.eval()


class EmbeddingHead(nn.Module):
    def __init__(self, pooling: Pooling) -> None:
        super().__init__()
        self.modes, self.includes_prompt = pooling.modes, pooling.includes_prompt
        self.after_pooling = nn.Sequential(*map(_load_module, pooling.modules))
        self.truncate_dim = pooling.truncate_dim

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
