"""Multi-label classification: every label whose logit is positive applies."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from blockwright.formats.labels import read_class_sets
from blockwright.formats.texts import Texts
from blockwright.program.notes import Notes
from blockwright.tasks.base import TokenDecoder
from blockwright.tasks.classification import ClassifierTask, make_logits_dataset
from blockwright.tasks.datasets import Dataset
from blockwright.tasks.measures import Measure, calibrate_logits, count_expected_f1, count_f1, ratio


def _count_expected_f1(logits: np.ndarray, original: np.ndarray) -> np.ndarray:
    chances = calibrate_logits(np.stack([original, np.zeros_like(original)], -1))[..., 0]
    hits = np.where(logits > 0, chances, 0).sum(1)
    return count_expected_f1(hits, (logits > 0).sum(1), (original > 0).sum(1))


class MultiLabelTask(ClassifierTask):
    name = "labels"
    has_expected_quality = True
    has_label_names = True
    score_function = "sigmoid"
    quality = agreement = (Measure("micro F1", count_f1, ratio),)
    distillation = "sigmoid"

    def matches_config(self, config: Any) -> bool:
        return bool(config.problem_type == "multi_label_classification")

    def answer(
        self, output: np.ndarray, notes: Notes, decode_token: TokenDecoder | None
    ) -> dict[str, Any]:
        if output.shape != (len(notes.labels),):
            return {}
        return {"labels": list(compress(notes.labels, self.predict(output)))}

    def read_labels(self, texts: Texts, label_names: Sequence[str]) -> np.ndarray:
        return np.array(read_class_sets(texts, label_names))

    def labels_of_classes(self, classes: Sequence[int], notes: Notes) -> np.ndarray:
        return np.asarray(np.array(classes)[:, None] == np.arange(len(notes.labels)))

    def predict(self, output: np.ndarray) -> np.ndarray:
        return output > 0

    def make_proxy(self, items: Sequence[Any], others: Sequence[Any]) -> Dataset:
        return make_logits_dataset(items, Measure("expected micro F1", _count_expected_f1, ratio))
