"""softmax(Q K.T) V, a block at a time, with a running maximum and sum for each query.

The tensors are q, k, v, the output, and two rows of statistics: each query's final maximum and sum.
A bias, if the spec has one, comes last. A query that sees no key gets zeros and a sum of zero.
A task is `share` block rows of one head.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.core.integers import round_up
from blockwright.cpu.attention.arguments import AttentionContext, AttentionSpec, Head, Keys, Queries
from blockwright.cpu.attention.block_row import OUT, BlockRow, Q, staging_sizes
from blockwright.cpu.attention.products import Factors, QueryChunks, chunks_size, multiply
from blockwright.cpu.attention.scores import MINUS_INFINITY, AttentionDropout, Visibility, lowest
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.common.exponential import exp
from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field
from blockwright.jit.pointers import Pointer
from blockwright.jit.values import Value
from blockwright.layout.geometry import Pair

STATISTICS, BIAS = 4, 5


class _ForwardAreas(NamedTuple, Generic[Field]):
    queries: Field
    outputs: Field
    maxima: Field
    totals: Field
    scores: Field
    keys: Field
    values: Field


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
        return _ForwardAreas(
            chunks_size(width, queries, sizes[0]),
            chunks_size(width, queries, sizes[1]),
            round_up(queries, width),
            round_up(queries, width),
            keys * width,
            *staging_sizes(self.spec, keys),
        )

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        ctx = AttentionContext(k, self.spec)
        with ctx.row_tasks() as (head, row):
            block_row = _ForwardBlockRow(ctx, self.tile, head, ctx.queries(row))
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
        self.q = QueryChunks(ctx.k, self.areas.queries, tile.width, ctx.spec.head_dim)
        self.out = QueryChunks(ctx.k, self.areas.outputs, tile.width, ctx.spec.value_size)
        self.scores = Matrix(self.areas.scores, tile.width)

    def begin(self) -> None:
        k, ctx, width, real = self.k, self.ctx, self.tile.width, self.ctx.spec.real
        self.q.fill(ctx.matrix(Q, self.head), self.queries)
        self.out.clear(self.queries)
        with k.loop(self.queries.count, step=width, name="begin") as start:
            self.q.transform(start, lambda q: q * ctx.scale())
            (self.areas.maxima + start).store(k.constant(lowest(real), real, width))
            (self.areas.totals + start).store(k.constant(0, real, width))

    def attend(self, keys: Keys) -> None:
        k, ctx, tile = self.k, self.ctx, self.tile
        head_dim, value_size = ctx.spec.head_dim, ctx.spec.value_size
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
                factors = Factors(key_rows.start, head_dim, 1, self.q[start], head_dim)
                multiply(ctx, tile, factors, (first, end), self.scores, prefetch=next_values)
                decay = self._softmax(keys, visible, start)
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

    def _softmax(self, keys: Keys, visible: Visibility, start: Value) -> Pointer:
        """Turn the scores into weights, and return how much the earlier ones have shrunk."""
        k, width, chunk = self.k, self.tile.width, self.queries.part(start, self.tile.width)
        maxima, totals = self.areas.maxima + start, self.areas.totals + start
        before = maxima.load(width)
        maximum = k.variable(before)
        for masked, applies in visible.cases():
            with k.when(applies), k.loop(visible.end, start=visible.first, name="maximum") as key:
                distance = chunk.position - keys.position - key
                score = self.modifiers.apply(self.scores.at(key).load(width), distance).score
                if self.ctx.spec.bias:
                    score = score + self._load_bias(keys, key, start)
                if masked:
                    score = score.where(visible.lanes(key, width), MINUS_INFINITY)
                if masked or self.ctx.spec.bias or not self.modifiers.is_identity:
                    self.scores.at(key).store(score)
                maximum.set(maximum.at_least(score))
        maxima.store(maximum.get())
        total = k.accumulator(maximum.scalar, width)
        dropout = AttentionDropout(self.ctx, self.head, chunk, width)
        with k.loop(visible.end, start=visible.first, name="weights") as key:
            weight = exp(self.scores.at(key).load(width) - maximum)
            total += weight
            self.scores.at(key).store(*dropout.apply(keys.position + key, weight))
        decay = k.array(maximum.scalar, width)
        decay.store(exp(before - maximum))
        totals.store(totals.load(width) * decay.load(width) + total)
        return decay

    def finish(self) -> None:
        k, ctx, width = self.k, self.ctx, self.tile.width
        with k.loop(self.queries.count, step=width, name="finish") as start:
            chunk, total = self.queries.part(start, width), (self.areas.totals + start).load(width)
            reciprocal = 1 / total
            self.out.transform(start, lambda out: (out * reciprocal).where(~total.equals(0), 0))
            statistics = ctx.matrix(STATISTICS, self.head, ctx.spec.real)
            for row, value in enumerate(((self.areas.maxima + start).load(width), total)):
                statistics.at(row, chunk.first).store_first(chunk.count, value)
        self.out.drain(ctx.matrix(OUT, self.head), self.queries)
