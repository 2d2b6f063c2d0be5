"""Pruning a convolutional network by blocks, as far as the budget allows.

Each round starts again from the dense model, and takes the second-order method in one step. Nothing
trains: a few hundred pictures give each layer's refit many thousands of patches, but would be too
few for the whole network to learn from.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import nn

from blockwright.finishing.precision import Precision
from blockwright.nn.conv import sparse_class_of
from blockwright.nn.layer import SparseLayer
from blockwright.prune.oneshot import prunable_layers, prune_once
from blockwright.prune.second_order import SparsityTarget
from blockwright.prune.training import block_size
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.optimizing.batches import stream_batches
from blockwright.workflows.optimizing.candidates import CandidatePool

_BLOCK = 16, 4  # the thinnest that the integer kernel takes whole
_MOST_SPARSITY, _LEAST_STEP = 0.8, 0.04
_PICTURES_A_SECOND, _LEAST_PICTURES = 0.15, 8  # to calibrate on, for the whole time
_SHARED_STEPS = "survey", "costs"  # they do not depend on the sparsity


def has_convolutions_to_prune(module: nn.Module) -> bool:
    with suppress(ValueError):
        names = prunable_layers(module, convolutions=True)
        return any(sparse_class_of(module.get_submodule(name)) for name in names)
    return False


def _describe_layers(pruned: nn.Module) -> tuple[tuple[str, str, int, int], ...]:
    return tuple(
        (
            name,
            "weights",
            layer.values.numel(),
            block_size(layer) * layer.layout.grid[0] * layer.layout.grid[1],
        )
        for name, layer in pruned.named_modules()
        if isinstance(layer, SparseLayer)
    )


class BlockRounds:
    """It is also its own `PruningMonitor`."""

    def __init__(self, pool: CandidatePool, model: ImageModel, device: torch.device) -> None:
        self._pool, self._model, self._device = pool, model, device
        self._remembered: dict[str, Any] = {}

    def progress(self, task: str, done: int, total: int) -> None:
        self._pool.show(f"Pruning candidate {len(self._pool.candidates) + 1}")

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        if name not in _SHARED_STEPS:
            return compute()
        if name not in self._remembered:
            self._remembered[name] = compute()
        return copy.deepcopy(self._remembered[name])

    def _bracket_sparsity(self) -> tuple[float, float]:
        """The most that kept the budget so far, and the least that did not."""
        low, high = 0.0, _MOST_SPARSITY
        for tried in filter(lambda one: one.layers, self._pool.candidates):
            kept, had = sum(row[2] for row in tried.layers), sum(row[3] for row in tried.layers)
            if tried.is_within_budget:
                low = max(low, 1 - kept / had)
            else:
                high = min(high, 1 - kept / had)
        return low, high

    def run(self, precision: Precision, seconds_left: Callable[[], float]) -> None:
        """`precision` is that of the fastest dense candidate within the budget."""
        pool, parts, needed = self._pool, self._pool.parts, 2 * self._pool.dense_seconds
        stream = stream_batches(self._model, parts.training, parts.extra, 0)
        pictures, first = (
            max(_PICTURES_A_SECOND * pool.settings.seconds, _LEAST_PICTURES),
            next(stream),
        )
        count = int(pictures / len(next(iter(first.values()))))
        batches = [
            {name: x.to(self._device) for name, x in batch.items()}
            for batch in (first, *islice(stream, count))
        ]
        while seconds_left() > needed:
            (low, high), began = self._bracket_sparsity(), pool.elapsed
            if high - low < 2 * _LEAST_STEP:
                return
            module = copy.deepcopy(self._model.module).to(self._device)
            target = SparsityTarget((low + high) / 2, _BLOCK, uniform=False)
            prune_once(module, target, batches, None, None, None, self, convolutions=True)
            pool.add(module.cpu(), precision, _describe_layers(module))
            needed = pool.elapsed - began
