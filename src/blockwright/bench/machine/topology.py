"""This machine's cores, NUMA nodes and memory, as far as this process may use them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from blockwright.jit import cgroups

NODES = Path("/sys/devices/system/node")

can_pin = hasattr(os, "sched_setaffinity")


def cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if can_pin else list(range(os.cpu_count() or 1))


def _parse_cpu_list(text: str) -> set[int]:
    ranges = (part.partition("-") for part in text.strip().split(",") if part)
    return {cpu for low, _, high in ranges for cpu in range(int(low), int(high or low) + 1)}


def nodes() -> dict[int, list[int]]:
    """Each node's CPUs."""
    cpus_by_node = {}
    for file in NODES.glob("node*/cpulist"):
        if usable := sorted(_parse_cpu_list(file.read_text()).intersection(cpus())):
            cpus_by_node[int(file.parent.name.removeprefix("node"))] = usable
    return dict(sorted(cpus_by_node.items())) or {0: cpus()}


@contextmanager
def pin_to(cpu: int) -> Iterator[None]:
    """This thread runs there, and the pages that it first writes go to that CPU's node."""
    before = cpus()
    if can_pin:
        os.sched_setaffinity(0, [cpu])
    try:
        yield
    finally:
        if can_pin:
            os.sched_setaffinity(0, before)


def memory_bytes() -> dict[str, int]:
    """The machine's total, and what is available to this process, where the system says."""
    sizes = {}
    with suppress(OSError, ValueError, KeyError):
        lines = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        sizes = {name: 1024 * int(lines[f"Mem{name.title()}:"]) for name in ("total", "available")}
        sizes["available"] = int(min(sizes["available"], cgroups.memory_limit().available))
    return sizes


def has_memory_for(size: float) -> bool:
    return size <= 0.8 * memory_bytes().get("available", size * 2)


def load_averages() -> list[float]:
    return list(os.getloadavg()) if hasattr(os, "getloadavg") else []
