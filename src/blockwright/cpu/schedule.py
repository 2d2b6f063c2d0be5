"""Cutting a layout into tasks with equal numbers of blocks, and into spans."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockwright.cpu.job import Extents, Task
from blockwright.layout import Layout
from blockwright.layout.geometry import Indices, ceil_div
from blockwright.tuning.blocking import Blocking

_CUTS_KEPT = 16


class Cut(NamedTuple):
    """A layout in parts, each a run of strips and a run of spans. See `Plan` for the tables."""

    parts: list[tuple[int, int, int, int]]
    span_edges: Indices
    bounds: Indices
    segment_blocks: int


def _equal_shares(counts: NDArray[Any], parts: int) -> list[int]:
    """Edges of at most `parts` runs that have nearly equal sums. Even an empty item costs a bit."""
    totals = np.cumsum(counts + 0.25)
    if not len(totals):
        return [0, 0]
    middles = totals - (counts + 0.25) / 2
    edges = np.searchsorted(middles, totals[-1] * np.arange(1, parts) / parts)
    return sorted({0, *map(int, edges), len(counts)})


def _cut(layout: Layout, parts: int, spans: int, by_columns: bool) -> Cut:
    strips, grid_cols = layout.grid
    if by_columns:
        shares = _equal_shares(np.bincount(layout.block_cols, minlength=grid_cols), parts)
    else:
        shares = [0, grid_cols]
    widest = max(ceil_div(grid_cols, spans), 1)
    edges, first_spans = [0], [0]
    for first, end in pairwise(shares):
        count = max(ceil_div(end - first, widest), 1)
        edges += [first + (end - first) * (i + 1) // count for i in range(count)]
        first_spans.append(len(edges) - 1)

    row_starts = layout.row_starts
    # The spare entry lets a kernel look one strip ahead from the last.
    bounds = np.zeros(len(edges) * strips + 1, np.int32)
    table = bounds[:-1].reshape(len(edges), strips)
    table[0], table[-1] = row_starts[:-1], row_starts[1:]
    if len(edges) > 2:
        positions = layout.block_rows.astype(np.int64) * grid_cols + layout.block_cols
        wanted = np.arange(strips, dtype=np.int64)[:, None] * grid_cols + edges[1:-1]
        table[1:-1] = np.searchsorted(positions, wanted).T

    if by_columns:
        runs = [(0, strips, first, end) for first, end in pairwise(first_spans)]
    else:
        strip_shares = _equal_shares(np.diff(row_starts), parts)
        runs = [(first, end, 0, len(edges) - 1) for first, end in pairwise(strip_shares)]
    return Cut(runs, np.array(edges, np.int32), bounds, int(np.diff(table, axis=0).max(initial=0)))


def cut(layout: Layout, blocking: Blocking, *, by_columns: bool) -> Cut:
    """Share the weight among tasks by its block columns, or else by its strips."""
    spans = max(ceil_div(layout.grid[1], ceil_div(blocking.span_cols, layout.block[1])), 1)
    key = blocking.weight_parts, spans, by_columns
    known: dict[tuple[int, int, bool], Cut] = layout._derived.setdefault(Cut, {})
    found = known.get(key)
    if found is None:
        if len(known) >= _CUTS_KEPT:
            known.clear()
        found = known[key] = _cut(layout, *key)
    return found


def tasks(parts: Cut, blocking: Blocking, rows: int) -> list[Task[int]]:
    share = max(ceil_div(rows, blocking.row_parts), 1)
    return [
        Task(first, min(first + share, rows), *part)
        for first in range(0, rows, share)
        for part in parts.parts
    ]


def extents(layout: Layout, parts: Cut, blocking: Blocking) -> Extents:
    return Extents(
        rows=blocking.panel_rows,
        span_cols=max(b - a for a, b in pairwise(parts.span_edges.tolist())) * layout.block[1],
        spans=max(end - first for _, _, first, end in parts.parts),
        strips=max(end - first for first, end, _, _ in parts.parts),
        segment_blocks=parts.segment_blocks,
    )
