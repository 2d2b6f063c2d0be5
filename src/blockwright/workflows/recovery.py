"""Pruning the last of the way gradually, while the dense model teaches, within a time limit."""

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
from blockwright.prune.layers import weight_of
from blockwright.prune.sweep import replace_forwards
from blockwright.workflows import costs
from blockwright.workflows.examples import Batch, Examples
from blockwright.workflows.output_folder import SharedProgress
from blockwright.workflows.pretrained import TextModel

_BATCH_TOKENS = 384
_LEARNING_RATE = 3e-4
_WARMUP = 0.03  # of the time, as is the next
_RAMP = 0.3
_TICKS = 1000
_CHECKPOINT_SECONDS = 120
_LEAST_CHECKPOINTS = 8
_KINDS = {"labels": "sigmoid", "score": "squared"}


def trainable(model: Any) -> list[nn.Parameter]:
    """All but embedding tables: a step touches few of their rows, yet Adam would update all."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    for parameter in model.parameters():
        parameter.requires_grad_(id(parameter) not in tables)
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(trainable(model), 0.0, (0.9, 0.99), weight_decay=0.0, fused=True)


def training_step(dense: nn.Module, sparse: nn.Module, examples: Examples) -> costs.Timing:
    """Forward, backward and AdamW, at a learning rate of zero. The teacher is not counted."""
    batch = costs.timed_batches(examples)[-1]

    def stepper(model: nn.Module) -> Callable[[], None]:
        optimizer = _optimizer(model)

        def step() -> None:
            model(**batch)[0].square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return costs.timing("training step", batch, stepper(dense), stepper(sparse))


@contextmanager
def _teaching(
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
        self, student: nn.Module, sparsity: float, seconds: float, folder: SharedProgress
    ) -> None:
        self.student, self._seconds, self._folder = student, seconds, folder
        self._optimizer = _optimizer(student)
        ramp = round(_RAMP * _TICKS)
        start = round(_WARMUP * _TICKS)
        self.pruner = GradualPruner(student, sparsity, steps=ramp, start=start, every=ramp // 15)
        self.steps = self.tokens = self._batches_done = 0
        self.elapsed = 0.0
        if (state := folder.recall("recovery")) is not None:
            student.load_state_dict(state["model"], strict=False)
            self._optimizer.load_state_dict(state["optimizer"])
            self.pruner.load_state_dict(state["pruner"])
            self.steps, self.tokens, self._batches_done, self.elapsed = state["counts"]
        self._ranks, self._trained = folder.ranks, student
        if self._ranks.size > 1:
            from blockwright.distributed import DataParallel

            # A pooler, for one, may have no part in the loss.
            wrap = partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)
            self._trained = DataParallel(student, wrap)

    def _store(self) -> None:
        frozen = {
            name
            for name, parameter in self.student.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }
        state = {
            "model": {n: t for n, t in self.student.state_dict().items() if n not in frozen},
            "optimizer": self._optimizer.state_dict(),
            "pruner": self.pruner.state_dict(),
            "counts": (self.steps, self.tokens, self._batches_done, self.elapsed),
        }
        self._folder.store("recovery", state)

    def _batches(self, examples: Examples) -> Iterator[Batch]:
        """This rank's, from where the last run stopped."""
        runs = islice(self._runs(examples), self._ranks.rank, None, self._ranks.size)
        return map(examples.padded, runs)

    def _runs(self, examples: Examples) -> Iterator[list[int]]:
        to_skip, epoch = self._batches_done, 0
        while True:
            runs = examples.epoch(_BATCH_TOKENS, seed=epoch)
            yield from runs[to_skip:]
            to_skip, epoch = max(to_skip - len(runs), 0), epoch + 1

    def _step(self, batch: Batch, wanted: Any, kind: str | None) -> None:
        share = self.elapsed / self._seconds
        rate = _LEARNING_RATE * min((share + 1e-3) / _WARMUP, 1, (1 - share) / (1 - _RAMP))
        self._optimizer.param_groups[0]["lr"] = rate
        output = self._trained(**batch, output_hidden_states=True)
        mask = batch["attention_mask"]
        distillation_loss(output, wanted, attention_mask=mask, kind=kind).backward()
        parameters = self._optimizer.param_groups[0]["params"]
        if nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True).isfinite():
            self._optimizer.step()
            self.pruner.step(self._optimizer, at=int(share * _TICKS))
        self.steps, self._batches_done = self.steps + 1, self._batches_done + self._ranks.size
        self.tokens += int(self._ranks.sums(int(mask.sum()))[0])

    def run(
        self,
        teacher: TextModel,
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
        with _teaching(teacher.module, self.student, device) as teach:
            for on_host in self._batches(examples):
                batch = {name: tensor.to(device) for name, tensor in on_host.items()}
                if self.elapsed >= self._seconds:
                    break
                self._optimizer.zero_grad()
                self._step(batch, teach(batch), _KINDS.get(teacher.output))
                self.elapsed = self._ranks.first(lambda: time.monotonic() - began)
                on_progress(min(self.elapsed / self._seconds, 1))
                if self.elapsed >= self._seconds:
                    # With very little time, the ramp may not have ended yet.
                    self.pruner.step(self._optimizer, at=_TICKS)
                if self.elapsed >= min(stored + interval, self._seconds):
                    self.pruner.finish(self._optimizer)
                    on_checkpoint()
                    self._store()
                    stored = self.elapsed
        self._optimizer.zero_grad()
