"""Cutting a layout into tasks with equal numbers of blocks, and into spans."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.blocking import Blocking
from blockwright.cpu.sparse.arguments import Extents, SparseTask
from blockwright.layout import Layout
from blockwright.layout.geometry import Indices

_PARTITIONS_KEPT = 16


class WeightPartition(NamedTuple):
    """A layout in parts, each a range of strips and of spans. `SparsePlan` explains the tables."""

    parts: list[tuple[int, int, int, int]]
    block_counts: list[int]
    span_edges: Indices
    bounds: Indices
    segment_blocks: int


def _split_edges(counts: NDArray[Any], shares: tuple[int, ...]) -> list[int]:
    """Cut `counts` into runs whose sums follow `shares`. Even a count of zero costs a little."""
    costs = counts + 0.25
    targets = costs.sum() * np.cumsum(shares[:-1]) / sum(shares)
    inner = np.searchsorted(np.cumsum(costs) - costs / 2, targets)
    return [0, *sorted({*map(int, inner)} - {0, len(counts)}), len(counts)]


def _partition(
    layout: Layout, parts: tuple[int, ...], spans: int, by_columns: bool
) -> WeightPartition:
    strips, grid_cols = layout.grid
    if by_columns:
        shares = _split_edges(np.bincount(layout.block_cols, minlength=grid_cols), parts)
    else:
        shares = [0, grid_cols]
    widest = max(ceil_div(grid_cols, spans), 1)
    edges, first_spans = [0], [0]
    for first, end in pairwise(shares):
        count = max(ceil_div(end - first, widest), 1)
        edges += [first + (end - first) * (i + 1) // count for i in range(count)]
        first_spans.append(len(edges) - 1)

    row_starts = layout.row_starts
    table = np.zeros((len(edges), strips), np.int32)
    table[0], table[-1] = row_starts[:-1], row_starts[1:]
    if len(edges) > 2:
        positions = layout.block_rows.astype(np.int64) * grid_cols + layout.block_cols
        targets = np.arange(strips, dtype=np.int64)[:, None] * grid_cols + edges[1:-1]
        table[1:-1] = np.searchsorted(positions, targets).T

    if by_columns:
        runs = [(0, strips, first, end) for first, end in pairwise(first_spans)]
    else:
        strip_shares = _split_edges(np.diff(row_starts), parts)
        runs = [(first, end, 0, len(edges) - 1) for first, end in pairwise(strip_shares)]
    sizes = np.diff(table, axis=0)
    counts = [int(sizes[c:d, a:b].sum()) for a, b, c, d in runs]
    return WeightPartition(
        runs, counts, np.array(edges, np.int32), table, int(sizes.max(initial=0))
    )


def partition_weight(layout: Layout, blocking: Blocking, *, by_columns: bool) -> WeightPartition:
    """Share the weight among tasks by its block columns, or else by its strips."""
    spans = max(ceil_div(layout.grid[1], ceil_div(blocking.span_cols, layout.block[1])), 1)
    key = blocking.weight_shares, spans, by_columns
    cache: dict[object, WeightPartition] = layout._derived.setdefault(WeightPartition, {})
    partition = cache.get(key)
    if partition is None:
        if len(cache) >= _PARTITIONS_KEPT:
            cache.clear()
        partition = cache[key] = _partition(layout, *key)
    return partition


def make_tasks(partition: WeightPartition, blocking: Blocking) -> list[SparseTask[int]]:
    """The largest come first, so that the small ones go to whichever thread is free."""
    sized = [
        ((end - first) * count, SparseTask(first, end, *part))
        for first, end in pairwise(accumulate(blocking.row_shares, initial=0))
        for part, count in zip(partition.parts, partition.block_counts, strict=True)
        if end > first
    ]
    if not sized:
        return []
    least = sorted((size for size, _ in sized), reverse=True)[: blocking.threads][-1]
    return [task for _, task in sorted(sized, key=lambda sized_task: sized_task[0] < least)]


def largest_extents(layout: Layout, partition: WeightPartition, blocking: Blocking) -> Extents:
    return Extents(
        rows=blocking.panel_rows,
        span_cols=max(b - a for a, b in pairwise(partition.span_edges.tolist())) * layout.block[1],
        spans=max(end - first for _, _, first, end in partition.parts),
        strips=max(end - first for first, end, _, _ in partition.parts),
        segment_blocks=partition.segment_blocks,
    )
