"""From raw texts to results, as a careful user of PyTorch or of a peer would write it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor, nn

from blockwright.bench.models.openvino_peer import Batch, RunBatches
from blockwright.bench.models.text_samples import Item
from blockwright.finishing.precision import Precision
from blockwright.runtime.text import TOKENIZER_INPUTS
from blockwright.tasks import Task

PLAIN_ENCODERS = "bert", "distilbert"
"""The model types whose attention is known to be the classic one, with only a padding mask."""


class _WholeModel(nn.Module):
    """It takes its inputs in order and gives one tensor, which suits the peers' converters."""

    def __init__(self, body: Any, pooling: nn.Module | None, names: Sequence[str]) -> None:
        super().__init__()
        self.body, self.pooling, self._names = body, pooling, names

    def forward(self, *inputs: Tensor) -> Any:
        named = dict(zip(self._names, inputs, strict=True))
        mask = named["attention_mask"]
        is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if is_tracing and self.body.config.model_type in PLAIN_ENCODERS:
            # ONNX Runtime fuses neither the attention nor the norms as transformers 5 writes these.
            named["attention_mask"] = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
            named["position_ids"] = torch.arange(mask.shape[1]).unsqueeze(0)
        output = self.body(**named)[0]
        return output if self.pooling is None else self.pooling(output, mask)


@dataclass(frozen=True)
class TextPipeline:
    name: str
    task: Task
    body: Any
    """A transformers model."""
    pooling: nn.Module | None
    tokenizer: Any
    """A transformers tokenizer that is backed by the tokenizers library."""
    prompt: str
    max_tokens: int
    export: Callable[[nn.Module, Path, Precision], object]
    """Writes the program that `blockwright export` would, from `body` or a pruned copy of it."""

    @cached_property
    def input_names(self) -> list[str]:
        accepted = inspect.signature(self.body.forward).parameters
        given = {*self.tokenizer.model_input_names, "attention_mask"}
        return [name for name in TOKENIZER_INPUTS if name in accepted and name in given]

    @cached_property
    def module(self) -> nn.Module:
        return _WholeModel(self.body, self.pooling, self.input_names).eval()

    @cached_property
    def _fast_tokenizer(self) -> Any:
        """Without the Python that transformers puts around it, which would slow the peers."""
        fast = tokenizers.Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        fast.no_padding()
        fast.enable_truncation(self.max_tokens, direction=self.tokenizer.truncation_side)
        return fast

    def _encode(self, items: Sequence[Item]) -> list[Any]:
        if len(items) == 1:  # A batch would wake the tokenizer's threads.
            return [self._fast_tokenizer.encode(self.prompt + items[0][0], *items[0][1:])]
        inputs = [(self.prompt + x[0], x[1]) if len(x) > 1 else self.prompt + x[0] for x in items]
        return list(self._fast_tokenizer.encode_batch_fast(inputs))

    def _pad(self, encodings: Sequence[Any]) -> Batch:
        shape, batch = (len(encodings), max(map(len, encodings))), {}
        for name in self.input_names:
            fill = (self.tokenizer.pad_token_id or 0) if name == "input_ids" else 0
            batch[name] = np.full(shape, fill, np.int64)
            for row, encoding in zip(batch[name], encodings, strict=True):
                row[: len(encoding)] = getattr(encoding, TOKENIZER_INPUTS[name])
        return batch

    def count_tokens(self, item: Item) -> int:
        return len(self._encode([item])[0])

    def make_batch(self, items: Sequence[Item]) -> Batch:
        return self._pad(self._encode(items))

    def run(self, run_batches: RunBatches, batch_size: int, items: Sequence[Item]) -> np.ndarray:
        """A row for each item. Batches are of texts sorted by length, so they pad little."""
        encodings = self._encode(items)
        if len(items) == 1:
            return run_batches([self._pad(encodings)])[0]
        order = np.argsort([len(encoding) for encoding in encodings], kind="stable")
        outputs = run_batches(
            self._pad([encodings[i] for i in order[at : at + batch_size]])
            for at in range(0, len(items), batch_size)
        )
        return np.concatenate(outputs)[order.argsort()]

    @torch.no_grad()
    def run_in_torch(self, items: Sequence[Item]) -> np.ndarray:
        def run_batch(batch: Batch) -> Any:
            return self.module(*map(torch.from_numpy, batch.values())).numpy()

        return self.run(lambda batches: list(map(run_batch, batches)), 4, items)
