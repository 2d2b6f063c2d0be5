"""softmax(Q K.T) V, a block at a time, with a running maximum and sum for each query.

The tensors are q, k, v, the output, and two rows of statistics: each query's final maximum and sum.
A bias, if the spec has one, comes last. A query that sees no key gets zeros and a sum of zero.
A task is `share` block rows of one head.

With dot products the weights are rounded to bfloat16, and the scale is applied to sums. A kernel
that also rounds its operands takes a coarser exponential, and its sum is of the rounded weights.
"""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.core.integers import round_up
from blockwright.cpu.attention.arguments import AttentionContext, AttentionSpec, Head, Keys, Queries
from blockwright.cpu.attention.block_row import (
    OUT,
    BlockRow,
    K,
    Q,
    Staged,
    V,
    spare_size,
    staged_size,
)
from blockwright.cpu.attention.products import (
    BlockPrefetcher,
    Factors,
    QueryChunks,
    chunks_size,
    multiply,
    prefetch_next,
)
from blockwright.cpu.attention.scores import MINUS_INFINITY, AttentionDropout, Visibility, lowest
from blockwright.cpu.attention.tiles import KEPT_BLOCKS, AttentionTile
from blockwright.cpu.attention.words import add_halves, by_vector, pair_rows, upper_halves
from blockwright.cpu.common import bfloat16
from blockwright.cpu.common.exponential import coarse_exp2, exp
from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i64
from blockwright.jit.values import Value, Variable, concatenate
from blockwright.layout.geometry import Pair

STATISTICS, BIAS = 4, 5
_LOG2_E = math.log2(math.e)
_TRUNCATION_GAIN = 1 + 2**-8 * _LOG2_E / 2  # what cutting a weight to bfloat16 loses, on average


class _ForwardAreas(NamedTuple, Generic[Field]):
    queries: Field
    outputs: Field
    maxima: Field
    totals: Field
    scores: Field
    keys: Field
    values: Field
    spare: Field


@dataclass(frozen=True)
class Attend:
    spec: AttentionSpec
    tile: AttentionTile

    @property
    def name(self) -> str:
        return f"attend_{self.spec.name}_tile{self.tile.height}x{self.tile.width}"

    def scratch(self, block: Pair) -> _ForwardAreas[int]:
        (queries, keys), width = block, self.tile.width
        sizes = self.spec.head_dim, self.spec.value_size
        slots = KEPT_BLOCKS + 1 if self.spec.dots else 1
        return _ForwardAreas(
            chunks_size(width, queries, sizes[0]),
            chunks_size(width, queries, sizes[1]),
            round_up(queries, width),
            round_up(queries, width),
            (keys + self.spec.dots) * width,
            slots * staged_size(self.spec, keys, sizes[0]),
            slots * staged_size(self.spec, keys, sizes[1]),
            spare_size(self.spec, queries),
        )

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        ctx = AttentionContext(k, self.spec)
        slots = _BlockSlots(ctx) if self.spec.dots else None
        with ctx.row_tasks() as (head, row):
            place = ctx, self.tile, head, ctx.queries(row)
            block_row = _DotBlockRow(*place, slots) if slots else _ForwardBlockRow(*place)
            block_row.begin()
            with ctx.key_blocks(head, row) as keys:
                block_row.attend(keys)
            block_row.finish()


