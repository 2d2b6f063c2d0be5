"""How much quality a candidate file loses, beside the original model's float32 file."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

from blockwright.runtime import Program
from blockwright.tasks.datasets import Dataset
from blockwright.tasks.files.evaluation import NotFiniteError, predict_finite
from blockwright.tasks.scores import CONFIDENCE, Score
from blockwright.workflows.optimizing.report import Quality

_ERRORS_IN_AN_INTERVAL = 2 * NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
# A language model meets any text, and loses this much more on kinds that did not calibrate it.
_ON_OTHER_TEXT = 1.4


def drop_with_margin(quality: Quality) -> float:
    """With a margin of one standard error. This is what must stay within the budget."""
    error = (quality.interval[1] - quality.interval[0]) / _ERRORS_IN_AN_INTERVAL
    return (quality.drop + error) * (_ON_OTHER_TEXT if quality.is_relative else 1)


class QualityMeter:
    """By the data's labels, or else by its first measure of agreement with the original."""

    def __init__(self, dataset: Dataset, original: Program) -> None:
        self.dataset, self.measure = dataset, (dataset.quality or dataset.agreement)[0]
        self._is_relative = self.measure.lower_is_better and not self.measure.is_share
        self.original_predictions = predict_finite(original, dataset)
        self._wanted = dataset.labels if dataset.quality else self.original_predictions
        self.original = self.score(self.original_predictions)
        if not len(self.original.examples) or not math.isfinite(self.original.value):
            raise ValueError(f"the original model has no {self.measure.name} on this data")

    def score(self, predictions: Any) -> Score:
        return Score(self.measure, self.measure.score_examples(predictions, self._wanted))

    def _describe(self, value: float, drop: float, ends: Sequence[float]) -> Quality:
        return Quality(
            self.measure.name,
            len(self.original.examples),
            self.dataset.noun,
            self.original.value,
            value,
            drop,
            (min(ends), max(ends)),
            self.measure.is_share,
            self._is_relative,
        )

    def _describe_total_loss(self) -> Quality:
        return self._describe(0.0, 1.0, [1.0])

    def as_drop(self, change: float) -> float:
        scale = 1.0 if self.measure.lower_is_better else -1.0
        scale /= self.original.value if self._is_relative else 1
        return scale * change + 0.0  # adding 0 turns -0 into 0

    def compare_score(self, score: Score | None) -> Quality:
        if score is None:
            return self._describe_total_loss()
        changes = score.value - self.original.value, *score.difference_interval(self.original)
        if not all(map(math.isfinite, changes)):
            return self._describe_total_loss()
        drop, *ends = map(self.as_drop, changes)
        return self._describe(score.value, drop, ends)

    def compare(self, predictions: Any) -> Quality:
        return self.compare_score(self.score(predictions))

    def score_program(self, program: Program) -> Score | None:
        """None if its outputs are not finite."""
        try:
            return self.score(predict_finite(program, self.dataset))
        except NotFiniteError:
            return None

    def measure_program(self, program: Program) -> Quality:
        return self.compare_score(self.score_program(program))
