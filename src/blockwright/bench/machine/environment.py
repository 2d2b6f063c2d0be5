"""What this installation runs on. It needs no PyTorch."""

import math
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from operator import itemgetter
from typing import Any

from blockwright import __version__
from blockwright.core.units import format_bytes
from blockwright.cpu.integer.dots import matrix_instruction
from blockwright.cpu.sparse import amx_forward
from blockwright.jit import cache, cgroups, target
from blockwright.jit.binding import LLVM_VERSION
from blockwright.jit.compiler import require_executable_memory
from blockwright.jit.cpus import usable_cpus
from blockwright.tuning import background, store
from blockwright.tuning.setting import autotunes

_LIBRARIES = (
    "numpy",
    "llvmlite",
    "ml_dtypes",
    "safetensors",
    "torch",
    "triton",
    "openvino",
    "transformers",
    "scipy",
    "mkl",
    "onnxruntime",
)
_SEARCH_STATES = {
    "off": "off, as BLOCKWRIGHT_AUTOTUNE is 0",
    "unavailable": "cannot start by itself here; `blockwright tune` runs it",
    "failed": "failed repeatedly; `blockwright tune` runs it again",
    "not started": "starts in the background with the next kernel",
}


def describe() -> dict[str, Any]:
    current, denial = target.current(), _describe_execution_denial()
    kernel_cache = _describe_kernel_cache()
    return {
        "cpu": {
            "model": target.cpu_model(),
            "llvm_name": target.host().cpu,
            "isa": target.host().isa,
            "cache_bytes": {f"L{level}": target.cache_bytes(level) for level in (1, 2, 3)},
        },
        "target": {
            "isa": current.isa,
            "vector_bytes": current.vector_bytes,
            "registers": current.registers,
            "triple": current.triple,
        },
        "dot_product": current.dot_product,
        "int8_matrix_product": matrix_instruction(current),
        "bfloat16_product": "tdpbf16ps" if amx_forward.is_usable(current) else current.bfloat16_dot,
        "threads": {
            "native": usable_cpus(),
            "torch": None if denial else _describe_torch_threads(),
        },
        "cgroup_limits": _describe_cgroup_limits(),
        "execution_denied": denial,
        "kernel_cache": kernel_cache,
        "autotune": autotunes(),
        "machine_search": _describe_machine_search(can_store=kernel_cache["writable"]),
        "versions": describe_versions(),
    }


def describe_versions() -> dict[str, str | None]:
    ours = {"blockwright": __version__, "python": platform.python_version(), "llvm": LLVM_VERSION}
    return ours | {name: _version(name) for name in _LIBRARIES}


def describe_briefly() -> str:
    threads = _describe_torch_threads() or {"count": usable_cpus()}
    cpu = f"{target.cpu_model()} ({target.host().cpu})"
    return f"On {cpu}, with {target.current().isa} and {threads['count']} threads."


def as_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    """The result of `describe`, as headings and sentences."""
    cpu, current, threads, kernels = itemgetter("cpu", "target", "threads", "kernel_cache")(facts)
    caches = (f"{level} {format_bytes(n, binary=True)}" for level, n in cpu["cache_bytes"].items())
    override = "" if current["isa"] == cpu["isa"] else f" (overridden; the CPU has {cpu['isa']})"
    torch = threads["torch"]
    return [
        ("CPU", f"{cpu['model']} ({cpu['llvm_name']}); {', '.join(caches)}"),
        (
            "Target",
            f"{current['isa']}{override}: {current['registers']} registers "
            f"of {8 * current['vector_bytes']} bits; "
            f"int8 products: {facts['int8_matrix_product'] or facts['dot_product']}; "
            f"bfloat16 products: {facts['bfloat16_product'] or 'in float32'}",
        ),
        (
            "Threads",
            f"{threads['native']} in the native pool"
            + (f"; PyTorch operators use {torch['count']} of {torch['pool']}" if torch else ""),
        ),
        (
            "Kernel cache",
            f"{kernels['folder']}: {kernels['entries']} kernels, {format_bytes(kernels['bytes'])}"
            + ("" if kernels["writable"] else "; not writable, so each process compiles its own"),
        ),
        ("Execution", facts["execution_denied"] or "generated code is allowed to run"),
        ("Cgroup limits", _format_cgroup_limits(**facts["cgroup_limits"])),
        ("Autotuning", "on" if facts["autotune"] else "off"),
        ("CPU search", _format_machine_search(**facts["machine_search"])),
        *((name, version or "not installed") for name, version in facts["versions"].items()),
    ]


