"""Attention's tile, kernel and tasks, chosen by rule."""

from dataclasses import dataclass

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.integer.dots import dot_lanes
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target

_TASKS_PER_THREAD = 32
_ROUNDING_TASKS_PER_THREAD = 4
_LEAST_BALANCE = 0.8

KEPT_BLOCKS = 16
"""The blocks of keys and values that a task keeps as bfloat16: 256 kB, for heads of 64."""


@dataclass(frozen=True)
class AttentionTile:
    """`height` keys or features, by `vectors` of queries: a chunk."""

    height: int
    vectors: int
    lanes: int
    unroll: int = 8  # 2% faster than 4 on Zen 4, and 16 is slower
    prefetch: bool = True

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def heights(self) -> list[int]:
        return [self.height, *(lower for lower in (4, 1) if lower < self.height)]


@dataclass(frozen=True)
class DecodeTile:
    prefetch: bool = True


def attention_tile(target: Target, real: Scalar, queries: int) -> AttentionTile:
    """`queries` is the most that a block row has."""
    lanes = target.lanes(real)
    shapes = {"avx512": (8, 2), "avx2": (6, 2), "neon": (6, 4), "generic": (4, 2)}
    height, vectors = shapes[target.isa]
    half = vectors * lanes // 2
    # Half a chunk is bound by its loads, so it must save a good share of the lanes.
    if 4 * round_up(queries, half) <= 3 * round_up(queries, 2 * half):
        return AttentionTile(8 if target.isa == "generic" else 2 * height, vectors // 2, lanes)
    return AttentionTile(height, vectors, lanes)


def integer_tile(target: Target) -> AttentionTile:
    is_one_instruction = target.dot_product in ("vnni", "sdot")
    height = 8 if target.registers >= 32 else 4 if is_one_instruction else 2
    return AttentionTile(height, 2, dot_lanes(target))


def most_queries_decoded(target: Target, real: Scalar) -> int:
    """Up to here, vectors along the head waste less than vectors along the queries."""
    return max(target.lanes(real) // 2, 1)


def largest_trusted_lse(itemsize: int) -> float:
    """Up to here a log-sum-exp gives the weights: to 4e-6 in fp32, or 6e-5 for 16-bit operands."""
    return 128.0 if itemsize > 2 else 2048.0


def rows_per_task(rows: int, heads: int, threads: int, *, rounds: bool = False) -> int:
    """Block rows differ in length, so there are many small tasks to take.

    There are fewer if each `rounds` its keys and values for itself.
    """
    tasks = threads * (_ROUNDING_TASKS_PER_THREAD if rounds else _TASKS_PER_THREAD)
    return max(min(ceil_div(rows * heads, tasks), rows), 1)


def heads_per_task(group: int, heads: int, threads: int) -> int:
    """As many as share their keys, and so read them once, while every thread has work."""
    divisors = (count for count in range(group, 1, -1) if group % count == 0)
    return next((count for count in divisors if _is_balanced(heads // count, threads)), 1)


def heads_in_a_run(batch: int, heads: int, threads: int) -> int:
    """A task fetches each head during the last. So runs are long, but leave a thread two."""
    counts = (count for count in range(heads, 1, -1) if heads % count == 0)
    runs = ((count, batch * heads // count) for count in counts)
    least = 2 * threads if threads > 1 else 1
    return next(
        (count for count, tasks in runs if tasks >= least and _is_balanced(tasks, threads)), 1
    )


def parts_of_head(key_heads: int, rows: int, threads: int) -> int:
    """Into how many parts a head's block rows are cut, where each part costs a copy of its keys."""
    counts = range(1, max(min(threads, rows), 1))
    balanced = (count for count in counts if _is_balanced(count * key_heads, threads))
    return next(balanced, counts.stop)


def _is_balanced(tasks: int, threads: int) -> bool:
    return tasks >= _LEAST_BALANCE * round_up(tasks, threads)
