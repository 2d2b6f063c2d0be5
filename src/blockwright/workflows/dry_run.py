"""Will pruning pay? The model timed with random patterns in place of its layers, here and now.

A layer's speed depends on its shape, block and density, and hardly on which blocks are present.
All the layers are in place at once, so their weights come from as far away as the real ones will.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.formats.pictures import Picture
from blockwright.layout import patterns
from blockwright.layout.geometry import Pair
from blockwright.nn.hf.experts import is_dense_experts
from blockwright.prune.editing import replace_forwards
from blockwright.prune.experts import prune_experts_at_random
from blockwright.prune.layers import bias_of, taps_of, weight_of
from blockwright.prune.oneshot import prunable_layers
from blockwright.prune.replacing import make_sparse_layer
from blockwright.tasks.datasets import Dataset
from blockwright.workflows import costs
from blockwright.workflows.examples import Examples, examples_of_items, make_examples
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.prunable import PrunableModel, prunes_convolutions
from blockwright.workflows.prune import Progress
from blockwright.workflows.text_model import Batch, TextModel

_SPARSITIES = 0.5, 0.8, 0.9
_BLOCKS = (16, 1), (32, 32)


def _make_up_examples(model: TextModel | ImageModel) -> Examples:
    """One picture, or one text of the greatest length. Speed does not depend on what they hold."""
    if isinstance(model, ImageModel):
        return examples_of_items([Picture("", np.zeros((8, 8), np.uint8))], model)
    return examples_of_items([("a " * model.max_tokens,)], model)


def _make_random_layer(dense: nn.Module, block: Pair, sparsity: float, seed: int) -> nn.Module:
    if is_dense_experts(dense):
        return prune_experts_at_random(dense, block, sparsity, seed)
    weight = weight_of(dense).detach()
    shape = len(weight), weight.shape[1] // taps_of(dense)
    layout = patterns.random(shape, block, 1 - sparsity, seed=seed)
    return make_sparse_layer(dense, weight, bias_of(dense), layout, "at random")


class _TimedForward:
    """Runs the model with these layers' forwards, and notes the share of the time they take."""

    def __init__(self, model: nn.Module, forwards: Mapping[nn.Module, Any], batch: Batch) -> None:
        self._run = partial(model, **batch)
        self._forwards = {
            layer: partial(self._time_layer, forward) for layer, forward in forwards.items()
        }
        self._layer_seconds = 0.0
        self._shares: list[float] = []

    def _time_layer(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        start = time.perf_counter()
        y = forward(*inputs)
        self._layer_seconds += time.perf_counter() - start
        return y

    def __call__(self) -> None:
        self._layer_seconds, start = 0.0, time.perf_counter()
        with replace_forwards(self._forwards):
            self._run()
        self._shares.append(self._layer_seconds / (time.perf_counter() - start))

    @property
    def share(self) -> float:
        return statistics.median_high(self._shares)


def predict_speed(
    source: PrunableModel,
    dataset: Dataset | None,
    max_length: int | None,
    asked_block: Pair,
    asked_sparsity: float,
    progress: Progress,
) -> list[dict[str, Any]]:
    """A row for each of the usual blocks and sparsities, and for those that the user asked for."""
    model = source.load(max_length)
    examples = make_examples(dataset, model) if dataset else _make_up_examples(model)
    blocks = dict.fromkeys((asked_block, *_BLOCKS))
    sparsities = sorted({asked_sparsity, *_SPARSITIES})
    module = model.module
    names = prunable_layers(module, convolutions=prunes_convolutions(model))
    layers = list(map(module.get_submodule, names))
    other_bytes = costs.stored_bytes(module) - sum(map(costs.stored_bytes, layers))
    cases, rows = [(block, sparsity) for block in blocks for sparsity in sparsities], []
    for number, (block, sparsity) in enumerate(cases):
        progress("Timing", number / len(cases))
        sparse = {
            layer: _make_random_layer(layer, block, sparsity, i) for i, layer in enumerate(layers)
        }
        for batch in costs.typical_batches(examples):
            dense_pass = _TimedForward(module, {layer: layer.forward for layer in layers}, batch)
            sparse_pass = _TimedForward(module, sparse, batch)
            with torch.inference_mode():
                timing = costs.time_in_turns(batch, dense_pass, sparse_pass)
            count, tokens, dense_seconds, sparse_seconds = timing
            rows.append(
                {
                    "block": list(block),
                    "sparsity": sparsity,
                    "texts": count,
                    "tokens_per_text": tokens,
                    "dense_seconds": dense_seconds,
                    "sparse_seconds": sparse_seconds,
                    "dense_layers_seconds": dense_seconds * dense_pass.share,
                    "sparse_layers_seconds": sparse_seconds * sparse_pass.share,
                    "dense_bytes": costs.stored_bytes(module),
                    "sparse_bytes": other_bytes + sum(map(costs.stored_bytes, sparse.values())),
                }
            )
    progress("Timing", 1)
    return rows
