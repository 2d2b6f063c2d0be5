"""The gradients of attention in one pass, which recomputes the scores from the log-sum-exp.

`AttentionContext.key_head_tasks` describes its tasks, and the gradients of the keys and values.
The log-sum-exp and its gradient are in the type of the arithmetic.

A weight taken from the log-sum-exp is off by a factor of e^(the rounding error of the log-sum-exp),
which is unbounded. So a block row with a large one first takes its softmax again.

With dot products, the weights and the scores' gradients are rounded to bfloat16, and the scale is
applied to sums.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.core.integers import round_up
from blockwright.cpu.attention.arguments import AttentionContext, AttentionSpec, Head, Keys, Queries
from blockwright.cpu.attention.block_row import OUT, BlockRow, Q, Staged, spare_size, staged_size
from blockwright.cpu.attention.products import Factors, QueryChunks, chunks_size, multiply
from blockwright.cpu.attention.rows import QueryRows, VisibleRanges, by_key
from blockwright.cpu.attention.scores import MINUS_INFINITY, AttentionDropout, Visibility, lowest
from blockwright.cpu.attention.tiles import AttentionTile, largest_trusted_lse
from blockwright.cpu.attention.words import as_rows, pair_rows
from blockwright.cpu.common import bfloat16
from blockwright.cpu.common.exponential import exp
from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32
from blockwright.jit.values import Value
from blockwright.layout.geometry import Pair

LSE, D_OUT, D_LSE, D_Q, D_K, D_V = range(4, 10)


class _BackwardAreas(NamedTuple, Generic[Field]):
    queries: Field
    d_out: Field
    d_queries: Field
    query_rows: Field
    d_out_rows: Field
    shifts: Field
    factors: Field
    """A weight is e^(score - shift) * factor."""
    centres: Field
    """For each query, the weighted mean of its weights' gradients."""
    weights: Field
    d_scores: Field
    keys: Field
    values: Field
    spare: Field
    key_pairs: Field
    """This and the next are for dot products that sum over the keys."""
    d_score_pairs: Field


@dataclass(frozen=True)
class AttendGrad:
    spec: AttentionSpec
    tile: AttentionTile

    @property
    def name(self) -> str:
        return f"attend_grad_{self.spec.name}_tile{self.tile.height}x{self.tile.width}"

    def scratch(self, block: Pair) -> _BackwardAreas[int]:
        (queries, keys), width = block, self.tile.width
        sizes, lanes = (self.spec.head_dim, self.spec.value_size), round_up(queries, width)
        return _BackwardAreas(
            chunks_size(width, queries, sizes[0]),
            chunks_size(width, queries, sizes[1]),
            chunks_size(width, queries, max(sizes)),
            queries * self.spec.padded_size(sizes[0]),
            queries * self.spec.padded_size(sizes[1]),
            lanes,
            lanes,
            lanes,
            keys * lanes,
            keys * lanes,
            staged_size(self.spec, keys, sizes[0]),
            staged_size(self.spec, keys, sizes[1]),
            spare_size(self.spec, queries),
            staged_size(self.spec, keys, sizes[0]) if self.spec.dots else 0,
            staged_size(self.spec, keys, width) if self.spec.dots else 0,
        )

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        ctx = AttentionContext(k, self.spec)
        with ctx.key_head_tasks(D_K, D_V) as (head, row, grads):
            block_row = _BackwardBlockRow(ctx, self.tile, head, ctx.queries(row))
            is_lse_coarse = block_row.begin()
            with k.when(is_lse_coarse, likely=False):
                block_row.recompute_statistics(row)
            with ctx.key_blocks(head, row) as keys:
                block_row.differentiate(keys, *grads)
            block_row.finish()


