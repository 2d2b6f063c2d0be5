"""One request to the scheduler: a prompt, how its tokens are chosen, and what has come of it."""

from collections.abc import Callable, Mapping
from typing import Literal, Protocol

import numpy as np

from blockwright.runtime.generating.choosing import Sampler, TokenRules
from blockwright.runtime.generating.page_masks import PageMask
from blockwright.runtime.generating.stepper import TokenSequence

FinishReason = Literal["stop", "length"]

MOST_DRAFTED = 7
_FEW_DRAFTED = 3  # until a whole draft has been right; with its own token, that makes a plan's 4
_MATCHED = 3


class Forker(Protocol):
    def fork(self, sequence: TokenSequence) -> TokenSequence: ...
    def drop(self, sequence: TokenSequence) -> None: ...


class Decoding:
    """It takes one token after another, and may check a *draft* of several in one step.

    `on_token` is given each new token, and says whether to stop there. `source` is an encoder's
    inputs. Only the scheduler's step changes it, except that anyone may set `is_cancelled`.
    """

    width = 1
    """How many sequences it has at most."""

    def __init__(
        self,
        prompt: list[int],
        rules: TokenRules,
        sampler: Sampler,
        on_token: Callable[[int], bool] = lambda token: False,
        source: Mapping[str, np.ndarray] | None = None,
        mask: PageMask | None = None,
        *,
        drafts: bool = False,
    ) -> None:
        self.rules, self._sampler, self._on_token, self.source = rules, sampler, on_token, source
        self.sequences = [TokenSequence(list(prompt), mask=mask)]
        self.new_tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.is_cancelled, self.reused_tokens = False, 0
        self._draft: list[int] = []
        self._draft_length, self._indexed = _FEW_DRAFTED * drafts, _MATCHED
        self._followers: dict[tuple[int, ...], int] = {}

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.error or self.is_cancelled)

    def make_draft(self, *, is_wanted: bool) -> list[int]:
        """What followed the last few tokens when they last came, in the prompt or since."""
        tokens, self._draft = self.sequences[0].tokens, []
        room = self.rules.most_new - len(self.new_tokens) - 1
        if is_wanted and 0 < self._draft_length <= room:
            for end in range(self._indexed, len(tokens)):
                self._followers[tuple(tokens[end - _MATCHED : end])] = end
            self._indexed = max(len(tokens), _MATCHED)
            if start := self._followers.get(tuple(tokens[-_MATCHED:])):
                # A match that reaches the end is of text that repeats.
                self._draft = (tokens[start:][: self._draft_length] * MOST_DRAFTED)[
                    : self._draft_length
                ]
        return self._draft

    def _emit(self, token: int) -> None:
        self.new_tokens.append(token)
        if token in self.rules.settings.eos_token_id or self._on_token(token):
            self.finish_reason = "stop"
        elif len(self.new_tokens) == self.rules.most_new:
            self.finish_reason = "length"

    def advance(self, forker: Forker) -> None:
        """Use up its sequences' logits. A draft changes no choice: it only saves steps."""
        (sequence,), draft, self._draft = self.sequences, self._draft, []
        assert sequence.logits is not None
        for row, drafted in zip(sequence.logits, [*draft, None], strict=False):
            token = self._sampler.choose(self.rules.apply(row, sequence.tokens))
            sequence.tokens.append(token)
            self._emit(token)
            if token != drafted or self.finish_reason:
                break
            sequence.cached += 1
        if draft:
            self._draft_length = MOST_DRAFTED if drafted is None else _FEW_DRAFTED
