"""Starting the attention kernels. Tensors have contiguous features, and none is empty but keys."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention.tiles import largest_trusted_lse
from blockwright.gpu.attention.backward import key_gradients, prepare_statistics, query_gradient
from blockwright.gpu.attention.forward import attend
from blockwright.gpu.attention.shared import DeviceMask, LaunchSizes, ScoreOptions
from blockwright.gpu.attention.tiles import attention_tile
from blockwright.gpu.common import launch
from blockwright.gpu.common.tables import copy_to_device, get_or_make
from blockwright.gpu.common.tiles import pad_side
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


def _copy_mask(mask: Mask, device: torch.device, *, by_keys: bool) -> DeviceMask:
    def make() -> DeviceMask:
        _, _, starts, others, patterns, bits = mask._parts
        (batch, heads), (rows, cols) = mask.shape[:2], mask.grid
        if by_keys:
            block_rows = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
            block_cols = block_rows // rows * cols + others
            order = np.argsort(block_cols, kind="stable")
            edges = np.arange(batch * heads * cols + 1)
            starts = np.searchsorted(block_cols[order], edges).astype(np.int32)
            others, patterns = (block_rows % rows).astype(np.int32)[order], patterns[order]
        lines = mask.grid[by_keys]
        return DeviceMask(
            copy_to_device(starts, device),
            copy_to_device(others, device),
            copy_to_device(patterns, device),
            get_or_make(
                mask, ("bits", device), lambda: copy_to_device(bits.view(np.int32), device)
            ),
            batch_stride=heads * lines * (batch > 1),
            head_stride=lines * (heads > 1),
        )

    return get_or_make(mask, (DeviceMask, device, by_keys), make)


def _start(
    kernel: Any,
    call: GpuAttentionCall,
    statistics: list[Tensor],
    operands: list[Tensor],
    **constants: float,
) -> None:
    """`statistics` have one number for each query. `operands` begin with q, k and v."""
    (q, k, v), mask, by_keys = operands[:3], call.mask, kernel is key_gradients
    (batch, heads, q_len, head_dim), (kv_heads, kv_len) = q.shape, k.shape[1:3]
    widest = max(head_dim, v.shape[3])
    tile = attention_tile(
        launch.gpu_of(q), mask.block, q_len, widest, q.itemsize, is_backward=kernel is not attend
    )
    offset, length = (call.kv_offset, kv_len) if by_keys else (call.q_offset, q_len)
    side, offsets = mask.block[by_keys], (call.q_offset, call.kv_offset)
    blocks = ceil_div(offset + length, side) - offset // side if length else 0
    dropout = (
        round(call.dropout_p * _DROPOUT_STEPS) - 1,
        1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0.0,
    )
    launch.start(
        kernel,
        batch * (kv_heads if by_keys else heads) * blocks * ceil_div(side, tile[by_keys]),
        tile,
        *statistics,
        *[(operand, *operand.stride()[:3]) for operand in operands],
        _copy_mask(mask, q.device, by_keys=by_keys),
        ScoreOptions(call.key_mask, call.slopes, call.seed, call.scale, call.softcap, *dropout),
        LaunchSizes(heads, heads // kv_heads, q_len, kv_len, *offsets, offset // side, blocks),
        BLOCK_Q=mask.block[0],
        BLOCK_K=mask.block[1],
        QUERIES=tile.rows,
        KEYS=tile.cols,
        HEAD=head_dim,
        PADDED_HEAD=pad_side(head_dim),
        VALUE=v.shape[3],
        PADDED_VALUE=pad_side(v.shape[3]),
        PRECISION=launch.precision(q),
        INDEX=launch.index_type(*operands),
        **constants,
    )


def forward(
    call: GpuAttentionCall, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> None:
    _start(attend, call, [lse], [q, k, v, out])


def backward(
    call: GpuAttentionCall, operands: list[Tensor], lse: Tensor, d_lse: Tensor, grads: list[Tensor]
) -> None:
    """`operands` are q, k, v, d_out and the output. The gradients of q, k and v go to `grads`."""
    inputs, statistics = operands[:4], [torch.empty_like(lse) for _ in range(3)]
    limit = largest_trusted_lse(inputs[0].itemsize)
    _start(prepare_statistics, call, [lse, d_lse, *statistics], operands, TRUSTED_LSE=limit)
    _start(query_gradient, call, statistics, [*inputs, grads[0]])
    _start(key_gradients, call, statistics, [*inputs, *grads[1:]])
