"""A mask as one array of int32, which is how operators and files carry it.

In order: the header; `row_starts`, for each block row of each plane and one more; `block_cols`;
`patterns`; `bits`; and two zeros, so that a kernel may read 64 bits from anywhere in `bits`.
A plane is the mask of one batch item and head. With several arrays, torch.compile would compile
again for each one that changed its size.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockwright.core.arguments import as_int
from blockwright.core.integers import ceil_div
from blockwright.layout.geometry import (
    MAX_BLOCK,
    BlockLike,
    Indices,
    Pair,
    as_block,
    as_indices,
    check_compressed,
    grid_of,
)

Shape = tuple[int, int, int, int]
Bits = NDArray[np.uint32]

FULL = -1
MIN_BLOCK = 16
MAX_LENGTH = 2**24  # positions are exact in fp32
MAX_MASK_BLOCKS = 2**28
_VERSION = 1
_SPARE = 2


class _TableHeader(NamedTuple):
    version: int
    batch: int
    heads: int
    q_len: int
    kv_len: int
    block_queries: int
    block_keys: int
    blocks: int
    patterns: int


class MaskParts(NamedTuple):
    shape: Shape
    block: Pair
    row_starts: Indices
    block_cols: Indices
    patterns: Indices
    """For each block, `FULL`, or which of `bits` it has."""
    bits: Bits
    """[pattern, key, word]: bit i of word w is set if query 32 w + i may see the key."""


def as_mask_block(block: BlockLike) -> Pair:
    sides = (block, block) if isinstance(block, int | np.integer) else block
    if isinstance(sides, Sequence) and any(
        isinstance(side, int | np.integer) and not MIN_BLOCK <= side <= MAX_BLOCK for side in sides
    ):
        raise ValueError(
            f"a mask's block sides must be from {MIN_BLOCK} to {MAX_BLOCK}, got {block}"
        )
    return as_block(block)


def as_length(length: int, name: str = "length") -> int:
    return as_int(length, name, 0, MAX_LENGTH)


def as_mask_shape(shape: Sequence[int], block: Pair) -> Shape:
    batch, heads = as_int(shape[0], "batch", 1), as_int(shape[1], "heads", 1)
    q_len, kv_len = as_length(shape[2], "q_len"), as_length(shape[3], "kv_len")
    check_block_count(batch * heads * max(ceil_div(q_len, block[0]), 1))
    return batch, heads, q_len, kv_len


def check_block_count(count: int) -> None:
    if count > MAX_MASK_BLOCKS:
        raise ValueError(
            f"this mask needs {count:,} blocks or more, and the limit is {MAX_MASK_BLOCKS:,}; "
            "use larger blocks or fewer of them"
        )


def words_in(block: Pair) -> int:
    return ceil_div(block[0], 32)


def join(parts: MaskParts) -> bytes:
    header = _TableHeader(
        _VERSION, *parts.shape, *parts.block, len(parts.patterns), len(parts.bits)
    )
    arrays: list[Any] = [header, *parts[2:5], parts.bits.view(np.int32), [0] * _SPARE]
    return b"".join(np.asarray(array, np.int32).tobytes() for array in arrays)


def split(table: bytes) -> MaskParts:
    """Views of the table's parts, once every index in it has been checked."""
    numbers, start = np.frombuffer(table, np.int32), len(_TableHeader._fields)
    if len(numbers) < start or numbers[0] != _VERSION:
        raise ValueError(f"this is not a mask's table, which begins with its version, {_VERSION}")
    header = _TableHeader(*numbers[:start].tolist())
    block = as_mask_block((header.block_queries, header.block_keys))
    shape = as_mask_shape(header[1:5], block)
    rows, cols = grid_of(shape[2:], block)
    rows *= shape[0] * shape[1]
    bits_shape = header.patterns, block[1], words_in(block)
    sizes = rows + 1, header.blocks, header.blocks, header.patterns * block[1] * words_in(block)
    *edges, end = accumulate(sizes, initial=start)
    if min(sizes) < 0 or len(numbers) != end + _SPARE:
        raise ValueError(
            f"the mask's table has {len(numbers)} entries, but its header needs {end + _SPARE}"
        )
    row_starts, block_cols, patterns, bits = (
        numbers[edge : edge + size] for edge, size in zip(edges, sizes, strict=True)
    )
    as_indices(row_starts, "row_starts", header.blocks + 1)
    check_compressed(row_starts, as_indices(block_cols, "block_cols", cols), (rows, cols))
    if len(patterns) and (patterns.min() < FULL or patterns.max() >= header.patterns):
        raise ValueError(f"the mask's table names a pattern outside its {header.patterns}")
    return MaskParts(
        shape, block, row_starts, block_cols, patterns, bits.view(np.uint32).reshape(bits_shape)
    )
