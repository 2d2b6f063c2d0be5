"""How a product is cut up among caches and threads, chosen by rule."""

import math
from typing import NamedTuple

from blockwright.jit.target import cache_bytes
from blockwright.layout.geometry import ceil_div, round_up
from blockwright.tuning.tiles import X

# A thread must bring about 4 us of work to pay for joining in.
_PRODUCTS_PER_THREAD = 200_000
# Reading a weight takes about as long as multiplying it by this many rows.
_ROWS_PER_READ = 4


class Blocking(NamedTuple):
    threads: int
    row_parts: int
    """Tasks along the batch."""
    weight_parts: int
    """Tasks along the weight, each with an equal share of its blocks."""
    panel_rows: int
    span_cols: int


class Problem(NamedTuple):
    rows: int
    ins: int
    outs: int
    weights: int
    """How many are present."""
    element_bytes: int
    threads: int

    @property
    def useful_threads(self) -> int:
        work = self.weights * (self.rows + _ROWS_PER_READ) + 4 * self.rows * (self.ins + self.outs)
        return max(1, min(self.threads, work // _PRODUCTS_PER_THREAD))


def one_row_at_a_time(problem: Problem) -> Blocking:
    threads = problem.useful_threads
    return Blocking(threads, 1, threads, 1, max(problem.ins, 1))


def panels_and_spans(problem: Problem, tile_rows: int, *, split_rows: bool) -> Blocking:
    """Each panel reads all the weights again, and each span all the outputs. Balance the two."""
    threads, rows, ins = problem.useful_threads, max(problem.rows, 1), max(problem.ins, 1)
    density = max(problem.weights, 1) / (ins * max(problem.outs, 1))
    budget = int(cache_bytes(2) * X.get("l2", 0.5)) // problem.element_bytes
    row_parts = 1
    if split_rows:
        row_parts = max(
            n
            for n in range(1, threads + 1)
            if threads % n == 0 and (n == 1 or rows >= n * X.get("split", 32))
        )
    share = ceil_div(rows, row_parts)
    tallest = max(budget // ins, int(math.sqrt(budget * density * X.get("bias", 0.5))), tile_rows)
    tallest = X.get("panel", min(tallest, 256))
    panels = ceil_div(share, round_up(tallest, tile_rows))
    panel_rows = min(round_up(ceil_div(share, panels), tile_rows), share)
    # However sparse the weight, a segment must hold enough to be worth a visit.
    span_cols = max(budget // round_up(panel_rows, tile_rows), int(32 / density))
    return Blocking(threads, row_parts, threads // row_parts, panel_rows, span_cols)
