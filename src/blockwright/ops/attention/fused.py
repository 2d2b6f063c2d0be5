"""Attention as one operator, which never stores the scores."""

import operator
from typing import Any, Literal, NoReturn, overload

import numpy as np
import torch
from torch import Tensor

from blockwright.interop.compat import is_unobserved
from blockwright.interop.indices import mask_of
from blockwright.layout import Mask
from blockwright.ops import devices
from blockwright.ops.attention import checks, on_cpu
from blockwright.ops.attention.on_cpu import AttentionOptions, BiasGradients
from blockwright.ops.attention.tensors import empty_like_queries
from blockwright.ops.checks import check_are_tensors
from blockwright.ops.on_cpu import accumulator_dtype
from blockwright.ops.transforms import define_operator

_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor mask, Tensor? key_mask, Tensor? alibi_slopes, "
    "Tensor? seed, float? scale, float? softcap, float dropout_p, SymInt? q_offset, "
    "SymInt? kv_offset"
)
_TENSORS, _SLOPES = 7, 5


def _kernels(q: Tensor) -> Any:
    return devices.gpu_module("attention.on_gpu") if devices.is_on_gpu(q) else on_cpu


class _AttentionRules:
    name = "attention"
    signature = f"({_OPERANDS}) -> (Tensor, Tensor)"

    @staticmethod
    def real(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        out, log_sum_exp = _kernels(q).forward(q, k, v, mask_of(mask), AttentionOptions(*rest))
        return out, log_sum_exp()

    @staticmethod
    def fake(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        checks.check_operands(q, k, v, *rest[:2])
        lse = q.new_empty(q.shape[:3], dtype=accumulator_dtype(q.dtype))
        return empty_like_queries(q, v.shape[3]), lse

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:_TENSORS])
        ctx.numbers = inputs[_TENSORS:]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        grads = _backward(out, lse, d_out, d_lse, *tensors, *ctx.numbers)
        return *grads, *[None] * (_TENSORS - 3 + len(ctx.numbers))


class _AttentionBackwardRules:
    name = "attention_backward"
    signature = (
        f"(Tensor out, Tensor lse, Tensor d_out, Tensor d_lse, {_OPERANDS}) "
        "-> (Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def real(*arguments: Any) -> tuple[Tensor, ...]:
        q, k, v, mask, *rest = arguments[4:]
        options = AttentionOptions(*rest)
        return tuple(_kernels(q).backward(arguments[:4], q, k, v, mask_of(mask), options)[:3])

    @staticmethod
    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        q, k, v = arguments[4:7]
        return empty_like_queries(q, q.shape[3]), k.new_empty(k.shape), v.new_empty(v.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            "bw.attention has no second derivative; attention_scores, attention_softmax and "
            "attention_values do"
        )


class _BiasedAttentionRules(_AttentionRules):
    """The same with a bias, and with a gradient for that and for the slopes."""

    name = "attention_biased"
    signature = f"({_OPERANDS}, Tensor? bias) -> (Tensor, Tensor)"

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:_TENSORS], inputs[-1])
        ctx.numbers = inputs[_TENSORS:-1]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors, bias = ctx.saved_tensors
        wanted = BiasGradients(ctx.needs_input_grad[_SLOPES], ctx.needs_input_grad[-1])
        given = out, lse, d_out, d_lse, *tensors, *ctx.numbers, bias
        *grads, d_slopes, d_bias = _biased_backward(*given, *wanted)
        d_slopes, d_bias = d_slopes if wanted.slopes else None, d_bias if wanted.bias else None
        return *grads, None, None, d_slopes, None, *[None] * len(ctx.numbers), d_bias


