"""Fused attention on GPU tensors, without gradients. It is called as `on_cpu` is."""

from collections.abc import Callable

import torch
from torch import Tensor

from blockwright.gpu.attention import launch
from blockwright.layout import Mask
from blockwright.ops.attention.on_cpu import AttentionOptions, check_call, check_results, check_seed
from blockwright.ops.attention.tensors import empty_like_queries
from blockwright.ops.on_cpu import detach_checked


def _as_rows(tensor: Tensor) -> Tensor:
    return detach_checked(tensor) if tensor.stride(-1) == 1 else detach_checked(tensor).contiguous()


def _describe_call(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: AttentionOptions
) -> launch.GpuAttentionCall:
    check_call(q, k, v, mask, options)
    check_seed(options)
    if q.dtype is torch.float64:
        raise TypeError("q has dtype float64, but attention on a GPU takes float32 or 16 bits")
    key_mask, slopes, seed, scale, softcap, dropout_p, q_offset, kv_offset = options
    if key_mask is not None:
        key_mask = detach_checked(key_mask).bool().expand(len(q), -1).contiguous().view(torch.uint8)
    if slopes is not None:
        slopes = detach_checked(slopes).float().expand(len(q), -1).contiguous()
    return launch.GpuAttentionCall(
        mask,
        key_mask,
        slopes,
        detach_checked(seed).to(q.device) if seed is not None and dropout_p else None,
        float(q.shape[3] ** -0.5 if scale is None else scale),
        None if softcap is None else float(softcap),
        dropout_p,
        q_offset or 0,
        kv_offset or 0,
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: AttentionOptions
) -> tuple[Tensor, Callable[[], Tensor]]:
    call = _describe_call(q, k, v, mask, options)
    out, lse = empty_like_queries(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)
    if q.numel():
        launch.forward(call, _as_rows(q), _as_rows(k), _as_rows(v), out, lse)
    return out, lambda: lse


def backward(
    results: tuple[Tensor, Tensor, Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: AttentionOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    call = _describe_call(q, k, v, mask, options)
    check_results(results, q, v)
    out, lse, d_out, d_lse = map(detach_checked, results)
    dq, dk, dv = empty_like_queries(q, q.shape[3]), k.new_empty(k.shape), v.new_empty(v.shape)
    if not q.numel():
        return dq, dk.zero_(), dv.zero_()
    operands = [*map(_as_rows, (q, k, v, d_out, out))]
    launch.backward(call, operands, lse.contiguous(), d_lse.contiguous(), [dq, dk, dv])
    return dq, dk, dv
