"""A model's size and speed, beside another's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from blockwright.core.timing import medians
from blockwright.workflows.examples import Batch, Examples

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
    return sum({t.data_ptr(): t.nbytes for t in module.state_dict().values()}.values())


def timed_batches(examples: Examples) -> list[Batch]:
    """One text of the median length, and a batch of them."""
    typical = examples.by_length().pick([len(examples) // 2])
    count = max(_BATCH_TOKENS // typical.lengths[0], 2)
    return [typical.padded([0]), typical.padded([0] * count)]


def timing(
    what: str, batch: Batch, dense: Callable[[], object], sparse: Callable[[], object]
) -> Timing:
    texts, tokens = batch["input_ids"].shape
    return Timing(what, texts, tokens, *medians({"dense": dense, "sparse": sparse}).values())


def latencies(dense: nn.Module, sparse: nn.Module, examples: Examples) -> list[Timing]:
    with torch.inference_mode():
        return [
            timing("latency", batch, partial(dense, **batch), partial(sparse, **batch))
            for batch in timed_batches(examples)
        ]
