"""Fused attention on real CPU tensors, without gradients.

A step of decoding takes less time than checking it would. So a mask remembers what to run for the
shapes that have passed the checks, whatever the number of keys.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, get_num_threads

from blockwright.cpu.attention import launch
from blockwright.cpu.attention.arguments import BIAS_MARGIN, AttentionSpec, CallArguments
from blockwright.cpu.attention.launch import AttentionCall, AttentionLaunch, block_rows_touched
from blockwright.cpu.attention.scores import table_places
from blockwright.cpu.common.launch import Machine
from blockwright.jit.scalars import Scalar
from blockwright.layout import Mask
from blockwright.ops import machine
from blockwright.ops.attention import checks
from blockwright.ops.attention.tensors import (
    add_up_sums,
    empty_key_sums,
    empty_like_queries,
    make_readable,
    strided_fields,
)
from blockwright.ops.on_cpu import accumulator_dtype, advise_huge_pages, detach_checked

_LAUNCHES_KEPT = 256

Prepare = Callable[[AttentionCall, Machine], AttentionLaunch]
Prepared = TypeVar("Prepared")


class AttentionOptions(NamedTuple):
    """In the order of the operators' last arguments."""

    key_mask: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    scale: float | None
    softcap: float | None
    dropout_p: float
    q_offset: int | None
    kv_offset: int | None
    bias: Tensor | None = None


class BiasGradients(NamedTuple):
    """Which of the optional gradients a backward pass gives."""

    slopes: bool = False
    bias: bool = False


NO_BIAS_GRADIENTS = BiasGradients()


def _check_fit(q: Tensor, k: Tensor, mask: Mask, options: AttentionOptions) -> None:
    offsets = options.q_offset or 0, options.kv_offset or 0
    is_whole = options.q_offset is None and options.kv_offset is None
    checks.check_fit(mask, (*q.shape[:3], k.shape[2]), None if is_whole else offsets)


def check_call(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: AttentionOptions) -> Scalar:
    dtype = checks.check_operands(q, k, v, options.key_mask, options.slopes)
    _check_fit(q, k, mask, options)
    if options.bias is not None:
        checks.check_bias(options.bias, q, mask)
    checks.check_finite("scale", options.scale, dtype)
    checks.check_finite("softcap", options.softcap, dtype, positive=True)
    if not 0 <= options.dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {options.dropout_p}")
    return dtype


def check_seed(options: AttentionOptions) -> None:
    seed = options.seed
    if options.dropout_p and (seed is None or seed.dtype is not torch.int64 or seed.numel() != 1):
        raise ValueError("dropout needs a seed: one int64")


def check_results(results: tuple[Tensor, ...], q: Tensor, v: Tensor) -> None:
    needed = [((*q.shape[:3], v.shape[3]), q.dtype), (q.shape[:3], accumulator_dtype(q.dtype))] * 2
    given = [(tuple(result.shape), result.dtype) for result in results]
    if given != needed or any(result.device != q.device for result in results):
        raise ValueError(f"the results and their gradients are {given}, but must be {needed}")


def _count_batch_run(q: Tensor, mask: Mask, bias: Tensor | None) -> int:
    """Where a batch shares its blocks of bias, one task sums their gradient over it."""
    is_shared = bias is not None and bias.dim() == 5 and len(bias) == mask.shape[0] == 1
    return max(len(q), 1) if is_shared else 1


def _check_and_prepare(
    prepare: Prepare,
    wanted: BiasGradients,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: AttentionOptions,
) -> AttentionLaunch | None:
    """None if there is nothing to compute."""
    _, slopes, _, scale, softcap, dropout_p, q_offset, _, bias = options
    dtype = check_call(q, k, v, mask, options)
    if not q.numel():
        return None
    batch, heads, q_len, size = q.shape
    spec = AttentionSpec(
        *(dtype, size, v.shape[3], slopes is not None, softcap is not None, dropout_p > 0),
        distance_bias=bias is not None and bias.dim() == 2,
        block_bias=bias is not None and bias.dim() == 5,
        bias_grad=wanted.bias,
        slopes_grad=wanted.slopes,
    )
    rows = block_rows_touched(mask, q_offset or 0, q_len)
    scale = size**-0.5 if scale is None else scale
    call = AttentionCall(
        mask, spec, batch, heads, k.shape[1], q_len, rows, scale, softcap or 1, dropout_p
    )
    return prepare(call._replace(batch_run=_count_batch_run(q, mask, bias)), machine.current())


def find_or_prepare(
    prepare: Callable[[], Prepared],
    state: Hashable,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: AttentionOptions,
) -> Prepared:
    """`prepare` makes every check. A later call that differs only in its keys needs few."""
    q_shape, k_shape, v_shape, slopes = q.shape, k.shape, v.shape, options.slopes
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4 or k_shape[:3] != v_shape[:3]:
        return prepare()
    key = (
        state,
        (q_shape, k_shape[0], k_shape[1], k_shape[3], v_shape[3], q.dtype, k.dtype, v.dtype),
        None if slopes is None else (slopes.shape, slopes.dtype, slopes.device),
        options[3:6],
        None if (bias := options.bias) is None else (bias.shape, bias.dtype, bias.device),
    )
    by_signature = mask._derived.setdefault(find_or_prepare, {})
    prepared: Prepared | None = by_signature.get(key)
    if prepared is None:
        if len(by_signature) >= _LAUNCHES_KEPT:
            by_signature.clear()
        prepared = by_signature[key] = prepare()
        return prepared
    _check_fit(q, k, mask, options)
    if options.key_mask is not None:
        checks.check_key_mask(options.key_mask, q, k_shape[2])
    return prepared


