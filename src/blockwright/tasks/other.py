"""Any model of which nothing more is known, such as all that `bw.export` writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.tasks.base import Task
from blockwright.tasks.datasets import Dataset
from blockwright.tasks.measures import Measure, cosines, ratio
from blockwright.tasks.model import Model

Predictions = list[np.ndarray]


def _pair_up(ours: Predictions, theirs: Predictions) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = list(zip(ours, theirs, strict=True))
    for first, second in pairs:
        if first.shape != second.shape:
            raise ValueError(
                f"their outputs have the shapes {list(first.shape)} and {list(second.shape)}"
            )
    return pairs


def _cosines(ours: Predictions, theirs: Predictions) -> np.ndarray:
    rows = ((a.reshape(1, -1), b.reshape(1, -1)) for a, b in _pair_up(ours, theirs) if a.size > 1)
    return np.array([cosines(*pair)[0] for pair in rows])


def _count_same_largest(ours: Predictions, theirs: Predictions) -> np.ndarray:
    pairs = (pair for pair in _pair_up(ours, theirs) if pair[0].shape[-1] > 1)
    same = (a.argmax(-1) == b.argmax(-1) for a, b in pairs)
    return np.array([(flags.sum(), flags.size) for flags in same])


def _differences(ours: Predictions, theirs: Predictions) -> np.ndarray:
    return np.array([np.abs(a.astype(float) - b).mean() for a, b in _pair_up(ours, theirs)])


class OtherTask(Task):
    name = "other"
    has_batch_axis = False
    agreement = (
        Measure("cosine similarity", _cosines),
        Measure("same largest element", _count_same_largest, ratio, is_share=True),
        Measure("mean difference", _differences, lower_is_better=True),
    )

    def make_dataset(self, items: Sequence[Any], labels: Any = None) -> Dataset:
        def predict(model: Model) -> Predictions:
            return list(map(np.atleast_2d, model.first_outputs(items)))

        return Dataset(items, predict, (), self.agreement)