class _BackwardBlockRow(BlockRow):
    areas: _BackwardAreas[Pointer]

    def __init__(
        self, ctx: AttentionContext, tile: AttentionTile, head: Head, queries: Queries
    ) -> None:
        super().__init__(ctx, tile, head, queries, _BackwardAreas)
        k, spec, width = ctx.k, ctx.spec, tile.width
        self.q = self.operand_chunks(self.areas.queries, spec.head_dim)
        self.d_out = self.operand_chunks(self.areas.d_out, spec.value_size)
        self.d_q = QueryChunks(k, self.areas.d_queries, width, spec.head_dim)
        self.scale = scale = ctx.scale()
        self.q_rows = QueryRows(ctx, tile, self.areas.query_rows, queries, spec.head_dim, scale)
        self.d_out_rows = QueryRows(ctx, tile, self.areas.d_out_rows, queries, spec.value_size)

    def begin(self) -> Value:
        """Return whether any query's log-sum-exp is too large to give its weights."""
        k, ctx, queries, width = self.k, self.ctx, self.queries, self.tile.width
        q, d_out = ctx.matrix(Q, self.head), ctx.matrix(D_OUT, self.head)
        self.q_rows.fill(q)
        self.d_out_rows.fill(d_out)
        self.q.fill(q, queries)
        self.d_out.fill(d_out, queries)
        out = self.operand_chunks(self.areas.d_queries, ctx.spec.value_size)
        out.fill(ctx.matrix(OUT, self.head), queries)
        is_coarse, limit = k.variable(queries.count < 0), largest_trusted_lse(ctx.spec.dtype.size)
        with k.loop(queries.count, step=width, name="begin") as start:
            if not ctx.spec.dots:
                self.q.transform(start, lambda q: q * self.scale)
            centre = k.accumulator(ctx.spec.real, width)
            with k.loop(ctx.spec.depth(ctx.spec.value_size), name="centre") as step:
                grad, result = (x[start].at(step).load(width) for x in (self.d_out, out))
                if ctx.spec.dots:
                    centre.set(bfloat16.dot(centre.get(), grad, result))
                else:
                    centre += grad * result
            lse, d_lse = (self._load_by_query(name, start) for name in (LSE, D_LSE))
            self._store_statistics(start, lse, lse.like(1), centre - d_lse)
            is_coarse.set(is_coarse | ((abs(lse) > limit) & (lse > MINUS_INFINITY)).any())
        self.d_q.clear(queries)
        return is_coarse.get()

    def _load_by_query(self, tensor: int, start: Value) -> Value:
        chunk = self.queries.part(start, self.tile.width)
        at = self.ctx.matrix(tensor, self.head, self.ctx.spec.real).start + chunk.first
        return at.load_first(chunk.count, self.tile.width)

    def _load_statistics(self, start: Value) -> list[Value]:
        areas = self.areas.shifts, self.areas.factors, self.areas.centres
        return [(area + start).load(self.tile.width) for area in areas]

    def _store_statistics(self, start: Value, shift: Value, factor: Value, centre: Value) -> None:
        (self.areas.shifts + start).store(shift)
        (self.areas.factors + start).store(factor)
        (self.areas.centres + start).store(centre)

    def recompute_statistics(self, row: Value) -> None:
        """From the very scores that `differentiate` will get, so that the weights sum to 1.

        Meanwhile the three hold the maximum, the sum of weights, and that of their gradients.
        """
        k, width, real = self.k, self.tile.width, self.ctx.spec.real
        zero = k.constant(0, real, width)
        with k.loop(self.queries.count, step=width, name="reset") as start:
            self._store_statistics(start, zero.like(lowest(real)), zero, zero)
        with self.ctx.key_blocks(self.head, row) as keys:
            staged = self.stage(keys)
            with k.loop(self.queries.count, step=width, name="chunk") as start:
                visible = Visibility(self.ctx, keys, self.queries.part(start, width))
                with k.when(visible.first < visible.end):
                    products = self._multiply(staged, visible, start)
                    self._add_to_statistics(keys, visible, start, *products)
        with k.loop(self.queries.count, step=width, name="normalise") as start:
            maximum, total, weighted = self._load_statistics(start)
            total = total.where(~total.equals(0), 1)
            centre = weighted / total - self._load_by_query(D_LSE, start)
            self._store_statistics(start, maximum, 1 / total, centre)

    def _add_to_statistics(
        self, keys: Keys, visible: Visibility, start: Value, scores: Matrix, d_weights: Matrix
    ) -> None:
        k, width, chunk = self.k, self.tile.width, self.queries.part(start, self.tile.width)
        before, *sums = self._load_statistics(start)
        maximum = k.variable(before)
        for masked, applies in visible.cases():
            with k.when(applies), k.loop(visible.end, start=visible.first, name="maximum") as key:
                score = self.modifiers.apply_to_chunk(
                    scores.at(key).load(width), keys, chunk, key
                ).score
                if masked:
                    score = score.where(visible.lanes(key, width), MINUS_INFINITY)
                scores.at(key).store(score)
                maximum.set(maximum.at_least(score))
        decay = exp(before - maximum)
        total, weighted = (k.variable(earlier * decay) for earlier in sums)
        dropout = AttentionDropout(self.ctx, self.head, chunk, width)
        with k.loop(visible.end, start=visible.first, name="sums") as key:
            weight = exp(scores.at(key).load(width) - maximum)
            (grad,) = dropout.apply(keys.position + key, d_weights.at(key).load(width))
            total += weight
            weighted += weight * grad.where(weight > 0, 0)  # a masked value may be NaN
        self._store_statistics(start, maximum.get(), total.get(), weighted.get())

    def _multiply(self, staged: Staged, visible: Visibility, start: Value) -> tuple[Matrix, Matrix]:
        """One chunk's scores, and the gradients of its weights."""
        ctx, tile, span = self.ctx, self.tile, (visible.first, visible.end)
        key_depth, value_depth = map(ctx.spec.depth, (ctx.spec.head_dim, ctx.spec.value_size))
        key_rows, value_rows, next_keys, next_values = staged
        scores = by_key(ctx, tile, self.areas.weights, start)
        d_weights = by_key(ctx, tile, self.areas.d_scores, start)
        factors = Factors(key_rows.start, key_depth, 1, self.q[start], key_depth)
        multiply(ctx, tile, factors, span, scores, prefetch=next_values, finish=self._scaled)
        factors = Factors(value_rows.start, value_depth, 1, self.d_out[start], value_depth)
        multiply(ctx, tile, factors, span, d_weights, prefetch=next_keys)
        return scores, d_weights

    def _scaled(self, _: int, sums: Value) -> Value:
        return sums * self.scale

    def _by_steps(self, rows: Matrix, keys: Keys, size: int, area: Pointer) -> Matrix:
        """With a row for each step of a sum over the keys."""
        if not self.ctx.spec.dots:
            return rows
        pair_rows(as_rows(rows), keys.count, size, words := Matrix(area, size))
        return words

    def differentiate(self, keys: Keys, d_keys: Matrix, d_values: Matrix) -> None:
        k, ctx, tile, head_dim = self.k, self.ctx, self.tile, self.ctx.spec.head_dim
        key_rows, *_ = staged = self.stage(keys)
        key_rows = self._by_steps(key_rows, keys, head_dim, self.areas.key_pairs)
        ranges = VisibleRanges(k, tile.width, keys)
        with k.loop(self.queries.count, step=tile.width, name="chunk") as start:
            visible = Visibility(ctx, keys, self.queries.part(start, tile.width))
            first, end = visible.first, visible.end
            ranges.record(start, first, end)
            with k.when(first < end, likely=True):
                weights, d_scores = self._multiply(staged, visible, start)
                self._softmax_backward(keys, visible, start, weights, d_scores)
                grads = self._by_steps(d_scores, keys, tile.width, self.areas.d_score_pairs)
                first, end = ctx.spec.steps(first, end)
                factors = Factors(key_rows.at(first), 1, head_dim, grads.from_(first), end - first)
                multiply(ctx, tile, factors, (0, head_dim), self.d_q[start], adds=True)
        self.d_out_rows.add_product(self.areas.weights, ranges, d_values.from_(keys.first))
        self.q_rows.add_product(self.areas.d_scores, ranges, d_keys.from_(keys.first))

    def _softmax_backward(
        self, keys: Keys, visible: Visibility, start: Value, weights: Matrix, d_scores: Matrix
    ) -> None:
        """From scores and the weights' gradients, to weights and the scores' gradients."""
        k, width, chunk = self.k, self.tile.width, self.queries.part(start, self.tile.width)
        shift, factor, centre = self._load_statistics(start)
        is_present = k.first_lanes(chunk.count, width)
        if self.ctx.spec.has_bias_arguments:  # a bias of minus infinity may hide every key
            shift = shift.at_least(lowest(shift.scalar))
        dropout = AttentionDropout(self.ctx, self.head, chunk, width)
        for masked, applies in visible.cases():
            with k.when(applies), k.loop(visible.end, start=visible.first, name="softmax") as key:
                score = weights.at(key).load(width)
                score, derivative = self.modifiers.apply_to_chunk(score, keys, chunk, key)
                # The forward pass may have been another kernel, which rounded otherwise.
                # Clamping first also keeps the subtraction from fusing with an unrounded product.
                weight = exp(score.at_most(shift) - shift) * factor
                kept, grad = dropout.apply(
                    keys.position + key, weight, d_scores.at(key).load(width)
                )
                if self.ctx.spec.bias_grad or self.ctx.spec.slopes_grad:
                    is_seen = visible.lanes(key, width) if masked else is_present
                    d_modified = ((grad - centre) * weight).where(is_seen, 0)
                    self.modifiers.add_gradients(d_modified, keys, chunk, key)
                grad = (grad - centre) * (weight if derivative is None else weight * derivative)
                for to, value in ((weights, kept), (d_scores, grad)):
                    value = value.where(visible.lanes(key, width), 0) if masked else value
                    if self.ctx.spec.dots:
                        value = bfloat16.narrow(value).reinterpret(f32)
                    to.at(key).store(value)
        for first, end in ((0, visible.first), (visible.end, keys.count)):
            with k.loop(end, start=first, name="unseen") as key:
                for to in (weights, d_scores):
                    to.at(key).store(shift.like(0))

    def finish(self) -> None:
        with self.k.loop(self.queries.count, step=self.tile.width, name="finish") as start:
            self.d_q.transform(start, lambda grad: grad * self.scale)
        self.d_q.drain(self.ctx.matrix(D_Q, self.head), self.queries)
