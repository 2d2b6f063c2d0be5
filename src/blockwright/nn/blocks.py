"""Arithmetic on a layer's values that follows the matrix's rows without building the matrix.

It takes index tensors and not a Layout, so that a traced graph serves any pattern.
"""

import torch
from torch import Tensor

from blockwright.layout.geometry import Pair

_LEAST_SQUARED_NORM = 1e-12


def new_blocks(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Zeros of shape [nnz, rows, cols], with the input-major strides of `Layout.pack`."""
    count, rows, cols = shape
    return like.new_zeros(count, cols, rows).transpose(1, 2)


def block_rows_of(row_starts: Tensor, nnz: int) -> Tensor:
    blocks = torch.arange(nnz, dtype=row_starts.dtype, device=row_starts.device)
    return torch.searchsorted(row_starts, blocks, right=True) - 1


def positions(block_indices: Tensor, side: int) -> Tensor:
    """The matrix rows, or columns, that each block covers: [nnz, side]."""
    return block_indices[:, None].long() * side + torch.arange(side, device=block_indices.device)


def without_padding(values: Tensor, block_rows: Tensor, block_cols: Tensor, shape: Pair) -> Tensor:
    """`values` with zeros past the matrix's edges, whatever was there."""
    _, height, width = values.shape
    if shape[0] % height:
        values = torch.where(positions(block_rows, height)[:, :, None] < shape[0], values, 0)
    if shape[1] % width:
        values = torch.where(positions(block_cols, width)[:, None, :] < shape[1], values, 0)
    return values


def output_norms(values: Tensor, row_starts: Tensor, block_cols: Tensor, shape: Pair) -> Tensor:
    """The length of each output's weights, in fp32 or wider, and never zero: [out]."""
    block_rows = block_rows_of(row_starts, values.shape[0])
    values = without_padding(values, block_rows, block_cols, shape)
    return _row_norms(values, block_rows, row_starts.shape[0] - 1).flatten()[: shape[0]]


def apply_weight_norm(
    values: Tensor, gain: Tensor, row_starts: Tensor, block_cols: Tensor, shape: Pair
) -> Tensor:
    """`values` scaled so that each output's weights have the length `gain` gives them."""
    block_rows = block_rows_of(row_starts, values.shape[0])
    values = without_padding(values, block_rows, block_cols, shape)
    norms = _row_norms(values, block_rows, row_starts.shape[0] - 1)
    gains = torch.nn.functional.pad(gain, (0, norms.numel() - shape[0])).view_as(norms)
    scaled = (values * (gains / norms)[block_rows, :, None]).to(values.dtype)
    return scaled.mT.contiguous().mT  # input-major, as the kernels read it


def _row_norms(values: Tensor, block_rows: Tensor, grid_rows: int) -> Tensor:
    squares = values.to(torch.promote_types(values.dtype, torch.float32)).square().sum(2)
    totals = squares.new_zeros(grid_rows, values.shape[1]).index_add(0, block_rows, squares)
    return totals.clamp_min(_LEAST_SQUARED_NORM).sqrt()
