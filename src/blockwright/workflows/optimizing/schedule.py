"""How far to prune in the next round, from what the rounds so far have cost."""

from collections.abc import Sequence
from typing import NamedTuple

_FIRST_SPEED_UP, _MOST_STEP, _LEAST_STEP = 1.3, 1.4, 1.05
# On the models tried, the drop grows as this power of the speed gained, and falls as that of time.
_SPEED_POWER, _TIME_POWER = 1.8, 0.3
# A first stage may lose too much, so it takes longer steps.
MOST_FIRST_STAGE_STEP, _LEAST_FIRST_STAGE_STEP = 1.5, 1.1
_DEFERRING_POWER = 1.35  # the share that it defers grows as this power of its speed
_BEST_TIME_RATIO = 2.0  # of the first stage to the second


class Round(NamedTuple):
    speed_up: float
    """Over the dense file."""
    drop: float
    """With its margin, as a share of the budget."""
    seconds: float
    """Of training, its ancestors' included."""


class Step(NamedTuple):
    start: int | None
    """The round whose model it goes on from, or None for the dense model."""
    speed_up: float
    """Over that model. At 1, it only trains."""


def _reachable(done: Round, seconds: float) -> float:
    """The speed-up that would just use up the budget, after this much more training."""
    drop = max(done.drop, 1e-3) * (done.seconds / (done.seconds + seconds)) ** _TIME_POWER
    return float(1 + max(done.speed_up - 1, 0.02) / drop ** (1 / _SPEED_POWER))


def find_fastest(rounds: Sequence[Round]) -> int | None:
    """Among those within the budget."""
    within = [number for number, done in enumerate(rounds) if done.drop <= 1]
    return max(within, key=lambda number: rounds[number].speed_up, default=None)


def plan_step(rounds: Sequence[Round], seconds: float, seconds_left: float) -> Step:
    """`seconds` is the next round's training, and `seconds_left` that of all the rounds to come."""
    if not rounds:
        return Step(None, _FIRST_SPEED_UP)
    last, start = rounds[-1], find_fastest(rounds)
    target = _reachable(last, seconds)
    if last.drop <= 1:
        return Step(len(rounds) - 1, min(max(target / last.speed_up, _LEAST_STEP), _MOST_STEP))
    was_retried = len(rounds) > 1 and rounds[-2].drop > 1 and last.seconds > rounds[-2].seconds
    if not was_retried and _reachable(last, seconds_left / 2) >= last.speed_up:
        return Step(len(rounds) - 1, 1.0)
    reached = 1.0 if start is None else rounds[start].speed_up
    halfway = (last.speed_up / reached) ** 0.5
    return Step(start, max(min(target / reached, halfway), _LEAST_STEP))


def plan_first_stage(first_seconds: float, second_seconds: float) -> float:
    """The speed-up of a cascade's first stage, from what each stage takes of an average item."""
    imbalance = first_seconds / max(_BEST_TIME_RATIO * second_seconds, 1e-3 * first_seconds)
    speed_up = min(float(imbalance ** (1 / (1 + _DEFERRING_POWER))), MOST_FIRST_STAGE_STEP)
    return speed_up if speed_up > _LEAST_FIRST_STAGE_STEP else 1.0
