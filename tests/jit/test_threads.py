import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import numpy_products
import processes
import pytest

from blockwright.jit import kernel, native_pool, target
from blockwright.jit.call import Call, CallHeader
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i64
from blockwright.ops.machine import torch_pool

POOLS = pytest.mark.parametrize(
    "get_pool", [native_pool.shared_pool, torch_pool], ids=["native", "openmp"]
)


@dataclass(frozen=True)
class RecordTasks:
    """Counts the runs of each task, and notes which member ran it."""

    name = "record_tasks"
    wait_for: int = 0
    """Each task first waits until this many have begun."""

    def emit(self, k):
        arguments = Pointer(k.parameter("arguments"), i64)
        row = Pointer(arguments[0], i64) + k.parameter("task") * 2
        k.atomic("add", row, 1)
        row[1] = k.parameter("member")
        for other in range(self.wait_for):
            is_missing = k.variable(k.index(0).equals(0))
            with k.repeat(is_missing):
                is_missing.set(k.atomic_load(Pointer(arguments[0], i64) + 2 * other).equals(0))


def record_tasks(pool, tasks, threads, wait_for=0):
    log = np.zeros((tasks, 2), np.int64)
    header = CallHeader(
        kernel.load(RecordTasks(wait_for), target.host()), tasks, threads, pool.reserve(threads)
    )
    pool.run(Call(header, [log]).packer()())
    return log.T


@POOLS
@pytest.mark.parametrize(("tasks", "threads"), [(0, 2), (1, 1), (5, 1), (2, 4), (3, 3), (500, 4)])
def test_each_task_runs_once_and_each_member_starts_with_its_number(get_pool, tasks, threads):
    runs, members = record_tasks(get_pool(), tasks, threads, min(tasks, threads))
    assert (runs == 1).all()
    assert list(members[:threads]) == list(range(min(tasks, threads)))
    assert (members < threads).all()


@POOLS
def test_python_threads_can_call_at_once(get_pool):
    def call_often(seed):
        rng = np.random.default_rng(seed)
        for _ in range(100):
            time.sleep(rng.choice([0, 0, 1e-4, 1e-3]))  # workers spin, doze off or sleep
            assert (record_tasks(get_pool(), 9, int(rng.integers(1, 4)))[0] == 1).all()

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(call_often, range(3)))


PRELUDE = f"""
import os, pathlib, sys, time
sys.path.append({os.path.dirname(numpy_products.__file__)!r})
import numpy as np
import blockwright as bw
import numpy_products

layout = bw.patterns.dense((512, 512), (16, 1))
def multiply():
    x, values = np.ones((64, 512), "f"), np.ones((layout.nnz, 16, 1), "f")
    machine = numpy_products.this_machine(3)
    assert (numpy_products.linear(x, values, layout, machine=machine) == 512).all()
def threads():
    return set(pathlib.Path("/proc/self/task").iterdir())
before = threads()
multiply()
workers = threads() - before
"""


def test_idle_workers_sleep():
    out, _ = processes.run(
        PRELUDE
        + """
while any((w / "stat").read_text().rpartition(")")[2].split()[0] != "S" for w in workers):
    time.sleep(0.01)
multiply()
print(len(workers))
"""
    )
    assert out == "2\n"


def test_a_forked_child_starts_its_own_workers():
    out, _ = processes.run(
        PRELUDE
        + """
from blockwright.jit.cpus import was_forked
if os.fork() == 0:
    multiply()
    print(was_forked(), len(threads()), flush=True)
    os._exit(0)
os.wait()
multiply()
print(was_forked())
"""
    )
    assert out == "True 3\nFalse\n"


def test_the_caller_does_the_tasks_of_threads_that_are_late():
    calls = [record_tasks(native_pool.shared_pool(), 16, 16) for _ in range(200)]
    assert all((runs == 1).all() for runs, _ in calls)
    assert all(member in (task, 0) for _, members in calls for task, member in enumerate(members))
