"""Kernels that measure memory: STREAM's, and a chase of pointers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blockwright.cpu.common.dtypes import aligned_empty
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.probes.peaks import Probe, pick_fastest, read_arguments
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.scalars import f64, i64
from blockwright.jit.target import cache_bytes

ARRAYS_MOVED = {"copy": 2, "scale": 2, "add": 3, "triad": 3, "dot": 2}
SCALAR = 3.0

_STEP = 64  # elements; a multiple of every target's step
# Arrays start a whole number of 4 KiB pages apart, so that no load seems to alias a recent store,
# and not a power of two, so that they use different banks of the memory.
_PAGE = 512  # elements
_LEAST_PER_CALL = 2**20  # elements for each thread, beside which starting it costs nothing


def _stride_of(count: Any) -> Any:
    """Of an int, or of a kernel's value."""
    return (count // _PAGE + 1) * _PAGE


@dataclass(frozen=True)
class StreamKernel:
    """Each task has its own a, b and c. Only c is written, so any order of calls can be checked."""

    operation: str
    bypasses_caches: bool = False
    is_narrow: bool = False
    name = "probe_stream"

    def emit(self, k: Builder) -> None:
        data, count, result, task = read_arguments(k)
        lanes = 2 if self.is_narrow else k.target.lanes(f64)
        a, b, c = (data.to(f64) + (task * 3 + i) * _stride_of(count) for i in range(3))
        totals = [k.accumulator(f64, lanes) for _ in range(8 if self.operation == "dot" else 4)]
        passes = (k.index(_LEAST_PER_CALL) // count).at_least(1)
        with k.loop(passes), k.loop(count, step=len(totals) * lanes, name="inner") as i:
            places = [i + place * lanes for place in range(len(totals))]
            loaded = [((a + at).load(lanes), (b + at).load(lanes)) for at in places]
            for at, (x, y), total in zip(places, loaded, totals, strict=True):
                if self.operation == "dot":
                    total += x * y
                elif self.operation == "touch":
                    for array in (a, b, c):
                        (array + at).store(total.get())
                else:
                    results = {"copy": x, "scale": y * SCALAR, "add": x + y}
                    value = y * SCALAR + x if self.operation == "triad" else results[self.operation]
                    store = Pointer.store_past_caches if self.bypasses_caches else Pointer.store
                    store(c + at, value)
        if self.bypasses_caches:
            k.statement("fence seq_cst")
        result.to(f64).store(sum(totals[1:], totals[0].get()).fold(1))


class StreamArrays:
    """Three arrays of about `size` bytes each, shared out among the threads."""

    def __init__(self, machine: Machine, size: int) -> None:
        self._machine, self._count = machine, max(size // (8 * _STEP * machine.threads), 1) * _STEP
        self._passes = max(_LEAST_PER_CALL // self._count, 1)
        shape = machine.threads, 3, _stride_of(self._count)
        self._data = aligned_empty(shape, np.dtype(np.float64))
        self.probe("touch")()  # A page goes to the NUMA node of the thread that first writes it.
        self._a, self._b, self._c = (self._data[:, i, : self._count] for i in range(3))
        self.size = 8 * self._a.size
        self._a[:] = np.arange(self._count) & 1023
        np.subtract(2048, self._a, out=self._b)

    def probe(self, operation: str, *, bypasses_caches: bool = False) -> Probe:
        """From memory, Zen 4 is a fifth faster with 128-bit vectors, so both widths are tried."""
        is_far = operation != "touch" and 3 * self.size > cache_bytes(3)
        kernel, machine = StreamKernel(operation, bypasses_caches), self._machine
        kernels = (kernel, replace(kernel, is_narrow=True))[: 1 + is_far]
        probes = [Probe(kernel, self._data, self._count, machine) for kernel in kernels]
        return pick_fastest(probes) if is_far else probes[0]

    def bytes_moved(self, operation: str) -> int:
        """By one call. As in STREAM, the read that precedes an ordinary store is not counted."""
        return ARRAYS_MOVED[operation] * 8 * self._a.size * self._passes

    def wrong_values(self, operation: str, probe: Probe) -> int:
        """All the values are whole numbers, so they must be exact."""
        self._c[:] = -1
        probe()
        if operation == "dot":
            expected = self._passes * np.einsum("ti,ti->t", self._a, self._b)
            return int((probe.results.view(np.float64)[:, 0] != expected).sum())
        factors = {"copy": (1, 0), "scale": (0, SCALAR), "add": (1, 1), "triad": (1, SCALAR)}
        of_a, of_b = factors[operation]
        parts = [np.s_[:, start : start + 2**14] for start in range(0, self._count, 2**14)]
        return sum(
            int(np.count_nonzero(self._c[part] != of_a * self._a[part] + of_b * self._b[part]))
            for part in parts
        )


@dataclass(frozen=True)
class ChaseKernel:
    """Goes on from the address in its result, so that each call meets lines not lately read."""

    name = "probe_chase"

    def emit(self, k: Builder) -> None:
        _, steps, result, _ = read_arguments(k)
        at = k.variable(result.to(i64)[0])
        with k.loop(steps, name="inner"):
            at.set(Pointer(at.get(), i64)[0])
        result.to(i64)[0] = at.get()


class ChaseProbe(Probe):
    """Each call makes `steps` dependent loads, on this thread, round a shuffled cycle.

    It reads one line in each `stride` bytes. As multichase does, it visits all those of a `window`
    before it goes to another, so that few loads miss the TLB. By default, that is all the memory.
    """

    def __init__(
        self,
        machine: Machine,
        size: int,
        steps: int = 20_000,
        *,
        stride: int = CACHE_LINE,
        window: int = 0,
    ) -> None:
        rng, count = np.random.default_rng(0), max(size // stride, 2)
        in_window = min(max(window // stride, 1), count) if window else count
        by_window = np.arange(count - count % in_window).reshape(-1, in_window)
        order = rng.permuted(rng.permutation(by_window), axis=1).ravel()
        # Any of a stride's lines, or only a few of each cache's sets would be used.
        lines = stride // CACHE_LINE
        words = (order * lines + rng.integers(lines, size=len(order))) * (CACHE_LINE // 8)
        memory = aligned_empty((count * stride // 8,), np.dtype(np.int64))
        self._cycle, self.steps, self._taken = memory.ctypes.data + 8 * words, steps, 0
        memory[words] = np.roll(self._cycle, -1)
        super().__init__(ChaseKernel(), memory, steps, machine._replace(threads=1))
        self.results.view(np.int64)[0, 0] = self._cycle[0]

    def __call__(self) -> None:
        super().__call__()
        self._taken += self.steps

    def wrong_values(self) -> int:
        return int(self.results.view(np.int64)[0, 0] != self._cycle[self._taken % len(self._cycle)])
