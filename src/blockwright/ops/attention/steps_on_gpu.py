"""The separate steps on GPU tensors. They are called as those of `steps_on_cpu` are."""

from torch import Tensor

from blockwright.gpu.attention import steps
from blockwright.layout import Mask
from blockwright.ops.attention.on_gpu import as_rows
from blockwright.ops.attention.tensors import new_blocks
from blockwright.ops.on_cpu import detach_checked


def score(q: Tensor, k: Tensor, mask: Mask, scale: float) -> Tensor:
    scores = new_blocks(q, mask)
    if scores.numel():
        steps.score(scores, as_rows(q), as_rows(k), mask, scale)
    return scores


def softmax(scores: Tensor, mask: Mask, scale: float) -> Tensor:
    weights = new_blocks(scores, mask)
    if weights.numel():
        steps.softmax(weights, detach_checked(scores), mask, scale)
    return weights


def weighted_sum(weights: Tensor, v: Tensor, mask: Mask, scale: float) -> Tensor:
    out = v.new_empty((*weights.shape[:2], mask.shape[2], v.shape[3]))
    if out.numel():
        steps.weighted_sum(out, detach_checked(weights), as_rows(v), mask, scale, transposed=False)
    return out


def weighted_sum_transposed(
    weights: Tensor, x: Tensor, mask: Mask, scale: float, key_heads: int
) -> Tensor:
    out = x.new_empty((len(x), key_heads, mask.shape[3], x.shape[3]))
    if not x.numel():
        return out.zero_()
    steps.weighted_sum(out, detach_checked(weights), as_rows(x), mask, scale, transposed=True)
    return out


def row_totals(x: Tensor, mask: Mask) -> Tensor:
    totals = x.new_zeros(x.shape)
    if totals.numel():
        steps.row_totals(totals, detach_checked(x), mask)
    return totals
