"""Finding the fastest `Choice` for one product, by changing one thing at a time."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from blockwright.core import timing
from blockwright.core.errors import WrongResultError
from blockwright.tuning.choice import RULE, SHAPE_CLASS_VARIANTS, Choice, Variants

_WORTH_A_CHANGE = 1.03  # less than this is noise
_TURN_SECONDS = 0.004

RunCandidate = Callable[[], object]


class Trial(Protocol):
    """A product with operands of its own."""

    def build(self, choice: Choice) -> tuple[object, RunCandidate]:
        """What sets this candidate apart, and a call that runs it."""
        ...

    def is_right(self, run: RunCandidate) -> bool: ...


@dataclass(frozen=True)
class SearchResult:
    winner: Choice
    seconds: float
    rule_seconds: float
    candidates: int
    wrong: tuple[Choice, ...]
    """Candidates that were dropped for their results."""


def _race(
    incumbent: RunCandidate, challenger: RunCandidate, rounds: int, timer: timing.Timer
) -> tuple[float, float]:
    """The holder's time, and how many times as fast the challenger is."""
    contenders = {0: incumbent, 1: challenger}
    turns = timing.interleave(contenders, rounds=rounds, seconds=_TURN_SECONDS, timer=timer)
    gains = [before / after for before, after in zip(turns[0], turns[1], strict=True)]
    return statistics.median(turns[0]), statistics.median(gains)


def search(
    trial: Trial,
    *,
    rounds: int = 3,
    timer: timing.Timer = timing.time_turn,
    unusable: tuple[type[Exception], ...] = (),
    start: Choice = RULE,
    variants: Variants = SHAPE_CLASS_VARIANTS,
    confirmations: int = 1,
) -> SearchResult:
    """`start` serves as the rule. A candidate that raises an `unusable` error is passed over."""
    identity, rule = trial.build(start)
    if not trial.is_right(rule):
        raise WrongResultError(f"the untuned kernel gave a wrong result: {identity}")
    tried, wrong = [identity], []
    best, best_run = start, rule
    for knob, settings in variants.items():
        for setting in settings:
            choice = best._replace(**{knob: setting})  # type: ignore[arg-type]
            with suppress(*unusable):
                identity, run = trial.build(choice)
                if identity in tried:
                    continue
                tried.append(identity)
                if not trial.is_right(run):
                    wrong.append(choice)
                elif _race(best_run, run, rounds, timer)[1] > _WORTH_A_CHANGE:
                    best, best_run = choice, run
    # The best of many noisy races flatters itself, so it must beat the rule again.
    for _ in range(confirmations):
        rule_seconds, gain = _race(rule, best_run, 2 * rounds + 1, timer)
        if best == start or gain < _WORTH_A_CHANGE:
            best, gain = start, 1.0
            break
    return SearchResult(best, rule_seconds / gain, rule_seconds, len(tried), tuple(wrong))
