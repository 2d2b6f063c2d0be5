"""A kernel that does nothing but dot products of bytes, to find the integer product's limit."""

from dataclasses import dataclass

import numpy as np

from blockwright.cpu.common.launch import Machine
from blockwright.cpu.integer.dots import dot_lanes, dot_with
from blockwright.cpu.probes.peaks import Probe, read_arguments
from blockwright.jit.builder import Builder
from blockwright.jit.scalars import i32
from blockwright.weights.int8_dot import WORD


@dataclass(frozen=True)
class DotKernel:
    sums: int
    name = "probe_dots"

    def emit(self, k: Builder) -> None:
        data, steps, result, _ = read_arguments(k)
        words, lanes = data.to(i32), dot_lanes(k.target)
        totals = [k.variable((words + i).load(lanes)) for i in range(self.sums)]
        dot = dot_with(words.load(lanes))
        with k.loop(steps, name="inner"):
            # Each sum is its own input, so nothing is loaded, shared or moved out of the loop.
            for total in totals:
                total.set(dot(total.get(), total.get()))
        result.to(i32).store(sum(totals[1:], totals[0].get()))


class DotPeakProbe(Probe):
    """Each call does `operations` multiplications and additions of bytes, on all the threads."""

    def __init__(self, machine: Machine, steps: int = 10_000) -> None:
        sums, lanes = machine.target.registers * 3 // 4, dot_lanes(machine.target)
        super().__init__(
            DotKernel(sums), np.ones(sums + lanes, np.int32), steps, machine, rounds=32
        )
        self.operations = 2 * WORD * lanes * sums * steps * len(self.results)
