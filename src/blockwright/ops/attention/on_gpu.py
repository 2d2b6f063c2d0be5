"""Fused attention on GPU tensors, without gradients. It is called as `on_cpu` is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from blockwright.gpu import tuned
from blockwright.gpu.attention import launch
from blockwright.gpu.attention.tiles import FEW_QUERIES
from blockwright.layout import Mask
from blockwright.ops.attention.on_cpu import (
    NO_BIAS_GRADIENTS,
    AttentionOptions,
    BiasGradients,
    check_call,
    check_results,
    check_seed,
    find_or_prepare,
)
from blockwright.ops.attention.tensors import empty_like_queries
from blockwright.ops.on_cpu import address, detach_checked, storage_span
from blockwright.tuning.choice import RULE, Choice


def as_rows(tensor: Tensor) -> Tensor:
    """Check that its storage holds it, and return it with its features contiguous."""
    if tensor.is_meta or tensor.is_neg() or tensor.stride()[-1] != 1:
        return detach_checked(tensor).contiguous()
    address(tensor, storage_span(tensor))
    return tensor


def _describe_call(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: AttentionOptions
) -> launch.GpuAttentionCall:
    call = q, k, v, mask, options
    find_or_prepare(partial(check_call, *call), (q.device, k.device, v.device), *call)
    check_seed(options)
    if q.dtype is torch.float64:
        raise TypeError("q has dtype float64, but attention on a GPU takes float32 or 16 bits")
    key_mask, slopes, seed, scale, softcap, dropout_p, q_offset, kv_offset, bias = options
    if bias is not None:
        bias = detach_checked(bias).float().contiguous()
        bias = (bias[None] if bias.dim() == 2 else bias).expand(
            *q.shape[:2], *bias.shape[-3 if bias.dim() > 2 else -1 :]
        )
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
        bias,
    )


def _run_tuned(name: str, run: Callable[[Choice], Any], q: Tensor, v: Tensor, mask: Mask) -> Any:
    # The first step of decoding has too few keys to tell anything of the later ones.
    if q.shape[2] <= FEW_QUERIES:
        return run(RULE)
    shape_class = tuned.attention_class(name, q, v, mask)
    return run(tuned.choose(shape_class, lambda choice: lambda _: run(choice), [q]))


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: AttentionOptions
) -> tuple[Tensor, Callable[[], Tensor]]:
    call, operands = _describe_call(q, k, v, mask, options), [*map(as_rows, (q, k, v))]

    def attend(choice: Choice) -> tuple[Tensor, Tensor]:
        out, lse = empty_like_queries(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)
        if q.numel():
            launch.forward(call, choice, [*operands, out], lse)
        return out, lse

    out, lse = _run_tuned("attention", attend, q, v, mask)
    return out, lambda: lse


def backward(
    results: tuple[Tensor, Tensor, Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: AttentionOptions,
    wanted: BiasGradients = NO_BIAS_GRADIENTS,
) -> tuple[Tensor | None, ...]:
    call = _describe_call(q, k, v, mask, options)
    check_results(results, q, v)
    out, lse, d_out, d_lse = map(detach_checked, results)
    if not q.numel():
        return (
            empty_like_queries(q, q.shape[3]),
            k.new_zeros(k.shape),
            v.new_zeros(v.shape),
            None,
            None,
        )
    operands = [*map(as_rows, (q, k, v, d_out, out))]
    statistics = launch.find_statistics(call, operands, lse, d_lse)

    def differentiate(choice: Choice, *, by_keys: bool) -> tuple[Tensor, ...]:
        if by_keys:
            grads: tuple[Tensor, ...] = k.new_empty(k.shape), v.new_empty(v.shape)
        else:
            grads = (empty_like_queries(q, q.shape[3]),)
        launch.differentiate(call, choice, statistics, operands[:4], *grads)
        return grads

    (dq,) = _run_tuned("attention_query_grad", partial(differentiate, by_keys=False), q, v, mask)
    dk, dv = _run_tuned("attention_key_grads", partial(differentiate, by_keys=True), q, v, mask)
    return dq, dk, dv, *launch.differentiate_biases(call, statistics, operands[:4], *wanted)
