"""The gradients of attention in one pass, which recomputes the scores from the log-sum-exp.

`Job.key_head_tasks` describes its tasks, and the gradients of the keys and values. The log-sum-exp
and its gradient are in the type of the arithmetic.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.core.integers import round_up
from blockwright.cpu.attention.arguments import AttentionSpec, Head, Job, Keys, Queries, padded_size
from blockwright.cpu.attention.products import Chunks, Factors, multiply, next_block
from blockwright.cpu.attention.rows import Rows, Seen, by_key
from blockwright.cpu.attention.scores import Allowed, Dropout, Modifiers
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.common.exponential import exp
from blockwright.cpu.sparse.arguments import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.team import Field
from blockwright.jit.values import Value
from blockwright.layout.geometry import Pair

Q, K, V, OUT, LSE, D_OUT, D_LSE, D_Q, D_K, D_V = range(10)


class _Areas(NamedTuple, Generic[Field]):
    queries: Field
    d_out: Field
    d_queries: Field
    query_rows: Field
    d_out_rows: Field
    lse: Field
    centres: Field
    """For each query, the weighted mean of its weights' gradients."""
    weights: Field
    d_scores: Field
    keys: Field
    values: Field


@dataclass(frozen=True)
class AttendGrad:
    form: AttentionSpec
    tile: AttentionTile

    @property
    def name(self) -> str:
        return f"attend_grad_{self.form.name}_tile{self.tile.height}x{self.tile.width}"

    def scratch(self, block: Pair) -> _Areas[int]:
        (queries, keys), width = block, self.tile.width
        sizes, lanes = (self.form.head_dim, self.form.value_size), round_up(queries, width)
        return _Areas(
            Chunks.room(width, queries, sizes[0]),
            Chunks.room(width, queries, sizes[1]),
            Chunks.room(width, queries, max(sizes)),
            queries * padded_size(sizes[0], self.form.real),
            queries * padded_size(sizes[1], self.form.real),
            lanes,
            lanes,
            keys * lanes,
            keys * lanes,
            keys * sizes[0] + CACHE_LINE,
            keys * sizes[1] + CACHE_LINE,
        )

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        job = Job(k, self.form)
        with job.key_head_tasks(D_K, D_V) as (head, row, grads):
            work = _BlockRow(job, self.tile, head, job.queries(row))
            work.begin()
            with job.key_blocks(head, row) as keys:
                work.differentiate(keys, *grads)
            work.finish()