class _ForwardBlockRow(BlockRow):
    areas: _ForwardAreas[Pointer]

    def __init__(
        self, ctx: AttentionContext, tile: AttentionTile, head: Head, queries: Queries
    ) -> None:
        super().__init__(ctx, tile, head, queries, _ForwardAreas)
        self.q = self.operand_chunks(self.areas.queries, ctx.spec.head_dim)
        self.out = QueryChunks(ctx.k, self.areas.outputs, tile.width, ctx.spec.value_size)
        self.scores = Matrix(self.areas.scores, tile.width)

    def begin(self) -> None:
        k, ctx, width, real = self.k, self.ctx, self.tile.width, self.ctx.spec.real
        self.q.fill(ctx.matrix(Q, self.head), self.queries)
        self.out.clear(self.queries)
        with k.loop(self.queries.count, step=width, name="begin") as start:
            if not ctx.spec.dots:
                self.q.transform(start, lambda q: q * ctx.scale())
            (self.areas.maxima + start).store(k.constant(lowest(real), real, width))
            (self.areas.totals + start).store(k.constant(0, real, width))

    def attend(self, keys: Keys) -> None:
        k, ctx, tile = self.k, self.ctx, self.tile
        depth, value_size = ctx.spec.depth(ctx.spec.head_dim), ctx.spec.value_size
        key_rows, value_rows, next_keys, next_values = self.stage(keys)
        with k.loop(self.queries.count, step=tile.width, name="chunk") as start:
            visible = Visibility(ctx, keys, self.queries.part(start, tile.width))
            if ctx.spec.bias:
                self._skip_hidden_keys(keys, visible, start)
            first, end = visible.first, visible.end
            # By the last chunk the next block has come, so fetch the next queries and the outputs.
            is_last = (start > 0) & (start + tile.width >= self.queries.count)
            rows, q_first = ctx.plan.block_queries, self.queries.first
            next_keys.redirect(is_last, ctx.matrix(Q, self.head).from_(q_first - rows), rows)
            next_values.redirect(is_last, ctx.matrix(OUT, self.head).from_(q_first), rows)
            with k.when(first < end, likely=True):
                factors = Factors(key_rows.start, depth, 1, self.q[start], depth)
                maxima = self._score(factors, keys, visible, start, next_values)
                decay = self._softmax(keys, visible, start, *maxima)
                first, end = ctx.spec.steps(first, end)
                weights = self.scores.from_(first)
                factors = Factors(value_rows.at(first), 1, value_size, weights, end - first)
                out, features = self.out[start], (0, value_size)
                multiply(
                    ctx, tile, factors, features, out, adds=True, scale=decay, prefetch=next_keys
                )

    def _load_bias(self, keys: Keys, key: Value, start: Value) -> Value:
        chunk = self.queries.part(start, self.tile.width)
        row = self.ctx.matrix(BIAS, self.head).at(keys.first + key, chunk.first)
        return row.load_first(chunk.count, self.tile.width)

    def _skip_hidden_keys(self, keys: Keys, visible: Visibility, start: Value) -> None:
        """Leave out the keys at either end whose bias is minus infinity, as a causal one's are."""
        k, present = self.k, self.k.first_lanes(self.queries.count - start, self.tile.width)
        first, end = k.variable(visible.end), k.variable(0)
        with k.loop(visible.end, start=visible.first, name="seen") as key:
            is_visible = (~self._load_bias(keys, key, start).equals(MINUS_INFINITY) & present).any()
            first.set(key.at_most(first).where(is_visible, first))
            end.set((key + 1).where(is_visible, end))
        visible.first, visible.end = first.at_most(end), end.get()

    def _score(
        self,
        factors: Factors,
        keys: Keys,
        visible: Visibility,
        start: Value,
        ahead: BlockPrefetcher,
    ) -> tuple[Value, Value]:
        """Store a chunk's final scores. Return each query's maximum without them, and with them."""
        span = visible.first, visible.end
        multiply(self.ctx, self.tile, factors, span, self.scores, prefetch=ahead)
        return self._modify(keys, visible, start, visible.cases())

    def _modify(
        self, keys: Keys, visible: Visibility, start: Value, cases: list[tuple[bool, Value]]
    ) -> tuple[Value, Value]:
        k, width, chunk = self.k, self.tile.width, self.queries.part(start, self.tile.width)
        before = (self.areas.maxima + start).load(width)
        maximum = k.variable(before)
        for masked, applies in cases:
            with k.when(applies), k.loop(visible.end, start=visible.first, name="maximum") as key:
                score = self.scores.at(key).load(width)
                score = self.modifiers.apply_to_chunk(score, keys, chunk, key).score
                if self.ctx.spec.bias:
                    score = score + self._load_bias(keys, key, start)
                if masked:
                    score = score.where(visible.lanes(key, width), MINUS_INFINITY)
                if masked or self.ctx.spec.bias or not self.modifiers.is_identity:
                    self.scores.at(key).store(score)
                maximum.set(maximum.at_least(score))
        return before, maximum.get()

    def _softmax(
        self, keys: Keys, visible: Visibility, start: Value, before: Value, maximum: Value
    ) -> Pointer:
        """Turn the scores into weights, and return how much the earlier ones have shrunk."""
        k, width, chunk = self.k, self.tile.width, self.queries.part(start, self.tile.width)
        maxima, totals = self.areas.maxima + start, self.areas.totals + start
        maxima.store(maximum)
        total = k.accumulator(maximum.scalar, width)
        dropout = AttentionDropout(self.ctx, self.head, chunk, width)
        first, end = self.ctx.spec.steps(visible.first, visible.end)
        with k.loop(end, start=first, name="weights") as step:
            self.scores.at(step).store(self._weigh(keys, step, maximum, total, dropout))
        decay = k.array(maximum.scalar, width)
        decay.store(exp(self._natural(before - maximum)))
        totals.store(totals.load(width) * decay.load(width) + total)
        return decay

    def _weigh(
        self, keys: Keys, step: Value, maximum: Value, total: Variable, dropout: AttentionDropout
    ) -> Value:
        """The weights for one step of the sum over the keys. They are added to `total`."""
        weight = exp(self.scores.at(step).load(self.tile.width) - maximum)
        total += weight
        return dropout.apply(keys.position + step, weight)[0]

    def _natural(self, score: Value) -> Value:
        """A stored score as an exponent of e."""
        return score

    def finish(self) -> None:
        k, ctx, width = self.k, self.ctx, self.tile.width
        with k.loop(self.queries.count, step=width, name="finish") as start:
            chunk, total = self.queries.part(start, width), (self.areas.totals + start).load(width)
            reciprocal = 1 / total
            self.out.transform(start, lambda out: (out * reciprocal).where(~total.equals(0), 0))
            statistics = ctx.matrix(STATISTICS, self.head, ctx.spec.real)
            maximum = self._natural((self.areas.maxima + start).load(width))
            for row, value in enumerate((maximum, total)):
                statistics.at(row, chunk.first).store_first(chunk.count, value)
        self.out.drain(ctx.matrix(OUT, self.head), self.queries)


