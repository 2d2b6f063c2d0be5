"""The forward pass for so few queries that they would not fill a vector. It has no dropout.

Vectors run along the features, and keys and values are read in place, whatever their type and
stride. The tensors are those of `forward`. A task is one block row of `share` heads, which have the
same keys and the same mask, so each block comes from memory once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention.arguments import AttentionSpec, Head, Job, Keys, Queries, padded_size
from blockwright.cpu.attention.forward import OUT, STATISTICS, K, Q, V
from blockwright.cpu.attention.scores import MINUS_INFINITY, Allowed, Modifiers, lowest
from blockwright.cpu.attention.tiles import DecodeTile
from blockwright.cpu.common import panels
from blockwright.cpu.common.exponential import exp
from blockwright.cpu.sparse.arguments import Matrix
from blockwright.cpu.sparse.tiles import SUMS_IN_FLIGHT
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.values import Index, Value
from blockwright.layout.geometry import MAX_BLOCK

_SPARE = 16  # elements after a query's features: its maximum, its sum, and padding


@dataclass(frozen=True)
class Decode:
    form: AttentionSpec
    tile: DecodeTile

    @property
    def name(self) -> str:
        return f"decode_{self.form.name}"

    @property
    def _sizes(self) -> list[int]:
        return [padded_size(n, self.form.real) for n in (self.form.head_dim, self.form.value_size)]

    def scratch(self, queries: int) -> list[int]:
        return [queries * (sum(self._sizes) + _SPARE)]

    def emit(self, k: Builder) -> None:
        k.prefetches = self.tile.prefetch
        k.require_registers(SUMS_IN_FLIGHT + 2)
        job = Job(k, self.form)
        plan, real = job.plan, self.form.real
        leader, row = job.head(job.task // plan.rows * plan.share), job.task % plan.rows
        queries = job.queries(row)
        zeros = k.array(self.form.dtype, self._sizes[1])
        zeros.store(k.constant(0, real, self._sizes[1]))

        @contextmanager
        def each_query() -> Iterator[_Query]:
            with k.loop(queries.count, name="query") as i, k.loop(plan.share, name="head") as h:
                number = i * plan.share + h
                q = job.area(0) + number * (sum(self._sizes) + _SPARE)
                state = q, q + self._sizes[0], q + sum(self._sizes)
                head = Head(leader.batch, leader.number + h)
                yield _Query(job, head, queries.part(i, 1), number.equals(0), *state)

        with each_query() as query:
            query.begin()
        with job.key_blocks(leader, row) as keys, each_query() as query:
            query.attend(keys, zeros)
        with each_query() as query:
            query.finish()


def _largest(vector: Value) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = vector.shuffle(range(half)).at_least(vector.shuffle(range(half, 2 * half)))
    return vector


def _fetch(row: Pointer, size: int) -> None:
    for first in range(0, size, CACHE_LINE // row.element.size):
        (row + first).prefetch()


@dataclass(frozen=True)
class _Query:
    job: Job
    head: Head
    place: Queries
    leads: Value
    """Whether it is the first to read each block."""
    q: Pointer
    out: Pointer
    statistics: Pointer

    def begin(self) -> None:
        job, form = self.job, self.job.form
        source = job.matrix(Q, self.head).at(self.place.first)
        lanes = padded_size(form.head_dim, form.real)
        self.q.store(source.load_first(form.head_dim, lanes) * job.number(job.plan.scale))
        self.out.store(job.k.constant(0, form.real, padded_size(form.value_size, form.real)))
        self.statistics[0], self.statistics[1] = lowest(form.real), 0

    def attend(self, keys: Keys, zeros: Pointer) -> None:
        job, k = self.job, self.job.k
        allowed = Allowed(job, keys, self.place)
        all_keys, all_values = (job.matrix(name, job.key_head(self.head)) for name in (K, V))
        with k.when(allowed.first < allowed.end, likely=True):
            scores = k.array(job.form.real, MAX_BLOCK + CACHE_LINE)
            values = all_values.from_(keys.first)
            self._score(all_keys.from_(keys.first), values, allowed, scores)
            decay = self._soften(keys, allowed, scores)
            self._mix(values, all_keys.from_(keys.next_first), allowed, scores, decay, zeros)

    def _score(self, keys: Matrix, values: Matrix, allowed: Allowed, scores: Pointer) -> None:
        k, form = self.job.k, self.job.form
        lanes = max(k.target.lanes(form.real), 4)
        whole = form.head_dim // lanes * lanes
        with k.loop(allowed.end, start=allowed.first, step=panels.GROUP, name="score") as first:
            rows = panels.row_pointers(keys, first, allowed.end, panels.GROUP)
            with k.when(self.leads):
                for i in range(panels.GROUP):
                    _fetch(values.at(first + i), form.value_size)
            totals = [k.accumulator(form.real, lanes) for _ in rows]

            def add(feature: Index, count: int) -> None:
                q = (self.q + feature).load(lanes)
                for total, row in zip(totals, rows, strict=True):
                    total += (row + feature).load_first(count, lanes) * q

            with k.loop(whole, step=lanes, name="inner") as feature:
                add(feature, lanes)
            if whole < form.head_dim:
                add(whole, form.head_dim - whole)
            a, b, c, d = panels.transposed([total.fold(4) for total in totals])
            (scores + first).store((a + b) + (c + d))

    def _soften(self, keys: Keys, allowed: Allowed, scores: Pointer) -> Value:
        k, real = self.job.k, self.job.form.real
        lanes, before = k.target.lanes(real), self.statistics[0]
        most, modifiers = k.variable(before.splat(lanes)), Modifiers(self.job, self.head)
        for masked, applies in allowed.cases():
            with k.when(applies), k.loop(allowed.end, start=allowed.first, step=lanes) as key:
                behind = self.place.position - keys.position - key
                score = modifiers.apply((scores + key).load(lanes), behind, along_keys=True).score
                if masked:
                    score = score.where((allowed.words + key).load(lanes) > 0, MINUS_INFINITY)
                score = score.where(k.first_lanes(allowed.end - key, lanes), MINUS_INFINITY)
                (scores + key).store(score)
                most.set(most.at_least(score))
        after, total = _largest(most.get()), k.accumulator(real, lanes)
        with k.loop(allowed.end, start=allowed.first, step=lanes, name="weights") as key:
            weight = exp((scores + key).load(lanes) - after)
            total += weight
            (scores + key).store(weight)
        decay = exp(before - after)
        self.statistics[0], self.statistics[1] = after, self.statistics[1] * decay + total.fold(1)
        return decay

    def _mix(
        self,
        values: Matrix,
        next_keys: Matrix,
        allowed: Allowed,
        weights: Pointer,
        decay: Value,
        zeros: Pointer,
    ) -> None:
        k, form = self.job.k, self.job.form
        lanes = k.target.lanes(form.real)
        for first in range(0, form.value_size, SUMS_IN_FLIGHT * lanes):
            count = min(form.value_size - first, SUMS_IN_FLIGHT * lanes)
            total = k.accumulator(form.real, ceil_div(count, lanes) * lanes)
            for masked, applies in allowed.cases():
                with k.when(applies), k.loop(allowed.end, start=allowed.first, name="mix") as key:
                    row = values.at(key)
                    if masked:  # what is not seen may be NaN
                        row = row.where(allowed.words[key] > 0, zeros)
                    elif first == 0:
                        with k.when(self.leads):
                            _fetch(next_keys.at(key), form.head_dim)
                    total += (row + first).load_first(count, total.lanes) * weights[key]
            (self.out + first).store((self.out + first).load(total.lanes) * decay + total)

    def finish(self) -> None:
        job, total, size = self.job, self.statistics[1], self.job.form.value_size
        out = (self.out.load(size) * (1 / total)).where(~total.equals(0), 0)
        job.matrix(OUT, self.head).at(self.place.first).store(out)
        for row in (0, 1):
            to = job.matrix(STATISTICS, self.head, job.form.real)
            to.at(row, self.place.first).store(self.statistics[row])
