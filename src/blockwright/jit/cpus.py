"""How many CPUs this process may really use, and whether it was forked."""

import math
import os
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def usable_cpus() -> int:
    """The CPUs of this process's affinity, or fewer if a cgroup's quota allows fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(allowed or 1, cgroup_quota())))


def cgroup_quota(
    memberships: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> float:
    """The tightest quota, in CPUs, of this process's cgroups and their ancestors."""
    quota = math.inf
    for line in _read_text(memberships).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = mount / controllers / ancestor
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_read_text(folder / name) for name in names).split()
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def was_forked() -> bool:
    """Whether this process is a fork of another, even one made before this module was imported."""
    # Not /proc/thread-self: every thread but the first carries the flag.
    fields = _read_text(Path("/proc/self/stat")).rpartition(")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
