"""The threads that PyTorch operators run on."""

import functools
import os

import torch

from blockwright.cpu.common.launch import Machine
from blockwright.interop import compat
from blockwright.jit import native_pool, openmp, target
from blockwright.jit.cpus import usable_cpus, was_forked
from blockwright.jit.team import Pool

forks = 0
"""How many forks lie between the process that imported this module and this one."""


def _count_fork() -> None:
    global forks
    forks += 1
    torch_pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


@functools.cache
def torch_pool() -> Pool | None:
    """PyTorch's own OpenMP threads. A forked child has none: their runtime would hang there."""
    path = compat.EXTENSION_PATH
    if forks or was_forked() or path is None or not torch.backends.openmp.is_available():
        return None
    return openmp.find_pool(path)


def current() -> Machine:
    pool, threads = torch_pool(), torch.get_num_threads()
    if pool is None:
        return Machine(target.current(), native_pool.shared_pool(), min(threads, usable_cpus()))
    return Machine(target.current(), pool, threads)
