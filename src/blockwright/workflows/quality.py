"""How good a pruned model is, beside the dense one."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from blockwright.tasks import measures_by_name
from blockwright.tasks.datasets import Dataset
from blockwright.tasks.scores import score_predictions
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.module_model import ModuleModel
from blockwright.workflows.text_model import TextModel

AGREEMENT_SUFFIX = " with the dense model"
"""Tells a measure of agreement from the same one against labels."""


@dataclass(frozen=True)
class QualityScore:
    measure: str
    dense: float
    sparse: float

    @property
    def drop(self) -> float:
        """The measure's fall. Where lower is better, its rise as a share of the dense model's."""
        drop, measure = self.dense - self.sparse, self.measure.removesuffix(AGREEMENT_SUFFIX)
        drop = -drop / self.dense if measures_by_name()[measure].lower_is_better else drop
        return math.inf if math.isnan(drop) else drop


class QualityEvaluator:
    """Scores pruned copies of a model by its task's measures, on the same data."""

    def __init__(self, model: TextModel | ImageModel, dataset: Dataset) -> None:
        self._model, self._dataset, self.examples = model, dataset, 0

    @cached_property
    def _dense(self) -> Any:
        return self._dataset.predict(ModuleModel(self._model, self._model.module))

    def score(self, module: nn.Module) -> list[QualityScore]:
        """The first is the one that counts. Without labels, the dense model is taken as right."""
        dataset = self._dataset
        sparse = dataset.predict(ModuleModel(self._model, module))
        before, after = (
            score_predictions(dataset.quality, side, dataset.labels)
            for side in (self._dense, sparse)
        )
        agreement = score_predictions(dataset.agreement, sparse, self._dense)
        self.examples = len([*after, *agreement][0].examples)
        scores = [
            QualityScore(dense.measure.name, dense.value, pruned.value)
            for dense, pruned in zip(before, after, strict=True)
        ]
        taken = {measure.name for measure in self._model.task.quality}
        for score in agreement:
            name = score.measure.name
            scores.append(QualityScore(name + AGREEMENT_SUFFIX * (name in taken), 1, score.value))
        return scores
