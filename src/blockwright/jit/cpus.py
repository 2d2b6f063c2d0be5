"""How many CPUs this process may really use, and whether it was forked."""

import math
import os
from pathlib import Path

from blockwright.jit import cgroups

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_THREAD_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS"  # PyTorch reads both


def _count_allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus() -> int:
    """The CPUs of this process's affinity, or fewer if a cgroup's quota allows fewer."""
    return math.ceil(min(_count_allowed_cpus(), cgroups.cpu_quota()))


def limit_library_threads() -> None:
    """Keep PyTorch and NumPy's BLAS within a cgroup's quota, unless the user has set their threads.

    They count the machine's cores when they are imported, so this must come first. It also holds
    for child processes.
    """
    cpus = usable_cpus()
    if cpus < _count_allowed_cpus() and not any(map(os.environ.get, _THREAD_VARIABLES)):
        os.environ["OMP_NUM_THREADS"] = str(cpus)


def was_forked() -> bool:
    """Whether this process is a fork of another, even one made before this module was imported."""
    # Not /proc/thread-self: every thread but the first carries the flag.
    fields = cgroups.read_text(Path("/proc/self/stat")).rpartition(")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