class _BiasedAttentionBackwardRules(_AttentionBackwardRules):
    """A gradient that is not wanted is empty."""

    name = "attention_biased_backward"
    signature = (
        f"(Tensor out, Tensor lse, Tensor d_out, Tensor d_lse, {_OPERANDS}, Tensor? bias, "
        "bool wants_slopes, bool wants_bias) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def _empty_gradients(q: Tensor, *rest: Any) -> list[Tensor]:
        options, wanted = AttentionOptions(*rest[:-2]), BiasGradients(*rest[-2:])
        operands = options.slopes if wanted.slopes else None, options.bias if wanted.bias else None
        return [q.new_empty(0) if one is None else torch.empty_like(one) for one in operands]

    @staticmethod
    def real(*arguments: Any) -> tuple[Tensor, ...]:
        q, k, v, mask, *rest = arguments[4:]
        options = AttentionOptions(*rest[:-2])
        wanted = BiasGradients(
            rest[-2] and options.slopes is not None, rest[-1] and options.bias is not None
        )
        found = _kernels(q).backward(arguments[:4], q, k, v, mask_of(mask), options, wanted)
        pairs = zip(
            _BiasedAttentionBackwardRules._empty_gradients(q, *rest), found[3:], strict=True
        )
        return *found[:3], *(_sum_into(*pair) for pair in pairs)

    @staticmethod
    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        more = _BiasedAttentionBackwardRules._empty_gradients(arguments[4], *arguments[8:])
        return *_AttentionBackwardRules.fake(*arguments), *more


def _sum_into(result: Tensor, sums: Tensor | None) -> Tensor:
    if sums is None:
        return result.zero_()
    is_ready = (sums.shape, sums.stride(), sums.dtype) == (
        result.shape,
        result.stride(),
        result.dtype,
    )
    return sums.detach() if is_ready else result.copy_(sums.sum_to_size(result.shape))


_forward, _backward, _biased_forward, _biased_backward = (
    define_operator(_AttentionRules, casts=3),
    define_operator(_AttentionBackwardRules, casts=0),
    define_operator(_BiasedAttentionRules, casts=3),
    define_operator(_BiasedAttentionBackwardRules, casts=0),
)


def _as_offset(name: str, offset: Any) -> Any:
    if offset is None or isinstance(offset, torch.SymInt) or type(offset) is int:
        return offset
    if isinstance(offset, bool) or not hasattr(offset, "__index__") or np.ndim(offset):
        raise TypeError(f"{name} must be one int, got {offset!r}")
    return operator.index(offset)


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    key_mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    q_offset: int | None = None,
    kv_offset: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `softmax(scale * q @ k.T) @ v` over the keys that `mask` lets each query see.

    The scores are never stored, so time and memory follow the mask's blocks. Tensors are float32,
    bfloat16, float16 or (on the CPU) float64, with any strides and head sizes up to 256. Sums are
    taken in float32 or wider.

    A query that sees no key gets zeros, zero gradients and a log-sum-exp of `-inf`. Keys in absent
    blocks, and those that `key_mask` hides, may hold anything, NaN included.

    It works under autocast, checkpointing, `torch.func.grad`, `vmap`, `torch.export` and
    `torch.compile`; make masks outside the compiled function. It has no second derivative and no
    forward mode.

    Args:
        q: The queries, `[batch, heads, queries, head size]`.
        k, v: The keys and values, `[batch, key heads, keys, head size]`. `v` may have another head
            size. They may have fewer heads than `q`, and each then serves a run of its heads.
        mask: Which keys each query may see. Without an offset, its lengths must be exactly those of
            the tensors.
        scale: Multiplies `q @ k.T`. The default is 1 / sqrt(head size).
        dropout_p: The probability of dropping an attention weight. It applies whenever it is not 0,
            and follows `torch.manual_seed`.
        key_mask: `[batch, keys]` or `[keys]`, of bools or integers, as in a tokenizer's
            `attention_mask`: true for a key that may be seen.
        bias: What to add to the scores after the cap, in one of two forms. `[heads, 2 * reach + 1]`
            is a table by relative distance, as T5 has: element `reach + key - query` applies, and
            the two ends serve all the further keys. `[batch, heads, mask.blocks_per_head, block
            queries, block keys]` has a number for each pair in the present blocks, as
            `attention_scores` gives them, and is read fastest with that function's strides. Its
            batch and heads may be 1. It may have any floating-point dtype, and gets a gradient.
        alibi_slopes: `[heads]` or `[batch, heads]`. After the cap, a score loses its slope times
            the distance from query to key. Slopes get a gradient, so they can be learned.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
        q_offset, kv_offset: The mask's row for the first query, and its column for the first key.
            With either, the mask may be larger than the tensors, so one mask serves every shorter
            sequence and every step of decoding. `kv_offset` is for a KV cache that has dropped its
            oldest keys.
        return_lse: Whether to return each query's log-sum-exp too.

    Returns:
        The output, `[batch, heads, queries, head size of v]`. If the heads of one position lie
            together in `q`, they do in the output, so merging them copies nothing. With
            `return_lse`, a pair of the output and the log-sum-exp, `[batch, heads, queries]`, which
            is differentiable.

    Raises:
        TypeError: `mask` is not a `Mask`, an argument has the wrong type, or the dtypes differ or
            are not supported.
        ValueError: The shapes do not fit each other or the mask, the devices differ, or a number is
            out of range.
    """
    check_are_tensors(q=q, k=k, v=v)
    checks.check_is_mask(mask)
    checks.check_numbers(scale=scale, dropout_p=dropout_p, softcap=softcap)
    if key_mask is not None:
        check_are_tensors(key_mask=key_mask)
    records = torch.is_grad_enabled()
    if alibi_slopes is not None:
        check_are_tensors(alibi_slopes=alibi_slopes)
    if bias is not None:
        checks.check_heads(q=q)
        checks.check_bias(bias, q, None if torch.compiler.is_compiling() else mask)
    learns = records and any(one is not None and one.requires_grad for one in (alibi_slopes, bias))
    seed = None
    if dropout_p:
        seed = torch.randint(2**63 - 1, (), device="cpu" if q.is_meta else q.device)
    offsets = _as_offset("q_offset", q_offset), _as_offset("kv_offset", kv_offset)
    options = AttentionOptions(
        key_mask, alibi_slopes, seed, scale, softcap, dropout_p or 0.0, *offsets, bias
    )
    # A step of decoding takes less time than the dispatcher and checking the mask's table would.
    if (
        not (learns or (records and (q.requires_grad or k.requires_grad or v.requires_grad)))
        and is_unobserved(q, k, v, key_mask, alibi_slopes, bias)
        and (q.is_cpu or q.is_cuda)
    ):
        out, log_sum_exp = _kernels(q).forward(q, k, v, mask, options)
        return (out, log_sum_exp()) if return_lse else out
    if learns or bias is not None:
        out, lse = _biased_forward(q, k, v, mask._index_tensors, *options)
    else:
        out, lse = _forward(q, k, v, mask._index_tensors, *options[:-1])
    return (out, lse) if return_lse else out
