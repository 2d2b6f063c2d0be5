"""What happens to a score between the two products: the mask, the cap, biases and dropout."""

import math
from typing import NamedTuple

import numpy as np

from blockwright.cpu.attention.arguments import BIAS_MARGIN, AttentionContext, Head, Keys, Queries
from blockwright.cpu.common.exponential import tanh
from blockwright.cpu.common.hashing import scramble
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.prefetch import fetch_row
from blockwright.jit.call import decode_double
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, i8, i32, i64
from blockwright.jit.values import Value
from blockwright.layout.geometry import MAX_BLOCK

MINUS_INFINITY = -math.inf
_SPARE_WORDS = 32  # so that they can be read in whole vectors


def lowest(real: Scalar) -> float:
    """Where a running maximum starts. Being finite, it never makes inf - inf."""
    return float(np.finfo(f"f{real.size}").min)


class Visibility:
    """Which of at most 32 queries may see each key of a block.

    None sees a key outside `first` up to `end`. `words` is filled only if `is_partial`.
    """

    def __init__(self, ctx: AttentionContext, keys: Keys, queries: Queries) -> None:
        k, plan = ctx.k, ctx.plan
        self.k, self.is_partial = k, (keys.pattern >= 0) | keys.has_padding
        self.words = k.array(i32, MAX_BLOCK + _SPARE_WORDS)
        first, end = k.variable(0), k.variable(keys.count)
        with k.when(self.is_partial):
            pitch = (plan.block_queries + 31) // 32 * 4
            start = (keys.pattern * plan.block_keys + keys.in_block) * pitch + queries.in_block // 8
            bits = Matrix(Pointer(plan.bits, i8) + start, pitch)
            bits = bits.where(keys.pattern >= 0, Matrix(ctx.ones.to(i8), 0))
            present = (k.index(1) << queries.count) - 1
            first.set(keys.count)
            end.set(0)
            with k.loop(keys.count, name="words") as key:
                word = (bits.at(key).to(i64).load() >> queries.in_block % 8) & present
                word = k.index(0).where(keys.is_kept.at(key).load().equals(0), word)
                self.words[key] = word
                first.set(first.where(word.equals(0), key.at_most(first)))
                end.set(end.where(word.equals(0), key + 1))
        self.first, self.end = first.at_most(end), end.get()

    def lanes(self, key: Value, width: int) -> Value:
        lane_bit = self.k.constant(1, i32, width) << self.k.lane_numbers(width)
        return ~(lane_bit & (self.words + key).load()).equals(0)

    def cases(self) -> list[tuple[bool, Value]]:
        """For emitting a loop once with the mask and once without."""
        return [(False, ~self.is_partial), (True, self.is_partial)]


class ModifiedScore(NamedTuple):
    score: Value
    derivative: Value | None


