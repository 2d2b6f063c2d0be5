"""The arithmetic of the quality measures, on NumPy arrays. Sums are in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_NEIGHBOURS = 10
_MOST_QUERIES = 2000


@dataclass(frozen=True)
class Measure:
    name: str
    """As reports give it."""
    compute: Callable[[np.ndarray, Any], float]
    """Takes a model's rows, and the labels or another model's rows."""
    is_share: bool = False
    """Whether `prune` prints it as a percentage."""
    lower_is_better: bool = False
    least_rows: int = 1
    wording: str = ""
    """How the demo says it, with `{value}` and `{sentences}`."""


def share_equal(rows: np.ndarray, wanted: np.ndarray) -> float:
    """The share of the rows that are equal throughout. Against labels, that is the accuracy."""
    return float((rows == wanted).reshape(len(rows), -1).all(1).mean())


def micro_f1(flags: np.ndarray, wanted: np.ndarray) -> float:
    """It is 1 if neither has any flag set."""
    total = int(flags.sum() + wanted.sum())
    return 2 * int((flags & wanted).sum()) / total if total else 1.0


@np.errstate(all="ignore")
def correlation(scores: np.ndarray, wanted: np.ndarray) -> float:
    """Pearson's. It is NaN if a score is not finite, and otherwise 0 if either side is constant."""
    both = np.stack([scores.ravel(), wanted.ravel()], dtype=float)
    if not np.isfinite(both).all():
        return np.nan
    return float(np.corrcoef(both)[0, 1]) if np.ptp(both, axis=1).all() else 0.0


def mean_difference(scores: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.abs(scores - wanted).mean(dtype=float))


@np.errstate(all="ignore")
def token_losses(logits: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """The cross-entropy of each token of a text but the first, given the logits before it."""
    shifted = logits[:-1] - logits[:-1].max(1, keepdims=True)
    log_totals = np.log(np.exp(shifted).sum(1, dtype=float))
    return np.asarray(log_totals - shifted[np.arange(len(shifted)), token_ids[1:]])


@np.errstate(over="ignore")
def perplexity(losses: np.ndarray) -> float:
    return float(np.exp(losses.sum() / max(len(losses), 1)))


def _row_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", a, b, dtype=float))


def _norms(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(_row_products(vectors, vectors)).clip(min=1e-12))


@np.errstate(all="ignore")
def mean_cosine(vectors: np.ndarray, wanted: np.ndarray) -> float:
    """A vector of zeros has a cosine of 0 with any other."""
    return float((_row_products(vectors, wanted) / _norms(vectors) / _norms(wanted)).mean())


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


def neighbour_overlap(vectors: np.ndarray, wanted: np.ndarray) -> float:
    """The share of each text's ten nearest neighbours that both sets of vectors have."""
    count = min(_NEIGHBOURS, len(vectors) - 1)
    pairs = zip(*(_nearest_neighbours(side, count) for side in (vectors, wanted)), strict=True)
    return float(np.mean([len(ours & theirs) for ours, theirs in pairs]) / count)
