"""Prefetching what the next strip needs while this one is worked on."""

from blockwright.cpu.job import Job, Matrix, Run
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Cursor
from blockwright.jit.scalars import i8
from blockwright.jit.values import Value


class NextSegment:
    """Fetches the next strip's weights a little at a time, in about `chances` calls.

    Otherwise the first tile of a panel waits for memory, and the others leave it idle.
    """

    def __init__(self, job: Job, span: Run, strip: Run, chances: Value) -> None:
        blocks = job.blocks
        first, end = job.bounds(span, strip.index + 1)
        self._next = Cursor((job.values + first * blocks.size).to(i8))
        size = (end - first).at_least(0) * (blocks.size * blocks.dtype.size)
        self._stride = (size // chances.at_least(1) + 1).at_most(CACHE_LINE)

    def fetch(self, lines: int = 1) -> None:
        for _ in range(lines):
            self._next.prefetch()
            self._next.advance(self._stride)


def fetch_rows(k: Builder, matrix: Matrix, rows: Value, cols: int) -> None:
    """Rows far apart defeat the CPU's own prefetcher."""
    with k.loop(rows, name="prefetch") as row:
        for col in range(0, cols, CACHE_LINE // matrix.start.element.size):
            matrix.at(row, col).prefetch()
