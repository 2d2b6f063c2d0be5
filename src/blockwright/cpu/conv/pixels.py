"""Copying pixels between images and planes, with a bias on the way out.

A call copies a stack of matrices, whose rows are contiguous in the source. In the result they are
rows too, or if `turns`, columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from blockwright.cpu.common import panels
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.launch import Machine, pack_call
from blockwright.cpu.sparse.arguments import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, i64
from blockwright.jit.values import Value

_AHEAD = 32  # pixels; there are more planes than the hardware's prefetcher can follow
_WORK_PER_PIXEL = 8  # multiplications that take as long


@dataclass(frozen=True)
class CopyPixels:
    source: Scalar
    result: Scalar
    turns: bool
    adds: bool
    """A bias, in the result's type: along the rows if `turns`, or else along the second axis."""

    @property
    def name(self) -> str:
        return f"pixels_{self.source}_{self.result}" + "_turned" * self.turns + "_plus" * self.adds

    def emit(self, k: Builder) -> None:
        arguments = Pointer(k.parameter("arguments"), i64)
        task, _ = k.parameter("task"), k.parameter("member")
        tasks, source, result, bias, *rest = (arguments[own] for own in range(17))
        (*counts, rows, cols), reads, writes = rest[:5], rest[5:9], rest[9:]
        total, offsets = counts[0] * counts[1] * counts[2], Pointer(bias, self.result)
        with k.loop(total * (task + 1) // tasks, start=total * task // tasks) as index:
            place = (
                index // counts[2] // counts[1],
                index // counts[2] % counts[1],
                index % counts[2],
            )
            old, new = (
                Matrix(
                    Pointer(start, kind)
                    + sum(a * b for a, b in zip(place, steps[:3], strict=True)),
                    steps[3],
                )
                for start, kind, steps in (
                    (source, self.source, reads),
                    (result, self.result, writes),
                )
            )
            if self.turns:
                self._turn(k, old, new, rows, cols, offsets)
            else:
                self._copy(k, old, new, rows, cols, offsets[place[1]] if self.adds else None)

    def _copy(
        self, k: Builder, old: Matrix, new: Matrix, rows: Value, cols: Value, offset: Value | None
    ) -> None:
        lanes = k.target.lanes(self.source.widened)
        with k.loop(rows, name="row") as row, k.loop(cols, step=lanes, name="inner") as col:
            vector = old.at(row, col).load_first(cols - col, lanes)
            new.at(row, col).store_first(cols - col, vector if offset is None else vector + offset)

    def _turn(
        self, k: Builder, old: Matrix, new: Matrix, rows: Value, cols: Value, offsets: Pointer
    ) -> None:
        group = panels.GROUP
        with k.loop(rows, step=group, name="rows") as row:
            offset = (offsets + row).load_first(rows - row, group) if self.adds else None

            def store(col: Value, vector: Value) -> None:
                new.at(col, row + _AHEAD).prefetch(write=True)
                new.at(col, row).store_first(
                    rows - row, vector if offset is None else vector + offset
                )

            lines = panels.row_pointers(old, row, rows, group)
            for line in lines:
                (line + _AHEAD).prefetch()
                (line + 3 * _AHEAD // 2).prefetch()
            panels.each_column(k, lines, cols, store)


def run(
    code: CopyPixels,
    machine: Machine,
    addresses: Sequence[int],
    shape: Sequence[int],
    reads: Sequence[int],
    writes: Sequence[int],
) -> None:
    """Of five axes, with strides for all but the contiguous one. The caller vouches for them."""
    count = shape[0] * shape[1] * shape[2]
    threads = min(
        threads_for(count * shape[3] * shape[4] * _WORK_PER_PIXEL, machine.threads), count
    )
    fields = threads, *addresses, *shape, *reads, *writes
    machine.pool.run(pack_call(code, machine, threads, threads, fields))
