"""Attention on real CPU tensors, without gradients."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from blockwright.cpu.attention import launch
from blockwright.cpu.attention.job import Form, Strided, padded_size
from blockwright.cpu.attention.launch import Call
from blockwright.layout import Mask
from blockwright.ops import machine
from blockwright.ops.attention import checks
from blockwright.ops.checks import SCALARS
from blockwright.ops.on_cpu import about_to_fill, address, reach


class Options(NamedTuple):
    """In the order of the operators' last arguments."""

    key_mask: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    scale: float | None
    softcap: float | None
    dropout_p: float
    q_offset: int | None
    kv_offset: int | None


def real_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _address(tensor: Tensor) -> int:
    if not tensor.is_cpu:
        raise ValueError(f"tensors on {tensor.device} hold no data to attend to")
    return address(tensor, reach(tensor))


def _readable(tensor: Tensor) -> Tensor:
    _address(tensor)
    if tensor.is_neg() or tensor.stride(-1) != 1:
        return tensor.resolve_neg().contiguous()
    return tensor


def _strided(*tensors: Tensor) -> list[Strided[int]]:
    return [Strided(_address(tensor), *tensor.stride()[:3]) for tensor in tensors]


def empty_like_queries(q: Tensor, size: int) -> Tensor:
    """Heads lie within positions if they do in `q`, so that merging them copies nothing."""
    batch, heads, length, _ = q.shape
    if heads > 1 and length > 1 and q.stride(1) < q.stride(2):
        return q.new_empty((batch, length, heads, size)).transpose(1, 2)
    return q.new_empty((batch, heads, length, size))


def _call(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> tuple[Call, object]:
    """The checked call, and the copies that must outlive it."""
    key_mask, slopes, seed, scale, softcap, dropout_p, q_offset, kv_offset = options
    dtype = checks.check_operands(q, k, v, key_mask, slopes)
    (batch, heads, q_len, size), (_, key_heads, kv_len, value_size) = q.shape, v.shape
    offsets = q_offset or 0, kv_offset or 0
    is_whole = q_offset is None and kv_offset is None
    checks.check_fit(mask, (batch, heads, q_len, kv_len), None if is_whole else offsets)
    checks.check_finite("scale", scale, dtype)
    checks.check_finite("softcap", softcap, dtype, positive=True)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    if dropout_p and (seed is None or seed.dtype is not torch.int64 or seed.numel() != 1):
        raise ValueError("dropout needs a seed: one int64")
    if key_mask is not None:
        key_mask = _readable(key_mask).to(torch.bool).expand(batch, kv_len).contiguous()
    if slopes is not None:
        slopes = _readable(slopes).to(real_type(q)).expand(batch, heads).contiguous()
    call = Call(
        mask,
        Form(dtype, size, value_size, slopes is not None, softcap is not None, dropout_p > 0),
        batch,
        heads,
        key_heads,
        q_len,
        kv_len,
        1 / math.sqrt(size) if scale is None else scale,
        *offsets,
        softcap=softcap or 1.0,
        dropout_p=dropout_p,
        seed=0 if seed is None else int(seed),
        key_mask=0 if key_mask is None else key_mask.data_ptr(),
        slopes=0 if slopes is None else slopes.data_ptr(),
    )
    return call, (key_mask, slopes)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options
) -> tuple[Tensor, Callable[[], Tensor]]:
    """The output, and a function that gives the log-sum-exp."""
    call, _copies = _call(q, k, v, mask, options)
    out = about_to_fill(empty_like_queries(q, v.shape[3]))
    maxima, totals = (q.new_empty(q.shape[:3], dtype=real_type(q)) for _ in range(2))
    if out.numel():
        inputs = [_readable(tensor) for tensor in (q, k, v)]
        launch.forward(call, _strided(*inputs, out, maxima, totals), machine.current())
    return out, lambda: maxima.add_(totals.log_())


def _sums_by_key(call: Call, like: Tensor, size: int, parts: int) -> Tensor:
    shape = call.batch * parts, call.key_heads, call.kv_len, padded_size(size, call.form.real)
    return about_to_fill(like.new_empty(shape, dtype=real_type(like)))


def _added_up(sums: Tensor, like: Tensor, parts: int) -> Tensor:
    if parts > 1:
        sums = sums.unflatten(0, (-1, parts)).sum(1)
    if sums.shape[3] == like.shape[3] and sums.dtype is like.dtype:
        return sums
    return like.new_empty((*sums.shape[:3], like.shape[3])).copy_(sums[..., : like.shape[3]])


