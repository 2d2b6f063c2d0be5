"""Will pruning pay? The model timed with random patterns in place of its layers, here and now.

A layer's speed depends on its shape, block and density, and hardly on which blocks are present.
All the layers are in place at once, so their weights come from as far away as the real ones will.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.core.timing import medians
from blockwright.formats.texts import Texts
from blockwright.layout import patterns
from blockwright.layout.geometry import Pair
from blockwright.nn import Linear
from blockwright.prune.layers import weight_of
from blockwright.prune.oneshot import prunable_layers
from blockwright.prune.sweep import replace_forwards
from blockwright.workflows import costs
from blockwright.workflows.examples import Batch, Examples, examples_of
from blockwright.workflows.pretrained import TextModel
from blockwright.workflows.prune import Progress, prepared

_SPARSITIES = 0.5, 0.8, 0.9
_BLOCKS = (16, 1), (32, 32)


def _made_up_examples(model: TextModel) -> Examples:
    """One text of the greatest length. Speed does not depend on the words."""
    text = "a " * model.max_tokens
    row = model.tokenizer(
        text, truncation=True, max_length=model.max_tokens, return_attention_mask=True
    )
    return Examples(model.tokenizer, [dict(row)])


def _random_stand_in(dense: nn.Module, block: Pair, sparsity: float, seed: int) -> Linear:
    weight = weight_of(dense)
    layout = patterns.random(weight.shape, block, 1 - sparsity, seed=seed)
    return Linear.from_weight(weight, dense._parameters.get("bias"), layout)


class _Pass:
    """A run of the model with these stand-ins, which notes the share of its time that they take."""

    def __init__(self, model: nn.Module, forwards: Mapping[nn.Module, Any], batch: Batch) -> None:
        self._run = partial(model, **batch)
        self._forwards = {layer: partial(self._timed, own) for layer, own in forwards.items()}
        self._inside = 0.0
        self._shares: list[float] = []

    def _timed(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        start = time.perf_counter()
        y = forward(x)
        self._inside += time.perf_counter() - start
        return y

    def __call__(self) -> None:
        self._inside, start = 0.0, time.perf_counter()
        with replace_forwards(self._forwards):
            self._run()
        self._shares.append(self._inside / (time.perf_counter() - start))

    @property
    def share(self) -> float:
        return statistics.median_high(self._shares)


def predict(
    name: str,
    texts: Texts | None,
    max_length: int | None,
    own_block: Pair,
    own_sparsity: float,
    progress: Progress,
) -> list[dict[str, Any]]:
    """A row for each of the usual blocks and sparsities, and for the user's own."""
    model = prepared(name, max_length)
    examples = examples_of(texts, model) if texts else _made_up_examples(model)
    blocks, sparsities = dict.fromkeys((own_block, *_BLOCKS)), sorted({own_sparsity, *_SPARSITIES})
    module = model.module
    layers = [module.get_submodule(name) for name in prunable_layers(module)]
    others = costs.stored_bytes(module) - sum(map(costs.stored_bytes, layers))
    cases, rows = [(block, sparsity) for block in blocks for sparsity in sparsities], []
    for number, (block, sparsity) in enumerate(cases):
        progress("Timing", number / len(cases))
        sparse = {own: _random_stand_in(own, block, sparsity, i) for i, own in enumerate(layers)}
        for batch in costs.timed_batches(examples):
            dense_pass = _Pass(module, {layer: layer.forward for layer in layers}, batch)
            sparse_pass = _Pass(module, sparse, batch)
            with torch.inference_mode():
                seconds = medians({"dense": dense_pass, "sparse": sparse_pass})
            rows.append(
                {
                    "block": list(block),
                    "sparsity": sparsity,
                    "texts": len(batch["input_ids"]),
                    "tokens_per_text": batch["input_ids"].shape[1],
                    "dense_seconds": seconds["dense"],
                    "sparse_seconds": seconds["sparse"],
                    "dense_layers_seconds": seconds["dense"] * dense_pass.share,
                    "sparse_layers_seconds": seconds["sparse"] * sparse_pass.share,
                    "dense_bytes": costs.stored_bytes(module),
                    "sparse_bytes": others + sum(map(costs.stored_bytes, sparse.values())),
                }
            )
    progress("Timing", 1)
    return rows
