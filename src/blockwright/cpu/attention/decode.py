"""The forward pass for so few queries that they would not fill a vector. It has no dropout.

Vectors run along the features, and keys and values are read in place, whatever their type and
stride. The tensors are those of `forward`. A task is one block row of `share` heads, which have the
same keys and the same mask, so each block comes from memory once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention.arguments import AttentionContext, AttentionSpec, Head, Keys, Queries
from blockwright.cpu.attention.block_row import OUT, K, Q, V
from blockwright.cpu.attention.forward import STATISTICS
from blockwright.cpu.attention.scores import MINUS_INFINITY, ScoreModifiers, Visibility, lowest
from blockwright.cpu.attention.tiles import DecodeTile
from blockwright.cpu.common import panels
from blockwright.cpu.common.exponential import exp
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.prefetch import fetch_row
from blockwright.cpu.common.tiles import SUMS_IN_FLIGHT
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.values import Index, Value
from blockwright.layout.geometry import MAX_BLOCK

_SPARE = 16  # elements after a query's features: its maximum, its sum, and padding


@dataclass(frozen=True)
class Decode:
    spec: AttentionSpec
    tile: DecodeTile

    @property
    def name(self) -> str:
        return f"decode_{self.spec.name}"

    @property
    def _sizes(self) -> list[int]:
        return [self.spec.padded_size(n) for n in (self.spec.head_dim, self.spec.value_size)]

    def scratch(self, queries: int) -> list[int]:
        return [queries * (sum(self._sizes) + _SPARE)]

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        k.require_registers(SUMS_IN_FLIGHT + 2)
        ctx = AttentionContext(k, self.spec)
        plan, real = ctx.plan, self.spec.real
        leader, row = ctx.enter(ctx.task // plan.rows * plan.share), ctx.task % plan.rows
        queries = ctx.queries(row)
        zeros = k.array(self.spec.dtype, self._sizes[1])
        zeros.store(k.constant(0, real, self._sizes[1]))

        @contextmanager
        def for_each_query() -> Iterator[_DecodedQuery]:
            with k.loop(queries.count, name="query") as i, k.loop(plan.share, name="head") as h:
                number = i * plan.share + h
                q = ctx.area(0) + number * (sum(self._sizes) + _SPARE)
                state = q, q + self._sizes[0], q + sum(self._sizes), zeros
                head = Head(leader.batch, leader.number + h)
                yield _DecodedQuery(ctx, head, queries.part(i, 1), number.equals(0), *state)

        with for_each_query() as query:
            query.begin()
        with ctx.key_blocks(leader, row) as keys, for_each_query() as query:
            query.attend(keys)
        with for_each_query() as query:
            query.finish()


@dataclass(frozen=True)
class _DecodedQuery:
    ctx: AttentionContext
    head: Head
    query: Queries
    is_first_reader: Value
    """Whether it is the first to read each block."""
    q: Pointer
    out: Pointer
    statistics: Pointer
    zeros: Pointer
    """A row of values that stands in for one that is masked."""

    def begin(self) -> None:
        ctx, spec = self.ctx, self.ctx.spec
        source = ctx.matrix(Q, self.head).at(self.query.first)
        lanes = spec.padded_size(spec.head_dim)
        self.q.store(source.load_first(spec.head_dim, lanes) * ctx.scale())
        self.out.store(ctx.k.constant(0, spec.real, spec.padded_size(spec.value_size)))
        self.statistics[0], self.statistics[1] = lowest(spec.real), 0

    def attend(self, keys: Keys) -> None:
        ctx, k = self.ctx, self.ctx.k
        visible = Visibility(ctx, keys, self.query)
        all_keys, all_values = (ctx.matrix(name, ctx.key_head(self.head)) for name in (K, V))
        with k.when(visible.first < visible.end, likely=True):
            scores = k.array(ctx.spec.real, MAX_BLOCK + CACHE_LINE)
            values = all_values.from_(keys.first)
            self._score(all_keys.from_(keys.first), values, visible, scores)
            decay = self._softmax(keys, visible, scores)
            self._add_values(values, all_keys.from_(keys.next_first), visible, scores, decay)

    def _score(self, keys: Matrix, values: Matrix, visible: Visibility, scores: Pointer) -> None:
        k, spec = self.ctx.k, self.ctx.spec
        lanes = max(k.target.lanes(spec.real), 4)
        whole = spec.head_dim // lanes * lanes
        with k.loop(visible.end, start=visible.first, step=panels.GROUP, name="score") as first:
            rows = panels.row_pointers(keys, first, visible.end, panels.GROUP)
            with k.when(self.is_first_reader):
                for i in range(panels.GROUP):
                    fetch_row(values.at(first + i), spec.value_size)
            totals = [k.accumulator(spec.real, lanes) for _ in rows]

            def add(feature: Index, count: int) -> None:
                q = (self.q + feature).load(lanes)
                for total, row in zip(totals, rows, strict=True):
                    total += (row + feature).load_first(count, lanes) * q

            with k.loop(whole, step=lanes, name="inner") as feature:
                add(feature, lanes)
            if whole < spec.head_dim:
                add(whole, spec.head_dim - whole)
            a, b, c, d = panels.transpose_pieces([total.fold(4) for total in totals])
            (scores + first).store((a + b) + (c + d))

    def _softmax(self, keys: Keys, visible: Visibility, scores: Pointer) -> Value:
        k, real = self.ctx.k, self.ctx.spec.real
        lanes, before = k.target.lanes(real), self.statistics[0]
        maximum, modifiers = k.variable(before.splat(lanes)), ScoreModifiers(self.ctx, self.head)
        for masked, applies in visible.cases():
            with k.when(applies), k.loop(visible.end, start=visible.first, step=lanes) as key:
                distance = self.query.position - keys.position - key
                score = modifiers.apply((scores + key).load(lanes), distance, along_keys=True).score
                if masked:
                    score = score.where((visible.words + key).load(lanes) > 0, MINUS_INFINITY)
                score = score.where(k.first_lanes(visible.end - key, lanes), MINUS_INFINITY)
                (scores + key).store(score)
                maximum.set(maximum.at_least(score))
        after, total = maximum.get().reduce(Value.at_least), k.accumulator(real, lanes)
        with k.loop(visible.end, start=visible.first, step=lanes, name="weights") as key:
            weight = exp((scores + key).load(lanes) - after)
            total += weight
            (scores + key).store(weight)
        decay = exp(before - after)
        self.statistics[0], self.statistics[1] = after, self.statistics[1] * decay + total.fold(1)
        return decay

    def _add_values(
        self, values: Matrix, next_keys: Matrix, visible: Visibility, weights: Pointer, decay: Value
    ) -> None:
        k, spec = self.ctx.k, self.ctx.spec
        lanes = k.target.lanes(spec.real)
        for first in range(0, spec.value_size, SUMS_IN_FLIGHT * lanes):
            count = min(spec.value_size - first, SUMS_IN_FLIGHT * lanes)
            total = k.accumulator(spec.real, ceil_div(count, lanes) * lanes)
            for masked, applies in visible.cases():
                with k.when(applies), k.loop(visible.end, start=visible.first, name="mix") as key:
                    row = values.at(key)
                    if masked:  # a masked value may be NaN
                        row = row.where(visible.words[key] > 0, self.zeros)
                    elif first == 0:
                        with k.when(self.is_first_reader):
                            fetch_row(next_keys.at(key), spec.head_dim)
                    total += (row + first).load_first(count, total.lanes) * weights[key]
            (self.out + first).store((self.out + first).load(total.lanes) * decay + total)

    def finish(self) -> None:
        ctx, total, size = self.ctx, self.statistics[1], self.ctx.spec.value_size
        out = (self.out.load(size) * (1 / total)).where(~total.equals(0), 0)
        ctx.matrix(OUT, self.head).at(self.query.first).store(out)
        for row in (0, 1):
            to = ctx.matrix(STATISTICS, self.head, ctx.spec.real)
            to.at(row, self.query.first).store(self.statistics[row])
