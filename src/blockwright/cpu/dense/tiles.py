"""The dense product's tile, orientation, cache blocking and threads, chosen by rule."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.blocking import useful_threads
from blockwright.cpu.common.tiles import DenseTile
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target, cache_bytes_per_thread
from blockwright.tuning.choice import RULE, Choice

BAND_TILES = 16

# These were measured on two Zen 3 cores over the shapes of `blockwright bench gemm`.
_PACKED_SHARE_OF_L2 = 0.4
_LEAST_DEPTH_STEP = 256  # sums are stored and loaded again after this many steps
_MOST_COPIED_DEPTH = 160  # stored rows 4 KiB apart, prefetched together, must share few sets
_SUMS_BYTES = 2 << 20
# What starting a task costs, in rows: packing w again, and for a transposed x, shorter reads.
_OVERHEAD_ROWS = 8
_TRANSPOSED_OVERHEAD_ROWS = 48
_CORE_SPEED_SPREAD = 0.2
_MOST_TURNS = 4
_LEAST_TASK_ROWS = 64
_LEAST_SPLIT_DEPTH = 512
_SWAP_BELOW = 256  # rows of the result, under which the other operand is streamed

# Rows by vectors, and the alternative. Each row is read in place, and so needs an address register.
_FOR_32_REGISTERS = (6, 4), (8, 3)
_FOR_16_REGISTERS = (6, 2), (4, 3)
_WITHOUT_FMA = (5, 2), (4, 2)
# A bfloat16 dot product is slow to finish, so few columns need more rows: a fifth faster on Zen 5.
_FEW_DOTS = 9, 3


@dataclass(frozen=True)
class GemvTile:
    """`streams` stored rows of x are read side by side, `vectors` at a time."""

    streams: int
    vectors: int
    lanes: int
    prefetch: bool = True

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class DenseBlocking(NamedTuple):
    threads: int
    task_rows: int
    task_cols: int
    depth_step: int
    depth_parts: int = 1
    """Above 1, each part's sums are kept apart, and added up afterwards."""


def streams_b(m: int, n: int, choice: Choice = RULE) -> bool:
    """Whether a @ b is computed as the transpose of b.T @ a.T."""
    return (m < n and m < _SWAP_BELOW) != (choice.packing == "other")


def _reshaped(tile: DenseTile, cols: int, *, other: bool) -> DenseTile:
    """The tile in the rule's shape for so many columns, or in the other shape of its pair."""
    for shapes in (_FOR_32_REGISTERS, _FOR_16_REGISTERS, _WITHOUT_FMA):
        if (tile.height, tile.vectors) in shapes:
            # A last tile one vector wide is bound by its loads, which shows when there are few.
            needed, first = ceil_div(cols, tile.lanes), shapes[0][1]
            leaves_one = needed in (first + 1, 2 * first + 1) and shapes is not _WITHOUT_FMA
            height, vectors = shapes[other != leaves_one]
            return replace(tile, height=height, vectors=vectors)
    return tile


def _last_ways(tile: DenseTile, cols: int) -> int:
    """How many sums take turns in the last tile. Whole tiles have one."""
    left = (ceil_div(cols, tile.lanes) - 1) % tile.vectors + 1
    return tile.ways(next(vectors for vectors in tile.widths if vectors >= left))


def dense_tile(
    target: Target, real: Scalar, cols: int, choice: Choice = RULE, *, dots: bool = False
) -> DenseTile:
    shapes = _FOR_32_REGISTERS if target.registers >= 32 else _FOR_16_REGISTERS
    if target.isa == "generic":
        shapes = _WITHOUT_FMA
    copies, prefetch = choice.packing == "all", choice.prefetch == "on"
    tile = DenseTile(*shapes[0], target.lanes(real), choice.unroll_factor(4), copies, prefetch)
    if dots and shapes is _FOR_32_REGISTERS and tile.lanes < cols <= _FEW_DOTS[1] * tile.lanes:
        return replace(tile, height=_FEW_DOTS[0], vectors=_FEW_DOTS[1])
    rule, other = (_reshaped(tile, cols, other=flag) for flag in (False, True))
    is_barred = choice.keeps_order and _last_ways(rule, cols) != _last_ways(other, cols)
    return other if choice.tile == "other" and not is_barred else rule