def backward(
    results: tuple[Tensor, Tensor, Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    """`results` are the output, the log-sum-exp, and their gradients."""
    call, _copies = _call(q, k, v, mask, options)
    needed = [((*q.shape[:3], v.shape[3]), q.dtype), (q.shape[:3], real_type(q))] * 2
    if [(result.shape, result.dtype) for result in results] != needed:
        given = [(tuple(result.shape), result.dtype) for result in results]
        raise ValueError(f"the results and their gradients are {given}, but must be {needed}")
    dq = about_to_fill(empty_like_queries(q, q.shape[3]))
    if not dq.numel():
        return dq, k.new_zeros(k.shape), v.new_zeros(v.shape)
    on = machine.current()
    parts = launch.gradient_parts(call, on)
    dk, dv = (_sums_by_key(call, q, tensor.shape[3], parts) for tensor in (k, v))
    inputs = [_readable(tensor) for tensor in (q, k, v, *results)]
    launch.backward(call, _strided(*inputs, dq, dk, dv), parts, on)
    return dq, _added_up(dk, k, parts), _added_up(dv, v, parts)


def empty_blocks(like: Tensor, count: int, queries: int, keys: int) -> Tensor:
    return like.new_empty((*like.shape[:2], count, keys, queries)).mT


def _new_blocks(like: Tensor, mask: Mask) -> Tensor:
    blocks = about_to_fill(empty_blocks(like, mask.blocks_per_head, *mask.block))
    is_even = mask.nnz == mask.blocks_per_head * mask.shape[0] * mask.shape[1]
    return blocks if is_even else blocks.zero_()


def _readable_blocks(blocks: Tensor, mask: Mask) -> Tensor:
    needed = mask.blocks_per_head, *mask.block
    if blocks.shape[2:] != needed:
        raise ValueError(
            f"the scores have shape {tuple(blocks.shape)}, but the mask needs "
            f"[batch, heads, blocks, block queries, block keys] that ends in {needed}"
        )
    _address(blocks)
    return _readable(blocks.mT.flatten(3))


def _step(mask: Mask, like: Tensor, key_heads: int, lengths: tuple[int, int], scale: float) -> Call:
    """`like` has the query heads. Its last dimension is not read."""
    checks.check_fit(mask, (*like.shape[:2], *lengths))
    checks.check_finite("scale", scale, SCALARS[like.dtype])
    form, (batch, heads) = Form(SCALARS[like.dtype], 0, 0), like.shape[:2]
    return Call(mask, form, batch, heads, key_heads, *lengths, scale)


def _with_features(call: Call, tensor: Tensor) -> Call:
    return call._replace(form=Form(call.form.dtype, tensor.shape[3], 0))


def score(q: Tensor, k: Tensor, mask: Mask, scale: float) -> Tensor:
    call = _with_features(_step(mask, q, k.shape[1], (q.shape[2], k.shape[2]), scale), q)
    blocks, inputs = _new_blocks(q, mask), (_readable(q), _readable(k))
    if blocks.numel():
        launch.score(call, _strided(blocks, *inputs), machine.current())
    return blocks


def softmax(scores: Tensor, mask: Mask, scale: float) -> Tensor:
    call = _step(mask, scores, scores.shape[1], mask.shape[2:], scale)
    scores, weights = _readable_blocks(scores, mask), _new_blocks(scores, mask)
    if weights.numel():
        launch.softmax(call, _strided(scores, weights), machine.current())
    return weights


def mix(weights: Tensor, v: Tensor, mask: Mask, scale: float) -> Tensor:
    call = _with_features(_step(mask, weights, v.shape[1], (mask.shape[2], v.shape[2]), scale), v)
    out = about_to_fill(v.new_empty((*weights.shape[:2], call.q_len, v.shape[3])))
    weights, v = _readable_blocks(weights, mask), _readable(v)
    if out.numel():
        launch.mix(call, _strided(weights, out, v), machine.current())
    return out


def mix_transposed(weights: Tensor, x: Tensor, mask: Mask, scale: float, key_heads: int) -> Tensor:
    call = _with_features(_step(mask, x, key_heads, (x.shape[2], mask.shape[3]), scale), x)
    weights, x, on = _readable_blocks(weights, mask), _readable(x), machine.current()
    if not x.numel():
        return x.new_zeros((call.batch, key_heads, call.kv_len, x.shape[3]))
    parts = launch.gradient_parts(call, on)
    sums = _sums_by_key(call, x, x.shape[3], parts)
    launch.mix_transposed(call, _strided(weights, x, sums), parts, on)
    return _added_up(sums, x, parts)
