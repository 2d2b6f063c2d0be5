"""FlexAttention's functions and block masks, in terms of NumPy arrays.

FlexAttention is imported on first use, because it imports the compiler.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class BlockMaskParts(NamedTuple):
    shape: tuple[int, ...]
    block: tuple[int, int]
    full: list[NDArray[np.int64]]
    """The plane, block row and block column of each full block."""
    partial: list[NDArray[np.int64]]
    allows: Callable[..., NDArray[np.bool_]]


def wrap_mask_mod(
    mask_mod: Callable[..., Any], heads: int, device: Any
) -> Callable[..., NDArray[np.bool_]]:
    """A `MaskBuilder`'s predicate. `mask_mod` sees one index at a time, as in FlexAttention."""
    from torch.nn.attention.flex_attention import create_mask

    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function of (b, h, q, kv), got {mask_mod!r}")

    def allows(planes: Any, queries: Any, keys: Any) -> NDArray[np.bool_]:
        batch, head, rows, cols = (
            torch.as_tensor(indices, device=device)
            for indices in (*np.divmod(planes, heads), queries, keys)
        )

        def in_block(n: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Tensor:
            allowed = mask_mod(batch[n], head[n], rows[n, i], cols[n, j])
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


def _list_blocks(counts: Tensor | None, indices: Tensor | None, leading: Any) -> list[Any]:
    if counts is None or indices is None:
        return [np.empty(0, np.int64)] * 3
    used = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    used, indices = (t.expand(*leading, *t.shape[-2:]).flatten(0, 1) for t in (used, indices))
    planes, rows, _ = used.nonzero(as_tuple=True)
    return [t.long().numpy(force=True) for t in (planes, rows, indices[used])]


def read_block_mask(source: Any) -> BlockMaskParts:
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(source, BlockMask):
        raise TypeError(
            f"block_mask must be a FlexAttention BlockMask, got {type(source).__name__}"
        )
    leading = (1, 1, *source.kv_num_blocks.shape[:-1])[-2:]
    full = _list_blocks(source.full_kv_num_blocks, source.full_kv_indices, leading)
    partial = _list_blocks(source.kv_num_blocks, source.kv_indices, leading)
    allows = wrap_mask_mod(source.mask_mod, leading[1], source.kv_indices.device)
    return BlockMaskParts((*leading, *source.seq_lengths), source.BLOCK_SIZE, full, partial, allows)
