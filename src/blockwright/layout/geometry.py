"""Matrix shapes, block shapes and block indices, and the checks on them."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockwright.core.integers import ceil_div

Pair = tuple[int, int]
BlockLike = int | Sequence[int]
Indices = NDArray[np.int32]
Ints = NDArray[np.int64]

MAX_BLOCK = 128
MAX_SIDE = 2**28  # keeps one index per block row within 1 GiB
MAX_BLOCKS = 2**31 - 1  # indices are 32-bit


def _as_pair(value: Any, name: str, expected: str) -> Pair:
    try:
        first, second = value
        if isinstance(first, bool) or isinstance(second, bool):
            raise TypeError
        return operator.index(first), operator.index(second)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be {expected}, got {value!r}") from None


def as_block(block: BlockLike) -> Pair:
    """Normalise an int or a pair to (rows, cols)."""
    pair = (block, block) if isinstance(block, int | np.integer) else block
    rows, cols = _as_pair(pair, "block", "an int or a pair of ints (rows, cols)")
    if not (1 <= rows <= MAX_BLOCK and 1 <= cols <= MAX_BLOCK):
        raise ValueError(f"block sides must be from 1 to {MAX_BLOCK}, got {rows}x{cols}")
    return rows, cols


def as_shape(shape: Sequence[int]) -> Pair:
    """Normalise a matrix shape to (out, in)."""
    rows, cols = _as_pair(shape, "shape", "a pair of ints (out, in)")
    if not (0 <= rows <= MAX_SIDE and 0 <= cols <= MAX_SIDE):
        raise ValueError(f"shape sides must be from 0 to {MAX_SIDE}, got {(rows, cols)}")
    return rows, cols


def grid_of(shape: Pair, block: Pair) -> Pair:
    """The number of block rows and block columns that cover `shape`."""
    return ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])


def offsets(lengths: Ints) -> Ints:
    """Where each of these lengths starts when they are laid end to end, and then their sum."""
    return np.concatenate([[0], np.cumsum(lengths)])


def row_starts_of(block_rows: NDArray[Any], rows: int) -> Ints:
    """BSR's row starts, from the block row of each block."""
    return offsets(np.bincount(block_rows, minlength=rows))


def as_indices(array: NDArray[Any], name: str, limit: int) -> Indices:
    """Check that `array` is a list of integers below `limit`, and return it as int32."""
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got shape {array.shape}")
    if array.size > MAX_BLOCKS:
        raise ValueError(f"{name} has {array.size} entries; the limit is {MAX_BLOCKS}")
    if array.size:
        if array.dtype.kind not in "iu":
            raise TypeError(f"{name} must hold integers, got {array.dtype}")
        if array.min() < 0 or array.max() >= limit:
            at = int(np.argmax((array < 0) | (array >= limit)))
            raise ValueError(f"{name}[{at}] is {array[at]}, outside the range [0, {limit})")
    return array.astype(np.int32, copy=False)


def check_row_starts(row_starts: Indices, blocks: int, rows: int) -> None:
    """Check that `row_starts` shares out `blocks` blocks among `rows` block rows."""
    if len(row_starts) != rows + 1:
        raise ValueError(
            f"row_starts has {len(row_starts)} entries; {rows} block rows need {rows + 1}"
        )
    if row_starts[0] != 0 or row_starts[-1] != blocks or (np.diff(row_starts) < 0).any():
        raise ValueError(
            f"row_starts must rise from 0 to the number of blocks, {blocks}, and never fall"
        )


def check_compressed(row_starts: Indices, block_cols: Indices, grid: Pair) -> None:
    """Check the structure of BSR indices whose entries are already in range."""
    check_row_starts(row_starts, len(block_cols), grid[0])
    in_order = np.ones(len(block_cols) + 1, dtype=bool)
    in_order[1:-1] = block_cols[1:] > block_cols[:-1]
    in_order[row_starts] = True
    if not in_order.all():
        at = int(np.argmin(in_order))
        raise ValueError(
            f"block_cols must rise within each block row, but block_cols[{at}] is "
            f"{block_cols[at]} after {block_cols[at - 1]}"
        )
