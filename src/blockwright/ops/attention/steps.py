"""Attention's steps as operators of their own, for those who need the scores.

Scores are [batch, heads, mask.blocks_per_head, block queries, block keys]. The three products are
each other's gradients, which gives every order of derivative.
"""

import math
from typing import Any, cast

import torch
from torch import Tensor

from blockwright.interop.indices import mask_of
from blockwright.layout import Mask
from blockwright.ops import devices
from blockwright.ops.attention import checks, steps_on_cpu
from blockwright.ops.attention.tensors import empty_blocks
from blockwright.ops.checks import SCALARS, check_are_tensors, check_operand_types
from blockwright.ops.on_cpu import accumulator_dtype
from blockwright.ops.transforms import define_operator


def _check_blocks(name: str, blocks: Tensor, **others: Tensor) -> None:
    check_operand_types(None, **{name: blocks}, **others)
    if blocks.dim() != 5:
        raise ValueError(
            f"{name} has shape {tuple(blocks.shape)}, but needs five dimensions: "
            "[batch, heads, blocks, block queries, block keys]"
        )
    if others:
        checks.check_heads(**others)
        checks.check_agree("batch size", 0, **{name: blocks}, **others)


def _kernels(like: Tensor) -> Any:
    return devices.gpu_module("attention.steps_on_gpu") if devices.is_on_gpu(like) else steps_on_cpu


def _check_call(like: Tensor, mask: Mask, lengths: tuple[int, int], scale: float) -> None:
    """`like` has the query heads. If it is in blocks, they must be the mask's."""
    checks.check_fit(mask, (*like.shape[:2], *lengths))
    checks.check_finite("scale", scale, SCALARS[like.dtype])
    needed = mask.blocks_per_head, *mask.block
    if like.dim() == 5 and like.shape[2:] != needed:
        raise ValueError(
            f"the scores have shape {tuple(like.shape)}, but the mask needs "
            f"[batch, heads, blocks, block queries, block keys] that ends in {needed}"
        )


