"""softmax(Q K.T) V, a block at a time, with a running maximum and sum for each query.

The tensors are q, k, v, the output, and two rows of statistics: each query's final maximum and sum.
A bias, if the form has one, comes last. A query that sees no key gets zeros and a sum of zero.
A task is `share` block rows of one head.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.core.integers import round_up
from blockwright.cpu.attention.arguments import AttentionSpec, Head, Job, Keys, Queries
from blockwright.cpu.attention.products import Chunks, Factors, multiply, next_block
from blockwright.cpu.attention.scores import MINUS_INFINITY, Allowed, Dropout, Modifiers, lowest
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.common.exponential import exp
from blockwright.cpu.sparse.arguments import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.team import Field
from blockwright.jit.values import Value
from blockwright.layout.geometry import Pair

Q, K, V, OUT, STATISTICS, BIAS = range(6)


class _Areas(NamedTuple, Generic[Field]):
    queries: Field
    outputs: Field
    maxima: Field
    totals: Field
    scores: Field
    keys: Field
    values: Field


@dataclass(frozen=True)
class Attend:
    form: AttentionSpec
    tile: AttentionTile

    @property
    def name(self) -> str:
        return f"attend_{self.form.name}_tile{self.tile.height}x{self.tile.width}"

    def scratch(self, block: Pair) -> _Areas[int]:
        (queries, keys), width = block, self.tile.width
        sizes = self.form.head_dim, self.form.value_size
        return _Areas(
            Chunks.room(width, queries, sizes[0]),
            Chunks.room(width, queries, sizes[1]),
            round_up(queries, width),
            round_up(queries, width),
            keys * width,
            keys * sizes[0] + CACHE_LINE,
            keys * sizes[1] + CACHE_LINE,
        )

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        job = Job(k, self.form)
        with job.row_tasks() as (head, row):
            work = _BlockRow(job, self.tile, head, job.queries(row))
            work.begin()
            with job.key_blocks(head, row) as keys:
                work.attend(keys)
            work.finish()


class _BlockRow:
    def __init__(self, job: Job, tile: AttentionTile, head: Head, queries: Queries) -> None:
        self.k, self.job, self.tile, self.head, self.queries = job.k, job, tile, head, queries
        self.room: _Areas[Pointer] = _Areas(*map(job.area, range(len(_Areas._fields))))
        self.q = Chunks(job.k, self.room.queries, tile.width, job.form.head_dim)
        self.out = Chunks(job.k, self.room.outputs, tile.width, job.form.value_size)
        self.scores = Matrix(self.room.scores, tile.width)
        self.modifiers = Modifiers(job, head)

    def begin(self) -> None:
        k, job, width = self.k, self.job, self.tile.width
        self.q.fill(job.matrix(Q, self.head), self.queries)
        self.out.clear(self.queries)
        with k.loop(self.queries.count, step=width, name="begin") as start:
            self.q.change(start, lambda q: q * job.number(job.plan.scale))
            (self.room.maxima + start).store(
                k.constant(lowest(job.form.real), job.form.real, width)
            )
            (self.room.totals + start).store(k.constant(0, job.form.real, width))

    def attend(self, keys: Keys) -> None:
        k, job, tile = self.k, self.job, self.tile
        head_dim, value_size = job.form.head_dim, job.form.value_size
        all_keys, all_values = (job.matrix(name, job.key_head(self.head)) for name in (K, V))
        key_rows = job.plain_block(all_keys, keys, head_dim, self.room.keys)
        value_rows = job.plain_block(all_values, keys, value_size, self.room.values)
        next_keys = next_block(job, all_keys, keys, head_dim)
        next_values = next_block(job, all_values, keys, value_size)
        with k.loop(self.queries.count, step=tile.width, name="chunk") as start:
            allowed = Allowed(job, keys, self.queries.part(start, tile.width))
            if job.form.bias:
                self._skip_unseen(keys, allowed, start)
            first, end = allowed.first, allowed.end
            # By the last chunk the next block has come, so fetch the next queries and the outputs.
            spare = (start > 0) & (start + tile.width >= self.queries.count)
            rows = job.plan.block_queries
            next_keys.then(spare, job.matrix(Q, self.head).from_(self.queries.first - rows), rows)
            next_values.then(spare, job.matrix(OUT, self.head).from_(self.queries.first), rows)
            with k.when(first < end, likely=True):
                factors = Factors(key_rows.start, head_dim, 1, self.q[start], head_dim)
                multiply(job, tile, factors, (first, end), self.scores, ahead=next_values)
                decay = self._soften(keys, allowed, start)
                weights = self.scores.from_(first)
                factors = Factors(value_rows.at(first), 1, value_size, weights, end - first)
                out, features = self.out[start], (0, value_size)
                multiply(job, tile, factors, features, out, adds=True, scale=decay, ahead=next_keys)

    def _bias(self, keys: Keys, key: Value, start: Value) -> Value:
        chunk = self.queries.part(start, self.tile.width)
        row = self.job.matrix(BIAS, self.head).at(keys.first + key, chunk.first)
        return row.load_first(chunk.count, self.tile.width)

    def _skip_unseen(self, keys: Keys, allowed: Allowed, start: Value) -> None:
        """Leave out the keys at either end whose bias is minus infinity, as a causal one's are."""
        k, present = self.k, self.k.first_lanes(self.queries.count - start, self.tile.width)
        first, end = k.variable(allowed.end), k.variable(0)
        with k.loop(allowed.end, start=allowed.first, name="seen") as key:
            is_seen = (~self._bias(keys, key, start).equals(MINUS_INFINITY) & present).any()
            first.set(key.at_most(first).where(is_seen, first))
            end.set((key + 1).where(is_seen, end))
        allowed.first, allowed.end = first.at_most(end), end.get()

    def _soften(self, keys: Keys, allowed: Allowed, start: Value) -> Pointer:
        """Turn the scores into weights, and return how much the earlier ones have shrunk."""
        k, width, chunk = self.k, self.tile.width, self.queries.part(start, self.tile.width)
        maxima, totals = self.room.maxima + start, self.room.totals + start
        before = maxima.load(width)
        most = k.variable(before)
        for masked, applies in allowed.cases():
            with k.when(applies), k.loop(allowed.end, start=allowed.first, name="maximum") as key:
                behind = chunk.position - keys.position - key
                score = self.modifiers.apply(self.scores.at(key).load(width), behind).score
                if self.job.form.bias:
                    score = score + self._bias(keys, key, start)
                if masked:
                    score = score.where(allowed.lanes(key, width), MINUS_INFINITY)
                if masked or self.job.form.bias or not self.modifiers.change_nothing:
                    self.scores.at(key).store(score)
                most.set(most.at_least(score))
        maxima.store(most.get())
        total, dropout = (
            k.accumulator(most.scalar, width),
            Dropout(self.job, self.head, chunk, width),
        )
        with k.loop(allowed.end, start=allowed.first, name="weights") as key:
            weight = exp(self.scores.at(key).load(width) - most)
            total += weight
            self.scores.at(key).store(*dropout.apply(keys.position + key, weight))
        decay = k.array(most.scalar, width)
        decay.store(exp(before - most))
        totals.store(totals.load(width) * decay.load(width) + total)
        return decay

    def finish(self) -> None:
        k, job, width = self.k, self.job, self.tile.width
        with k.loop(self.queries.count, step=width, name="finish") as start:
            chunk, total = self.queries.part(start, width), (self.room.totals + start).load(width)
            share = 1 / total
            self.out.change(start, lambda out: (out * share).where(~total.equals(0), 0))
            statistics = job.matrix(STATISTICS, self.head, job.form.real)
            for row, value in enumerate(((self.room.maxima + start).load(width), total)):
                statistics.at(row, chunk.first).store_first(chunk.count, value)
        self.out.drain(job.matrix(OUT, self.head), self.queries)
