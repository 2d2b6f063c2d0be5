"""Finding and loading a program's tokens. A tile of them lies within one block of the mask.

A program has its *own* tokens, and steps through the *others*: the keys, if it owns queries, or the
queries, if it owns keys. A tensor of [batch, head, token, feature] is passed as `strided` gives it.
`flat_head` is batch * heads + head.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.gpu.common.specialising import Varying


@dataclass(frozen=True)
class KernelShape:
    """What an attention kernel is compiled for."""

    own_block: int
    other_block: int
    own: int
    step: int
    """These four are the tokens in a block of the mask, and in a tile."""
    head_dim: int
    padded_head: int
    value_dim: int
    padded_value: int
    precision: str
    index: Any
    has_full_loop: bool = False
    """Whether full blocks have a loop of their own, which tests nothing but a key mask."""


class Span(NamedTuple):
    """The queries or the keys of a call, as rows or columns of the mask."""

    offset: int
    length: int


class LaunchSizes(NamedTuple):
    heads: int
    heads_per_kv_head: int
    queries: Span
    keys: Span
    first_tile: int
    tile_count: int
    """These two give the tiles of own tokens that the grid covers."""


def describe_sizes(
    heads: int, kv_heads: int, queries: Span, keys: Span, shape: KernelShape, *, by_keys: bool
) -> LaunchSizes:
    def tile_of(token: int) -> int:
        block, within = divmod(token, shape.own_block)
        return block * ceil_div(shape.own_block, shape.own) + within // shape.own

    offset, length = keys if by_keys else queries
    first = tile_of(offset)
    count = tile_of(offset + length - 1) + 1 - first if length else 0
    return LaunchSizes(
        Varying(heads),
        Varying(heads // kv_heads),
        Span(Varying(queries.offset), Varying(queries.length)),
        Span(Varying(keys.offset), Varying(keys.length)),
        Varying(first),
        Varying(count),
    )


def strided(tensor: Tensor) -> tuple[Any, ...]:
    """With its strides but the last. One that is never used is zero, and picks no variant."""
    sizes, steps = tensor.shape, tensor.stride()
    return tensor, steps[0] * (sizes[0] > 1), steps[1] * (sizes[1] > 1), steps[2] * (sizes[2] > 1)


class TokenTile(NamedTuple):
    """Consecutive queries or keys, from place `start` of the block row or column `block`."""

    block: Any
    start: Any
    in_block: Any
    in_mask: Any
    in_tensor: Any
    """These three are each token's index there."""
    exists: Any
    first_in_tensor: Any


# Triton 3.6 cannot put a field of `KernelShape` in a tuple until it has been an argument.
@triton.jit
def fill_vector(SIZE: tl.constexpr, number, DTYPE: tl.constexpr):
    return tl.full((SIZE,), number, DTYPE)


@triton.jit
def zero_matrix(ROWS: tl.constexpr, COLS: tl.constexpr, DTYPE: tl.constexpr):
    return tl.zeros((ROWS, COLS), DTYPE)


@triton.jit
def locate_tokens(
    block,
    start,
    span,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    ALL_EXIST: tl.constexpr = False,
):
    in_block = start + tl.arange(0, TILE)
    in_mask = block * BLOCK + in_block
    index = in_mask - span.offset
    if ALL_EXIST:  # a constant, so that the compiler drops every test of it
        exists = tl.full((TILE,), 1, tl.int1)
    else:
        exists = (in_block < BLOCK) & (index >= 0) & (index < span.length)
    first = (block * BLOCK + start - span.offset).to(INDEX)
    return TokenTile(block, start, in_block, in_mask, index.to(INDEX), exists, first)


@triton.jit
def locate_own(program, sizes, span, SHAPE: tl.constexpr):
    """This program's tokens, and its flat head."""
    PARTS: tl.constexpr = (SHAPE.own_block + SHAPE.own - 1) // SHAPE.own
    # The last rows are often the longest, so they start first.
    tile = sizes.first_tile + sizes.tile_count - 1 - program % sizes.tile_count
    start = tile % PARTS * SHAPE.own
    tokens = locate_tokens(tile // PARTS, start, span, SHAPE.own_block, SHAPE.own, SHAPE.index)
    return tokens, program // sizes.tile_count


@triton.jit
def select_head(tensor, batch, head):
    """One head's matrix, as (pointer, row stride)."""
    pointer, batch_stride, head_stride, row_stride = tensor
    return pointer + batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride, row_stride


@triton.jit
def load_rows(matrix, tokens, is_wanted, SIZE: tl.constexpr, PADDED: tl.constexpr):
    features = tl.arange(0, PADDED)[None, :]
    # The offsets from the first row are the same in every step, and so are worked out only once.
    rows = tl.arange(0, is_wanted.shape[0]).to(tokens.in_tensor.dtype)[:, None]
    pointers = matrix[0] + tokens.first_in_tensor * matrix[1] + (rows * matrix[1] + features)
    return tl.load(pointers, is_wanted[:, None] & (features < SIZE), 0.0)


@triton.jit
def store_rows(matrix, tokens, rows, SIZE: tl.constexpr):
    features = tl.arange(0, rows.shape[1])[None, :]
    is_inside = tokens.exists[:, None] & (features < SIZE)
    pointers = matrix[0] + tokens.in_tensor[:, None] * matrix[1] + features
    tl.store(pointers, rows.to(matrix[0].dtype.element_ty), is_inside)


@triton.jit
def locate_statistics(queries, flat_head, sizes):
    """The offsets of these queries in a contiguous [batch, head, query]."""
    return flat_head.to(tl.int64) * sizes.queries.length + queries.in_tensor
