"""The CPU's arithmetic, bandwidth and latency. These need no PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine import topology
from blockwright.bench.results import Finding, Problem, Result, format_count
from blockwright.bench.sampling import Call, as_result, measure
from blockwright.core.units import format_bytes
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.probes.memory import ARRAYS_MOVED, ChaseProbe, StreamArrays
from blockwright.cpu.probes.peaks import PeakProbe
from blockwright.jit.target import cache_bytes

Made = TypeVar("Made")


def beyond_caches() -> int:
    """Four times the last level of cache, as STREAM asks. A large CPU has one for 16 threads."""
    total = cache_bytes(3) * -(-len(topology.cpus()) // 16)
    return 1 << (4 * total - 1).bit_length()


def no_room(name: str, size: int, device: str = "cpu") -> Problem:
    reason = f"{format_bytes(size, binary=True)} of memory is not free"
    return Problem(name, "skipped", reason, "choose smaller sizes in a TOML file", device)


def _sizes(job: BenchmarkJob, usual: list[int]) -> list[int]:
    return job["sizes"] or sorted(
        {*(own for own in usual if own < beyond_caches()), beyond_caches()}
    )


def _on(cpu: int, run: Call) -> Call:
    def there() -> None:
        with topology.pinned(cpu):
            run()

    return there


def compute(job: BenchmarkJob) -> Iterator[Finding]:
    on = this_machine()
    peak = PeakProbe(on)
    seconds = measure({"all": peak}, rounds=3 * job["rounds"])["all"]
    variant, wrong = format_count(on.threads, "thread"), peak.wrong_values()
    yield as_result("compute/float32", seconds, peak.flops, "FLOP/s", variant=variant, wrong=wrong)
    if not topology.can_pin:
        yield Problem("compute/core", "skipped", "this system cannot pin threads", "use Linux")
        return
    one, cpus = PeakProbe(this_machine(1)), topology.cpus()
    # Short turns, so that a machine with many cores stays quick.
    turn = min(0.02, 0.25 / len(cpus))
    times = measure({cpu: _on(cpu, one) for cpu in cpus}, rounds=job["rounds"], seconds=turn)
    for cpu, seconds in times.items():
        with topology.pinned(cpu):
            wrong = one.wrong_values()
        yield as_result(
            "compute/core", seconds, one.flops, "FLOP/s", variant=f"CPU {cpu}", wrong=wrong
        )


def _stream(size: int, threads: int, operations: list[str], rounds: int) -> Iterator[Result]:
    arrays = StreamArrays(this_machine(threads), size)
    # Each thread has whole steps, so a small size is rounded a long way.
    size = size if abs(arrays.size - size) < size / 10 else arrays.size
    probes = {(own, ""): arrays.probe(own) for own in operations}
    if size >= cache_bytes(3):
        for own in {"copy", "triad"}.intersection(operations):
            probes[own, "_streaming"] = arrays.probe(own, bypasses_caches=True)
    for (own, store), seconds in sorted(measure(probes, rounds=rounds, seconds=0.008).items()):
        yield as_result(
            f"memory/{own}{store}",
            seconds,
            arrays.bytes_moved(own),
            "B/s",
            variant=format_count(threads, "thread"),
            size=size,
            wrong=arrays.wrong_values(own, probes[own, store]),
        )


def memory(job: BenchmarkJob) -> Iterator[Finding]:
    """The triad at each size, and every kernel at the largest."""
    most = this_machine().threads
    doubling = [2**power for power in range(most.bit_length())] if job["full"] else [1]
    sizes = _sizes(job, [2**power for power in range(13, 40, 1 if job["full"] else 2)])
    for threads in job["threads"] or sorted({*doubling, most}):
        if threads > most:
            reason = f"{threads} threads were asked for, and there are {most} CPUs"
            yield Problem("memory", "skipped", reason, "ask for fewer")
            continue
        for size in sizes:
            if not topology.has_room_for(4 * size):
                yield no_room("memory", 4 * size)
                continue
            is_whole = job["full"] or size == max(sizes)
            yield from _stream(
                size, threads, [*ARRAYS_MOVED] if is_whole else ["triad"], job["rounds"]
            )


def _chased(probe: ChaseProbe, name: str, size: int, rounds: int, variant: str = "") -> Result:
    for _ in range(min(size, 2 * cache_bytes(3)) // 64 // probe.steps):
        probe()  # A whole lap, so that what can be cached is.
    seconds = measure({name: probe}, rounds=rounds, seconds=0.006)[name]
    samples = [own / probe.steps for own in seconds.samples]
    return Result(name, "s", samples, variant=variant, size=size, wrong=probe.wrong_values())


def _by_node(make: Callable[[], Made], every_cpu: bool) -> Iterator[tuple[str, Made]]:
    """What `make` gives on each node, while this thread is on each node or CPU in turn."""
    nodes = topology.nodes()
    for home, home_cpus in nodes.items():
        with topology.pinned(home_cpus[0]):
            made = make()
        for cpus in nodes.values():
            for cpu in cpus if every_cpu else cpus[:1]:
                with topology.pinned(cpu):
                    yield f"node {home} to CPU {cpu}", made


def latency(job: BenchmarkJob) -> Iterator[Finding]:
    on, size = this_machine(1), beyond_caches()
    halves = [2**power * half // 2 for power in range(12, 40) for half in (2, 3)]
    for own in _sizes(job, halves if job["full"] else halves[::2]):
        if not topology.has_room_for(2 * own):
            yield no_room("latency/chase", 2 * own)
            continue
        with topology.pinned(topology.cpus()[0]):
            yield _chased(ChaseProbe(on, own), "latency/chase", own, job["rounds"])
    if not topology.has_room_for(3 * size):
        yield no_room("latency/numa", 3 * size)
        return
    for variant, probe in _by_node(partial(ChaseProbe, on, size), job["full"]):
        yield _chased(probe, "latency/numa", size, job["rounds"], variant)


def transfer(job: BenchmarkJob) -> Iterator[Finding]:
    """One thread copies from each node to its own."""
    size, nodes = beyond_caches(), topology.nodes()
    if len(nodes) == 1:
        reason = "this process has one NUMA node, so only a copy within it was timed"
        yield Problem("transfer/between_nodes", "skipped", reason, "run where there are more")
    if not topology.has_room_for(3 * size):
        yield no_room("transfer", 3 * size)
        return
    for variant, source in _by_node(partial(np.arange, size // 8), every_cpu=False):
        target = np.full_like(source, -1)
        seconds = measure({0: partial(np.copyto, target, source)}, rounds=job["rounds"])[0]
        wrong = int(np.count_nonzero(target != source))
        yield as_result(
            "transfer/numa", seconds, size, "B/s", variant=variant, size=size, wrong=wrong
        )
