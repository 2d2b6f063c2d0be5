"""What is recorded of a machine, before its benchmarks and after them."""

import platform
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine import environment, topology
from blockwright.bench.machine.sensors import Sensors
from blockwright.cpu.probes.peaks import ReferenceProbe
from blockwright.jit.binding import LLVM_VERSION


def _describe_gpus() -> Iterator[dict[str, Any]]:
    if find_spec("torch") is None:
        return
    import torch

    hip = torch.version.hip
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        sensors = Sensors.for_device(f"cuda:{index}")
        yield {
            "device": f"cuda:{index}",
            "name": properties.name,
            "memory_bytes": properties.total_memory,
            "runtime": f"ROCm {hip}" if hip else f"CUDA {torch.version.cuda}",
            "before": sensors.read(),
            "unreadable": sensors.unavailable_reason,
        }


def _describe_host() -> dict[str, Any]:
    load = topology.load_averages()
    facts = (
        environment.describe() if LLVM_VERSION else {"versions": environment.describe_versions()}
    )
    facts.pop("kernel_cache", None)
    return facts | {
        "system": platform.platform(),
        "numa_nodes": {str(node): cpus for node, cpus in topology.nodes().items()},
        "memory_bytes": topology.memory_bytes(),
        "load": load,
        "reference_kernel": ReferenceProbe.VERSION,
    }


def describe() -> dict[str, Any]:
    return _describe_host() | {"gpus": list(_describe_gpus())}


def run(job: BenchmarkJob) -> Iterator[dict[str, Any]]:
    """A faulty GPU can hang whoever asks about it, so the suite asks in another process."""
    yield _describe_host()
    yield {"gpus": list(_describe_gpus())}
