"""The original model's answers to the training batches, each worked out once."""

import copy
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from blockwright.exporter.exporting import export_model
from blockwright.finishing.precision import Precision
from blockwright.finishing.writing import ModelMetadata
from blockwright.prune.mixed_precision import make_working_copy
from blockwright.runtime import load
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.optimizing.readout import Answers, Readout
from blockwright.workflows.text_model import Batch, TextModel

_CACHE_BYTES = 2 << 30
_TEACHING_SHARE = 0.25  # of the time, at most
_BATCHES_AT_ONCE = 24  # so that the program's threads and PyTorch's seldom take turns
_CALIBRATION_BATCHES = 4


class _Answering(nn.Module):
    def __init__(self, model: nn.Module, readout: Readout) -> None:
        super().__init__()
        self.model, self.pooling, self._readout = model, readout.pooling, readout

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self._readout(self.model, inputs)


def _export_teacher(
    model: nn.Module, readout: Readout, batches: Iterator[Batch], precision: Precision, path: Path
) -> Callable[[Batch], Answers]:
    """As a program, it answers several times as fast as in PyTorch."""
    samples = list(islice(batches, _CALIBRATION_BATCHES))
    example = {name: torch.cat([x[:1], x[-1:]]) for name, x in samples[0].items()}
    rows = [
        {k: x[i] for k, x in b.items()} for b in samples for i in range(len(next(iter(b.values()))))
    ]
    config: Any = model.config
    limits = {"length": getattr(config, "max_position_embeddings", None) or 1 << 20}
    data = random.Random(0).sample(rows, len(rows)) if precision.rounds_inputs else None
    metadata = ModelMetadata(size_limits=limits)
    export_model(_Answering(model, readout), (), path, example, precision, metadata, data=data)
    program = load(path)

    def answer(batch: Batch) -> Answers:
        outputs = program(**{name: batch[name].numpy() for name in program.inputs})
        return {name: torch.from_numpy(array) for name, array in outputs.items()}

    return answer


class AnsweredBatch(NamedTuple):
    inputs: Batch
    answers: Answers

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for side in self for tensor in side.values())


class Teacher:
    """It answers each batch once. Batches are repeated whenever new ones would take too long."""

    def __init__(self, answer: Callable[[Batch], Answers], batches: Iterator[Batch]) -> None:
        self._answer, self._batches, self._random = answer, batches, random.Random(0)
        self._new, self._cache, self._cached_bytes = (
            deque[AnsweredBatch](),
            deque[AnsweredBatch](),
            0,
        )
        self._began, self._seconds = time.monotonic(), 0.0

    def _teach(self) -> None:
        began = time.monotonic()
        for batch in islice(self._batches, _BATCHES_AT_ONCE):
            answers = self._answer(batch)
            kept = {"result": answers["result"].float(), "states": answers["states"].bfloat16()}
            self._new.append(AnsweredBatch(batch, {name: x.cpu() for name, x in kept.items()}))
        self._seconds += time.monotonic() - began

    def next_batch(self) -> AnsweredBatch:
        has_time = self._seconds <= _TEACHING_SHARE * (time.monotonic() - self._began)
        if not self._new and (has_time or not self._cache):
            self._teach()
        if not self._new:
            return self._random.choice(self._cache)
        self._cache.append(answered := self._new.popleft())
        self._cached_bytes += answered.bytes
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popleft().bytes
        return answered


def make_teacher(
    model: TextModel | ImageModel,
    readout: Readout,
    batches: Iterator[Batch],
    precision: Precision,
    file: Path,
    device: torch.device,
) -> Teacher:
    """On a CPU it is a program of this precision, which is written to `file`."""
    if device.type == "cpu":
        return Teacher(_export_teacher(model.module, readout, batches, precision, file), batches)
    working, moved = make_working_copy(copy.deepcopy(model.module).to(device)), readout.to(device)

    @torch.no_grad()
    def answer(batch: Batch) -> Answers:
        return moved(working, batch)

    return Teacher(answer, batches)
