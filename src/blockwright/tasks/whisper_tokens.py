"""The tokens that steer Whisper, and the rules that its timestamps follow (Radford et al. 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blockwright.formats.generation_settings import GenerationSettings
from blockwright.runtime.generating.choosing import allow_only

TICK_SECONDS = 0.02


class Segment(NamedTuple):
    start: int
    end: int | None
    """These two count ticks from the window's start."""
    tokens: list[int]


def language_of(name: str) -> str:
    return name.strip("<|>")


@dataclass(frozen=True)
class WhisperRules:
    """Each of the first new tokens is from a list in `openings`, so one pass finds the language."""

    settings: GenerationSettings
    openings: Sequence[Sequence[int]]
    has_timestamps: bool

    @property
    def first_time(self) -> int:
        return (self.settings.no_timestamps_token_id or 0) + 1

    def __call__(self, scores: np.ndarray, new: Sequence[int]) -> None:
        if len(new) < len(self.openings):
            allow_only(scores, self.openings[len(new)])
            return
        text = new[len(self.openings) :]
        scores[
            list(self.settings.suppress_tokens + self.settings.begin_suppress_tokens * (not text))
        ] = -np.inf
        if self.has_timestamps:
            self._order_timestamps(scores, text)

    def _order_timestamps(self, scores: np.ndarray, tokens: Sequence[int]) -> None:
        """They come in pairs between texts, and never go back."""
        first = self.first_time
        is_after_time = bool(tokens) and tokens[-1] >= first
        closes_text = is_after_time and len(tokens) > 1 and tokens[-2] < first
        scores[first - 1] = -np.inf
        if closes_text:
            scores[: self.settings.eos_token_id[0]] = -np.inf
        elif is_after_time:
            scores[first:] = -np.inf
        if latest := next((token for token in reversed(tokens) if token >= first), None):
            scores[first : latest + (not closes_text)] = -np.inf
        if not tokens:
            scores[:first] = -np.inf
            if (most := self.settings.max_initial_timestamp_index) is not None:
                scores[first + most + 1 :] = -np.inf
        if np.logaddexp.reduce(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf

    def split(self, new: Sequence[int]) -> tuple[list[Segment], int | None]:
        """The finished segments, and the tick where the next window starts, if within this one."""
        segments, start, words = list[Segment](), 0, list[int]()
        tokens = [t for t in new[len(self.openings) :] if t not in self.settings.eos_token_id]
        for token in tokens:
            if token < self.first_time:
                words.append(token)
                continue
            segments += [Segment(start, token - self.first_time, words)] * bool(words)
            start, words = token - self.first_time, []
        # A closing time alone says that no speech follows. Otherwise some was cut off.
        is_whole = len(tokens) > 1 and tokens[-2] < self.first_time <= tokens[-1]
        if segments and not is_whole and segments[-1].end:
            return segments + [Segment(start, None, words)] * bool(words), segments[-1].end
        return segments + [Segment(start, None, words)] * bool(words), None
