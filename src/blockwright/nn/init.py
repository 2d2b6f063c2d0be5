"""Initialisers for a sparse layer. Each works in place, block by block, and returns the layer."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockwright.layout import Layout
from blockwright.nn import blocks

if TYPE_CHECKING:
    from blockwright.nn.layer import SparseLayer
    from blockwright.nn.linear import Linear

Layer = TypeVar("Layer", bound="SparseLayer")

__all__ = ["fan_in_", "identity_", "orthogonal_"]


@torch.no_grad()
def fan_in_(layer: Layer, gain: float = 1.0, *, generator: torch.Generator | None = None) -> Layer:
    """Draw uniform weights of variance `gain**2 / n`, where `n` inputs feed the output."""
    layout, values = _parts(layer, takes_convolutions=True)
    bounds = gain * np.sqrt(3 / np.maximum(_inputs_per_block_row(layout) * layer._taps, 1))
    values.uniform_(-1, 1, generator=generator)
    values.mul_(values.new_tensor(bounds[layout.block_rows])[:, None, None])
    _zero_padding(values, layout)
    return layer


@torch.no_grad()
def identity_(layer: Linear, gain: float = 1.0) -> Linear:
    """Put `gain` on the diagonal, where its blocks are present, and zeros elsewhere.

    In a matrix that is not square, the diagonal repeats along the longer side.
    """
    layout, values = _parts(layer)
    period = max(min(layout.shape), 1)
    rows = blocks.positions(_index(layout.block_rows, values), layout.block[0]) % period
    cols = blocks.positions(_index(layout.block_cols, values), layout.block[1]) % period
    values.zero_().masked_fill_(rows[:, :, None] == cols[:, None, :], gain)
    _zero_padding(values, layout)
    return layer


@torch.no_grad()
def orthogonal_(
    layer: Linear, gain: float = 1.0, *, generator: torch.Generator | None = None
) -> Linear:
    """Give each set of outputs that read the same inputs one orthogonal matrix, times `gain`.

    A full or block-diagonal layout thus becomes orthogonal as a whole.
    """
    layout, values = _parts(layer)
    (height, width), starts = layout.block, layout.row_starts
    inputs = _inputs_per_block_row(layout)
    for rows in _rows_with_equal_columns(layout):
        count = int(starts[rows[0] + 1] - starts[rows[0]])
        outputs = len(rows) * height - max((rows[-1] + 1) * height - layout.shape[0], 0)
        # QR has no 16-bit form.
        dtype = torch.promote_types(values.dtype, torch.float32)
        padded = values.new_zeros(len(rows) * height, count * width, dtype=dtype)
        matrix = padded.new_empty(outputs, int(inputs[rows[0]]))
        torch.nn.init.orthogonal_(matrix, gain, generator)
        padded[: matrix.shape[0], : matrix.shape[1]] = matrix
        places = _index(starts[rows][:, None] + np.arange(count), values)
        values[places] = padded.view(len(rows), height, count, width).transpose(1, 2).to(values)
    return layer


@torch.no_grad()
def reset(layer: SparseLayer) -> None:
    """Draw weights and bias as `torch.nn.Linear` does, counting only the inputs present."""
    fan_in_(layer, gain=3**-0.5)
    if layer.bias is not None:
        inputs = _inputs_per_block_row(layer.layout) * layer._taps
        bounds = np.repeat((inputs > 0) / np.sqrt(np.maximum(inputs, 1)), layer.layout.block[0])
        layer.bias.uniform_(-1, 1).mul_(layer.bias.new_tensor(bounds[: layer._shape[0]]))


def _parts(layer: SparseLayer, *, takes_convolutions: bool = False) -> tuple[Layout, Tensor]:
    is_sparse = isinstance(getattr(layer, "layout", None), Layout)
    if not is_sparse or (layer._taps > 1 and not takes_convolutions):
        raise TypeError(f"layer must be a blockwright.nn.Linear, got {type(layer).__name__}")
    return layer.layout, layer.values


def _index(indices: NDArray[np.integer], like: Tensor) -> Tensor:
    return torch.tensor(indices, dtype=torch.int64, device=like.device)


def _inputs_per_block_row(layout: Layout) -> NDArray[np.float64]:
    width = layout.block[1]
    inputs = np.minimum(width, layout.shape[1] - layout.block_cols * width)
    return np.bincount(layout.block_rows, inputs, minlength=layout.grid[0]).astype(np.float64)


def _rows_with_equal_columns(layout: Layout) -> list[list[int]]:
    groups = defaultdict(list)
    for row, cols in enumerate(np.split(layout.block_cols, layout.row_starts[1:-1])):
        if len(cols):
            groups[cols.tobytes()].append(row)
    return list(groups.values())


def _zero_padding(values: Tensor, layout: Layout) -> None:
    if rows := layout.shape[0] % layout.block[0]:
        values[int(layout.row_starts[-2]) :, rows:] = 0
    if cols := layout.shape[1] % layout.block[1]:
        at_edge = np.flatnonzero(layout.block_cols == layout.grid[1] - 1)
        values[_index(at_edge, values), :, cols * values.shape[2] // layout.block[1] :] = 0
