"""The softmax of stored scores, over the keys that each query may see.

The tensors are the scores and the weights, whose rows are blocks, each stored as [key][query].
Masked places, those outside the mask, and a query that sees nothing get zeros. A task is `share`
block rows of one head.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from blockwright.cpu.attention.arguments import AttentionSpec, Head, Job, Keys
from blockwright.cpu.attention.scores import MINUS_INFINITY, Allowed, lowest
from blockwright.cpu.common.exponential import exp
from blockwright.jit.builder import Builder
from blockwright.jit.scalars import Scalar
from blockwright.jit.values import Value
from blockwright.layout.geometry import Pair

SCORES, WEIGHTS = range(2)
_WIDTH = 32


@dataclass(frozen=True)
class Softmax:
    dtype: Scalar

    @property
    def name(self) -> str:
        return f"softmax_{self.dtype}"

    def scratch(self, block: Pair) -> list[int]:
        return []

    def emit(self, k: Builder) -> None:
        job = Job(k, AttentionSpec(self.dtype, 0, 0))
        with job.row_tasks() as (head, row), k.loop(job.plan.block_queries, step=_WIDTH) as start:
            self._emit_chunk(job, head, row, start)

    def _emit_chunk(self, job: Job, head: Head, row: Value, start: Value) -> None:
        k, plan, real = job.k, job.plan, job.form.real
        chunk, room = job.queries(row).part(start, _WIDTH), plan.block_queries - start
        chunk = replace(chunk, count=chunk.count.at_least(0))
        scale, inside = job.number(plan.scale), k.first_lanes(chunk.count, _WIDTH)

        def each_key(keys: Keys, use: Callable[[Value, Value], None]) -> None:
            allowed, scores = Allowed(job, keys, chunk), job.stored_block(SCORES, head, keys, start)
            for masked, applies in allowed.cases():
                with k.when(applies), k.loop(keys.count, name="key") as key:
                    score = scores.at(key).load_first(room, _WIDTH) * scale
                    seen = allowed.lanes(key, _WIDTH) if masked else inside
                    use(key, score.where(seen, MINUS_INFINITY))

        most, total = (
            k.variable(k.constant(lowest(real), real, _WIDTH)),
            k.accumulator(real, _WIDTH),
        )
        with job.key_blocks(head, row) as keys:
            each_key(keys, lambda _, score: most.set(most.at_least(score)))
        with job.key_blocks(head, row) as keys:
            each_key(keys, lambda _, score: total.set(total + exp(score - most)))
        share = (1 / total).where(~total.equals(0), 0)
        with job.key_blocks(head, row) as keys:
            weights = job.stored_block(WEIGHTS, head, keys, start)

            def write(key: Value, score: Value) -> None:
                weight = (exp(score - most) * share).where(~score.equals(MINUS_INFINITY), 0)
                weights.at(key).store_first(room, weight)

            each_key(keys, write)
            with k.loop(plan.block_keys, start=keys.count, name="outside") as key:
                weights.at(key).store_first(room, share.like(0))
