"""A model's size and speed, beside another's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from blockwright.core.timing import medians
from blockwright.formats.preprocessing import PIXEL_VALUES
from blockwright.prune.report import sparsity_report
from blockwright.prune.runner import transformer_layer_of
from blockwright.workflows.examples import Examples
from blockwright.workflows.text_model import Batch

_BATCH_TOKENS = 512


@dataclass(frozen=True)
class Timing:
    what: str
    texts: int
    tokens_per_text: int
    dense_seconds: float
    sparse_seconds: float


def stored_bytes(module: nn.Module) -> int:
    """The bytes of a module's state, indices included, with tied tensors counted once."""
    tensors = module.state_dict().values()
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def sparsity_of_pruned_layers(module: nn.Module) -> float:
    """Of the sparse layers, or else of all those in the transformer layers, which were narrowed."""
    every = sparsity_report(module).layers
    layers = [layer for layer in every if layer.block is not None] or [
        layer for layer in every if transformer_layer_of(module, layer.name) is not None
    ]
    return 1 - sum(layer.kept_weights for layer in layers) / sum(layer.weights for layer in layers)


def typical_batches(examples: Examples) -> list[Batch]:
    """One text of the median length, and a batch of them."""
    typical = examples.sort_by_length().select([len(examples) // 2])
    count = max(_BATCH_TOKENS // typical.lengths[0], 2)
    return [typical.make_batch([0]), typical.make_batch([0] * count)]


def time_in_turns(batch: Batch, *calls: Callable[[], object], **options: Any) -> list[Any]:
    """The batch's items and tokens per text, or 0 for pictures; then the seconds of each call."""
    size = batch["input_ids"].shape if "input_ids" in batch else (len(batch[PIXEL_VALUES]), 0)
    return [*size, *medians(dict(enumerate(calls)), **options).values()]


@torch.inference_mode()
def time_inference(dense: nn.Module, sparse: nn.Module, examples: Examples) -> list[Timing]:
    return [
        Timing("latency", *time_in_turns(batch, partial(dense, **batch), partial(sparse, **batch)))
        for batch in typical_batches(examples)
    ]
