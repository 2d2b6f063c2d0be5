"""What every family's launcher shares: the machine, the call's header, and the threads' scratch."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from blockwright.core.integers import round_up
from blockwright.jit import kernel
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target
from blockwright.jit.team import Header, Pool

_AREA_ALIGNMENT = 256
# A core's stride prefetcher runs several tiles past the end of a panel. Without this gap it stole
# the next thread's lines, and the input gradient ran at half speed on Zen 3.
_SCRATCH_GAP = 2 << 20

LARGE_RESULT = 32 << 20
"""From this size on, malloc maps fresh memory each time, and every page of it faults."""


class Machine(NamedTuple):
    target: Target
    pool: Pool
    threads: int


def lay_out_scratch(sizes: Sequence[int], real: Scalar, threads: int) -> tuple[list[int], int, int]:
    """The areas' offsets, the distance between threads' scratch, and the total, all in bytes."""
    areas = (round_up(size * real.size, _AREA_ALIGNMENT) for size in sizes)
    *offsets, own = accumulate(areas, initial=_AREA_ALIGNMENT)
    return offsets, own + _SCRATCH_GAP, (own + _SCRATCH_GAP) * (threads - 1) + own


def pack_call(
    code: kernel.Kernel, machine: Machine, tasks: int, threads: int, fields: Sequence[int]
) -> bytes:
    """The part of a call that never changes."""
    entry, pool = kernel.load(code, machine.target), machine.pool.reserve(threads)
    header = Header(entry, tasks, threads, pool)
    return struct.pack(f"{len(header) + len(fields)}q", *header, *fields)
