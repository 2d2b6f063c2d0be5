"""Starting the fused kernels. Tensors have contiguous features, and none is empty but the keys."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention.launch import block_rows_touched
from blockwright.cpu.attention.tiles import largest_trusted_lse
from blockwright.gpu.attention.backward import key_gradients, prepare_statistics, query_gradient
from blockwright.gpu.attention.bias_gradients import bias_gradients
from blockwright.gpu.attention.forward import attend
from blockwright.gpu.attention.masks import copy_mask
from blockwright.gpu.attention.scoring import ScoreOptions
from blockwright.gpu.attention.tiles import FEW_QUERIES, attention_tile, count_key_parts
from blockwright.gpu.attention.tokens import KernelShape, Span, describe_sizes, strided
from blockwright.gpu.common import device
from blockwright.gpu.common.launch import Launcher
from blockwright.gpu.common.specialising import Varying
from blockwright.gpu.common.splitting import PartBuffers
from blockwright.gpu.common.tiles import ALIGNMENT, MIN_SIDE, pad_side
from blockwright.layout import Mask
from blockwright.layout.geometry import MAX_BLOCK, Pair
from blockwright.tuning.choice import RULE, Choice
from blockwright.tuning.gpu_info import GpuInfo

_DROPOUT_STEPS = 2**31
# Outside this range, a number in units of the scale could overflow.
_SCALES_APPLIED_LATE = 1e-10, 1e10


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
    bias: Tensor | None = None
    """fp32 [batch, heads, ...], contiguous for each head: a table by distance, or blocks."""


def _describe_scoring(call: GpuAttentionCall) -> ScoreOptions:
    least, most = _SCALES_APPLIED_LATE
    bias, is_plain = call.bias, call.softcap is None and call.slopes is None and call.bias is None
    is_late, is_table = is_plain and least < call.scale < most, bias is not None and bias.dim() == 3
    return ScoreOptions(
        call.key_mask,
        call.slopes,
        call.seed,
        call.scale,
        unit=call.scale if is_late else 1.0,
        early_scale=None if is_late else call.scale,
        softcap=call.softcap,
        dropout_threshold=Varying(round(call.dropout_p * _DROPOUT_STEPS) - 1),
        dropout_scale=1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0.0,
        distance_bias=bias if is_table else None,
        block_bias=None if is_table else bias,
        bias_batch=Varying(0 if bias is None else bias.stride(0)),
        bias_head=Varying(0 if bias is None else bias.stride(1)),
        bias_reach=Varying(0 if bias is None else bias.shape[2] // 2),
    )


@functools.lru_cache(256)
def _prepare(
    kernel: Any,
    gpu: GpuInfo,
    choice: Choice,
    block: Pair,
    head_dims: Pair,
    itemsize: int,
    precision: str,
    index: Any,
    is_few: bool,
) -> tuple[Launcher, KernelShape]:
    """`block` is (own, others)."""
    is_seldom = kernel in (prepare_statistics, bias_gradients)
    name = "query_gradient" if is_seldom else kernel.__name__
    tile = attention_tile(gpu, name, block, is_few, max(head_dims), itemsize, choice)
    if is_seldom:  # it should take little memory
        tile = tile._replace(stages=1)
    shape = KernelShape(
        *(*block, tile.rows, tile.cols),
        *(head_dims[0], pad_side(head_dims[0]), head_dims[1], pad_side(head_dims[1])),
        *(precision, index),
        has_full_loop=not (is_few or is_seldom or block[1] % tile.cols),
    )
    return Launcher(kernel, tile, SHAPE=shape), shape


def _variant_key(call: GpuAttentionCall, scoring: ScoreOptions, views: Sequence[Any]) -> Hashable:
    """For the usual call, in which everything is aligned. Any other is looked at in full."""
    addresses = strides = 0
    for tensor, *steps in views:
        addresses |= tensor.data_ptr()
        strides |= steps[0] | steps[1] | steps[2]
    if addresses % 16 or strides % ALIGNMENT or strides >= 2**31 or call.bias is not None:
        return None
    q, optional = views[0][0], (call.key_mask, call.slopes, call.seed)
    offsets = [None if tensor is None else tensor.data_ptr() % 16 for tensor in optional]
    return q.dtype, q.device, scoring.early_scale is None, call.softcap is None, *offsets


def _start(
    kernel: Any,
    call: GpuAttentionCall,
    choice: Choice,
    leading: Sequence[Any],
    operands: Sequence[Tensor],
) -> None:
    """`operands` begin with q, k and v. They follow `leading`, whose tensors must be aligned."""
    (q, _, v), mask, by_keys = operands[:3], call.mask, kernel is key_gradients
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = q.shape, v.shape
    gpu, spans = device.gpu_of(q), (Span(call.q_offset, q_len), Span(call.kv_offset, kv_len))
    block = mask.block[::-1] if by_keys else mask.block
    is_few, views = spans[by_keys].length <= FEW_QUERIES, [strided(x) for x in operands]
    # Only offsets within a head need to fit.
    index = device.index_type(max([view[3] for view in views]) * (max(q_len, kv_len) + MAX_BLOCK))
    operand_types = (head_dim, value_dim), q.itemsize, device.precision(q), index
    launcher, shape = _prepare(kernel, gpu, choice, block, *operand_types, is_few)
    sizes = describe_sizes(heads, kv_heads, *spans, shape, by_keys=by_keys)
    programs = batch * (kv_heads if by_keys else heads) * sizes.tile_count
    if not programs:
        return
    if kernel is attend and is_few:
        # One variant serves every length, so even a single part is given a buffer.
        count = count_key_parts(gpu, programs, min(kv_len, mask.blocks_per_head * block[1]))
        slots = programs * count if count > 1 else 1
        buffers = PartBuffers(q, slots, shape.own * (shape.padded_value + 2))()
        leading, programs = (*leading, *buffers, Varying(count)), programs * count
    elif kernel is attend:
        leading = *leading, None, None, 1
    tables, scoring = copy_mask(mask, q.device, by_keys=by_keys), _describe_scoring(call)
    arguments = *leading, *views, tables, scoring, sizes
    key = None if kernel is bias_gradients else _variant_key(call, scoring, views)
    launcher.start(programs, arguments, key)


def forward(
    call: GpuAttentionCall, choice: Choice, operands: Sequence[Tensor], lse: Tensor
) -> None:
    """`operands` are q, k, v and the output."""
    _start(attend, call, choice, [lse], operands)


def find_statistics(
    call: GpuAttentionCall, operands: Sequence[Tensor], lse: Tensor, d_lse: Tensor
) -> tuple[Tensor, ...]:
    """What the gradients' kernels need of each query. `operands` are q, k, v, d_out and out."""
    statistics = tuple(lse.new_empty(lse.shape) for _ in range(3))
    limit = float(largest_trusted_lse(operands[0].itemsize))
    # A caller's tensor may start anywhere.
    lse, d_lse = (
        x
        if x.is_contiguous() and not x.data_ptr() % 16
        else x.clone(memory_format=torch.contiguous_format)
        for x in (lse, d_lse)
    )
    _start(prepare_statistics, call, RULE, [lse, d_lse, statistics, limit], operands)
    return statistics


