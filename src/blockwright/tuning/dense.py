"""The dense product's tile, orientation, cache blocking and threads, chosen by rule."""

from dataclasses import dataclass
from typing import NamedTuple

from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target, cache_bytes
from blockwright.layout.geometry import ceil_div, round_up
from blockwright.tuning.blocking import useful_threads
from blockwright.tuning.choice import RULE, Choice
from blockwright.tuning.tiles import ways_for

BAND_TILES = 16
X = {}

# These were measured on two Zen 3 cores over the shapes of `blockwright bench gemm`.
_PACKED_SHARE_OF_L2 = 0.4
_LEAST_DEPTH_STEP = 256  # sums are stored and loaded again after this many steps
_COPIED_BAND_BYTES = 64 << 10
_SUMS_BYTES = 2 << 20
_ROWS_PER_PACKING = 288  # from here on, packing w again for another task costs under 2%
_TASKS_PER_THREAD = 4
_LEAST_SPLIT_DEPTH = 512
_SWAP_BELOW = 256  # rows of the result, under which the other operand is streamed


@dataclass(frozen=True)
class DenseTile:
    """`height` rows by `vectors` of columns, with narrower tiles for the last columns."""

    height: int
    vectors: int
    lanes: int
    unroll: int
    copies: bool = False
    """Rows of x are copied first, even where they could be read in place."""
    prefetch: bool = True

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def widths(self) -> list[int]:
        """In vectors, from the narrowest."""
        return [*(n for n in (1, 2, 4) if n < self.vectors), self.vectors]

    def ways(self, vectors: int) -> int:
        return ways_for(self.height * vectors - 2, self.unroll)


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


def dense_tile(target: Target, real: Scalar, choice: Choice = RULE) -> DenseTile:
    # Rows are read in place, so each needs an address register.
    shapes = ((6, 4), (8, 3)) if target.registers >= 32 else ((6, 2), (4, 3))
    if target.isa == "generic":
        shapes = (6, 2), (4, 2)
    height, vectors = shapes[choice.tile == "other"]
    copies, prefetch = choice.packing == "all", choice.prefetch == "on"
    return DenseTile(height, vectors, target.lanes(real), choice.unrolled(4), copies, prefetch)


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


def _evenly(size: int, most: int, multiple: int) -> int:
    """The step that cuts `size` into as few equal parts as `most` allows."""
    size = max(size, 1)
    return round_up(ceil_div(size, ceil_div(size, max(most // multiple, 1) * multiple)), multiple)


def dense_blocking(
    problem: DenseProblem, tile: DenseTile | GemvTile, choice: Choice = RULE
) -> DenseBlocking:
    items, rows, cols, depth, element, x_transposed, available = problem
    wanted = useful_threads(items * rows * depth, cols, items * rows * cols, available)
    threads = choice.thread_count(wanted, available)
    budget = int(cache_bytes(2) * X.get("l2", _PACKED_SHARE_OF_L2) * choice.cache_scale) // element

    if isinstance(tile, GemvTile):
        # The sums, or else w, are revisited constantly, so they stay in L1.
        in_l1 = int(cache_bytes(1) // 2 * choice.cache_scale) // element
        task_cols, depth_step, granule = 1, _evenly(depth, in_l1, tile.width), 4 * tile.width
        most_rows, least_rows = in_l1, in_l1 if x_transposed else _ROWS_PER_PACKING
        granule = granule if x_transposed else tile.streams
    else:
        task_cols = _evenly(
            cols, budget // min(max(depth, 1), X.get("kc", _LEAST_DEPTH_STEP)), tile.width
        )
        most_depth, band = budget // task_cols, BAND_TILES * tile.height
        if x_transposed:
            most_depth = min(
                most_depth,
                X.get("band", _COPIED_BAND_BYTES) // (band * element) * (1 + (task_cols > 128)),
            )
        depth_step, granule = _evenly(depth, most_depth, 16), band if x_transposed else tile.height
        most_rows, least_rows = (
            X.get("sums", _SUMS_BYTES) // (task_cols * element),
            X.get("least", _ROWS_PER_PACKING),
        )

    others = max(items * ceil_div(cols, task_cols), 1)
    # With too few rows to go round, a thread would spend its time packing w, not using it.
    spare = threads // (others * ceil_div(max(rows, 1), max(granule * 2, 32)))
    depth_parts = max(min(spare, depth // _LEAST_SPLIT_DEPTH), 1)
    others *= depth_parts
    row_parts = ceil_div(threads, others)
    if threads > 1:
        row_parts *= (
            max(min(_TASKS_PER_THREAD, rows // (least_rows * row_parts)), 1)
            if others < _TASKS_PER_THREAD * threads
            else 1
        )
    task_rows = _evenly(
        rows, min(most_rows, round_up(ceil_div(max(rows, 1), row_parts), granule)), granule
    )
    return DenseBlocking(threads, task_rows, task_cols, depth_step, depth_parts)
