"""Finding the fastest cascade of a model that loses too much, and one that does not."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from blockwright.runtime import load
from blockwright.runtime.cascade import measure_confidence
from blockwright.tasks.files.evaluation import NotFiniteError, predict_finite
from blockwright.tasks.programs import ProgramModel
from blockwright.tasks.scores import Score
from blockwright.workflows.optimizing.candidates import CandidatePool
from blockwright.workflows.optimizing.quality import drop_with_margin
from blockwright.workflows.optimizing.report import Cascade

_DEFERRED_SHARES = np.geomspace(0.6, 0.01, 30)


class CascadeEstimate(NamedTuple):
    cascade: Cascade
    first_seconds: float
    second_seconds: float
    """These two are for an average item, whether or not it is deferred."""
    score: Score

    @property
    def throughput(self) -> float:
        return 1 / (self.first_seconds + self.second_seconds)


class CascadeSearch:
    """It mixes the stages' scores on the validation set, which has an example for each item."""

    def __init__(self, pool: CandidatePool) -> None:
        self._pool, self._meter = pool, pool.quality_meter
        self._sizes = np.array([len(str(item)) for item in self._meter.dataset.items])
        self._score = cache(self._score_candidate)
        self.find_fastest = cache(self._find_fastest)

    def _score_candidate(self, number: int) -> Score:
        program = load(self._pool.folder.program_file(number))
        return self._meter.score(predict_finite(program, self._meter.dataset))

    def _estimate(
        self, first: int, second: int, confidences: np.ndarray
    ) -> Iterator[CascadeEstimate]:
        """It defers ever fewer, and stops at the first failure: a later pass would be luck."""
        meter, candidates = self._meter, self._pool.candidates
        for threshold in np.quantile(confidences, _DEFERRED_SHARES, method="midpoint"):
            is_deferred, examples = confidences < threshold, self._score(first).examples.copy()
            examples[is_deferred] = self._score(second).examples[is_deferred]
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
        """Among those within the budget that have this candidate as their first stage."""
        pool, stage = self._pool, load(self._pool.folder.program_file(first))
        try:
            self._score(first)
        except NotFiniteError:
            return None
        outputs = ProgramModel(stage).first_outputs(self._meter.dataset.items)
        confidences = np.concatenate([measure_confidence(logits[None]) for logits in outputs])
        estimates = [
            estimate
            for second, candidate in enumerate(pool.candidates[:first])
            if candidate.is_within_budget and not candidate.cascade
            if candidate.precision == pool.candidates[first].precision
            for estimate in self._estimate(first, second, confidences)
        ]
        for estimate in sorted(estimates, key=lambda one: -one.throughput):
            if (
                drop_with_margin(self._meter.compare_score(estimate.score))
                <= pool.settings.max_drop
            ):
                return estimate
        return None
