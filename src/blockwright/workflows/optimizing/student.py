"""Narrowing a model where that saves the most time, and training it to answer as it did before."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.prune.branches import Branch
from blockwright.prune.distillation import distillation_loss, relative_squared_error
from blockwright.prune.mixed_precision import MixedPrecisionAdamW, make_working_copy
from blockwright.prune.sensitivity import project_randomly
from blockwright.prune.unit_removal import Objective, keep_cheapest, rank_units
from blockwright.tasks import Task
from blockwright.workflows.optimizing.readout import Readout
from blockwright.workflows.optimizing.teacher import Teacher
from blockwright.workflows.text_model import Batch

_TEMPERATURE = 2.0
_CLASSIFIER_STATES_WEIGHT = 0.25  # most of what the states hold does not bear on a label
_WARMUP_STEPS = 20
_DECAY = 0.7  # of a round
_LEAST_BATCHES, _MOST_BATCHES = 4, 96  # in each pass that ranks the units
_FIXED_CHANNELS = 48  # what rounding a branch's input and normalising its output take, as a width


class Student:
    def __init__(
        self, model: nn.Module, branches: Sequence[Branch], readout: Readout, task: Task
    ) -> None:
        self.model, self._branches, self._readout = model, branches, readout
        self._kind, self._scale = task.distillation or "softmax", 0.0
        self._states_weight = _CLASSIFIER_STATES_WEIGHT if task.has_exclusive_labels else 1.0
        self._random = torch.Generator().manual_seed(0)

    def _project(self, working: nn.Module, batch: Batch) -> Tensor:
        result = self._readout(working, batch)["result"].float()
        if self._kind == "sigmoid":
            result = F.pad(result[..., None], (0, 1))
        are_logits = self._kind != "squared"
        return project_randomly(
            result / _TEMPERATURE, are_logits=are_logits, generator=self._random
        )

    def _objectives(
        self, working: nn.Module, batches: Iterator[Batch], seconds: float
    ) -> Iterator[Objective]:
        deadline = time.monotonic() + seconds
        for count, batch in enumerate(islice(batches, _MOST_BATCHES), 1):
            yield partial(self._project, working, batch)
            if count >= _LEAST_BATCHES and time.monotonic() > deadline:
                return

    def narrow(
        self, speed_up: float, shares: Sequence[float], batches: Iterator[Batch], seconds: float
    ) -> None:
        """`shares` are the branches' of the exported model's time."""
        share_of = dict(zip(self._branches, shares, strict=True))
        live = [branch for branch in self._branches if branch.count_units(self.model)]
        working = make_working_copy(self.model).requires_grad_(False)
        passes = (self._objectives(working, batches, seconds / 2) for _ in range(2))
        rankings, prices = rank_units(self.model, working, live, *passes), []
        for branch in live:
            widths = branch.unit * torch.arange(branch.count_units(self.model) + 1).double()
            widths[1:] += _FIXED_CHANNELS
            prices.append(share_of[branch] * widths / widths[-1])
        budget = sum(map(share_of.__getitem__, live)) - (1 - 1 / speed_up)
        keep_cheapest(self.model, rankings, prices, budget)

    def _result_loss(self, found: Tensor, wanted: Tensor) -> Tensor:
        if self._kind != "squared":
            options: Any = {"kind": self._kind, "temperature": _TEMPERATURE}
            return distillation_loss(found, wanted, **options) / _TEMPERATURE
        # One batch's few scores may all be near zero.
        size = float(wanted.square().mean())
        self._scale = 0.98 * self._scale + 0.02 * size if self._scale else size
        return F.mse_loss(found.float(), wanted) / max(self._scale, 1e-12)

    def train(self, teacher: Teacher, seconds: float, on_step: Callable[[], object]) -> None:
        """Dropout stays off, since there is no time to overfit."""
        working = make_working_copy(self.model)
        optimizer, began, steps = MixedPrecisionAdamW(self.model, working), time.monotonic(), 0
        while (share := (time.monotonic() - began) / seconds) < 1:
            on_step()
            inputs, answers = teacher.next_batch()
            found = self._readout(working, inputs)
            result, states = (answers[name].to(found[name].device) for name in ("result", "states"))
            error = relative_squared_error(found["states"].float(), states.float())
            loss = self._result_loss(found["result"], result) + self._states_weight * error
            if math.isfinite(loss.item()):
                loss.backward()
                steps += 1
                optimizer.step(loss.item(), min(steps / _WARMUP_STEPS, 1, (1 - share) / _DECAY))
