"""What the forward and backward passes share: one block row of one head, and its staged keys."""

from typing import Any

from blockwright.cpu.attention.arguments import (
    AttentionContext,
    AttentionSpec,
    Count,
    Head,
    Keys,
    Queries,
)
from blockwright.cpu.attention.products import (
    BlockPrefetcher,
    QueryChunks,
    QueryWords,
    prefetch_next,
)
from blockwright.cpu.attention.scores import ScoreModifiers
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.pointers import CACHE_LINE, Pointer

Q, K, V, OUT = range(4)
"""The first tensors of either pass."""

Staged = tuple[Matrix, Matrix, BlockPrefetcher, BlockPrefetcher]


def staged_size(spec: AttentionSpec, rows: Count, size: int) -> Count:
    """The elements of scratch for a block's keys or values, paired either way if in words."""
    if not spec.dots:
        return rows * size + CACHE_LINE
    return spec.depth(rows) * (spec.depth(size) * spec.terms) + CACHE_LINE


def spare_size(spec: AttentionSpec, queries: int) -> int:
    """The elements of scratch that `QueryWords` needs beside its own."""
    return staged_size(spec, queries, max(spec.head_dim, spec.value_size)) if spec.dots else 0


class BlockRow:
    """`record` names the pass's scratch areas, among which are `keys`, `values` and `spare`."""

    def __init__(
        self, ctx: AttentionContext, tile: AttentionTile, head: Head, row: Queries, record: Any
    ) -> None:
        self.k, self.ctx, self.tile, self.head, self.queries = ctx.k, ctx, tile, head, row
        self.areas = record(*map(ctx.area, range(len(record._fields))))
        self.modifiers = ScoreModifiers(ctx, head)

    def operand_chunks(self, area: Pointer, size: int) -> QueryChunks:
        """For the vectors of a product that sums over the features."""
        if self.ctx.spec.dots:
            return QueryWords(self.k, area, self.tile.width, size, self.areas.spare)
        return QueryChunks(self.k, area, self.tile.width, size)

    def stage(self, keys: Keys) -> Staged:
        """A block's keys and values, and a prefetcher for each of the next block's."""
        ctx, spec = self.ctx, self.ctx.spec
        all_keys, all_values = (ctx.matrix(name, ctx.key_head(self.head)) for name in (K, V))
        return (
            ctx.stage_block(all_keys, keys, spec.head_dim, self.areas.keys),
            ctx.stage_block(all_values, keys, spec.value_size, self.areas.values),
            prefetch_next(ctx, all_keys, keys, spec.head_dim),
            prefetch_next(ctx, all_values, keys, spec.value_size),
        )
