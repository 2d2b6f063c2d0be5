"""What every family's launcher shares: the machine, the call's header, and the threads' scratch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from blockwright.core.integers import round_up
from blockwright.jit.call import CallHeader
from blockwright.jit.kernel import Kernel, load
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target
from blockwright.jit.team import Pool
from blockwright.tuning import background
from blockwright.tuning.choice import Choice

_AREA_ALIGNMENT = 256
# A core's stride prefetcher runs several tiles past the end of a panel. Without this gap it stole
# the next thread's lines, and the input gradient ran at half speed on Zen 3.
_SCRATCH_GAP = 2 << 20

LARGE_RESULT = 32 << 20
"""From this size on, malloc maps fresh memory each time, and every page of it faults."""


class Machine(NamedTuple):
    """Where kernels run: the CPU that they are compiled for, a pool, and its most threads."""

    target: Target
    pool: Pool
    threads: int

    def load_kernel(self, kernel: Kernel, tasks: int = 1, threads: int = 1) -> CallHeader[int]:
        """Get a kernel and its threads ready to run `tasks`, and return the call's header."""
        threads = min(threads, tasks) or 1
        header = CallHeader(load(kernel, self.target), tasks, threads, self.pool.reserve(threads))
        background.start_once()
        return header

    def as_chosen(self, choice: Choice) -> "Machine":
        """With the core that a choice takes it to have."""
        if choice.core == "rule":
            return self
        return self._replace(target=self.target.with_core(choice.core))


def lay_out_scratch(sizes: Sequence[int], real: Scalar, threads: int) -> tuple[list[int], int, int]:
    """The areas' offsets, the distance between threads' scratch, and the total, all in bytes."""
    areas = (round_up(size * real.size, _AREA_ALIGNMENT) for size in sizes)
    *offsets, per_thread = accumulate(areas, initial=_AREA_ALIGNMENT)
    stride = per_thread + _SCRATCH_GAP
    return offsets, stride, stride * (threads - 1) + per_thread
