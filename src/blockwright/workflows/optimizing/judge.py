"""How much quality a candidate file loses, beside the original model's float32 file."""

import math
from statistics import NormalDist
from typing import Any

from blockwright.runtime import Program
from blockwright.tasks.datasets import Dataset
from blockwright.tasks.programs import ProgramModel
from blockwright.tasks.scores import CONFIDENCE, Score
from blockwright.workflows.optimizing.report import Quality

_ERRORS_IN_AN_INTERVAL = 2 * NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
# A language model meets any text, and loses this much more on kinds that did not calibrate it.
_ON_OTHER_TEXT = 1.4


def guard_drop(quality: Quality) -> float:
    """With a margin of one standard error. This is what must stay within the budget."""
    error = (quality.interval[1] - quality.interval[0]) / _ERRORS_IN_AN_INTERVAL
    return (quality.drop + error) * (_ON_OTHER_TEXT if quality.is_relative else 1)


class Judge:
    """By the data's labels, or else by its first measure of agreement with the original."""

    def __init__(self, dataset: Dataset, original: Program) -> None:
        self.dataset, self.measure = dataset, (dataset.quality or dataset.agreement)[0]
        self.original_predictions = self.predict(original)
        self._wanted = dataset.labels if dataset.quality else self.original_predictions
        self.original = self._score(self.original_predictions)
        if not len(self.original.examples) or not math.isfinite(self.original.value):
            raise ValueError(f"the original model has no {self.measure.name} on this data")

    def predict(self, program: Program) -> Any:
        return self.dataset.predict(ProgramModel(program))

    def _score(self, predictions: Any) -> Score:
        return Score(self.measure, self.measure.score_examples(predictions, self._wanted))

    def judge(self, predictions: Any) -> Quality:
        measure, score, original = self.measure, self._score(predictions), self.original
        is_relative = measure.lower_is_better and not measure.is_share
        scale = (1 if measure.lower_is_better else -1) / (original.value if is_relative else 1)
        changes = score.value - original.value, *score.difference_interval(original)
        # A file whose results are not finite has lost everything. Adding 0 turns -0 into 0.
        drop, *ends = (scale * x + 0.0 if math.isfinite(x) else 1.0 for x in changes)
        return Quality(
            *(measure.name, len(score.examples), self.dataset.noun, original.value),
            *(score.value if math.isfinite(score.value) else 0.0, drop, (min(ends), max(ends))),
            *(measure.is_share, is_relative),
        )
