"""The arithmetic of the quality measures, on NumPy arrays. Sums are in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_NEIGHBOURS = 10
_MOST_QUERIES = 2000


def _mean(scores: np.ndarray) -> float:
    return float(scores.mean(dtype=float))


@dataclass(frozen=True)
class Measure:
    """It has two steps, so that a bootstrap need repeat only the second."""

    name: str
    """As reports give it."""
    score_examples: Callable[[Any, Any], np.ndarray]
    """From a model's predictions, and the labels or another model's, to a row for each example.

    It gives no rows where the measure does not apply.
    """
    total: Callable[[np.ndarray], float] = _mean
    is_share: bool = False
    """Whether it is printed as a percentage."""
    lower_is_better: bool = False
    wording: str = ""
    """How the demo says it, with `{value}` and `{sentences}`."""

    def compute(self, predictions: Any, wanted: Any) -> float:
        return self.total(self.score_examples(predictions, wanted))


def are_equal(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each row, whether all of it is."""
    return np.asarray((rows == wanted).reshape(len(rows), -1).all(1))


def share_equal(rows: np.ndarray, wanted: np.ndarray) -> float:
    return _mean(are_equal(rows, wanted))


def side_by_side(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For the measures that no single example has."""
    return np.stack([rows, wanted], 1)


def ratio(counts: np.ndarray) -> float:
    """Of the first column's sum to the second's. It is 1 if both are 0."""
    part, whole = counts.sum(0, dtype=float)
    return float(part / whole) if whole else 1.0


def count_f1(flags: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The counts whose `ratio` is the micro F1."""
    return side_by_side(2 * (flags & wanted).sum(1), flags.sum(1) + wanted.sum(1))


def count_expected_f1(hits: np.ndarray, found: np.ndarray, original: np.ndarray) -> np.ndarray:
    """As `count_f1`, from each example's expected hits and two models' numbers of findings.

    It is linear about the original's, so a finding gains only if it is likelier right than wrong.
    """
    return side_by_side(2 * hits + original - found, 2 * original)


def macro_f1(pairs: np.ndarray) -> float:
    """The mean F1 of the classes that either column has."""
    found, wanted = pairs.T
    totals = np.bincount(pairs.ravel())
    hits = np.bincount(found[found == wanted], minlength=len(totals))
    return _mean(2 * hits[totals > 0] / totals[totals > 0])


@np.errstate(all="ignore")
def correlation(scores: np.ndarray, wanted: np.ndarray) -> float:
    """Pearson's. It is NaN if a score is not finite, and otherwise 0 if either side is constant."""
    both = np.stack([scores.ravel(), wanted.ravel()], dtype=float)
    if not np.isfinite(both).all():
        return np.nan
    return float(np.corrcoef(both)[0, 1]) if np.ptp(both, axis=1).all() else 0.0


def pearson(pairs: np.ndarray) -> float:
    return correlation(pairs[:, 0], pairs[:, 1])


def _rank(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[groups])


def spearman(pairs: np.ndarray) -> float:
    return correlation(*map(_rank, pairs.T)) if np.isfinite(pairs).all() else np.nan


def differences(scores: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(scores - wanted).reshape(len(scores), -1).mean(1, dtype=float))


@np.errstate(all="ignore")
def token_losses(logits: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """The cross-entropy of each token of a text but the first, given the logits before it."""
    shifted = logits[:-1] - logits[:-1].max(1, keepdims=True)
    log_totals = np.log(np.exp(shifted).sum(1, dtype=float))
    return np.asarray(log_totals - shifted[np.arange(len(shifted)), token_ids[1:]])


@np.errstate(over="ignore")
def perplexity(sums: np.ndarray) -> float:
    """From each window's sum of losses, and their number."""
    return float(np.exp(ratio(sums)))


def _row_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", a, b, dtype=float))


def _norms(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(_row_products(vectors, vectors)).clip(min=1e-12))


@np.errstate(all="ignore")
def cosines(vectors: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A vector of zeros has a cosine of 0 with any other. Vectors of two lengths have none."""
    if vectors.shape != wanted.shape:
        return np.empty(0)
    return np.asarray(_row_products(vectors, wanted) / _norms(vectors) / _norms(wanted))


def mean_cosine(vectors: np.ndarray, wanted: np.ndarray) -> float:
    return _mean(cosines(vectors, wanted))


@np.errstate(all="ignore")
def _nearest_neighbours(vectors: np.ndarray, count: int) -> list[set[int]]:
    """For each of the first vectors, by cosine. Of equally near ones, the earlier are taken."""
    units, neighbours = vectors / _norms(vectors).astype(vectors.dtype)[:, None], []
    for query, distances in enumerate(-units[:_MOST_QUERIES] @ units.T):
        distances[query] = np.inf
        near = np.flatnonzero(distances <= np.partition(distances, count - 1)[count - 1])
        near = near[near != query]
        neighbours.append(set(near[distances[near].argsort(kind="stable")[:count]].tolist()))
    return neighbours


def neighbour_overlaps(vectors: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The share of each vector's ten nearest neighbours that both sets of vectors have."""
    if not (count := min(_NEIGHBOURS, len(vectors) - 1)):
        return np.empty(0)
    pairs = zip(*(_nearest_neighbours(side, count) for side in (vectors, wanted)), strict=True)
    return np.array([len(ours & theirs) / count for ours, theirs in pairs])


def find_sharpness(scores: np.ndarray, sureness: float) -> float:
    """The factor of these rows with which their softmax gives the best this much, on average."""
    best = -np.sort(-scores, 1)[:, :100]
    low, high = np.array([-10.0, 10.0]) - np.log(best.std() + 1e-30)
    for _ in range(24):
        middle = (low + high) / 2
        is_flat = softmax(best * np.exp(middle))[:, 0].mean() < sureness
        low, high = (middle, high) if is_flat else (low, middle)
    return float(np.exp(low))


def calibrate_logits(logits: np.ndarray) -> np.ndarray:
    """How likely each class, on the last axis, is to be right.

    Fine-tuning makes logits about twice too large. Label smoothing makes them too small, which
    would hide a loss, so the model is taken to be right at least nine times in ten.
    """
    return softmax(logits * max(find_sharpness(logits.reshape(-1, logits.shape[-1]), 0.9), 0.5))


def softmax(logits: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    odds = np.exp(logits.astype(float) - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))