class _StepRules:
    """Shared by the products, which take two tensors, the mask, the scale and some sizes."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.scale, ctx.other_inputs = inputs[3], len(inputs) - 2


def _check_sizes(sizes: tuple[int, ...], of_mask: tuple[int, ...]) -> None:
    """A graph takes the result's `sizes` on trust, so they must be the mask's."""
    if sizes != of_mask:
        raise ValueError(f"the sizes given are {sizes}, but the mask's are {of_mask}")


class _ScoresRules(_StepRules):
    name = "attention_scores"
    signature = (
        "(Tensor q, Tensor k, Tensor mask, float scale, SymInt blocks, SymInt block_queries, "
        "SymInt block_keys) -> Tensor"
    )

    @staticmethod
    def check(q: Tensor, k: Tensor) -> None:
        checks.check_heads(q=q, k=k)
        checks.check_agree("head size", 3, q=q, k=k)
        checks.check_groups(q.shape[1], k.shape[1])

    @staticmethod
    def fake(q: Tensor, k: Tensor, table: Tensor, scale: float, *sizes: int) -> Tensor:
        _ScoresRules.check(q, k)
        return empty_blocks(q, *sizes)

    @staticmethod
    def real(q: Tensor, k: Tensor, table: Tensor, scale: float, *sizes: int) -> Any:
        _ScoresRules.check(q, k)
        mask = mask_of(table)
        _check_sizes(sizes, (mask.blocks_per_head, *mask.block))
        _check_call(q, mask, (q.shape[2], k.shape[2]), scale)
        return _kernels(q).score(q, k, mask, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, mask), (needs_q, needs_k) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        dq = _values(grad, k, mask, ctx.scale, q.shape[2]) if needs_q else None
        dk = _transposed_values(grad, q, mask, ctx.scale, *k.shape[1:3]) if needs_k else None
        return dq, dk, *[None] * ctx.other_inputs


class _ValuesRules(_StepRules):
    name = "attention_values"
    signature = "(Tensor weights, Tensor v, Tensor mask, float scale, SymInt q_len) -> Tensor"

    @staticmethod
    def check(weights: Tensor, v: Tensor) -> None:
        _check_blocks("weights", weights, v=v)
        checks.check_groups(weights.shape[1], v.shape[1])

    @staticmethod
    def fake(weights: Tensor, v: Tensor, table: Tensor, scale: float, q_len: int) -> Tensor:
        _ValuesRules.check(weights, v)
        return v.new_empty((*weights.shape[:2], q_len, v.shape[3]))

    @staticmethod
    def real(weights: Tensor, v: Tensor, table: Tensor, scale: float, q_len: int) -> Any:
        _ValuesRules.check(weights, v)
        mask = mask_of(table)
        _check_sizes((q_len,), mask.shape[2:3])
        _check_call(weights, mask, (q_len, v.shape[2]), scale)
        return _kernels(v).weighted_sum(weights, v, mask, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weights, v, mask), (needs_weights, needs_v) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        d_weights = _scores(grad, v, mask, ctx.scale, *weights.shape[2:]) if needs_weights else None
        dv = _transposed_values(weights, grad, mask, ctx.scale, *v.shape[1:3]) if needs_v else None
        return d_weights, dv, *[None] * ctx.other_inputs


class _TransposedValuesRules(_StepRules):
    name = "attention_values_transposed"
    signature = (
        "(Tensor weights, Tensor v, Tensor mask, float scale, SymInt key_heads, SymInt kv_len) "
        "-> Tensor"
    )

    @staticmethod
    def check(weights: Tensor, v: Tensor, key_heads: int) -> None:
        _check_blocks("weights", weights, v=v)
        checks.check_agree("number of heads", 1, weights=weights, v=v)
        checks.check_groups(v.shape[1], key_heads)

    @staticmethod
    def fake(weights: Tensor, v: Tensor, table: Tensor, scale: float, *sizes: int) -> Tensor:
        _TransposedValuesRules.check(weights, v, sizes[0])
        return v.new_empty((v.shape[0], *sizes, v.shape[3]))

    @staticmethod
    def real(weights: Tensor, v: Tensor, table: Tensor, scale: float, *sizes: int) -> Any:
        _TransposedValuesRules.check(weights, v, sizes[0])
        mask = mask_of(table)
        _check_sizes(sizes[1:], mask.shape[3:])
        _check_call(weights, mask, (v.shape[2], mask.shape[3]), scale)
        return _kernels(v).weighted_sum_transposed(weights, v, mask, scale, sizes[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weights, v, mask), (needs_weights, needs_v) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        d_weights = _scores(v, grad, mask, ctx.scale, *weights.shape[2:]) if needs_weights else None
        dv = _values(weights, grad, mask, ctx.scale, v.shape[2]) if needs_v else None
        return d_weights, dv, *[None] * ctx.other_inputs


class _SoftmaxRules:
    name = "attention_softmax"
    signature = "(Tensor scores, Tensor mask, float scale) -> Tensor"

    @staticmethod
    def fake(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
        _check_blocks("scores", scores)
        return empty_blocks(scores, *scores.shape[2:])

    @staticmethod
    def real(scores: Tensor, table: Tensor, scale: float) -> Any:
        _check_blocks("scores", scores)
        mask = mask_of(table)
        _check_call(scores, mask, mask.shape[2:], scale)
        return _kernels(scores).softmax(scores, mask, scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, mask, ctx.scale = inputs
        ctx.save_for_backward(output, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, mask = ctx.saved_tensors
        # The gradient of a masked weight's logarithm is infinite, and must not spread.
        weighted = weights.to(accumulator_dtype(weights.dtype)) * grad.masked_fill(weights == 0, 0)
        centres = _row_totals(weighted.sum(-1), mask)
        d_scores = torch.addcmul(weighted, weights, centres[..., None], value=-1)
        return (d_scores if ctx.scale == 1 else d_scores * ctx.scale).to(weights.dtype), None, None


class _RowTotalsRules:
    """For [batch, heads, blocks, block queries]: each element's sum along its block row."""

    name = "attention_row_totals"
    signature = "(Tensor x, Tensor mask) -> Tensor"

    @staticmethod
    def fake(x: Tensor, mask: Tensor) -> Tensor:
        return x.new_empty(x.shape)

    @staticmethod
    def real(x: Tensor, table: Tensor) -> Any:
        mask = mask_of(table)
        if x.shape[2:] != (mask.blocks_per_head, mask.block[0]):
            raise ValueError(f"x has shape {tuple(x.shape)}, which does not fit {mask}")
        checks.check_fit(mask, (*x.shape[:2], *mask.shape[2:]))
        return _kernels(x).row_totals(x, mask)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _row_totals(grad, *ctx.saved_tensors), None


