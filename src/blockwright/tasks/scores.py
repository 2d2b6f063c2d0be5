"""Scoring a model on a data set, with the interval that the data's size leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.tasks.measures import Measure

CONFIDENCE = 0.95
_MOST_RESAMPLES, _LEAST_RESAMPLES = 1000, 200
_RESAMPLED_ROWS = 20_000_000


@dataclass(frozen=True)
class Score:
    measure: Measure
    examples: np.ndarray
    """What `Measure.score_examples` gave."""

    @property
    def value(self) -> float:
        return self.measure.total(self.examples)

    def interval(self) -> tuple[float, float]:
        return _bootstrap(lambda rows: self.measure.total(self.examples[rows]), len(self.examples))

    def difference_interval(self, other: "Score") -> tuple[float, float]:
        """Both are resampled alike, so the examples' own difficulty cancels."""
        total = self.measure.total
        return _bootstrap(
            lambda rows: total(self.examples[rows]) - total(other.examples[rows]),
            len(self.examples),
        )


def _bootstrap(compute: Callable[[np.ndarray], float], count: int) -> tuple[float, float]:
    """By percentiles, and seeded."""
    rng = np.random.default_rng(0)
    resamples = min(max(_RESAMPLED_ROWS // count, _LEAST_RESAMPLES), _MOST_RESAMPLES)
    values = [compute(rng.integers(count, size=count)) for _ in range(resamples)]
    low, high = np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def score_predictions(measures: Sequence[Measure], predictions: Any, wanted: Any) -> list[Score]:
    """By each of the measures that applies."""
    scores = (Score(measure, measure.score_examples(predictions, wanted)) for measure in measures)
    return [score for score in scores if len(score.examples)]
