"""Finding the fastest cascade of a model that loses too much, and one that does not."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from blockwright.program.notes import MASK
from blockwright.runtime import load
from blockwright.runtime.cascade import measure_confidence
from blockwright.tasks.programs import ProgramModel
from blockwright.tasks.scores import Score
from blockwright.tasks.search_proxy import EmbeddedSearch
from blockwright.workflows.optimizing.candidates import INT8, LEAST_CASCADE_GAIN, CandidatePool
from blockwright.workflows.optimizing.quality import drop_with_margin
from blockwright.workflows.optimizing.report import Cascade
from blockwright.workflows.optimizing.speed import compare_throughput

_DEFERRED_SHARES = np.geomspace(0.6, 0.01, 30)
_LEAST_QUERY_TOKENS, _MOST_QUERY_TOKENS = 32, 64  # bounds on the threshold of length
_SHORT_DOCUMENT_QUANTILE = 0.1


class CascadeEstimate(NamedTuple):
    cascade: Cascade
    first_seconds: float
    second_seconds: float
    """These two are for an average item, whether or not it is deferred."""
    score: Score

    @property
    def throughput(self) -> float:
        return 1 / (self.first_seconds + self.second_seconds)


def _measure_confidences(pool: CandidatePool, number: int, items: Sequence[Any]) -> np.ndarray:
    outputs = ProgramModel(load(pool.folder.program_file(number))).first_outputs(items)
    return np.concatenate([measure_confidence(logits[None]) for logits in outputs])


def plan_length_cascade(pool: CandidatePool) -> Callable[[int], Cascade] | None:
    """A function from a pruned candidate's number to its cascade, for an embedder of documents.

    Queries are a small part of the work, and the errors in their vectors are half of the drop.
    """
    model, meter = ProgramModel(pool.original), pool.quality_meter
    if (
        not isinstance(meter.original_predictions, EmbeddedSearch)
        or MASK not in model.notes.padding
    ):
        return None
    encoded = (model.tokenizer.encode(*item, is_counted=False) for item in meter.dataset.items)
    lengths = np.array([len(inputs[0]) for inputs in encoded])
    # The proxy takes up to half of a document for queries, and must not have the rest deferred.
    tokens = min(int(np.quantile(lengths, _SHORT_DOCUMENT_QUANTILE)) // 2, _MOST_QUERY_TOKENS)
    if tokens < _LEAST_QUERY_TOKENS:
        return None
    dense, deferred = pool.find_best(is_dense=True), float(np.mean(lengths < tokens))
    return lambda first: Cascade(first, dense, 0.0, deferred, tokens)


def describe_cascade(pool: CandidatePool, items: Sequence[Any]) -> Iterator[str]:
    """How the chosen file, if it is one, fares on the test set. Its speed depends on the items."""
    if (cascade := pool.candidates[best := pool.find_best()].cascade) is None:
        return
    if tokens := cascade.defers_shorter_than:
        yield (
            f"It is a cascade: texts of under {tokens} tokens, such as queries, go to the unpruned "
            "model. Longer ones go to a model that is fitted to your data, so check it on those. "
            "Its quality is that of searching with short queries; to compare long texts with "
            "each other, run it again with --no-cascade."
        )
        return
    deferred = np.mean(_measure_confidences(pool, cascade.first, items) < cascade.defers_below)
    baseline, chosen = map(pool.folder.program_file, (INT8, best))
    gain = compare_throughput(baseline, chosen, random.Random(0).sample(items, len(items)))
    yield (
        f"It is a cascade, whose small model defers the hard items to a larger one. Of the test "
        f"set it defers {deferred:.0%}, and there it is {gain:.2f}x as fast as dense int8."
    )


class CascadeSearch:
    """By confidence. It mixes the stages' scores, which have an example for each item."""

    def __init__(self, pool: CandidatePool) -> None:
        self._pool, self._meter = pool, pool.quality_meter
        self._sizes = np.array([len(str(item)) for item in self._meter.dataset.items])
        self.find_fastest = cache(self._find_fastest)

    def _estimate(
        self, first: int, second: int, confidences: np.ndarray
    ) -> Iterator[CascadeEstimate]:
        """It defers ever fewer, and stops at the first failure: a later pass would be luck."""
        meter, candidates = self._meter, self._pool.candidates
        first_score, second_score = self._pool.score(first), self._pool.score(second)
        assert first_score is not None
        assert second_score is not None
        for threshold in np.quantile(confidences, _DEFERRED_SHARES, method="midpoint"):
            is_deferred, examples = confidences < threshold, first_score.examples.copy()
            examples[is_deferred] = second_score.examples[is_deferred]
            score = Score(meter.measure, examples)
            if meter.as_drop(score.value - meter.original.value) > self._pool.settings.max_drop:
                return
            yield CascadeEstimate(
                Cascade(first, second, float(threshold), float(is_deferred.mean())),
                1 / candidates[first].throughput,
                np.average(is_deferred, weights=self._sizes) / candidates[second].throughput,
                score,
            )

    def _find_fastest(self, first: int) -> CascadeEstimate | None:
        """With this first stage. It must keep the budget, and beat every single model that does."""
        pool = self._pool
        if pool.score(first) is None:
            return None
        confidences = _measure_confidences(pool, first, self._meter.dataset.items)
        singles = {
            number: candidate
            for number, candidate in enumerate(pool.candidates[:first])
            if candidate.is_within_budget and not candidate.cascade
        }
        least = LEAST_CASCADE_GAIN * max(candidate.throughput for candidate in singles.values())
        estimates = [
            estimate
            for second, candidate in singles.items()
            if candidate.precision == pool.candidates[first].precision
            for estimate in self._estimate(first, second, confidences)
            if estimate.throughput > least
        ]
        for estimate in sorted(estimates, key=lambda one: -one.throughput):
            if (
                drop_with_margin(self._meter.compare_score(estimate.score))
                <= pool.settings.max_drop
            ):
                return estimate
        return None
