"""How good a pruned model is, beside the dense one."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from blockwright.tasks import measures_by_name
from blockwright.workflows.examples import Examples
from blockwright.workflows.text_model import TextModel

_BATCH_TOKENS = 512


@dataclass(frozen=True)
class QualityScore:
    measure: str
    dense: float
    sparse: float

    @property
    def drop(self) -> float:
        """The measure's fall. Where lower is better, its rise as a share of the dense model's."""
        drop = self.dense - self.sparse
        drop = -drop / self.dense if measures_by_name()[self.measure].lower_is_better else drop
        return math.inf if math.isnan(drop) else drop


class QualityEvaluator:
    """Scores pruned copies of a model by its task's measures, on the same examples."""

    def __init__(self, model: TextModel, examples: Examples) -> None:
        self._model, self._examples = model, examples.sort_by_length()

    def _compute_rows(self, module: nn.Module) -> np.ndarray:
        model, batches = self._model, self._examples.batches(_BATCH_TOKENS)
        texts = (text for batch in batches for text in model.run_batch(module, batch))
        return np.concatenate([model.task.quality_rows(*text) for text in texts])

    @cached_property
    def _dense_rows(self) -> np.ndarray:
        return self._compute_rows(self._model.module)

    def score(self, module: nn.Module) -> list[QualityScore]:
        """The first is the one that counts. Without labels, the dense model is taken as right."""
        task, labels = self._model.task, self._examples.labels
        dense, sparse = self._dense_rows, self._compute_rows(module)
        scores = [
            QualityScore(measure.name, 1, measure.compute(sparse, dense))
            for measure in task.agreement
            if len(dense) >= measure.least_rows
        ]
        if task.quality and (labels is not None or not task.has_label_columns):
            values = (task.quality.compute(rows, labels) for rows in (dense, sparse))
            scores.insert(0, QualityScore(task.quality.name, *values))
        return scores
