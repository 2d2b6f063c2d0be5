"""Initialisers for a sparse layer. Each works in place, block by block, and returns the layer."""

from collections import defaultdict
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockwright.layout import Layout
from blockwright.nn import blocks, fan_in
from blockwright.nn.layer import SparseLayer
from blockwright.nn.linear import Linear

Layer = TypeVar("Layer", bound=SparseLayer)

__all__ = ["fan_in_", "identity_", "orthogonal_"]


@torch.no_grad()
def fan_in_(layer: Layer, gain: float = 1.0, *, generator: torch.Generator | None = None) -> Layer:
    """Draw uniform weights of variance `gain**2 / n`, where `n` inputs feed the output.

    Like the other initialisers, it overwrites `layer.values`, leaves the bias alone and never
    builds the dense matrix. For a convolution, `n` counts every tap of every input channel.

    Args:
        layer: A `bw.nn.Linear` or a sparse convolution.
        gain: The factor on the weights' standard deviation.
        generator: The source of random numbers. The default is PyTorch's global one.

    Returns:
        `layer`.

    Raises:
        TypeError: `layer` is not a sparse layer.
    """
    _check_layer(layer, takes_convolutions=True)
    fan_in.draw_values_(layer.values, layer.layout, layer._taps, gain, generator)
    return layer


@torch.no_grad()
def identity_(layer: Linear, gain: float = 1.0) -> Linear:
    """Put `gain` on the diagonal, where its blocks are present, and zeros elsewhere.

    In a matrix that is not square, the diagonal repeats along the longer side.

    Args:
        layer: A `bw.nn.Linear`.
        gain: The value on the diagonal.

    Returns:
        `layer`.

    Raises:
        TypeError: `layer` is not a sparse layer, or is a convolution with more than one tap.
    """
    _check_layer(layer)
    layout, values = layer.layout, layer.values
    period = max(min(layout.shape), 1)
    rows = blocks.positions(_index_tensor(layout.block_rows, values), layout.block[0]) % period
    cols = blocks.positions(_index_tensor(layout.block_cols, values), layout.block[1]) % period
    values.zero_().masked_fill_(rows[:, :, None] == cols[:, None, :], gain)
    fan_in.zero_padding_(values, layout)
    return layer


@torch.no_grad()
def orthogonal_(
    layer: Linear, gain: float = 1.0, *, generator: torch.Generator | None = None
) -> Linear:
    """Give each set of outputs that read the same inputs one random orthogonal matrix.

    A full or block-diagonal layout thus becomes orthogonal as a whole.

    Args:
        layer: A `bw.nn.Linear`.
        gain: The factor on each matrix.
        generator: The source of random numbers. The default is PyTorch's global one.

    Returns:
        `layer`.

    Raises:
        TypeError: `layer` is not a sparse layer, or is a convolution with more than one tap.
    """
    _check_layer(layer)
    layout, values = layer.layout, layer.values
    (height, width), starts = layout.block, layout.row_starts
    inputs = fan_in.inputs_per_block_row(layout)
    for rows in _rows_with_equal_columns(layout):
        count = int(starts[rows[0] + 1] - starts[rows[0]])
        outputs = len(rows) * height - max((rows[-1] + 1) * height - layout.shape[0], 0)
        # QR has no 16-bit form.
        dtype = torch.promote_types(values.dtype, torch.float32)
        padded = values.new_zeros(len(rows) * height, count * width, dtype=dtype)
        matrix = padded.new_empty(outputs, int(inputs[rows[0]]))
        torch.nn.init.orthogonal_(matrix, gain, generator)
        padded[: matrix.shape[0], : matrix.shape[1]] = matrix
        block_numbers = _index_tensor(starts[rows][:, None] + np.arange(count), values)
        values[block_numbers] = (
            padded.view(len(rows), height, count, width).transpose(1, 2).to(values)
        )
    return layer


def _check_layer(layer: SparseLayer, *, takes_convolutions: bool = False) -> None:
    # Not by its class, since a compiled layer forwards its attributes.
    is_sparse = isinstance(getattr(layer, "layout", None), Layout)
    is_one_matrix = is_sparse and layer._taps == 1 and not hasattr(layer, "experts")
    if not (is_one_matrix or (is_sparse and takes_convolutions)):
        raise TypeError(f"layer must be a blockwright.nn.Linear, got {type(layer).__name__}")


def _index_tensor(indices: NDArray[np.integer], like: Tensor) -> Tensor:
    return torch.tensor(indices, dtype=torch.int64, device=like.device)


def _rows_with_equal_columns(layout: Layout) -> list[list[int]]:
    groups = defaultdict(list)
    for row, cols in enumerate(np.split(layout.block_cols, layout.row_starts[1:-1])):
        if len(cols):
            groups[cols.tobytes()].append(row)
    return list(groups.values())