def gemv_tile(target: Target, real: Scalar, choice: Choice = RULE) -> GemvTile:
    streams = 2 if choice.tile == "other" else 4
    return GemvTile(streams, 2, target.lanes(real), choice.prefetch == "on")


class DenseProblem(NamedTuple):
    """`items` products, in the kernel's own orientation."""

    items: int
    rows: int
    cols: int
    depth: int
    element_bytes: int
    x_transposed: bool
    threads: int


def _even_step(size: int, most: int, multiple: int) -> int:
    """The step that cuts `size` into as few equal parts as `most` allows."""
    size = max(size, 1)
    return round_up(ceil_div(size, ceil_div(size, max(most // multiple, 1) * multiple)), multiple)


def _task_rows(
    rows: int, others: int, threads: int, *, most: int, granule: int, overhead: int
) -> int:
    """The rows to a task that should finish soonest, if each task costs `overhead` rows more."""

    def finish_time(step: int) -> float:
        turns = ceil_div(others * ceil_div(max(rows, 1), step), threads)
        # More turns let a fast core make up for a slow one.
        return (turns + _CORE_SPEED_SPREAD * (threads > 1)) * (step + overhead)

    fewest = ceil_div(max(rows, 1), max(most // granule, 1) * granule)
    counts = range(fewest, fewest + _MOST_TURNS * threads)
    steps = (round_up(ceil_div(max(rows, 1), count), granule) for count in counts)
    return min(steps, key=finish_time)


def dense_blocking(
    problem: DenseProblem, tile: DenseTile | GemvTile, choice: Choice = RULE
) -> DenseBlocking:
    items, rows, cols, depth, element, x_transposed, available = problem
    wanted = useful_threads(items * rows * depth, cols, items * rows * cols, available)
    threads = choice.thread_count(wanted, available)

    if isinstance(tile, GemvTile):
        # The sums, or else w, are revisited constantly, so they stay in L1.
        l1_bytes = cache_bytes_per_thread(1, threads)
        most_rows = int(l1_bytes // 2 * choice.cache_scale) // element
        task_cols, depth_step = 1, _even_step(depth, most_rows, tile.width)
        granule = tile.width if x_transposed else tile.streams
    else:
        l2_bytes = cache_bytes_per_thread(2, threads)
        budget = int(l2_bytes * _PACKED_SHARE_OF_L2 * choice.cache_scale) // element
        task_cols = _even_step(cols, budget // min(max(depth, 1), _LEAST_DEPTH_STEP), tile.width)
        most_depth = budget // task_cols
        if x_transposed:
            # The copied band shares the cache.
            most_depth = budget // (task_cols + BAND_TILES * tile.height) * 3 // 4
            most_depth = min(most_depth, _MOST_COPIED_DEPTH)
        depth_step, granule = _even_step(depth, most_depth, 16), 16 if x_transposed else tile.height
        most_rows = _SUMS_BYTES // (task_cols * element)

    others = max(items * ceil_div(cols, task_cols), 1)
    # With too few rows to go round, a thread would spend its time packing w, not using it.
    spare = threads // (others * ceil_div(max(rows, 1), _LEAST_TASK_ROWS))
    depth_parts = max(min(spare, depth // _LEAST_SPLIT_DEPTH), 1)
    if choice.keeps_order and isinstance(tile, DenseTile):
        # A sum is rounded at the end of each step and part.
        rule = dense_blocking(problem, _reshaped(tile, cols, other=False))
        depth_step, depth_parts = rule.depth_step, rule.depth_parts
    overhead = _TRANSPOSED_OVERHEAD_ROWS if x_transposed else _OVERHEAD_ROWS
    task_rows = _task_rows(
        rows, others * depth_parts, threads, most=most_rows, granule=granule, overhead=overhead
    )
    return DenseBlocking(threads, task_rows, task_cols, depth_step, depth_parts)
