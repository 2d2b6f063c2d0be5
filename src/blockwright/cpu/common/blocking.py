"""How a product is cut up among caches and threads, chosen by rule."""

import math
from typing import NamedTuple

from blockwright.core.integers import ceil_div, round_up
from blockwright.jit.target import Target, cache_bytes_per_thread, reachable_l3_bytes
from blockwright.tuning.choice import RULE, Choice

# A thread must bring about 4 us of work to pay for joining in.
PRODUCTS_PER_THREAD = 200_000
# Reading a weight takes about as long as multiplying it by this many rows.
_ROWS_PER_READ = 4

# These were measured on two Zen 3 cores over the grid of `blockwright bench linear`.
# Pages fall unevenly on the cache's sets, so a panel of half the L2 was 2 points of peak slower.
_PANEL_SHARE_OF_L2 = 0.33
_OVERFLOW = 1.4  # of that share, rather than start another span
# Weights come in order, so reading them again costs less than revisiting the outputs does.
_WEIGHT_TO_OUTPUT_COST = 0.3
_MOST_PANEL_ROWS = 256
_ROWS_PER_THREAD = 32
_LEAST_SEGMENT_DEPTH = 32  # however sparse the weight, a segment must be worth a visit
# A further task copies the activations again. From this ratio on, that costs under 2%.
_WEIGHTS_PER_COPY = 256
_SHRINKING_SHARES = (8, 2, 1)
_MOST_SUMS_BYTES = 4 << 20


class Blocking(NamedTuple):
    """There is a task for each share of the rows with each share of the weight's blocks."""

    threads: int
    row_shares: tuple[int, ...]
    """In rows."""
    weight_shares: tuple[int, ...]
    """In proportion to one another."""
    panel_rows: int
    span_cols: int


class ProductSizes(NamedTuple):
    rows: int
    ins: int
    outs: int
    weights: int
    """How many are present."""
    element_bytes: int
    threads: int

    def thread_count(self, choice: Choice) -> int:
        activations = self.rows * (self.ins + self.outs)
        by_rule = useful_threads(self.weights, self.rows, activations, self.threads)
        return choice.thread_count(by_rule, self.threads)


def useful_threads(weights: int, rows: int, activations: int, available: int) -> int:
    return threads_for(work_of(weights, rows, activations), available)


def work_of(weights: int, rows: int, activations: int) -> int:
    """A product's time, counted in multiplications."""
    return weights * (rows + _ROWS_PER_READ) + 4 * activations


def threads_for(work: int, available: int) -> int:
    return max(1, min(available, work // PRODUCTS_PER_THREAD))


def _cap_shares(shares: tuple[int, ...], sums_bytes: int) -> tuple[int, ...]:
    """More shares, if these would keep too many sums waiting in scratch."""
    return shares * max(ceil_div(sums_bytes * max(shares) // sum(shares), _MOST_SUMS_BYTES), 1)


def _split_evenly(total: int, parts: int) -> tuple[int, ...]:
    return tuple(total * (i + 1) // parts - total * i // parts for i in range(parts))


def one_row_at_a_time(problem: ProductSizes, choice: Choice = RULE) -> Blocking:
    threads = problem.thread_count(choice)
    shares = _cap_shares((1,) * threads, problem.outs * problem.element_bytes)
    return Blocking(threads, (problem.rows,), shares, 1, max(problem.ins, 1))


def most_forward_rows(target: Target, problem: ProductSizes, strip: int) -> int:
    """A strip writes a little of every row of its panel, and a core follows only so many rows.

    Short panels gain up to 25 points of peak on Zen 5 and 6 on Zen 4, but read the weights more.
    """
    is_cached = problem.weights * problem.element_bytes <= reachable_l3_bytes(problem.threads) // 3
    return max(2 * strip, 32) if target.isa == "avx512" and is_cached else _MOST_PANEL_ROWS


def panels_and_spans(
    problem: ProductSizes,
    tile_rows: int,
    *,
    split_rows: bool,
    by_columns: bool,
    choice: Choice = RULE,
    most_rows: int = _MOST_PANEL_ROWS,
) -> Blocking:
    """Each panel reads all the weights again, and each span all the outputs. Balance the two."""
    threads, rows, ins = problem.thread_count(choice), max(problem.rows, 1), max(problem.ins, 1)
    density = max(problem.weights, 1) / (ins * max(problem.outs, 1))
    l2_bytes = cache_bytes_per_thread(2, threads)
    budget = int(l2_bytes * _PANEL_SHARE_OF_L2 * choice.cache_scale) // problem.element_bytes

    # Threads that share rows each copy them, so give each its own where there are enough.
    most_parts = min(rows // _ROWS_PER_THREAD, threads) if split_rows else 1
    if split_rows and choice.packing == "other":
        most_parts = 1 if most_parts > 1 else min(rows // tile_rows, threads)
    row_parts = max(n for n in range(1, max(most_parts, 1) + 1) if threads % n == 0)
    row_shares = _split_evenly(problem.rows, row_parts)
    weight_shares = (1,) * (threads // row_parts)
    share = max(*row_shares, 1)

    # Cores differ in speed, so hold some work back for whichever thread is free first.
    copied_cols = problem.outs if by_columns else problem.ins
    if threads > 1 and split_rows and share >= 4 * _ROWS_PER_THREAD:
        held_back = round(share / 5 / tile_rows) * tile_rows
        row_shares = tuple(n for size in row_shares for n in (size - held_back, held_back))
        share -= held_back
    elif threads > 1 and problem.weights >= _WEIGHTS_PER_COPY * copied_cols * len(weight_shares):
        weight_shares = _SHRINKING_SHARES * len(weight_shares)

    balanced = int(math.sqrt(budget * density * _WEIGHT_TO_OUTPUT_COST))
    tallest = min(max(budget // ins, balanced, tile_rows), most_rows)
    panels = ceil_div(share, round_up(tallest, tile_rows))
    panel_rows = min(round_up(ceil_div(share, panels), tile_rows), share)
    span_cols = max(
        int(_OVERFLOW * budget) // round_up(panel_rows, tile_rows),
        int(_LEAST_SEGMENT_DEPTH / density),
    )
    if split_rows and not by_columns:
        sums_bytes = problem.outs * panel_rows * problem.element_bytes
        weight_shares = _cap_shares(weight_shares, sums_bytes)
    return Blocking(threads, row_shares, weight_shares, panel_rows, span_cols)
