"""The softmax of stored scores, over the keys that each query may see.

The tensors are the scores and the weights, whose rows are blocks, each stored as [key][query].
Masked places, those outside the mask, and a query that sees nothing get zeros. A task is `share`
block rows of one head.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from blockwright.cpu.attention.arguments import AttentionContext, AttentionSpec, Head, Keys
from blockwright.cpu.attention.scores import MINUS_INFINITY, Visibility, lowest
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
        ctx = AttentionContext(k, AttentionSpec(self.dtype, 0, 0))
        with ctx.row_tasks() as (head, row), k.loop(ctx.plan.block_queries, step=_WIDTH) as start:
            self._emit_chunk(ctx, head, row, start)

    def _emit_chunk(self, ctx: AttentionContext, head: Head, row: Value, start: Value) -> None:
        k, plan, real = ctx.k, ctx.plan, ctx.spec.real
        chunk, lanes_left = ctx.queries(row).part(start, _WIDTH), plan.block_queries - start
        chunk = replace(chunk, count=chunk.count.at_least(0))
        scale, inside = ctx.scale(), k.first_lanes(chunk.count, _WIDTH)

        def for_each_key(keys: Keys, visit: Callable[[Value, Value], None]) -> None:
            visible = Visibility(ctx, keys, chunk)
            scores = ctx.stored_block(SCORES, head, keys, start)
            for masked, applies in visible.cases():
                with k.when(applies), k.loop(keys.count, name="key") as key:
                    score = scores.at(key).load_first(lanes_left, _WIDTH) * scale
                    is_visible = visible.lanes(key, _WIDTH) if masked else inside
                    visit(key, score.where(is_visible, MINUS_INFINITY))

        maximum = k.variable(k.constant(lowest(real), real, _WIDTH))
        total = k.accumulator(real, _WIDTH)
        with ctx.key_blocks(head, row) as keys:
            for_each_key(keys, lambda _, score: maximum.set(maximum.at_least(score)))
        with ctx.key_blocks(head, row) as keys:
            for_each_key(keys, lambda _, score: total.set(total + exp(score - maximum)))
        reciprocal = (1 / total).where(~total.equals(0), 0)
        with ctx.key_blocks(head, row) as keys:
            weights = ctx.stored_block(WEIGHTS, head, keys, start)

            def write(key: Value, score: Value) -> None:
                weight = (exp(score - maximum) * reciprocal).where(~score.equals(MINUS_INFINITY), 0)
                weights.at(key).store_first(lanes_left, weight)

            for_each_key(keys, write)
            with k.loop(plan.block_keys, start=keys.count, name="outside") as key:
                weights.at(key).store_first(lanes_left, reciprocal.like(0))