class _BlockSlots:
    """Where a task's blocks lie as words, so that its later block rows find them there.

    The first `KEPT_BLOCKS` have a slot each, and the rest take turns in one more.
    """

    def __init__(self, ctx: AttentionContext) -> None:
        self._plan, self._first_keys = ctx.plan, ctx.k.array(i64, KEPT_BLOCKS + 1)
        self._first_keys.store(ctx.k.constant(-1, i64, KEPT_BLOCKS + 1))

    def claim(self, keys: Keys) -> tuple[Value, Value]:
        """The block's slot, and whether the block is already there."""
        slot = (keys.first // self._plan.block_keys).at_most(KEPT_BLOCKS)
        slot = slot.where(self._plan.share > 1, 0)
        is_there = self._first_keys[slot].equals(keys.first)
        self._first_keys[slot] = keys.first
        return slot, is_there


class _DotBlockRow(_ForwardBlockRow):
    """Keys are paired along their features, and values and weights along the keys."""

    def __init__(
        self,
        ctx: AttentionContext,
        tile: AttentionTile,
        head: Head,
        queries: Queries,
        slots: _BlockSlots,
    ) -> None:
        super().__init__(ctx, tile, head, queries)
        self._slots, self._is_plain = slots, self.modifiers.is_identity and not ctx.spec.bias
        # Where nothing is added to them, scores are stored as exponents of 2.
        self._is_binary = ctx.spec.rounds and self._is_plain

    def stage(self, keys: Keys) -> Staged:
        ctx, spec, rows = self.ctx, self.ctx.spec, self.ctx.plan.block_keys
        all_keys, all_values = (ctx.matrix(name, ctx.key_head(self.head)) for name in (K, V))
        slot, is_there = self._slots.claim(keys)
        key_slot = self.areas.keys + slot * staged_size(spec, rows, spec.head_dim)
        value_slot = self.areas.values + slot * staged_size(spec, rows, spec.value_size)
        values = Matrix(value_slot, spec.value_size)
        with self.k.when(~is_there):
            ctx.stage_block(all_keys, keys, spec.head_dim, key_slot)
            source = all_values.from_(keys.first)
            pair_rows(source, keys.count, spec.value_size, values, keys.is_kept)
        next_keys = prefetch_next(ctx, all_keys, keys, spec.head_dim)
        next_values = prefetch_next(ctx, all_values, keys, spec.value_size)
        for prefetcher in (next_keys, next_values):
            prefetcher.cancel(is_there)
        return Matrix(key_slot, spec.depth(spec.head_dim)), values, next_keys, next_values

    def _score(
        self,
        factors: Factors,
        keys: Keys,
        visible: Visibility,
        start: Value,
        ahead: BlockPrefetcher,
    ) -> tuple[Value, Value]:
        k, tile, span = self.k, self.tile, (visible.first, visible.end)
        scale = self.ctx.scale() * _LOG2_E if self._is_binary else self.ctx.scale()
        maxima = self.areas.maxima + start
        offsets = range(0, tile.width, tile.lanes)
        tops = {offset: k.variable((maxima + offset).load(tile.lanes)) for offset in offsets}

        def finish(offset: int, sums: Value) -> Value:
            score = sums * scale
            tops[offset].set(tops[offset].at_least(score))
            return score

        # A word at either end may hold a key that is not seen, and that the product leaves alone.
        for key in (visible.first & -bfloat16.PAIR, visible.end):
            self.scores.at(key).store(k.constant(MINUS_INFINITY, f32, tile.width))
        multiply(self.ctx, tile, factors, span, self.scores, prefetch=ahead, finish=finish)
        if not self._is_plain:
            return self._modify(keys, visible, start, visible.cases())
        before, masked = self._modify(keys, visible, start, [(True, visible.is_partial)])
        unmasked = concatenate([top.get() for top in tops.values()])
        return before, masked.where(visible.is_partial, unmasked)

    def _weigh(
        self, keys: Keys, step: Value, maximum: Value, total: Variable, dropout: AttentionDropout
    ) -> Value:
        both = [step * bfloat16.PAIR + i for i in range(bfloat16.PAIR)]
        if not self.ctx.spec.rounds:
            weigh = super()._weigh
            weights = [weigh(keys, key, maximum, total, dropout) for key in both]
            return by_vector(bfloat16.pair, *weights).reinterpret(f32)
        gaps = [self.scores.at(key).load(self.tile.width) - maximum for key in both]
        gaps = gaps if self._is_binary else [gap * _LOG2_E for gap in gaps]
        weights = [by_vector(lambda x: coarse_exp2(x, _TRUNCATION_GAIN), gap) for gap in gaps]
        words = by_vector(upper_halves, *weights)
        total.set(add_halves(total.get(), words))
        return words.reinterpret(f32)

    def _natural(self, score: Value) -> Value:
        if not self._is_binary:
            return score
        return score.where(score.equals(lowest(f32)), score * (1 / _LOG2_E))
