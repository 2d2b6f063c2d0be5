"""Allocating a model's sparsity to its layers."""

from collections.abc import Mapping

import torch
from torch import Tensor

# The costs are those of small changes, one layer at a time, and say little about emptying a layer.
MIN_SHARE_OF_MEAN_DENSITY = 0.1


def allocate_blocks(
    blocks: Mapping[str, int], costs: Mapping[str, Tensor], sparsity: float
) -> dict[str, int]:
    """How many of its `blocks` each layer keeps, so that the cheapest of the whole model go.

    `costs` are those of a sample of each layer's blocks. A layer without them has `sparsity`.
    """
    kept = {name: max(round((1 - sparsity) * count), 1) for name, count in blocks.items()}
    if not costs:
        return kept
    budget = round((1 - sparsity) * sum(blocks[name] for name in costs))
    contested = []
    for name, sample in costs.items():
        kept[name] = max(round(MIN_SHARE_OF_MEAN_DENSITY * kept[name]), 1)
        ranks = torch.arange(kept[name], blocks[name]) * len(sample) // blocks[name]
        contested.append(sample.cpu().sort(descending=True).values[ranks])
    layer_of_block = torch.repeat_interleave(torch.tensor([len(sample) for sample in contested]))
    spare = max(budget - sum(kept[name] for name in costs), 0)
    winners = torch.cat(contested).argsort(descending=True, stable=True)[:spare]
    wins = layer_of_block[winners].bincount(minlength=len(costs))
    for name, won in zip(costs, wins, strict=True):
        kept[name] += int(won)
    return kept
