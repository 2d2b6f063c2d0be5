"""Regression: a score for each text or pair, as a reranker gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.formats.labels import read_scores
from blockwright.formats.texts import Texts
from blockwright.program.notes import SCORE_ACTIVATIONS, Notes
from blockwright.tasks.base import TokenDecoder
from blockwright.tasks.classification import ClassifierTask
from blockwright.tasks.measures import Measure, correlation, mean_difference


class RegressionTask(ClassifierTask):
    name = "score"
    has_score = True
    quality = Measure("correlation", lambda scores, labels: correlation(scores[:, 0], labels))
    agreement = (Measure("correlation with the dense model", correlation),)
    demo_agreement = Measure(
        "mean_score_difference",
        mean_difference,
        wording="mean score difference {value:.3g} on {sentences} other sentences",
    )
    distillation = "squared"

    def matches_config(self, config: Any) -> bool:
        return bool(config.num_labels == 1 or config.problem_type == "regression")

    def answer(
        self, output: np.ndarray, notes: Notes, decode_token: TokenDecoder | None
    ) -> dict[str, Any]:
        activate = SCORE_ACTIVATIONS.get(notes.score_activation, float)
        return {"score": activate(output.item())} if output.size == 1 else {}

    def read_labels(self, texts: Texts, label_names: Sequence[str]) -> np.ndarray:
        if len(label_names) > 1:
            raise ValueError("labels cannot be compared with a model that gives several scores")
        return np.array(read_scores(texts))
