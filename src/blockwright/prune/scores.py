"""Choosing which blocks of a weight matrix to keep."""

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.layout import Layout
from blockwright.layout.geometry import Pair, grid_of


def safe_scale(weight: Tensor) -> Tensor:
    """What to divide by, so that the squares of very large or very small weights stay in range."""
    return weight.abs().max().clamp_min(torch.finfo(weight.dtype).tiny)


def block_energies(weight: Tensor, block: Pair) -> Tensor:
    """Each block's sum of squares, up to a common factor, as [block rows, block columns]."""
    rows, cols = weight.shape
    grid = grid_of((rows, cols), block)
    scaled = weight / safe_scale(weight)
    squares = F.pad(scaled.square_(), (0, -cols % block[1], 0, -rows % block[0]))
    return squares.reshape(grid[0], block[0], grid[1], block[1]).sum(dim=(1, 3))


def strongest_blocks(weight: Tensor, block: Pair, sparsity: float, *, balanced: bool) -> Layout:
    """The layout without the weakest share `sparsity` of the blocks. At least one block stays.

    If `balanced`, blocks compete within their block row, and rows keep equally many, within one.
    """
    energies = block_energies(weight, block)
    order = energies.flatten().argsort(descending=True, stable=True)
    if balanced:
        ranks_in_row = energies.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        order = order[ranks_in_row.flatten()[order].argsort(stable=True)]
    kept = order[: max(1, round((1 - sparsity) * len(order)))]
    width = energies.shape[1]
    return Layout.from_indices(kept // width, kept % width, weight.shape, block)
