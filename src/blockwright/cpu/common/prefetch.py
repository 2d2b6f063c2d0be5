"""Prefetching what a kernel will need next."""

from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.pointers import CACHE_LINE, Cursor, Pointer
from blockwright.jit.scalars import i8
from blockwright.jit.values import Value

# On Zen 3 this reads 4% faster from L3, and 15% from memory, than the CPU's prefetcher alone.
_STREAM_BYTES_AHEAD = 3072


def fetch_row(start: Pointer, count: int, level: int = 1) -> None:
    """Prefetch each cache line of `count` consecutive elements."""
    for first in range(0, count, CACHE_LINE // start.element.size):
        (start + first).prefetch(level=level)


def fetch_stream(start: Pointer, count: int, bytes_ahead: int = _STREAM_BYTES_AHEAD) -> None:
    """Keep ahead of a loop that reads `count` consecutive elements a step."""
    for line in range(0, count * start.element.size, CACHE_LINE):
        (start.to(i8) + (bytes_ahead + line)).prefetch()


class Prefetcher:
    """Fetches `count` consecutive elements a little at a time, in about `fetches` prefetches."""

    def __init__(self, start: Pointer, count: Value, fetches: Value, level: int = 1) -> None:
        self._next, self._level, size = Cursor(start.to(i8)), level, count * start.element.size
        # Frozen, or LLVM works the minimum out again in every turn of the inner loop.
        self._stride = (size // fetches.at_least(1) + 1).at_most(CACHE_LINE).freeze()

    def fetch(self, lines: int = 1) -> None:
        for _ in range(lines):
            self._next.prefetch(level=self._level)
            self._next.advance(self._stride)


class RowPrefetcher:
    """Fetches `rows` x `cols` of a matrix a row at a time, which the CPU would not foresee."""

    def __init__(self, matrix: Matrix, rows: Value, cols: int) -> None:
        self._matrix, self._cols, self._last = matrix, cols, rows - 1
        self._row = rows.k.variable(0)

    def fetch(self) -> None:
        for col in range(0, self._cols, CACHE_LINE // self._matrix.start.element.size):
            self._matrix.at(self._row.at_most(self._last), col).prefetch()
        self._row += 1
