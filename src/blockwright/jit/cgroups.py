"""The CPU and memory limits of Linux's control groups, versions 1 and 2.

A group's limit binds all the groups inside it, so the tightest one from this process's own group
up to the root counts. Where there is none, or no way to read it, a limit is infinite.
"""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROCESS = Path("/proc/self")

_UNLIMITED_BYTES = 1 << 62  # version 1 writes "no limit" as nearly 2^63


class _Mount(NamedTuple):
    controllers: list[str]
    """Version 2 names none, and so has only an empty name, as in /proc/self/cgroup."""
    root: str
    """The group that `folder` shows. In a container it is often the container's own."""
    folder: Path


class MemoryLimit(NamedTuple):
    total: float
    available: float
    """What is left of it, counting cached files as free, since the kernel gives them up."""


def cpu_quota() -> float:
    """How many CPUs' worth of time this process's groups may use."""
    quota = math.inf
    for group in _find_groups("cpu"):
        match _read_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [time, period] if time and period:
                quota = min(quota, time / period)
    return quota


def memory_limit() -> MemoryLimit:
    """In bytes."""
    total = available = math.inf
    for group in _find_groups("memory"):
        lines = re.findall(r"^(\w+) (\d+)$", read_text(group / "memory.stat"), re.MULTILINE)
        stats = {name: int(value) for name, value in lines}
        # Past memory.high a process is not killed, but it is slowed to a crawl.
        limits = _read_numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        # Version 1 also tells of the groups above a container, which cannot be seen from inside.
        limit = min([*limits, stats.get("hierarchical_memory_limit", _UNLIMITED_BYTES)])
        if limit < _UNLIMITED_BYTES:
            used = sum(_read_numbers(group, "memory.current", "memory.usage_in_bytes"))
            for name in ("active_file", "inactive_file"):
                used -= stats.get(f"total_{name}", stats.get(name, 0))
            total, available = min(total, limit), min(available, limit - max(used, 0))
    return MemoryLimit(total, max(available, 0))


def _find_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, as far as they are mounted."""
    for names, path in re.findall(r"^\d+:(.*?):(.*)$", read_text(PROCESS / "cgroup"), re.MULTILINE):
        group, wanted = PurePosixPath(path), controller if names else ""
        # A path with ".." lies outside this namespace, and so outside all that is mounted in it.
        if wanted not in names.split(",") or ".." in group.parts:
            continue
        for mount in _read_mounts(PROCESS):
            if wanted in mount.controllers and group.is_relative_to(mount.root):
                inner = group.relative_to(mount.root)
                yield from (mount.folder / ancestor for ancestor in (inner, *inner.parents))


@functools.cache
def _read_mounts(process: Path) -> list[_Mount]:
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S* (\S+)$"
    found = re.findall(pattern, read_text(process / "mountinfo"), re.MULTILINE)
    return [
        _Mount([""] if is_v2 else options.split(","), _unescape(root), Path(_unescape(folder)))
        for root, folder, is_v2, options in found
    ]


def _unescape(path: str) -> str:
    """The table of mounts writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _read_numbers(group: Path, *names: str) -> list[int]:
    """Those in any of these files. "max" and -1, which mean no limit, are left out."""
    words = (word for name in names for word in read_text(group / name).split())
    return [int(word) for word in words if word.isdecimal()]


def read_text(path: Path) -> str:
    """One of the kernel's files, or nothing where this system lacks it."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
