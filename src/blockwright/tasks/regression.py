"""Regression: a score for each text or pair, as a reranker gives."""

import random
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.formats.labels import read_scores
from blockwright.formats.texts import Texts
from blockwright.program.notes import SCORE_ACTIVATIONS, Notes
from blockwright.tasks import retrieval, search_proxy
from blockwright.tasks.base import TokenDecoder
from blockwright.tasks.classification import ClassifierTask
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.excerpts import Item
from blockwright.tasks.measures import Measure, differences, pearson, side_by_side, spearman


def _beside_labels(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if scores.shape[1] > 1:
        raise ValueError("labels cannot be compared with a model that gives several scores")
    return side_by_side(scores[:, 0], labels)


def _are_pairs(items: Sequence[Any]) -> bool:
    return isinstance(items[0], tuple) and len(items[0]) == 2 and isinstance(items[0][1], str)


class RegressionTask(ClassifierTask):
    name = "score"
    has_score = True
    run_options = ()
    score_function = "none"
    quality = (
        Measure("correlation", _beside_labels, pearson),
        Measure("Spearman correlation", _beside_labels, spearman),
    )
    agreement = (Measure("correlation", side_by_side, pearson),)
    demo_agreement = Measure(
        "mean_score_difference",
        differences,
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

    def read_dataset(self, path: Path, notes: Notes, options: DataOptions) -> Dataset:
        if path.is_dir() and notes.preprocessing is None:
            return retrieval.read_for_reranker(path, options)
        return super().read_dataset(path, notes, options)

    def make_proxy(self, items: Sequence[Any], others: Sequence[Any]) -> Dataset:
        if not _are_pairs(items):
            return super().make_proxy(items, others)
        return search_proxy.for_reranker(items, others)

    def group_of(self, item: Any) -> Hashable:
        """A pair's is its query."""
        return item[0] if _are_pairs([item]) else super().group_of(item)

    def vary_texts(self, items: Sequence[Item], count: int, rng: random.Random) -> list[Item]:
        vary = search_proxy.vary_pairs if _are_pairs(items) else super().vary_texts
        return vary(items, count, rng)
