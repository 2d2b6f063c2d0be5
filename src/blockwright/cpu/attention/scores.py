"""What happens to a score between the two products: the mask, the cap, ALiBi and dropout."""

import math
from typing import NamedTuple

import numpy as np

from blockwright.cpu.attention.arguments import AttentionContext, Head, Keys, Queries
from blockwright.cpu.common.exponential import tanh
from blockwright.cpu.common.hashing import scramble
from blockwright.cpu.common.matrix import Matrix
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
    """The soft cap, and then ALiBi."""

    def __init__(self, ctx: AttentionContext, head: Head) -> None:
        self._spec, plan = ctx.spec, ctx.plan
        self.is_identity = not (ctx.spec.softcap or ctx.spec.alibi)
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
            lanes, start = score.k.lane_numbers(score.lanes), distance.cast("trunc", i32)
            distances = start - lanes if along_keys else start + lanes
            score = score - abs(distances.cast("sitofp", score.scalar)) * self._slope
        return ModifiedScore(score, derivative)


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
