"""Random weights, scaled by each output's fan-in: the inputs that its layout really gives it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockwright.layout import Layout


def inputs_per_block_row(layout: Layout) -> NDArray[np.float64]:
    width = layout.block[1]
    inputs = np.minimum(width, layout.shape[1] - layout.block_cols * width)
    return np.bincount(layout.block_rows, inputs, minlength=layout.grid[0]).astype(np.float64)


def draw_values_(
    values: Tensor, layout: Layout, taps: int, gain: float, generator: torch.Generator | None = None
) -> None:
    bounds = gain * np.sqrt(3 / np.maximum(inputs_per_block_row(layout) * taps, 1))
    values.uniform_(-1, 1, generator=generator)
    values.mul_(values.new_tensor(bounds[layout.block_rows])[:, None, None])
    zero_padding_(values, layout)


def draw_bias_(bias: Tensor, layout: Layout, taps: int) -> None:
    inputs = inputs_per_block_row(layout) * taps
    bounds = np.repeat((inputs > 0) / np.sqrt(np.maximum(inputs, 1)), layout.block[0])
    bias.uniform_(-1, 1).mul_(bias.new_tensor(bounds[: layout.shape[0]]))


def zero_padding_(values: Tensor, layout: Layout) -> None:
    """Clear the parts of blocks that lie past the matrix's edges."""
    if rows := layout.shape[0] % layout.block[0]:
        values[int(layout.row_starts[-2]) :, rows:] = 0
    if cols := layout.shape[1] % layout.block[1]:
        is_last = layout.block_cols == layout.grid[1] - 1
        at_edge = torch.tensor(np.flatnonzero(is_last), device=values.device)
        values[at_edge, :, cols * values.shape[2] // layout.block[1] :] = 0
