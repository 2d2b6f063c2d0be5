"""Allocating a model's sparsity to its layers."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

# The costs are those of small changes, one layer at a time, and say little about emptying a layer.
MIN_SHARE_OF_MEAN_DENSITY = 0.1
_STRIP = 16


def allocate_blocks(
    blocks: Mapping[str, int],
    costs: Mapping[str, Tensor],
    sparsity: float,
    sizes: Mapping[str, int] | None = None,
) -> dict[str, int]:
    """How many of its `blocks` each layer keeps, so that the cheapest of the whole model go.

    `costs` are those of a sample of each layer's blocks. A layer without them has `sparsity`.
    `sizes` say how much each layer's blocks count, where those differ.
    """
    kept = {name: max(round((1 - sparsity) * count), 1) for name, count in blocks.items()}
    if not costs:
        return kept
    size_of = {name: (sizes or {}).get(name, 1) for name in costs}
    budget = round((1 - sparsity) * sum(blocks[name] * size_of[name] for name in costs))
    contested = []
    for name, sample in costs.items():
        kept[name] = max(round(MIN_SHARE_OF_MEAN_DENSITY * kept[name]), 1)
        ranks = torch.arange(kept[name], blocks[name]) * len(sample) // blocks[name]
        contested.append(sample.cpu().sort(descending=True).values[ranks] / size_of[name])
    layer_of_block = torch.repeat_interleave(torch.tensor([len(sample) for sample in contested]))
    spare = budget - sum(kept[name] * size_of[name] for name in costs)
    order = torch.cat(contested).argsort(descending=True, stable=True)
    waiting, block_sizes = layer_of_block[order], torch.tensor([*size_of.values()])
    wins = torch.zeros(len(costs), dtype=torch.int64)
    # Smaller blocks fill the room that the next large one does not fit.
    while len(waiting := waiting[block_sizes[waiting] <= spare]):
        fits = block_sizes[waiting].cumsum(0) <= spare
        wins += waiting[fits].bincount(minlength=len(costs))
        spare, waiting = spare - int(block_sizes[waiting[fits]].sum()), waiting[~fits]
    for name, won in zip(costs, wins, strict=True):
        kept[name] += int(won)
    return kept


def allocate_units(
    costs: Sequence[Tensor], prices: Sequence[Tensor], units: Sequence[int], budget: float
) -> list[int]:
    """How many units each branch keeps, for the least cost at a total price within `budget`.

    Costs and prices have an entry for each number from 0. A price may be a time, or a count of
    weights. `units` are their sizes in channels, which kernels take in strips.
    """
    menus = []
    for cost, price, unit in zip(costs, prices, units, strict=True):
        counts = torch.tensor([*range(0, len(cost) - 1, _STRIP if unit == 1 else 1), len(cost) - 1])
        menus.append((counts, cost[counts], price[counts]))

    def choose(rate: float) -> list[int]:
        return [int(n[(cost + rate * price).argmin()]) for n, cost, price in menus]

    def total(counts: Sequence[int]) -> float:
        return sum(float(price[n]) for price, n in zip(prices, counts, strict=True))

    low, high = -100.0, 100.0
    for _ in range(48):
        middle = (low + high) / 2
        low, high = (middle, high) if total(choose(math.exp(middle))) > budget else (low, middle)
    return choose(math.exp(high))
