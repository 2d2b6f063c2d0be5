"""Copying pixels between images and planes, with a bias on the way out.

A call copies a stack of matrices, whose rows are contiguous in the source. In the result they are
rows too, or columns if it `transposes`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from blockwright.cpu.common import panels
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.call import NamedAddress, RuntimeScalar, add_task_parameters, make_call_packer
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar
from blockwright.jit.values import Value

_PREFETCH_PIXELS = 32  # pixels; there are more planes than the hardware's prefetcher can follow
_WORK_PER_PIXEL = 8  # multiplications that take as long

_ARGUMENTS: tuple[NamedAddress | RuntimeScalar, ...] = (
    RuntimeScalar("tasks"),
    *map(NamedAddress, ("source", "result", "bias")),
    *(RuntimeScalar(f"size{axis}") for axis in range(5)),
    *(RuntimeScalar(f"{side}_stride{axis}") for side in ("source", "result") for axis in range(4)),
)
_pack = make_call_packer(*_ARGUMENTS)


@dataclass(frozen=True)
class CopyPixels:
    source: Scalar
    result: Scalar
    transposes: bool
    adds: bool
    """A bias, in the result's type: along the rows if `transposes`, or else along axis 1."""

    @property
    def name(self) -> str:
        options = "_turned" * self.transposes + "_plus" * self.adds
        return f"pixels_{self.source}_{self.result}{options}"

    def emit(self, k: Builder) -> None:
        arguments, task, _ = add_task_parameters(k)
        tasks, source, result, bias, *rest = (arguments[i] for i in range(len(_ARGUMENTS)))
        (*counts, rows, cols), reads, writes = rest[:5], rest[5:9], rest[9:]
        total, offsets = counts[0] * counts[1] * counts[2], Pointer(bias, self.result)
        with k.loop(total * (task + 1) // tasks, start=total * task // tasks) as index:
            outer, middle = index // counts[2] // counts[1], index // counts[2] % counts[1]
            place = outer, middle, index % counts[2]

            def matrix_at(start: Pointer, strides: Sequence[Value]) -> Matrix:
                offset = sum(i * stride for i, stride in zip(place, strides[:3], strict=True))
                return Matrix(start + offset, strides[3])

            old = matrix_at(Pointer(source, self.source), reads)
            new = matrix_at(Pointer(result, self.result), writes)
            if self.transposes:
                self._transpose(k, old, new, rows, cols, offsets)
            else:
                self._copy(k, old, new, rows, cols, offsets[place[1]] if self.adds else None)

    def _copy(
        self, k: Builder, old: Matrix, new: Matrix, rows: Value, cols: Value, offset: Value | None
    ) -> None:
        lanes = k.target.lanes(self.source.widened)
        with k.loop(rows, name="row") as row, k.loop(cols, step=lanes, name="inner") as col:
            vector = old.at(row, col).load_first(cols - col, lanes)
            new.at(row, col).store_first(cols - col, vector if offset is None else vector + offset)

    def _transpose(
        self, k: Builder, old: Matrix, new: Matrix, rows: Value, cols: Value, offsets: Pointer
    ) -> None:
        group = panels.GROUP
        with k.loop(rows, step=group, name="rows") as row:
            offset = (offsets + row).load_first(rows - row, group) if self.adds else None

            def store(col: Value, vector: Value) -> None:
                new.at(col, row + _PREFETCH_PIXELS).prefetch(write=True)
                to = new.at(col, row)
                to.store_first(rows - row, vector if offset is None else vector + offset)

            lines = panels.row_pointers(old, row, rows, group)
            for line in lines:
                (line + _PREFETCH_PIXELS).prefetch()
                (line + 3 * _PREFETCH_PIXELS // 2).prefetch()
            panels.for_each_column(k, lines, cols, store)


def run(
    kernel: CopyPixels,
    machine: Machine,
    addresses: Sequence[int],
    shape: Sequence[int],
    reads: Sequence[int],
    writes: Sequence[int],
) -> None:
    """Of five axes, with strides for all but the contiguous one. The caller vouches for them."""
    count = shape[0] * shape[1] * shape[2]
    work = count * shape[3] * shape[4] * _WORK_PER_PIXEL
    threads = min(threads_for(work, machine.threads), count)
    header = machine.load_kernel(kernel, threads, threads)
    machine.pool.run(_pack(*header, threads, *addresses, *shape, *reads, *writes))