class ScoreModifiers:
    """The soft cap, and then ALiBi and any learned bias."""

    def __init__(self, ctx: AttentionContext, head: Head) -> None:
        self._ctx, self._head, self._spec, plan = ctx, head, ctx.spec, ctx.plan
        is_learned = ctx.spec.distance_bias or ctx.spec.block_bias
        self.is_identity = not (ctx.spec.softcap or ctx.spec.alibi or is_learned)
        if is_learned:
            learned = ctx.learned
            first = head.batch * learned.bias_batch + head.number * learned.bias_head
            self._bias = Pointer(learned.bias, ctx.spec.real) + first
        self._cap = decode_double(plan.softcap, ctx.spec.real)
        self._per_cap = 1 / self._cap
        if ctx.spec.alibi:
            slopes = Pointer(ctx.call.slopes, ctx.spec.real)
            self._slope = slopes[head.batch * plan.heads + head.number]

    def apply(self, score: Value, distance: Value, *, along_keys: bool = False) -> ModifiedScore:
        """`distance` is query - key in the first lane."""
        derivative = None
        if self._spec.softcap:
            squashed = tanh(score * self._per_cap)
            score, derivative = squashed * self._cap, 1 - squashed * squashed
        if self._spec.alibi:
            score = score - _absolute_distances(distance, score, along_keys) * self._slope
        if self._spec.distance_bias and along_keys:
            rising = (self._bias + self._table_place(distance - (score.lanes - 1))).load(
                score.lanes
            )
            score = score + rising.shuffle(range(score.lanes)[::-1])
        elif self._spec.distance_bias:
            score = score + (self._bias + self._table_place(distance)).load(score.lanes)
        return ModifiedScore(score, derivative)

    def apply_to_chunk(self, score: Value, keys: Keys, chunk: Queries, key: Value) -> ModifiedScore:
        """For one of a block's keys."""
        modified = self.apply(score, chunk.position - keys.position - key)
        if not self._spec.block_bias:
            return modified
        row = self._bias + self._block_place(keys, chunk, key)
        self._fetch_next_block(row, score.lanes)
        return modified._replace(score=modified.score + row.load_first(chunk.count, score.lanes))

    def _fetch_next_block(self, row: Pointer, lanes: int) -> None:
        """Each value is read once, so it comes from memory."""
        plan = self._ctx.plan
        fetch_row(row + plan.block_keys * plan.block_queries, lanes, level=2)

    def _table_place(self, distance: Value) -> Value:
        size = self._ctx.learned.bias_size
        return (distance + size // 2).at_least(0).at_most(size - BIAS_MARGIN)

    def _block_place(self, keys: Keys, chunk: Queries, key: Value) -> Value:
        plan, block = self._ctx.plan, keys.number - self._ctx.row_start(self._head, 0)
        return (block * plan.block_keys + keys.in_block + key) * plan.block_queries + chunk.in_block

    def add_gradients(self, grad: Value, keys: Keys, chunk: Queries, key: Value) -> None:
        """`grad` is that of the modified scores, with zeros for the queries that are not there."""
        ctx, (batch, head), spec = self._ctx, self._head, self._spec
        learned, distance = ctx.learned, chunk.position - keys.position - key
        own = (batch * ctx.plan.share + ctx.task % ctx.plan.share) * ctx.plan.heads + head
        if spec.slopes_grad:
            to = Pointer(learned.slopes_grad, spec.real) + own * BIAS_MARGIN
            to.store(to.load(grad.lanes) - grad * _absolute_distances(distance, grad, False))
        if spec.bias_grad and spec.distance_bias:
            place = own * learned.bias_size + self._table_place(distance)
            to = Pointer(learned.bias_grad, spec.real) + place
            to.store(to.load(grad.lanes) + grad)
        elif spec.bias_grad:
            first = (batch // learned.batch_run * ctx.plan.heads + head) * learned.bias_size
            to = Pointer(learned.bias_grad, spec.real) + (
                first + self._block_place(keys, chunk, key)
            )
            self._fetch_next_block(to, grad.lanes)
            to.store_first(chunk.count, to.load_first(chunk.count, grad.lanes) + grad)


def _absolute_distances(first: Value, like: Value, along_keys: bool) -> Value:
    lanes, start = like.k.lane_numbers(like.lanes), first.cast("trunc", i32)
    return abs((start - lanes if along_keys else start + lanes).cast("sitofp", like.scalar))


def table_places(size: int) -> np.ndarray:
    """For each element of the kernels' table, its place in a user's, which is by key less query."""
    return np.arange(size + BIAS_MARGIN - 1, -BIAS_MARGIN - 1, -1).clip(0, size - 1)


class AttentionDropout:
    """A hash of the seed, head, query and key, so neither tiles nor threads change the draw."""

    def __init__(self, ctx: AttentionContext, head: Head, queries: Queries, width: int) -> None:
        self._is_on, plan = ctx.spec.dropout, ctx.plan
        if not self._is_on:
            return
        seed = ctx.call.seed
        words = seed, seed >> 32, head.batch * plan.heads + head.number, queries.position
        low, self._high, number, position, self._least = (
            word.cast("trunc", i32) for word in (*words, plan.drop_below - 1)
        )
        stream = scramble(scramble(low) + number)
        self._rows = scramble(scramble(ctx.k.lane_numbers(width) + position) ^ stream)
        self._scale = decode_double(plan.kept_scale, ctx.spec.real)

    def apply(self, key: Value, *weights: Value) -> list[Value]:
        if not self._is_on:
            return list(weights)
        column = scramble(key.cast("trunc", i32) ^ self._high)
        kept = scramble(self._rows + column) >> 1 > self._least
        return [(weight * self._scale).where(kept, 0) for weight in weights]
