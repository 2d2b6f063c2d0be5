"""How many broadcasts a core loads in the time that it issues an FMA."""

from dataclasses import dataclass

import numpy as np

from blockwright.core import timing
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.probes.peaks import MultiplyKernel, Probe, read_arguments
from blockwright.jit.builder import Builder
from blockwright.jit.scalars import f32
from blockwright.jit.target import Core

_PER_STEP = 24  # FMAs, or broadcasts
_STEPS = 10_000
# Cores load one broadcast for each FMA, or two. A figure in between was disturbed.
_SCARCE_BROADCASTS, _SPARE_BROADCASTS = 1.15, 1.7


@dataclass(frozen=True)
class BroadcastKernel:
    """Nothing but `count` broadcasts from L1 in each step, for x86.

    They fill half a vector, which takes one load, as an FMA's broadcast operand does. Zen 4 would
    fill a whole one in two.
    """

    count: int
    name = "probe_broadcast"

    def emit(self, k: Builder) -> None:
        data, steps, _, _ = read_arguments(k)
        with k.loop(steps, name="inner"):
            for i in range(self.count):
                vector = (data + i).load().splat(k.target.lanes(f32) // 2)
                # No instruction, but it makes LLVM load each vector into a register.
                k.statement(f'call void asm sideeffect "", "v,~{{memory}}"({vector.typed})')


def broadcasts_per_fma(machine: Machine, timer: timing.Timer) -> float:
    """For a machine of one thread."""
    data = np.ones(2 * _PER_STEP + machine.target.lanes(f32), np.float32)
    probes = {
        kernel: Probe(kernel(_PER_STEP), data, _STEPS, machine)
        for kernel in (MultiplyKernel, BroadcastKernel)
    }
    turns = timing.interleave(probes, rounds=25, seconds=0.002, timer=timer)
    # The best turns, since a busy sibling thread only ever slows one down.
    return min(turns[MultiplyKernel]) / min(turns[BroadcastKernel])


def find_core(machine: Machine, timer: timing.Timer) -> Core:
    """The core that the ports suggest. What they leave open is guessed from its name."""
    named = machine.target.named_core
    if machine.target.isa != "avx512":
        return named
    broadcasts = broadcasts_per_fma(machine, timer)
    if broadcasts >= _SPARE_BROADCASTS:
        return "folding"
    return "pairing" if named == "folding" and broadcasts <= _SCARCE_BROADCASTS else named