_scores = define_operator(_ScoresRules, casts=2)
_values = define_operator(_ValuesRules, casts=2)
_transposed_values = define_operator(_TransposedValuesRules, casts=2)
_softmax = define_operator(_SoftmaxRules, casts=0)
_row_totals = define_operator(_RowTotalsRules, casts=0)


def attention_scores(q: Tensor, k: Tensor, mask: Mask, *, scale: float | None = None) -> Tensor:
    """Compute the blocks of `scale * q @ k.T` that `mask` has, whole even where they are partial.

    This, `bw.attention_softmax` and `bw.attention_values` are the steps of `bw.attention`, for
    those who need the scores. They have gradients of every order.

    Args:
        q: The queries, `[batch, heads, queries, head size]`.
        k: The keys, `[batch, key heads, keys, head size]`. It may have fewer heads than `q`.
        mask: Which blocks to compute. Its lengths must be exactly those of the tensors.
        scale: Multiplies the product. The default is 1 / sqrt(head size).

    Returns:
        The scores, `[batch, heads, mask.blocks_per_head, block queries, block keys]`, in the order
            of `mask.layout()`. Places past the mask's edge, or past a head's last block, hold
            zeros.

    Raises:
        TypeError: `mask` is not a `Mask`, an argument has the wrong type, or a dtype does not fit.
        ValueError: The shapes do not fit each other or the mask, or the devices differ.
    """
    checks.check_is_mask(mask)
    checks.check_numbers(scale=scale)
    check_are_tensors(q=q, k=k)
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1)) if q.dim() else 1.0
    scores: Tensor = _scores(q, k, mask._index_tensors, scale, mask.blocks_per_head, *mask.block)
    return scores


def attention_softmax(scores: Tensor, mask: Mask, *, scale: float = 1.0) -> Tensor:
    """Take the softmax of `scale * scores` over the keys that each query may see.

    Args:
        scores: Blocks in the form that `bw.attention_scores` returns.
        mask: The mask that the scores were made with.
        scale: Multiplies the scores first.

    Returns:
        The attention weights, in the same form, with zeros for the keys that a query may not see.

    Raises:
        TypeError: `mask` is not a `Mask`, an argument has the wrong type, or a dtype does not fit.
        ValueError: The shapes do not fit each other or the mask, or the devices differ.
    """
    checks.check_is_mask(mask)
    checks.check_numbers(scale=scale)
    check_are_tensors(scores=scores)
    weights: Tensor = _softmax(scores, mask._index_tensors, 1.0 if scale is None else scale)
    return weights


def attention_values(weights: Tensor, v: Tensor, mask: Mask, *, transposed: bool = False) -> Tensor:
    """Compute `weights @ v` for attention weights in blocks.

    Args:
        weights: Blocks in the form that `bw.attention_scores` returns.
        v: The values, `[batch, key heads, keys, head size]`. It may have fewer heads than
            `weights`.
        mask: The mask that the weights were made with.
        transposed: Compute `weights.T @ v` instead. `v` is then `[batch, heads, queries, head
            size]`.

    Returns:
        `[batch, heads, queries, head size]`, or if `transposed`, `[batch, heads, keys, head size]`.

    Raises:
        TypeError: `mask` is not a `Mask`, an argument has the wrong type, or a dtype does not fit.
        ValueError: The shapes do not fit each other or the mask, or the devices differ.
    """
    checks.check_is_mask(mask)
    check_are_tensors(weights=weights, v=v)
    table, (_, _, q_len, kv_len) = mask._index_tensors, mask.shape
    if transposed:
        heads = weights.shape[1] if weights.dim() > 1 else 0
        return cast(Tensor, _transposed_values(weights, v, table, 1.0, heads, kv_len))
    return cast(Tensor, _values(weights, v, table, 1.0, q_len))
