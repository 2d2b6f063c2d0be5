"""From queries and keys to weights: the scale, the soft cap, biases, the softmax and dropout."""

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
    distance_bias: Tensor | None
    """For each [batch, head], a table by key less query."""
    block_bias: Tensor | None
    """For each [batch, head], contiguous [block, query, key]."""
    bias_batch: int
    bias_head: int
    bias_reach: int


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
def locate_in_blocks(queries, keys, step, mask, SHAPE: tl.constexpr, BY_KEYS: tl.constexpr):
    """[own, other]: each pair's place among its head's blocks."""
    PARTS: tl.constexpr = (SHAPE.other_block + SHAPE.step - 1) // SHAPE.step
    first = tl.load(mask.places + step // PARTS).to(tl.int64) * (
        SHAPE.own_block * SHAPE.other_block
    )
    if BY_KEYS:
        inside = queries.in_block[None, :] * SHAPE.own_block + keys.in_block[:, None]
    else:
        inside = queries.in_block[:, None] * SHAPE.other_block + keys.in_block[None, :]
    return first + inside


@triton.jit
def add_bias(
    scores,
    queries,
    keys,
    step,
    flat_head,
    mask,
    scoring,
    sizes,
    SHAPE: tl.constexpr,
    BY_KEYS: tl.constexpr,
):
    """The scores are [key, query] if `BY_KEYS`, and otherwise [query, key]."""
    batch, head = flat_head // sizes.heads, flat_head % sizes.heads
    first = batch.to(tl.int64) * scoring.bias_batch + head.to(tl.int64) * scoring.bias_head
    QUERIES: tl.constexpr = 0 if BY_KEYS else 1
    if scoring.distance_bias is not None:
        distance = tl.expand_dims(keys.in_mask, 1 - QUERIES) - tl.expand_dims(
            queries.in_mask, QUERIES
        )
        place = tl.minimum(tl.maximum(distance + scoring.bias_reach, 0), 2 * scoring.bias_reach)
        scores += tl.load(scoring.distance_bias + first + place)
    if scoring.block_bias is not None:
        exists = tl.expand_dims(keys.exists, 1 - QUERIES) & tl.expand_dims(queries.exists, QUERIES)
        places = locate_in_blocks(queries, keys, step, mask, SHAPE, BY_KEYS)
        scores += tl.load(scoring.block_bias + first + places, exists, 0.0)
    return scores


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
