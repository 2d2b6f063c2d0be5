"""From logits to a token: what a model's settings rule out, and sampling. As in transformers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from blockwright.formats.generation_settings import GenerationSettings

Restriction = Callable[[np.ndarray, Sequence[int]], None]
"""Changes the scores in place, given the new tokens so far."""


def allow_only(scores: np.ndarray, tokens: Sequence[int]) -> None:
    kept = scores[list(tokens)]
    scores[:] = -np.inf
    scores[list(tokens)] = kept


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _repeating_tokens(tokens: Sequence[int], size: int) -> np.ndarray:
    """Those that would complete a run of `size` tokens for the second time."""
    if len(tokens) < size:
        return np.zeros(0, np.int64)
    runs = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
    return np.asarray(runs[(runs[:, :-1] == runs[-1, 1:]).all(1), -1])


@dataclass(frozen=True)
class TokenRules:
    settings: GenerationSettings
    prompt_length: int
    most_new: int
    restriction: Restriction | None = None

    def apply(self, scores: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """In place. `tokens` are the sequence's, with its prompt."""
        settings, new = self.settings, len(tokens) - self.prompt_length
        if not math.isfinite(scores[scores.argmax()]):  # a NaN counts as the largest
            raise ValueError("the model's logits are not finite")
        if (penalty := settings.repetition_penalty) != 1:
            seen, most = scores[places := np.array(tokens)], np.finfo(scores.dtype).max / 2
            with np.errstate(all="ignore"):  # an extreme penalty would make them infinite
                changed = np.where(seen < 0, seen * penalty, seen / penalty)
            scores[places] = np.where(
                np.isfinite(seen), np.nan_to_num(changed).clip(-most, most), seen
            )
        if settings.no_repeat_ngram_size:
            scores[_repeating_tokens(tokens, settings.no_repeat_ngram_size)] = -np.inf
        is_early = len(tokens) < settings.min_length or new < settings.min_new_tokens
        banned = settings.eos_token_id * is_early + settings.begin_suppress_tokens * (not new)
        if banned := banned + settings.suppress_tokens:
            scores[[token for token in banned if token < len(scores)]] = -np.inf
        forced: Sequence[int] = settings.forced_eos_token_id * (new == self.most_new - 1)
        if len(tokens) == 1 and settings.forced_bos_token_id is not None and not forced:
            forced = [settings.forced_bos_token_id]
        if forced:
            scores[:] = -np.inf
            scores[list(forced)] = 0
        if self.restriction is not None:
            self.restriction(scores, tokens[self.prompt_length :])
        return scores


class Sampler:
    """With a temperature of 0 it takes the likeliest token. A `top_k` of 0 is no limit."""

    def __init__(
        self, temperature: float = 0, top_k: int = 0, top_p: float = 1, seed: int | None = None
    ) -> None:
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed) if temperature else None

    def choose(self, scores: np.ndarray) -> int:
        if self._random is None:
            return int(scores.argmax())
        least = (
            np.partition(scores, -self._top_k)[-self._top_k]
            if 0 < self._top_k < len(scores)
            else -np.inf
        )
        tokens = np.flatnonzero(scores >= least)
        with np.errstate(over="ignore"):
            weights = np.exp((scores[tokens] - scores.max()).astype(float) / self._temperature)
        if self._top_p < 1:
            total = weights.sum()
            # Those below this weigh too little together to matter, so they need no sorting.
            likely = np.flatnonzero(weights >= (1 - self._top_p) * total / len(weights))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            order = order[: np.searchsorted(weights[order].cumsum(), self._top_p * total) + 1]
            tokens, weights = tokens[order], weights[order]
        ends = weights.cumsum()
        return int(tokens[np.searchsorted(ends, self._random.random() * ends[-1], "right")])
