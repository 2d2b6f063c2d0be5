"""Pruning in rounds, each of which narrows a model, trains it, and adds it to the candidates."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from blockwright.finishing.precision import Precision
from blockwright.prune.branches import Branch, find_branches
from blockwright.runtime import load
from blockwright.runtime.text import POOLING_MASK
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.optimizing import schedule
from blockwright.workflows.optimizing.batches import make_even_batches, stream_batches
from blockwright.workflows.optimizing.candidates import CandidatePool
from blockwright.workflows.optimizing.cascades import CascadeSearch, plan_length_cascade
from blockwright.workflows.optimizing.quality import drop_with_margin
from blockwright.workflows.optimizing.readout import find_readout
from blockwright.workflows.optimizing.speed import time_branches
from blockwright.workflows.optimizing.student import Student
from blockwright.workflows.optimizing.teacher import make_teacher
from blockwright.workflows.text_model import TextModel

# These are shares of the whole time.
_FIRST_TRAINING, _TRAINING, _LEAST_TRAINING = 0.015, 0.08, 0.02
_RANKING = 0.025
_TIMED_TEXTS, _TIMED_BATCHES = 512, 5
_DOCUMENTS_SHARE = 0.6  # of an embedder's drop; the rest comes from its queries


class PruningRounds:
    def __init__(
        self, pool: CandidatePool, model: TextModel | ImageModel, device: torch.device
    ) -> None:
        self._pool, self._model, self._device = pool, model, device
        self._candidates, parts = pool.candidates, pool.parts
        self._batches = stream_batches(model, parts.training, parts.extra, len(self._candidates))
        count = _TIMED_TEXTS if isinstance(model, TextModel) else _TIMED_BATCHES
        by_length = make_even_batches(model, parts.training[:count])
        self._timed = by_length[:: math.ceil(len(by_length) / _TIMED_BATCHES)]
        self._probe = {name: x[:1] for name, x in by_length[len(by_length) // 2].items()}
        inputs = {name: x for name, x in self._probe.items() if name != POOLING_MASK}
        self.branches = find_branches(model.module, partial(model.module, **inputs))
        notes = pool.original._definition.notes
        is_suited = model.task.suits_cascade(notes) and notes.batches
        self._cascades = CascadeSearch(pool) if is_suited and pool.settings.allows_cascade else None
        self._join_by_length = plan_length_cascade(pool) if pool.settings.allows_cascade else None

    def _describe_layers(self, pruned: nn.Module) -> tuple[tuple[str, str, int, int], ...]:
        def describe(branch: Branch) -> tuple[str, str, int, int]:
            counts = branch.count_units(pruned), branch.count_units(self._model.module)
            return branch.reader, "heads" if branch.is_attention else "neurons", *counts

        return tuple(map(describe, self.branches))

    def _plan_first_stage(self, pruned: list[int]) -> float | None:
        """The last model's next speed-up, unless a cascade is ruled out or has not paid."""
        candidates = self._candidates
        if self._cascades is None:
            return None
        if candidates[pruned[-1]].is_within_budget:
            has_failed = not all(candidates[number].is_within_budget for number in pruned)
            pays = not has_failed or candidates[self._pool.find_best()].cascade
            return schedule.MOST_FIRST_STAGE_STEP if pays else None
        found = self._cascades.find_fastest(pruned[-1])
        return found and schedule.plan_first_stage(found.first_seconds, found.second_seconds)

    def _drop_as_delivered(self, number: int) -> float:
        """With its margin, and as the first stage of a cascade by length if it may become one."""
        drop = drop_with_margin(self._candidates[number].quality)
        if self._join_by_length is None:
            return drop
        joined = (one for one in self._candidates if one.cascade and one.cascade.first == number)
        return next((drop_with_margin(one.quality) for one in joined), _DOCUMENTS_SHARE * drop)

    def _plan(self, seconds: float, seconds_left: float) -> tuple[int, float]:
        """The number of the candidate to go on from, and the speed-up to aim for."""
        candidates, budget = self._candidates, self._pool.settings.max_drop
        dense = self._pool.find_best(is_dense=True)
        pruned = [number for number, one in enumerate(candidates) if one.layers]
        if pruned and (speed_up := self._plan_first_stage(pruned)):
            return pruned[-1], speed_up
        rounds = [
            schedule.Round(
                candidates[number].throughput / candidates[dense].throughput,
                self._drop_as_delivered(number) / budget,
                candidates[number].training_seconds,
            )
            for number in pruned
        ]
        start, speed_up = schedule.plan_step(rounds, seconds, seconds_left)
        return dense if start is None else pruned[start], speed_up

    def _narrow(self, student: Student, start: int, speed_up: float) -> None:
        pool = self._pool
        pool.show(f"Pruning candidate {len(self._candidates) + 1}")
        arrays = ({name: x.numpy() for name, x in batch.items()} for batch in self._timed)
        shares = time_branches(load(pool.folder.program_file(start)), self.branches, arrays)
        student.narrow(speed_up, shares, self._batches, _RANKING * pool.settings.seconds)

    def _try_as_first_stage(self, number: int, precision: Precision) -> None:
        pool, found = self._pool, self._cascades and self._cascades.find_fastest(number)
        if self._join_by_length:
            pool.add_cascade(self._join_by_length(number), precision)
        elif found and found.throughput > self._candidates[pool.find_best()].throughput:
            pool.add_cascade(found.cascade, precision)

    def run(self, precision: Precision, seconds_left: Callable[[], float]) -> None:
        """`precision` is that of the fastest dense candidate within the budget."""
        pool, model, total = self._pool, self._model, self._pool.settings.seconds
        pruning, measuring = 2 * _RANKING * total, pool.dense_seconds / 2
        if seconds_left() - pruning - measuring <= _LEAST_TRAINING * total:
            return
        pool.show("Exporting the original, to learn from")
        readout = find_readout(model, self.branches[-1].reader, self._probe)
        file = pool.folder.path / "teacher.bwx"
        teacher = make_teacher(model, readout, self._batches, precision, file, self._device)
        while (spare := seconds_left() - pruning - measuring) > _LEAST_TRAINING * total:
            is_first = not any(one.layers for one in self._candidates)
            seconds = min((_FIRST_TRAINING if is_first else _TRAINING) * total, spare)
            (start, speed_up), began = self._plan(seconds, spare), pool.elapsed
            module = pool.load_module(start).to(self._device)
            if not any(branch.count_units(module) for branch in self.branches):
                return
            student = Student(module, self.branches, readout.to(self._device), model.task)
            if speed_up > 1:
                self._narrow(student, start, speed_up)
                pruning = pool.elapsed - began
            spare = max(seconds_left() - measuring, 1e-3)
            is_last = spare - seconds < pruning + measuring + 0.5 * _TRAINING * total
            seconds = spare if is_last else seconds
            stage = f"Training candidate {len(self._candidates) + 1}"
            student.train(teacher, seconds, partial(pool.show, stage))
            began, trained = pool.elapsed, self._candidates[start].training_seconds + seconds
            added = pool.add(module.cpu(), precision, self._describe_layers(module), trained)
            if not added.is_within_budget:
                self._try_as_first_stage(len(self._candidates) - 1, precision)
            measuring = 1.15 * (pool.elapsed - began)