def differentiate(
    call: GpuAttentionCall,
    choice: Choice,
    statistics: tuple[Tensor, ...],
    operands: Sequence[Tensor],
    *grads: Tensor,
) -> None:
    """`operands` are q, k, v and d_out. `grads` are to hold that of q, or those of k and v."""
    kernel = query_gradient if len(grads) == 1 else key_gradients
    _start(kernel, call, choice, [statistics], [*operands, *grads])


def differentiate_biases(
    call: GpuAttentionCall,
    statistics: tuple[Tensor, ...],
    operands: Sequence[Tensor],
    wants_slopes: bool,
    wants_bias: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the slopes, for each [batch, head], and of the bias, for each head."""
    like, bias, d_bias = statistics[0], call.bias, None
    d_slopes = torch.zeros_like(like) if wants_slopes else None
    if wants_bias and bias is not None:
        # Enough for the smallest tiles, with blocks that the queries meet only in part.
        rows = len(block_rows_touched(call.mask, call.q_offset, like.shape[2]))
        tiles = [rows * ceil_div(call.mask.block[0], MIN_SIDE)] * (bias.dim() == 3)
        d_bias = like.new_zeros(*like.shape[:2], *tiles, *bias.shape[2:])
    if wants_slopes or wants_bias:
        head_size = Varying(0 if d_bias is None else d_bias[0, 0].numel())
        _start(bias_gradients, call, RULE, [statistics, d_slopes, d_bias, head_size], operands)
    if d_bias is not None and d_bias.dim() == 4:
        d_bias = d_bias.sum((0, 2))
    return None if d_slopes is None else d_slopes.sum(2), d_bias