def stored_machine_as_rows(machine: dict[str, Any]) -> list[tuple[str, str]]:
    """A stored record of a machine, as headings and sentences. What it lacks is left out."""

    def caches() -> str:
        sizes = machine["cpu"]["cache_bytes"].items()
        return ", ".join(f"{level} {format_bytes(n, binary=True)}" for level, n in sizes)

    def gpus() -> str:
        return "; ".join(
            f"{gpu['device']} {gpu['name']}, {format_bytes(gpu['memory_bytes'], binary=True)}, "
            f"{gpu['runtime']}, driver {gpu['before'].get('driver', 'unknown')}"
            for gpu in machine["gpus"]
        )

    parts: dict[str, Callable[[], str]] = {
        "CPU": lambda: "{model} ({llvm_name}), {isa}".format(**machine["cpu"]),
        "Threads": lambda: str(machine["threads"]["native"]),
        "Caches": caches,
        "NUMA nodes": lambda: str(len(machine["numa_nodes"])),
        "Memory": lambda: format_bytes(machine["memory_bytes"]["total"], binary=True),
        "GPUs": lambda: gpus() or "none",
        "Load before": lambda: f"{machine['load'][0]:.2f}",
        "System": lambda: str(machine["system"]),
        "Versions": lambda: ", ".join(f"{n} {v}" for n, v in machine["versions"].items() if v),
    }
    rows = []
    for heading, describe_part in parts.items():
        with suppress(LookupError, TypeError, ValueError, AttributeError, OverflowError):
            rows.append((heading, describe_part()))
    return rows


def _describe_execution_denial() -> str | None:
    try:
        require_executable_memory()
    except OSError as error:
        return error.strerror
    return None


def _describe_machine_search(*, can_store: bool) -> dict[str, Any]:
    state, winners = background.state(), store.read_machine_winners(target.current())
    return {
        "state": "unavailable" if state == "not started" and not can_store else state,
        "winners": {kind: str(choice) for kind, choice in winners.items()},
    }


def _format_machine_search(state: str, winners: dict[str, str]) -> str:
    found = (f"{kind}: {choice}" for kind, choice in winners.items())
    return "; ".join([_SEARCH_STATES.get(state, state), *found])


def _describe_cgroup_limits() -> dict[str, float | None]:
    limits = {"cpus": cgroups.cpu_quota(), "memory_bytes": cgroups.memory_limit().total}
    return {name: limit if math.isfinite(limit) else None for name, limit in limits.items()}


def _format_cgroup_limits(cpus: float | None, memory_bytes: float | None) -> str:
    memory = "no limit" if memory_bytes is None else format_bytes(memory_bytes, binary=True)
    return f"CPUs: {'no limit' if cpus is None else f'{cpus:g}'}; memory: {memory}"


def _describe_torch_threads() -> dict[str, Any] | None:
    if find_spec("torch") is None:
        return None
    from blockwright.ops import machine

    pool = "PyTorch's OpenMP pool" if machine.torch_pool() else "the native pool"
    return {"count": machine.current().threads, "pool": pool}


def _describe_kernel_cache() -> dict[str, Any]:
    try:
        folder, sizes = cache.folder(), []
    except RuntimeError as error:
        return {"folder": f"none ({error})", "entries": 0, "bytes": 0, "writable": False}
    with suppress(OSError):
        sizes = [file.stat().st_size for file in folder.glob("*.kernel")]
    nearest = next(p for p in (folder.absolute(), *folder.absolute().parents) if os.path.exists(p))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    return {"folder": str(folder), "entries": len(sizes), "bytes": sum(sizes), "writable": writable}


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
