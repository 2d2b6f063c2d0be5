"""What narrow types cost, in the terms in which a model's results are used.

A row is a vector along an output's last axis.
"""

from collections.abc import Iterable

import numpy as np

from blockwright.finishing.trials import MASKED_SCORE
from blockwright.tasks.base import Task
from blockwright.tasks.measures import mean_cosine, share_equal
from blockwright.tasks.other import OtherTask


def _has_rows(output: np.ndarray) -> bool:
    return output.dtype.kind == "f" and output.ndim > 0 and output.size >= output.shape[-1] > 1


def _as_rows(output: np.ndarray) -> np.ndarray:
    return output.reshape(-1, output.shape[-1])


def _cosine(actual: np.ndarray, wanted: np.ndarray) -> float:
    is_counted = np.abs(wanted) < MASKED_SCORE
    actual, wanted = (_as_rows(np.where(is_counted, side, 0)) for side in (actual, wanted))
    is_used = actual.any(1) | wanted.any(1)  # rows of zeros, as for padding, have no direction
    return min(mean_cosine(actual[is_used], wanted[is_used]), 1.0) if is_used.any() else 1.0


def lowest_cosine(outputs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float | None:
    """Each output is the program's and the model's."""
    return min((_cosine(*pair) for pair in outputs if _has_rows(pair[1])), default=None)


def label_agreement(task: Task, actual: np.ndarray, wanted: np.ndarray) -> float | None:
    if not _has_rows(wanted):
        return None
    ours, theirs = (task.predict(_as_rows(side)) for side in (actual, wanted))
    if theirs.dtype.kind != "f":
        return share_equal(ours, theirs)
    if task.has_label_names or isinstance(task, OtherTask):
        return share_equal(ours.argmax(1), theirs.argmax(1))
    return None