def _find_or_prepare(
    prepare: Prepare,
    wanted: BiasGradients,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: AttentionOptions,
) -> AttentionLaunch | None:
    rows = block_rows_touched(mask, options.q_offset or 0, q.shape[2]) if q.dim() == 4 else None
    state, call = (
        (prepare, wanted, get_num_threads(), machine.forks, rows),
        (q, k, v, mask, options),
    )
    return find_or_prepare(partial(_check_and_prepare, prepare, wanted, *call), state, *call)


def _arrange_bias(bias: Tensor, q: Tensor) -> Tensor:
    """As the kernels read it, with a row for each [batch, head]."""
    bias = detach_checked(bias).to(accumulator_dtype(q.dtype))
    if bias.dim() == 2:
        bias = bias.index_select(1, torch.from_numpy(table_places(bias.shape[1])))[None]
    else:
        bias = bias.mT.contiguous().flatten(2)
    return bias.expand(*q.shape[:2], -1)


def _run(
    prepared: AttentionLaunch,
    tensors: list[Tensor],
    options: AttentionOptions,
    grads: Sequence[Tensor | None] = (None, None),
    batch_run: int = 1,
) -> None:
    """`tensors` begin with q and k. `grads` get the sums for those of the bias and the slopes."""
    (key_mask, slopes, seed, *_), (q, k, *_) = options, tensors
    check_seed(options)
    if key_mask is not None:
        key_mask = make_readable(key_mask).bool().expand(len(q), -1).contiguous()
    if slopes is not None:
        slopes = (
            make_readable(slopes).to(accumulator_dtype(q.dtype)).expand(len(q), -1).contiguous()
        )
    arguments = CallArguments(
        k.shape[2],
        options.q_offset or 0,
        options.kv_offset or 0,
        0 if key_mask is None else key_mask.data_ptr(),
        0 if slopes is None else slopes.data_ptr(),
        0 if seed is None else int(seed),
    )
    fields = strided_fields(*tensors)
    if options.bias is not None or grads[1] is not None:
        bias = q.new_empty(0, 0, 0) if options.bias is None else _arrange_bias(options.bias, q)
        addresses = (0 if grad is None else grad.data_ptr() for grad in grads)
        fields[:0] = bias.data_ptr(), *bias.stride()[:2], bias.shape[2], *addresses, batch_run
    prepared.run(arguments, fields)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: AttentionOptions
) -> tuple[Tensor, Callable[[], Tensor]]:
    """The output, and a function that gives the log-sum-exp."""
    prepared = _find_or_prepare(launch.forward, NO_BIAS_GRADIENTS, q, k, v, mask, options)
    out = advise_huge_pages(empty_like_queries(q, v.shape[3]))
    statistics = q.new_empty((*q.shape[:2], 2, q.shape[2]), dtype=accumulator_dtype(q.dtype))
    if prepared is not None:
        _run(
            prepared,
            [make_readable(q), make_readable(k), make_readable(v), out, statistics],
            options,
        )
    return out, lambda: statistics[:, :, 1].log().add_(statistics[:, :, 0]).contiguous()


def _empty_bias_sums(bias: Tensor, q: Tensor, parts: int, batch_run: int) -> Tensor:
    shape = len(q) * parts, q.shape[1], bias.shape[1] + 2 * BIAS_MARGIN
    if bias.dim() == 5:
        shape = len(q) // batch_run, q.shape[1], *bias.mT.shape[2:]  # type: ignore[assignment]
    return advise_huge_pages(q.new_empty(shape, dtype=accumulator_dtype(q.dtype))).zero_()


def _add_up_bias_sums(sums: Tensor, bias: Tensor) -> Tensor:
    if bias.dim() == 5:
        return sums.mT
    places = torch.from_numpy(table_places(bias.shape[1]))
    return sums.new_zeros(sums.shape[1], bias.shape[1]).index_add_(1, places, sums.sum(0))


def backward(
    results: tuple[Tensor, Tensor, Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: AttentionOptions,
    wanted: BiasGradients = NO_BIAS_GRADIENTS,
) -> tuple[Tensor | None, ...]:
    """`results` are the output, the log-sum-exp, and their gradients.

    It gives those of q, k and v, and then those of the slopes and the bias, or None. The last two
    are still to be summed wherever their operands are broadcast.
    """
    prepared = _find_or_prepare(launch.backward, wanted, q, k, v, mask, options)
    check_results(results, q, v)
    dq = advise_huge_pages(empty_like_queries(q, q.shape[3]))
    if prepared is None:
        return dq, k.new_zeros(k.shape), v.new_zeros(v.shape), None, None
    bias, parts, run = options.bias, prepared.share, _count_batch_run(q, mask, options.bias)
    dk, dv = (empty_key_sums(tensor.shape, q, parts) for tensor in (k, v))
    d_bias = _empty_bias_sums(bias, q, parts, run) if wanted.bias and bias is not None else None
    d_slopes = dk.new_zeros(len(q), parts, q.shape[1], BIAS_MARGIN) if wanted.slopes else None
    tensors = [*map(make_readable, (q, k, v, *results)), dq, dk, dv]
    _run(prepared, tensors, options, (d_bias, d_slopes), run)
    return (
        *(dq, add_up_sums(dk, k, parts), add_up_sums(dv, v, parts)),
        None if d_slopes is None else d_slopes.sum((1, 3)),
        None if d_bias is None or bias is None else _add_up_bias_sums(d_bias, bias),
    )