class _BlockRow:
    def __init__(self, job: Job, tile: AttentionTile, head: Head, queries: Queries) -> None:
        k, form, width = job.k, job.form, tile.width
        self.k, self.job, self.tile, self.head, self.queries = k, job, tile, head, queries
        self.room: _Areas[Pointer] = _Areas(*map(job.area, range(len(_Areas._fields))))
        self.q = Chunks(k, self.room.queries, width, form.head_dim)
        self.d_out = Chunks(k, self.room.d_out, width, form.value_size)
        self.d_q = Chunks(k, self.room.d_queries, width, form.head_dim)
        self.q_rows = Rows(job, tile, self.room.query_rows, queries, form.head_dim)
        self.d_out_rows = Rows(job, tile, self.room.d_out_rows, queries, form.value_size)
        self.modifiers, self.scale = Modifiers(job, head), job.number(job.plan.scale)

    def begin(self) -> None:
        k, job, queries, width = self.k, self.job, self.queries, self.tile.width
        q, d_out = job.matrix(Q, self.head), job.matrix(D_OUT, self.head)
        self.q_rows.fill(q, self.scale)
        self.d_out_rows.fill(d_out)
        self.q.fill(q, queries)
        self.d_out.fill(d_out, queries)
        out = Chunks(k, self.room.d_queries, width, job.form.value_size)
        out.fill(job.matrix(OUT, self.head), queries)
        with k.loop(queries.count, step=width, name="begin") as start:
            self.q.change(start, lambda q: q * self.scale)
            chunk, centre = queries.part(start, width), k.accumulator(job.form.real, width)
            with k.loop(job.form.value_size, name="centre") as feature:
                grad = self.d_out[start].at(feature).load(width)
                centre += grad * out[start].at(feature).load(width)
            lse, d_lse = (
                job.matrix(name, self.head, job.form.real).start + chunk.first
                for name in (LSE, D_LSE)
            )
            (self.room.lse + start).store(lse.load_first(chunk.count, width))
            (self.room.centres + start).store(centre - d_lse.load_first(chunk.count, width))
        self.d_q.clear(queries)

    def differentiate(self, keys: Keys, d_keys: Matrix, d_values: Matrix) -> None:
        k, job, tile = self.k, self.job, self.tile
        head_dim, value_size = job.form.head_dim, job.form.value_size
        all_keys, all_values = (job.matrix(name, job.key_head(self.head)) for name in (K, V))
        key_rows = job.plain_block(all_keys, keys, head_dim, self.room.keys)
        value_rows = job.plain_block(all_values, keys, value_size, self.room.values)
        next_keys = next_block(job, all_keys, keys, head_dim)
        next_values = next_block(job, all_values, keys, value_size)
        seen = Seen(k, tile.width, keys)
        with k.loop(self.queries.count, step=tile.width, name="chunk") as start:
            allowed = Allowed(job, keys, self.queries.part(start, tile.width))
            first, end = span = allowed.first, allowed.end
            seen.note(start, first, end)
            with k.when(first < end, likely=True):
                weights = by_key(job, tile, self.room.weights, start)
                d_scores = by_key(job, tile, self.room.d_scores, start)
                factors = Factors(key_rows.start, head_dim, 1, self.q[start], head_dim)
                multiply(job, tile, factors, span, weights, ahead=next_values)
                factors = Factors(value_rows.start, value_size, 1, self.d_out[start], value_size)
                multiply(job, tile, factors, span, d_scores, ahead=next_keys)
                self._through_softmax(keys, allowed, start, weights, d_scores)
                grads = d_scores.from_(first)
                factors = Factors(key_rows.at(first), 1, head_dim, grads, end - first)
                multiply(job, tile, factors, (0, head_dim), self.d_q[start], adds=True)
        self.d_out_rows.add_product(self.room.weights, seen, d_values.from_(keys.first))
        self.q_rows.add_product(self.room.d_scores, seen, d_keys.from_(keys.first))

    def _through_softmax(
        self, keys: Keys, allowed: Allowed, start: Value, weights: Matrix, d_scores: Matrix
    ) -> None:
        """From scores and the weights' gradients, to weights and the scores' gradients."""
        k, width, chunk = self.k, self.tile.width, self.queries.part(start, self.tile.width)
        lse, centre = ((area + start).load(width) for area in (self.room.lse, self.room.centres))
        dropout = Dropout(self.job, self.head, chunk, width)
        for masked, applies in allowed.cases():
            with k.when(applies), k.loop(allowed.end, start=allowed.first, name="softmax") as key:
                behind = chunk.position - keys.position - key
                score, derivative = self.modifiers.apply(weights.at(key).load(width), behind)
                # The forward pass may have been another kernel, which rounded otherwise.
                weight = exp((score - lse).at_most(0))
                kept, grad = dropout.apply(
                    keys.position + key, weight, d_scores.at(key).load(width)
                )
                grad = (grad - centre) * (weight if derivative is None else weight * derivative)
                for to, value in ((weights, kept), (d_scores, grad)):
                    to.at(key).store(value.where(allowed.lanes(key, width), 0) if masked else value)
        for first, end in ((0, allowed.first), (allowed.end, keys.count)):
            with k.loop(end, start=first, name="unseen") as key:
                for to in (weights, d_scores):
                    to.at(key).store(lse.like(0))

    def finish(self) -> None:
        with self.k.loop(self.queries.count, step=self.tile.width, name="finish") as start:
            self.d_q.change(start, lambda grad: grad * self.scale)
        self.d_q.drain(self.job.matrix(D_Q, self.head), self.queries)
