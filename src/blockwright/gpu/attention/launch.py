"""Starting the attention kernels. Tensors have contiguous features, and none is empty but keys."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.gpu.attention.backward import key_gradients, query_gradient
from blockwright.gpu.attention.forward import attend
from blockwright.gpu.attention.tiles import attention_tile
from blockwright.gpu.common import launch
from blockwright.gpu.common.tiles import pad_side
from blockwright.gpu.sparse.schedule import get_or_make, on_device
from blockwright.layout import Mask

_DROPOUT_STEPS = 2**31


class GpuAttentionCall(NamedTuple):
    mask: Mask
    key_mask: Tensor | None
    """Contiguous bytes, [batch, keys]."""
    slopes: Tensor | None
    """Contiguous fp32, [batch, heads]."""
    seed: Tensor | None
    scale: float
    softcap: float | None
    dropout_p: float
    q_offset: int
    kv_offset: int


def _tables(mask: Mask, device: torch.device, *, by_keys: bool) -> list[Tensor]:
    """Where each block row's or column's blocks start, their other coordinates, and patterns."""

    def make() -> list[Tensor]:
        _, _, starts, others, patterns, _ = mask._parts
        if by_keys:
            (rows, cols), lines = mask.grid, np.repeat(np.arange(len(starts) - 1), np.diff(starts))
            turned = lines // rows * cols + others
            order, count = np.argsort(turned, kind="stable"), mask.shape[0] * mask.shape[1] * cols
            starts = np.searchsorted(turned[order], np.arange(count + 1)).astype(np.int32)
            others, patterns = (lines % rows).astype(np.int32)[order], patterns[order]
        return [on_device(own, device) for own in (starts, others, patterns)]

    bits = get_or_make(
        mask, ("bits", device), lambda: on_device(mask._parts.bits.view(np.int32), device)
    )
    return [*get_or_make(mask, (_tables, device, by_keys), make), bits]


def _start(kernel: Any, call: GpuAttentionCall, strided: list[Tensor], plain: list[Tensor]) -> None:
    """The kernel takes q, k, v and one more of `strided`, then `plain`, then the rest."""
    (q, k, v), mask, by_keys = strided[:3], call.mask, kernel is key_gradients
    (batch, heads, q_len, size), (key_heads, kv_len) = q.shape, k.shape[1:3]
    head = max(size, v.shape[3])
    tile = attention_tile(
        launch.gpu_of(q), mask.block, q_len, head, q.itemsize, is_backward=kernel is not attend
    )
    offset, length = (call.kv_offset, kv_len) if by_keys else (call.q_offset, q_len)
    side, lines = mask.block[by_keys], mask.grid[by_keys]
    count = ceil_div(offset + length, side) - offset // side if length else 0
    programs = batch * (key_heads if by_keys else heads) * count * ceil_div(side, tile[by_keys])
    dropout = (
        round(call.dropout_p * _DROPOUT_STEPS) - 1,
        1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0.0,
    )
    launch.start(
        kernel,
        programs,
        tile,
        *(*strided[:4], *plain, *strided[4:], *(own.stride()[:3] for own in strided)),
        *_tables(mask, q.device, by_keys=by_keys),
        *(call.key_mask, call.slopes, call.seed, call.scale, call.softcap, dropout),
        (heads, heads // key_heads, q_len, kv_len, call.q_offset, call.kv_offset),
        (mask.shape[1] * lines * (mask.shape[0] > 1), lines * (mask.shape[1] > 1)),
        *(offset // side, count),
        BLOCK_Q=mask.block[0],
        BLOCK_K=mask.block[1],
        QUERIES=tile.rows,
        KEYS=tile.cols,
        HEAD=size,
        PADDED_HEAD=pad_side(size),
        VALUE=v.shape[3],
        PADDED_VALUE=pad_side(v.shape[3]),
        PRECISION=launch.precision(q),
        INDEX=launch.index_type(*strided),
    )


def forward(
    call: GpuAttentionCall, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> None:
    _start(attend, call, [q, k, v, out], [lse])


def backward(
    call: GpuAttentionCall, given: list[Tensor], lse: Tensor, delta: Tensor, grads: list[Tensor]
) -> None:
    """`given` is q, k, v and the output's gradient, and `grads` gets the first three's."""
    _start(query_gradient, call, [*given, grads[0]], [lse, delta])
    _start(key_gradients, call, [*given, *grads[1:]], [lse, delta])
