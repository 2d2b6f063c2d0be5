"""The CPU's arithmetic, bandwidth and latency. Only dense products need PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine import topology
from blockwright.bench.results import (
    Finding,
    Problem,
    Result,
    format_count,
    settings_as_facts,
    skip_for_memory,
)
from blockwright.bench.sampling import Call, as_result, measure
from blockwright.core.integers import next_power_of_two
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.probes.memory import ARRAYS_MOVED, ChaseProbe, StreamArrays
from blockwright.cpu.probes.peaks import PeakProbe
from blockwright.jit.pointers import CACHE_LINE
from blockwright.jit.target import cache_bytes

Allocation = TypeVar("Allocation")


def size_beyond_caches() -> int:
    """Four times the last level of cache, as STREAM asks. A large CPU has one for 16 threads."""
    total = cache_bytes(3) * -(-len(topology.cpus()) // 16)
    return next_power_of_two(4 * total)


def _choose_sizes(job: BenchmarkJob, usual: list[int]) -> list[int]:
    largest = size_beyond_caches()
    return job["sizes"] or sorted({*(size for size in usual if size < largest), largest})


def _pin_call(cpu: int, run: Call) -> Call:
    def run_pinned() -> None:
        with topology.pin_to(cpu):
            run()

    return run_pinned


def measure_compute(job: BenchmarkJob) -> Iterator[Finding]:
    machine = this_machine()
    peak = PeakProbe(machine)
    seconds = measure({"all": peak}, rounds=3 * job["rounds"])["all"]
    variant, wrong = format_count(machine.threads, "thread"), peak.wrong_values()
    yield as_result("compute/float32", seconds, peak.flops, "FLOP/s", variant=variant, wrong=wrong)
    if job["shapes"]:
        from blockwright.bench.machine.accelerator import measure_products

        yield from measure_products(job, job["shapes"], ["float32"])
    if not topology.can_pin:
        yield Problem("compute/core", "skipped", "this system cannot pin threads", "use Linux")
        return
    core, cpus = PeakProbe(this_machine(1)), topology.cpus()
    # Short turns, so that a machine with many cores stays quick.
    turn = min(0.02, 0.25 / len(cpus))
    times = measure({cpu: _pin_call(cpu, core) for cpu in cpus}, rounds=job["rounds"], seconds=turn)
    for cpu, seconds in times.items():
        with topology.pin_to(cpu):
            variant, wrong = f"CPU {cpu}", core.wrong_values()
        yield as_result("compute/core", seconds, core.flops, "FLOP/s", variant=variant, wrong=wrong)


def _measure_stream(
    size: int, threads: int, operations: list[str], rounds: int
) -> Iterator[Result]:
    arrays = StreamArrays(this_machine(threads), size)
    # Each thread has whole steps, so a small size is rounded a long way.
    size = size if abs(arrays.size - size) < size / 10 else arrays.size
    probes = {(operation, ""): arrays.probe(operation) for operation in operations}
    if size >= cache_bytes(3):
        for operation in {"copy", "triad"}.intersection(operations):
            probes[operation, "_streaming"] = arrays.probe(operation, bypasses_caches=True)
    times = measure(probes, rounds=rounds, seconds=0.008)
    details: Any = {"variant": format_count(threads, "thread"), "size": size}
    for (operation, suffix), seconds in sorted(times.items()):
        name, moved = f"memory/{operation}{suffix}", arrays.bytes_moved(operation)
        wrong = arrays.wrong_values(operation, probes[operation, suffix])
        yield as_result(name, seconds, moved, "B/s", wrong=wrong, **details)


def measure_memory(job: BenchmarkJob) -> Iterator[Finding]:
    """The triad at each size, and every kernel at the largest."""
    max_threads = this_machine().threads
    doubling = [2**power for power in range(max_threads.bit_length())] if job["full"] else [1]
    sizes = _choose_sizes(job, [2**power for power in range(13, 40, 1 if job["full"] else 2)])
    for threads in job["threads"] or sorted({*doubling, max_threads}):
        if threads > max_threads:
            reason = f"{threads} threads were asked for, and there are {max_threads} CPUs"
            yield Problem("memory", "skipped", reason, "ask for fewer")
            continue
        for size in sizes:
            if not topology.has_memory_for(4 * size):
                yield skip_for_memory("memory", 4 * size)
                continue
            operations = [*ARRAYS_MOVED] if job["full"] or size == max(sizes) else ["triad"]
            yield from _measure_stream(size, threads, operations, job["rounds"])


def _measure_chase(
    job: BenchmarkJob, probe: ChaseProbe, name: str, size: int, variant: str = ""
) -> Result:
    for _ in range(min(size, 2 * cache_bytes(3)) // 64 // probe.steps):
        probe()  # A whole lap, so that what can be cached is.
    seconds = measure({name: probe}, rounds=job["rounds"], seconds=0.006)[name]
    samples, wrong = [sample / probe.steps for sample in seconds.samples], probe.wrong_values()
    stride = job["stride"] * (job["stride"] != CACHE_LINE)
    facts = settings_as_facts({"stride": stride, "window": job["window"]})
    return Result(name, "s", samples, variant=variant, size=size, wrong=wrong, facts=facts)


def _visit_nodes(
    allocate: Callable[[], Allocation], every_cpu: bool
) -> Iterator[tuple[str, Allocation]]:
    """What `allocate` gives on each node, while this thread is on each node or CPU in turn."""
    nodes = topology.nodes()
    for home, home_cpus in nodes.items():
        with topology.pin_to(home_cpus[0]):
            allocation = allocate()
        for cpus in nodes.values():
            for cpu in cpus if every_cpu else cpus[:1]:
                with topology.pin_to(cpu):
                    yield f"node {home} to CPU {cpu}", allocation


def measure_latency(job: BenchmarkJob) -> Iterator[Finding]:
    largest = job["numa_size"] or size_beyond_caches()
    make_probe = partial(ChaseProbe, this_machine(1), stride=job["stride"], window=job["window"])
    halves = [2**power * half // 2 for power in range(12, 40) for half in (2, 3)]
    for size in _choose_sizes(job, halves if job["full"] else halves[::2]):
        if not topology.has_memory_for(2 * size):
            yield skip_for_memory("latency/chase", 2 * size)
            continue
        with topology.pin_to(topology.cpus()[0]):
            yield _measure_chase(job, make_probe(size), "latency/chase", size)
    if not topology.has_memory_for(3 * largest):
        yield skip_for_memory("latency/numa", 3 * largest)
        return
    for variant, probe in _visit_nodes(partial(make_probe, largest), job["full"]):
        yield _measure_chase(job, probe, "latency/numa", largest, variant)


def measure_transfer(job: BenchmarkJob) -> Iterator[Finding]:
    """One thread copies from each node's memory to that of the node that it runs on."""
    size, nodes = size_beyond_caches(), topology.nodes()
    if len(nodes) == 1:
        reason = "this process has one NUMA node, so only a copy within it was timed"
        yield Problem("transfer/between_nodes", "skipped", reason, "run where there are more")
    if not topology.has_memory_for(3 * size):
        yield skip_for_memory("transfer", 3 * size)
        return
    for variant, source in _visit_nodes(partial(np.arange, size // 8), every_cpu=False):
        target = np.full_like(source, -1)
        seconds = measure({0: partial(np.copyto, target, source)}, rounds=job["rounds"])[0]
        wrong = int(np.count_nonzero(target != source))
        yield as_result(
            "transfer/numa", seconds, size, "B/s", variant=variant, size=size, wrong=wrong
        )
