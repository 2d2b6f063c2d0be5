"""Masks from FlexAttention's functions and block masks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from blockwright.layout.geometry import MAX_BLOCK, BlockLike, grid_of
from blockwright.layout.mask_builder import Bools, MaskBuilder, Predicate
from blockwright.layout.mask_sources import is_among
from blockwright.layout.mask_table import MIN_BLOCK
from blockwright.layout.patterns.nodes import Ints


def _predicate(mask_mod: Callable[..., Any], heads: int, device: Any) -> Predicate:
    """The function sees one index at a time, under vmap, exactly as in FlexAttention."""
    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function of (b, h, q, kv), got {mask_mod!r}")

    def allows(planes: Ints, queries: Ints, keys: Ints) -> Bools:
        items, own_heads, rows, cols = (
            torch.as_tensor(indices, device=device)
            for indices in (*np.divmod(planes, heads), queries, keys)
        )

        def in_block(n: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Tensor:
            allowed = mask_mod(items[n], own_heads[n], rows[n, i], cols[n, j])
            if isinstance(allowed, bool):
                return torch.tensor(allowed, device=device)
            if not isinstance(allowed, Tensor) or allowed.dtype != torch.bool or allowed.dim():
                given = type(allowed).__name__
                if isinstance(allowed, Tensor):
                    given = f"{allowed.dtype} of shape {tuple(allowed.shape)}"
                raise TypeError(f"mask_mod must return one boolean, got {given}")
            return allowed

        blocks = create_mask(in_block, len(planes), 1, queries.shape[1], keys.shape[1], device)
        return blocks[:, 0].numpy(force=True)

    return allows


def add_function(builder: MaskBuilder, mask_mod: Callable[..., Any], device: Any) -> None:
    allows = _predicate(mask_mod, builder.shape[1], device)
    for chunk in builder.chunks(builder.planes * builder.grid[0] * builder.grid[1]):
        builder.add_where(np.arange(chunk.start, chunk.stop), allows)


def _listed(counts: Tensor | None, indices: Tensor | None, leading: Any) -> list[Ints]:
    """The plane, block row and block column of each block in one of a block mask's lists."""
    if counts is None or indices is None:
        return [np.empty(0, np.int64)] * 3
    used = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    used, indices = (t.expand(*leading, *t.shape[-2:]).flatten(0, 1) for t in (used, indices))
    planes, rows, _ = used.nonzero(as_tuple=True)
    return [t.long().numpy(force=True) for t in (planes, rows, indices[used])]


def from_block_mask(source: BlockMask, block: BlockLike | None) -> MaskBuilder:
    if not isinstance(source, BlockMask):
        raise TypeError(
            f"block_mask must be a FlexAttention BlockMask, got {type(source).__name__}"
        )
    leading, sides = (1, 1, *source.kv_num_blocks.shape[:-1])[-2:], source.BLOCK_SIZE
    if block is None:
        block = [side if MIN_BLOCK <= side <= MAX_BLOCK else MAX_BLOCK for side in sides]
    builder = MaskBuilder((*leading, *source.seq_lengths), block)
    lengths = builder.shape[2:]
    grid = grid_of(lengths, sides)

    def numbered(planes: Ints, rows: Ints, cols: Ints) -> Ints:
        return (planes * grid[0] + rows) * grid[1] + cols

    def covered(listed: list[Ints]) -> tuple[Ints, Ints]:
        """Its blocks' own numbers, and the positions of our blocks that they meet."""
        inside = (listed[1] < grid[0]) & (listed[2] >= 0) & (listed[2] < grid[1])
        planes, *places = (indices[inside] for indices in listed)
        spans = (
            (index * side, np.minimum((index + 1) * side, length))
            for index, side, length in zip(places, sides, lengths, strict=True)
        )
        return np.unique(numbered(planes, *places)), builder.covering(planes, *spans)

    full, on_full = covered(_listed(source.full_kv_num_blocks, source.full_kv_indices, leading))
    partial, on_partial = covered(_listed(source.kv_num_blocks, source.kv_indices, leading))
    function = _predicate(source.mask_mod, leading[1], source.kv_indices.device)
    if all(side % own == 0 for side, own in zip(sides, builder.block, strict=True)):
        builder.add_full(on_full)
        builder.add_where(np.setdiff1d(on_partial, on_full), function)
        return builder

    def allows(planes: Ints, queries: Ints, keys: Ints) -> Bools:
        rows, cols = queries[:, :, None] // sides[0], keys[:, None] // sides[1]
        own = numbered(planes[:, None, None], rows, cols)
        return is_among(own, full) | is_among(own, partial) & function(planes, queries, keys)

    builder.add_where(np.union1d(on_full, on_partial), allows)
    return builder
