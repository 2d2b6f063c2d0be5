"""From queries and keys to weights: the scale, the soft cap, ALiBi, the softmax and dropout."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from blockwright.gpu.common.activations import tanh

# Being finite, a maximum that starts here never makes inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)


class ScoreOptions(NamedTuple):
    """What is done to the scores besides masking. The code for a None is not compiled.

    Where nothing else is done to them, scores stay unscaled, and `unit` is the scale. It is applied
    only after the maximum is subtracted, so that close scores lose nothing however large they are.
    """

    key_mask: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    scale: float
    unit: float
    early_scale: float | None
    softcap: float | None
    dropout_threshold: int
    """A weight is kept if its 31-bit draw is above this."""
    dropout_scale: float


@triton.jit
def compute_scores(own_rows, other_rows, own, others, flat_head, scoring, SHAPE: tl.constexpr):
    """[own, other] in units of `scoring.unit`, capped and biased; and the cap's derivative."""
    scores = tl.dot(own_rows, tl.trans(other_rows), input_precision=SHAPE.precision)
    derivative = 1.0
    if scoring.early_scale is not None:
        scores *= scoring.early_scale
    if scoring.softcap is not None:
        squashed = tanh(scores / scoring.softcap)
        scores, derivative = squashed * scoring.softcap, 1 - squashed * squashed
    if scoring.slopes is not None:
        distance = tl.abs(own.in_mask[:, None] - others.in_mask[None, :]).to(tl.float32)
        scores -= distance * tl.load(scoring.slopes + flat_head)
    return scores, derivative


@triton.jit
def exponentiate(difference, unit):
    return tl.exp2(difference * (unit * LOG2_E))


@triton.jit
def advance_softmax(scores, is_allowed, maximum, total, unit):
    """These keys' weights, how much the earlier ones shrink, and the new maximum and total."""
    scores = tl.where(is_allowed, scores, float("-inf"))
    new_maximum = tl.maximum(maximum, tl.max(scores, 1))
    weights = exponentiate(scores - new_maximum[:, None], unit)
    decay = exponentiate(maximum - new_maximum, unit)
    return weights, decay, new_maximum, tl.fma(total, decay, tl.sum(weights, 1))


@triton.jit
def _hash(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def draw_dropout(queries, keys, flat_head, scoring):
    """What dropout multiplies each weight by, given positions that broadcast against each other.

    The hash is the CPU's, so the draws are too.
    """
    seed = tl.load(scoring.seed)
    stream = _hash(_hash(seed.to(tl.uint32)) + flat_head.to(tl.uint32))
    rows = _hash(_hash(queries.to(tl.uint32)) ^ stream)
    cols = _hash(keys.to(tl.uint32) ^ (seed >> 32).to(tl.uint32))
    draws = (_hash(rows + cols) >> 1).to(tl.int32)
    return tl.where(draws > scoring.dropout_threshold, scoring.dropout_scale, 0.0)
