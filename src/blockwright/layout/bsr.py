"""To and from the BSR matrices of SciPy and torch.

Both need a shape that the block divides. Both can also hold unsorted, repeated or wrong
indices without noticing, so whatever comes in is checked and put in order.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.extras import require
from blockwright.layout.arrays import input_major, is_tensor, ops_for, to_numpy, torch_ops
from blockwright.layout.geometry import (
    Pair,
    as_block,
    as_indices,
    as_shape,
    check_row_starts,
    grid_of,
    row_starts_of,
)


class BsrParts(NamedTuple):
    """A BSR matrix, taken apart."""

    row_starts: Any
    block_cols: Any
    values: Any
    shape: Pair


def to_torch(parts: BsrParts, pad: bool) -> Any:
    require("torch", extra="torch", purpose="Layout.to_torch_bsr")
    return torch_ops().make_bsr(*_copy_as_whole_blocks(parts, pad))


def to_scipy(parts: BsrParts, pad: bool) -> Any:
    sparse = require("scipy.sparse", extra="peers", purpose="Layout.to_scipy_bsr")
    values = to_numpy(parts.values, "values")
    if values.dtype.kind in "fV" and values.dtype.itemsize < 4:
        values = values.astype(np.float32)  # SciPy has no narrower floats
    parts = _copy_as_whole_blocks(parts._replace(values=values), pad)
    return sparse.bsr_array((parts.values, parts.block_cols, parts.row_starts), shape=parts.shape)


def from_torch(tensor: Any, shape: Sequence[int] | None) -> BsrParts:
    if not is_tensor(tensor):
        raise TypeError(f"tensor must be a torch BSR tensor, got {type(tensor).__name__}")
    return _sort_blocks(BsrParts(*torch_ops().split_bsr(tensor)), shape)


def from_scipy(matrix: Any, shape: Sequence[int] | None) -> BsrParts:
    sparse = sys.modules.get("scipy.sparse")
    if sparse is None or not sparse.issparse(matrix):
        raise TypeError(f"matrix must be a SciPy BSR array or matrix, got {type(matrix).__name__}")
    if matrix.format != "bsr":
        raise TypeError(
            f"matrix must be in BSR format, got {matrix.format.upper()}; "
            "convert it with matrix.tobsr(blocksize)"
        )
    used = matrix.indptr[-1]  # SciPy allows unused entries after the last block
    parts = BsrParts(matrix.indptr, matrix.indices[:used], matrix.data[:used], matrix.shape)
    return _sort_blocks(parts, shape)


def _copy_as_whole_blocks(parts: BsrParts, pad: bool) -> BsrParts:
    row_starts, block_cols, values, (rows, cols) = parts
    nnz, height, width = values.shape
    grid = grid_of(parts.shape, (height, width))
    whole = grid[0] * height, grid[1] * width
    if whole != parts.shape and not pad:
        raise ValueError(
            f"BSR needs a shape that the block divides, got {rows}x{cols} in {height}x{width} "
            f"blocks; pass pad=True to extend it with zeros to {whole[0]}x{whole[1]}"
        )
    ops = ops_for(values)
    blocks = ops.zeros((nnz, height, width), values)
    blocks[...] = values
    # A layout ignores whatever lies past its edges, but BSR would count it.
    if rows % height:
        blocks[int(row_starts[-2]) :, rows % height :] = 0
    if cols % width:
        last = np.flatnonzero(block_cols == grid[1] - 1)
        blocks[ops.index(last, blocks), :, cols % width :] = 0
    return BsrParts(row_starts.copy(), block_cols.copy(), blocks, whole)


def _sort_blocks(parts: BsrParts, shape: Sequence[int] | None) -> BsrParts:
    """Check the indices and sort the blocks. Those given twice add up, as they do in BSR."""
    values, stored = parts.values, as_shape(parts.shape)
    block = as_block(tuple(values.shape[1:]))
    grid = grid_of(stored, block)
    shape = stored if shape is None else as_shape(shape)
    if grid_of(shape, block) != grid or shape[0] > stored[0] or shape[1] > stored[1]:
        raise ValueError(
            f"shape is {shape}, but it must be the matrix's {stored} less under one "
            f"{block[0]}x{block[1]} block of padding"
        )
    cols = as_indices(to_numpy(parts.block_cols, "block_cols"), "block_cols", grid[1])
    starts = as_indices(to_numpy(parts.row_starts, "row_starts"), "row_starts", len(cols) + 1)
    check_row_starts(starts, len(cols), grid[0])
    if len(values) != len(cols):
        raise ValueError(f"the matrix has {len(cols)} block indices but {len(values)} blocks")

    rows = np.repeat(np.arange(grid[0]), np.diff(starts))
    _, first, place = np.unique(rows * grid[1] + cols, return_index=True, return_inverse=True)
    ops = ops_for(values)
    merged = values[ops.index(first, values)]
    if len(first) < len(cols):
        others = np.delete(np.arange(len(cols)), first)
        ops.add_at(merged, ops.index(place[others], values), values[ops.index(others, values)])
    return BsrParts(row_starts_of(rows[first], grid[0]), cols[first], input_major(merged), shape)
