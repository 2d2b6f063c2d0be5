"""What the embedders of texts and of pictures share: comparing, shortening and scoring vectors."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.program.notes import Notes
from blockwright.tasks.measures import Measure, cosines, neighbour_overlaps
from blockwright.tasks.pipeline import Pipeline

QUERY_PROMPTS, DOCUMENT_PROMPTS = ("query",), ("document", "passage", "corpus")
AGREEMENT = (
    Measure("cosine similarity", cosines),
    Measure("top-10 overlap", neighbour_overlaps, is_share=True),
)

_DISTANCE_ORDERS = {"euclidean": 2, "manhattan": 1}


def find_prompt(notes: Notes, names: Sequence[str]) -> str | None:
    """By the first of these names that the model has. None stands for its default."""
    return next((notes.prompts[name] for name in names if name in notes.prompts), None)


def normalize(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12))


def compare_pairs(a: np.ndarray, b: np.ndarray, similarity: str) -> np.ndarray:
    if order := _DISTANCE_ORDERS.get(similarity):
        return np.asarray(-np.linalg.norm(a - b, order, axis=-1))
    return np.asarray(
        (a * b if similarity.startswith("dot") else normalize(a) * normalize(b)).sum(-1)
    )


def compare(a: np.ndarray, b: np.ndarray, similarity: str) -> np.ndarray:
    """Each of `a` with each of `b`."""
    if similarity in _DISTANCE_ORDERS:
        rows = [compare_pairs(row, b, similarity) for row in a]
        return np.array(rows, a.dtype).reshape(len(a), len(b))
    return np.asarray(a @ b.T if similarity.startswith("dot") else normalize(a) @ normalize(b).T)


def stack_vectors(
    vectors: Iterable[np.ndarray], count: int, length: int, *, normalizes: bool
) -> np.ndarray:
    stacked = np.empty((count, length), np.float32)
    for row, vector in zip(stacked, vectors, strict=True):
        row[:] = normalize(vector[:length]) if normalizes else vector[:length]
    return stacked


def shortened_length(whole: int, truncate_dim: int | None) -> int:
    return whole if truncate_dim is None else min(as_int(truncate_dim, "truncate_dim", 1), whole)


def _as_matrices(a: Any, b: Any) -> list[np.ndarray]:
    matrices = [np.atleast_2d(np.asarray(side, np.float32)) for side in (a, b)]
    if any(side.ndim > 2 for side in matrices) or matrices[0].shape[1] != matrices[1].shape[1]:
        shapes = " and ".join(str(list(side.shape)) for side in matrices)
        raise ValueError(f"both must be vectors of one length, or rows of them; got {shapes}")
    return matrices


class VectorPipeline(Pipeline):
    def similarity(self, a: Any, b: Any) -> np.ndarray:
        """Compare each of some vectors with each of others, by the model's saved function.

        That is the cosine, unless it saved the dot product or a distance, which is negated.

        Args:
            a, b: A vector, or an array with one in each row.

        Returns:
            A float32 array with a row for each of `a`, and a column for each of `b`.
        """
        first, second = _as_matrices(a, b)
        return compare(first, second, self._model.notes.similarity)

    def similarity_pairwise(self, a: Any, b: Any) -> np.ndarray:
        """Compare each of some vectors with the one in the same row of others.

        Args:
            a, b: As `similarity` takes them, with equally many rows.

        Returns:
            A float32 array with a number for each row.
        """
        first, second = _as_matrices(a, b)
        if len(first) != len(second):
            raise ValueError(f"both need equally many vectors, got {len(first)} and {len(second)}")
        return compare_pairs(first, second, self._model.notes.similarity)
