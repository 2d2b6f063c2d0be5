"""Pruning the last of the way gradually, while the dense model teaches, within a time limit."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from blockwright.cpu.products import PackedLinear
from blockwright.nn import Linear
from blockwright.prune import GradualPruner, distillation_loss
from blockwright.prune.editing import replace_forwards
from blockwright.prune.layers import weight_of
from blockwright.prune.mixed_precision import freeze_tables, make_adamw
from blockwright.prune.step_size import NoiseLimitedRate
from blockwright.workflows import costs
from blockwright.workflows.examples import Examples
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.output_folder import SharedCheckpoints
from blockwright.workflows.text_model import Batch, TextModel

_BATCH_TOKENS = 384
_WARMUP = 0.03  # of the time, as is the next
_RAMP = 0.3
_TICKS = 1000  # the pruner's schedule counts time in so many steps
_CHECKPOINT_SECONDS = 120
_LEAST_CHECKPOINTS = 8


def _make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return make_adamw(freeze_tables(model))


def time_training_step(dense: nn.Module, sparse: nn.Module, examples: Examples) -> costs.Timing:
    """Forward, backward and AdamW, at a learning rate of zero. The teacher is not counted."""
    batch = costs.typical_batches(examples)[-1]

    def make_step(model: nn.Module) -> Callable[[], None]:
        optimizer = _make_optimizer(model)

        def step() -> None:
            model(**batch)[0].square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return costs.Timing(
        "training step", *costs.time_in_turns(batch, *map(make_step, (dense, sparse)))
    )


@contextmanager
def _prepare_teacher(
    teacher: nn.Module, student: nn.Module, device: torch.device
) -> Iterator[Callable[[Batch], Any]]:
    """The teacher costs as much as the student's whole step, so on a CPU its weights are packed."""
    forwards: dict[nn.Module, Any] = {}
    for name, layer in student.named_modules():
        if isinstance(layer, Linear) and device.type == "cpu":
            dense = teacher.get_submodule(name)
            forwards[dense] = PackedLinear(weight_of(dense), dense.bias)

    def teach(batch: Batch) -> Any:
        with torch.no_grad(), replace_forwards(forwards):
            return teacher(**batch, output_hidden_states=True)

    try:
        teacher.to(device)
        yield teach
    finally:
        teacher.cpu()


class Recovery:
    """Dropout stays off: the teacher's outputs are the target, and there is no time to overfit."""

    def __init__(
        self, student: nn.Module, sparsity: float, seconds: float, checkpoints: SharedCheckpoints
    ) -> None:
        self.student, self._seconds, self._checkpoints = student, seconds, checkpoints
        self._optimizer = _make_optimizer(student)
        self._rate = NoiseLimitedRate(self._optimizer)
        ramp = round(_RAMP * _TICKS)
        start = round(_WARMUP * _TICKS)
        self.pruner = None
        if any(isinstance(layer, Linear) for layer in student.modules()):
            self.pruner = GradualPruner(
                student, sparsity, steps=ramp, start=start, every=ramp // 15
            )
        self.steps = self.tokens = self._batches_done = 0
        self.elapsed = 0.0
        if (state := checkpoints.load("recovery")) is not None:
            student.load_state_dict(state["model"], strict=False)
            self._optimizer.load_state_dict(state["optimizer"])
            if self.pruner:
                self.pruner.load_state_dict(state["pruner"])
            self.steps, self.tokens, self._batches_done, self.elapsed = state["counts"]
            self._rate.state = state.get("rate", self._rate.state)  # the first release had none
        self._ranks, self._trained = checkpoints.ranks, student
        if self._ranks.size > 1:
            from blockwright.distributed import DataParallel

            # A pooler, for one, may have no part in the loss.
            wrap = partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)
            self._trained = DataParallel(student, wrap)

    def _store_checkpoint(self) -> None:
        frozen = {
            name
            for name, parameter in self.student.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }
        tensors = self.student.state_dict()
        state = {
            "model": {name: tensor for name, tensor in tensors.items() if name not in frozen},
            "optimizer": self._optimizer.state_dict(),
            "pruner": self.pruner and self.pruner.state_dict(),
            "rate": self._rate.state,
            "counts": (self.steps, self.tokens, self._batches_done, self.elapsed),
        }
        self._checkpoints.store("recovery", state)

    def _make_batches(self, examples: Examples) -> Iterator[Batch]:
        """This rank's, from where the last run stopped."""
        planned = islice(self._plan_batches(examples), self._ranks.rank, None, self._ranks.size)
        return map(examples.make_batch, planned)

    def _plan_batches(self, examples: Examples) -> Iterator[list[int]]:
        to_skip, epoch = self._batches_done, 0
        while True:
            planned = examples.plan_epoch(_BATCH_TOKENS, seed=epoch)
            yield from planned[to_skip:]
            to_skip, epoch = max(to_skip - len(planned), 0), epoch + 1

    def _step(self, batch: Batch, target: Any, loss_kind: str | None) -> None:
        share = self.elapsed / self._seconds
        pace = min((share + 1e-3) / _WARMUP, 1, (1 - share) / (1 - _RAMP))
        output = self._trained(**batch, output_hidden_states=True)
        mask = batch.get("attention_mask")
        loss = distillation_loss(output, target, attention_mask=mask, kind=loss_kind)
        loss.backward()
        losses, tokens = self._ranks.sums(loss.item(), 0 if mask is None else int(mask.sum()))
        parameters = self._optimizer.param_groups[0]["params"]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # No clipping: the rate is set from the gradients' true sizes, and Adam bounds each step.
        if math.isfinite(losses) and nn.utils.get_total_norm(gradients, foreach=True).isfinite():
            self._rate.set(losses / self._ranks.size, pace)
            self._optimizer.step()
            if self.pruner:
                self.pruner.step(self._optimizer, at=int(share * _TICKS))
        self.steps, self._batches_done = self.steps + 1, self._batches_done + self._ranks.size
        self.tokens += int(tokens)

    def run(
        self,
        teacher: TextModel | ImageModel,
        examples: Examples,
        device: torch.device,
        on_progress: Callable[[float], object],
        on_checkpoint: Callable[[], object],
    ) -> None:
        """The student is on `device`.

        `on_checkpoint` sees it with no gates, the last time when it is finished.
        """
        interval = min(_CHECKPOINT_SECONDS, self._seconds / _LEAST_CHECKPOINTS)
        began, stored = time.monotonic() - self.elapsed, self.elapsed
        with _prepare_teacher(teacher.module, self.student, device) as teach:
            for on_host in self._make_batches(examples):
                batch = {name: tensor.to(device) for name, tensor in on_host.items()}
                if self.elapsed >= self._seconds:
                    break
                self._optimizer.zero_grad()
                self._step(batch, teach(batch), teacher.task.distillation)
                self.elapsed = self._ranks.on_first(lambda: time.monotonic() - began)
                on_progress(min(self.elapsed / self._seconds, 1))
                if self.pruner and self.elapsed >= self._seconds:
                    # With very little time, the ramp may not have ended yet.
                    self.pruner.step(self._optimizer, at=_TICKS)
                if self.elapsed >= min(stored + interval, self._seconds):
                    if self.pruner:
                        self.pruner.finish(self._optimizer)
                    on_checkpoint()
                    self._store_checkpoint()
                    stored = self.elapsed
        self._optimizer.zero_grad()
