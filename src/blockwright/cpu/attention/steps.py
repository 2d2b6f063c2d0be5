"""Attention's products on their own, with the scores stored as in `softmax`.

They take whole blocks, full or partial. What lies outside the mask is written as zeros and ignored
when read. The features number `head_dim`.
"""

from dataclasses import dataclass

from blockwright.core.integers import round_up
from blockwright.cpu.attention.arguments import AttentionContext, AttentionSpec, Keys
from blockwright.cpu.attention.products import (
    Factors,
    QueryChunks,
    chunks_size,
    multiply,
    prefetch_next,
)
from blockwright.cpu.attention.rows import QueryRows, VisibleRanges, by_key
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE
from blockwright.jit.values import Value
from blockwright.layout.geometry import Pair

BLOCKS, BY_QUERY, BY_KEY = range(3)
_QUERIES, _BLOCK, _KEYS = range(3)


@dataclass(frozen=True)
class _StoredScoresKernel:
    spec: AttentionSpec
    tile: AttentionTile

    @property
    def name(self) -> str:
        return f"{type(self).__name__.lower()}_{self.spec.name}"

    def scratch(self, block: Pair) -> list[int]:
        (queries, keys), width, size = block, self.tile.width, self.spec.head_dim
        return [
            max(chunks_size(width, queries, size), queries * self.spec.padded_size(size)),
            keys * round_up(queries, width),
            keys * size + CACHE_LINE,
        ]

    def _load_weights(self, stored: Matrix, keys: Keys, count: Value, to: Matrix) -> None:
        with count.k.loop(keys.count, name="read") as key:
            to.at(key).store(stored.at(key).load_first(count, self.tile.width))


class ScoreBlocks(_StoredScoresKernel):
    """blocks = scale by_query @ by_key.T. A task is `share` block rows of one head."""

    def emit(self, k: Builder) -> None:
        ctx, tile = AttentionContext(k, self.spec), self.tile
        width, size = tile.width, self.spec.head_dim
        q, scores = QueryChunks(k, ctx.area(_QUERIES), width, size), Matrix(ctx.area(_BLOCK), width)
        with ctx.row_tasks() as (head, row):
            queries, all_keys = ctx.queries(row), ctx.matrix(BY_KEY, ctx.key_head(head))
            q.fill(ctx.matrix(BY_QUERY, head), queries)
            with ctx.key_blocks(head, row) as keys:
                rows = ctx.stage_block(all_keys, keys, size, ctx.area(_KEYS))
                prefetch = prefetch_next(ctx, all_keys, keys, size)
                with k.loop(ctx.plan.block_queries, step=width, name="chunk") as start:
                    with k.when(start < queries.count):
                        factors = Factors(rows.start, size, 1, q[start], size)
                        multiply(ctx, tile, factors, (0, keys.count), scores, prefetch=prefetch)
                    stored = ctx.stored_block(BLOCKS, head, keys, start)
                    inside = k.first_lanes((queries.count - start).at_least(0), width)
                    with k.loop(ctx.plan.block_keys, name="write") as key:
                        score = scores.at(key).load(width) * ctx.scale()
                        score = score.where(inside & (key < keys.count), 0)
                        stored.at(key).store_first(ctx.plan.block_queries - start, score)


class WeightedSum(_StoredScoresKernel):
    """by_query = scale blocks @ by_key. A task is `share` block rows of one head."""

    def emit(self, k: Builder) -> None:
        ctx, tile = AttentionContext(k, self.spec), self.tile
        width, size = tile.width, self.spec.head_dim
        out = QueryChunks(k, ctx.area(_QUERIES), width, size)
        weights = Matrix(ctx.area(_BLOCK), width)
        with ctx.row_tasks() as (head, row):
            queries, values = ctx.queries(row), ctx.matrix(BY_KEY, ctx.key_head(head))
            out.clear(queries)
            with ctx.key_blocks(head, row) as keys:
                rows = ctx.stage_block(values, keys, size, ctx.area(_KEYS))
                prefetch = prefetch_next(ctx, values, keys, size)
                with k.loop(queries.count, step=width, name="chunk") as start:
                    stored = ctx.stored_block(BLOCKS, head, keys, start)
                    self._load_weights(stored, keys, queries.count - start, weights)
                    factors = Factors(rows.start, 1, size, weights, keys.count)
                    multiply(
                        ctx, tile, factors, (0, size), out[start], adds=True, prefetch=prefetch
                    )
            with k.loop(queries.count, step=width, name="finish") as start:
                out.transform(start, lambda total: total * ctx.scale())
            out.drain(ctx.matrix(BY_QUERY, head), queries)


class WeightedSumTransposed(_StoredScoresKernel):
    """by_key = scale blocks.T @ by_query, as `AttentionContext.key_head_tasks` describes."""

    def emit(self, k: Builder) -> None:
        ctx, tile = AttentionContext(k, self.spec), self.tile
        with ctx.key_head_tasks(BY_KEY) as (head, row, (sums,)):
            queries = ctx.queries(row)
            size = self.spec.head_dim
            rows = QueryRows(ctx, tile, ctx.area(_QUERIES), queries, size, ctx.scale())
            rows.fill(ctx.matrix(BY_QUERY, head))
            with ctx.key_blocks(head, row) as keys:
                ranges = VisibleRanges(k, tile.width, keys)
                with k.loop(queries.count, step=tile.width, name="chunk") as start:
                    stored = ctx.stored_block(BLOCKS, head, keys, start)
                    weights = by_key(ctx, tile, ctx.area(_BLOCK), start)
                    self._load_weights(stored, keys, queries.count - start, weights)
                    ranges.record(start, 0, keys.count)
                rows.add_product(ctx.area(_BLOCK), ranges, sums.from_(keys.first))
