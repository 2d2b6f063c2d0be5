"""What is recorded of a machine, before its benchmarks and after them."""

import platform
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine import environment, topology
from blockwright.bench.machine.sensors import Sensors
from blockwright.cpu.probes.peaks import ReferenceProbe


def _gpus() -> Iterator[dict[str, Any]]:
    if find_spec("torch") is None:
        return
    import torch

    for index in range(torch.cuda.device_count()):
        own, sensors = torch.cuda.get_device_properties(index), Sensors.of(f"cuda:{index}")
        yield {
            "device": f"cuda:{index}",
            "name": own.name,
            "memory_bytes": own.total_memory,
            "runtime": f"ROCm {torch.version.hip}"
            if torch.version.hip
            else f"CUDA {torch.version.cuda}",
            "before": sensors.read(),
            "unreadable": sensors.trouble,
        }


def of_the_host() -> dict[str, Any]:
    load, facts = topology.load(), environment.describe()
    del facts["kernel_cache"]
    return facts | {
        "system": platform.platform(),
        "numa_nodes": {str(node): cpus for node, cpus in topology.nodes().items()},
        "memory_bytes": topology.memory_bytes(),
        "load": load,
        "reference_kernel": ReferenceProbe.VERSION,
    }


def describe() -> dict[str, Any]:
    return of_the_host() | {"gpus": list(_gpus())}


def as_job(job: BenchmarkJob) -> Iterator[dict[str, Any]]:
    """A sick GPU can hang whoever asks about it, so the suite asks in another process."""
    yield of_the_host()
    yield {"gpus": list(_gpus())}
