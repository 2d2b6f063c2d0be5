"""Kernels that do nothing but arithmetic, or nothing but read, to find the machine's limits."""

import statistics
from dataclasses import dataclass

import numpy as np

from blockwright.core import timing
from blockwright.cpu.common.dtypes import aligned_empty
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.prefetch import fetch_stream
from blockwright.jit.builder import Builder
from blockwright.jit.call import Call, add_task_parameters
from blockwright.jit.kernel import Kernel
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32
from blockwright.jit.values import Value

_SLOT = 64  # floats of result for each task, so that no two share a cache line
_READS_IN_FLIGHT = 8


def read_arguments(k: Builder) -> tuple[Pointer, Value, Pointer, Value]:
    """The data, the amount of work for each task, this task's result, and its number."""
    arguments, task, _ = add_task_parameters(k)
    return Pointer(arguments[0], f32), arguments[1], Pointer(arguments[2], f32) + task * _SLOT, task


@dataclass(frozen=True)
class MultiplyKernel:
    sums: int
    name = "probe_multiply"

    def emit(self, k: Builder) -> None:
        data, steps, result, _ = read_arguments(k)
        lanes = k.target.lanes(f32)
        # Loaded, so that LLVM can neither work the answer out nor see that the sums are alike.
        totals = [k.variable((data + i).load(lanes)) for i in range(self.sums)]
        scale, offset = (data[self.sums + lanes + i].splat(lanes) for i in (0, 1))
        with k.loop(steps, name="inner"):
            for total in totals:
                total.set(total * scale + offset)
        result.store(sum(totals[1:], totals[0].get()))


@dataclass(frozen=True)
class ReadKernel:
    """Each task reads its part as several `streams` side by side."""

    streams: int
    name = "probe_read"

    def emit(self, k: Builder) -> None:
        data, count, result, task = read_arguments(k)
        width = _READS_IN_FLIGHT * k.target.lanes(f32)
        step, length = width // self.streams, count // self.streams
        totals = [k.accumulator(f32, step) for _ in range(self.streams)]
        with k.loop(length, step=step, name="inner") as i:
            for stream, total in enumerate(totals):
                at = data + (task * count + length * stream + i)
                fetch_stream(at, step)
                total += at.load(step)
        result.store(sum(totals[1:], totals[0].get()).fold(k.target.lanes(f32)))


@dataclass(frozen=True)
class ReferenceKernel:
    """Loads and multiply-adds in about a product's proportions, on 256 KiB of data.

    Stored results are measured against it, so a change to it needs a new `ReferenceProbe.VERSION`.
    """

    name = "probe_reference"

    def emit(self, k: Builder) -> None:
        data, count, result, _ = read_arguments(k)
        lanes = k.target.lanes(f32)
        totals = [[k.accumulator(f32, lanes) for _ in range(2)] for _ in range(6)]
        with k.loop(count, step=2 * lanes, name="inner") as i:
            vectors = [(data + i + lanes * half).load(lanes) for half in range(2)]
            for row, pair in enumerate(totals):
                scale = data[(i >> 4) + 16 * row].splat(lanes)
                for total, vector in zip(pair, vectors, strict=True):
                    total += scale * vector
        first, *others = (total for pair in totals for total in pair)
        result.store(sum(others, first.get()))


class Probe:
    """A kernel that takes its arguments with `read_arguments`, ready to be called.

    It has `rounds` tasks for each thread.
    """

    def __init__(
        self, kernel: Kernel, data: np.ndarray, amount: int, machine: Machine, rounds: int = 1
    ) -> None:
        tasks = rounds * machine.threads
        self.results = np.zeros((tasks, _SLOT), np.float32)
        header = machine.load_kernel(kernel, tasks, machine.threads)
        self._call = Call(header, [data, amount, self.results])
        self._packed, self._run = self._call.packer()(), machine.pool.run

    def __call__(self) -> None:
        self._run(self._packed)


class PeakProbe(Probe):
    """Each call does `flops` of fp32 multiply-adds, on all the threads."""

    def __init__(self, machine: Machine, steps: int = 10_000) -> None:
        sums, lanes = machine.target.registers * 3 // 4, machine.target.lanes(f32)
        # In many tasks, so that one slow core does not hold the peak down.
        data = np.ones(sums + lanes + 2, np.float32)
        super().__init__(MultiplyKernel(sums), data, steps, machine, rounds=32)
        self.flops = 2 * sums * lanes * steps * len(self.results)
        self._lanes, self._total = lanes, sums * (steps + 1)

    def wrong_values(self) -> int:
        self()
        return int((self.results[:, : self._lanes] != self._total).sum())


class ReferenceProbe(Probe):
    """Fixed work, whose time tells how fast the cores are at this moment."""

    VERSION = 1

    def __init__(self, machine: Machine) -> None:
        data = aligned_empty((2**16,), np.dtype(np.float32))
        data[:] = 1
        super().__init__(ReferenceKernel(), data, data.size, machine, rounds=16)


def pick_fastest(probes: list[Probe]) -> Probe:
    turns = timing.interleave({probe: probe for probe in probes}, rounds=3, seconds=0.004)
    return min(probes, key=lambda probe: statistics.median(turns[probe]))


class ReadProbe:
    """Each call reads the same `bytes`, about `size`, in whichever way is fastest here."""

    def __init__(self, machine: Machine, size: int) -> None:
        width = _READS_IN_FLIGHT * machine.target.lanes(f32)
        count = max(size // (4 * width * machine.threads), 1) * width
        data = aligned_empty((count * machine.threads,), np.dtype(np.float32))
        data[:] = 1
        # From memory, Zen 4 reads two streams half as fast again as one. From L3, one is best.
        probes = [Probe(ReadKernel(streams), data, count, machine) for streams in (1, 2, 4)]
        self._fastest = pick_fastest(probes)
        self.bytes, self.results = data.nbytes, self._fastest.results

    def __call__(self) -> None:
        self._fastest()
