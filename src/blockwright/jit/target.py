"""The CPU that a kernel is generated for."""

import functools
import os
import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from blockwright.core.integers import ceil_div
from blockwright.jit import arm_features
from blockwright.jit.binding import llvm
from blockwright.jit.scalars import Scalar

Core = Literal["folding", "pairing", "prefetching"]
"""How an AVX-512 core is best fed: as Zen 4 is, as Zen 5 is, or as a Xeon is."""

_CPUS = Path("/sys/devices/system/cpu")
_CORES_IN_REACH = 8  # whose shares of L3 a few threads can count on, as in one of AMD's dies


@dataclass(frozen=True)
class Target:
    """`isa`, `vector_bytes` and `registers` shape a kernel's tiles; the rest instructs LLVM."""

    isa: str
    vector_bytes: int
    registers: int
    triple: str
    cpu: str
    features: str
    found_core: Core | None = None
    """What measuring found, where the name suggests another. It never changes a result's bits."""

    @property
    def named_core(self) -> Core:
        """The first guess."""
        if self.cpu.startswith("znver"):
            return "folding" if self.cpu == "znver4" else "pairing"
        return "prefetching"

    def with_core(self, core: Core) -> "Target":
        is_news = self.isa == "avx512" and core != self.named_core
        return replace(self, found_core=core if is_news else None)

    def lanes(self, scalar: Scalar) -> int:
        return self.vector_bytes // scalar.size

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def folds_broadcasts(self) -> bool:
        """Whether a tile of one vector is best, in which each FMA loads its own broadcast.

        That takes fewest instructions. Zen 4 has the loads for it, with one 512-bit FMA a cycle.
        """
        return self.isa == "avx512" and (self.found_core or self.named_core) == "folding"

    @property
    def waits_for_loads(self) -> bool:
        """Whether it has as many FMA units as loads a cycle, as Zen 5 and Xeons have.

        What depends on this was tuned on Zen 5, and checked on Skylake.
        """
        return self.isa == "avx512" and not self.folds_broadcasts

    @property
    def is_xeon_like(self) -> bool:
        """Whether it stalls on loads that miss L1, and so needs fewer loads and more prefetches.

        What depends on this was tuned on Ice Lake. Zen 5 reaches 83% of its peak without it.
        """
        return self.isa == "avx512" and (self.found_core or self.named_core) == "prefetching"

    @property
    def dot_product(self) -> str:
        """The best way that it has to multiply bytes and add them up."""
        if self.isa == "neon" and self.has("dotprod"):
            return "sdot"
        if self.isa in ("avx512", "avx2") and self.has("avx2"):
            if self.has("avx512vnni") or self.has("avxvnni"):
                return "vnni"
            return "avx512" if self.isa == "avx512" and self.has("avx512bw") else "avx2"
        return "portable"

    @property
    def bfloat16_dot(self) -> str | None:
        """Its instruction that multiplies pairs of bfloat16, if that is faster than two FMAs.

        Intel's is not: libxsmm's authors report half the rate of float32 on Emerald Rapids.
        """
        if self.isa == "neon" and self.has("bf16"):
            return "bfdot"
        is_fast = self.isa == "avx512" and self.has("avx512bf16") and self.cpu.startswith("znver")
        return "vdpbf16ps" if is_fast else None

    @property
    def description(self) -> str:
        """For whoever gets its code."""
        if self.cpu in ("x86-64", "generic"):
            return f"{self.triple.partition('-')[0]} ({self.isa})"
        return f"the {self.cpu} that it was built on"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "+avx,+avx2,+fma,+f16c"
_AVX512 = _AVX2 + ",+avx512f,+avx512vl,+avx512bw,+avx512dq"

# The least CPU of each instruction set, best first.
BASELINES = {
    "avx512": Target("avx512", 64, 32, _X86, "x86-64", _AVX512),
    "avx2": Target("avx2", 32, 16, _X86, "x86-64", _AVX2),
    "neon": Target("neon", 16, 32, "aarch64-unknown-linux-gnu", "generic", "+neon"),
    "generic": Target("generic", 16, 16, _X86, "x86-64", ""),
}


@functools.cache
def host() -> Target:
    """This CPU, with the best instruction set that it has."""
    plain = Target("generic", 16, 16, llvm.get_process_triple(), llvm.get_host_cpu_name(), "")
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        features = llvm.FeatureMap()
    if plain.is_arm:
        features.update(arm_features.detect_features())
    plain = replace(plain, features=features.flatten())
    best = BASELINES[next(isa for isa in BASELINES if _runs(plain, isa))]
    return replace(plain, isa=best.isa, vector_bytes=best.vector_bytes, registers=best.registers)


def _runs(machine: Target, isa: str) -> bool:
    if isa == "neon":
        return machine.is_arm
    return all(machine.has(name[1:]) for name in BASELINES[isa].features.split(",") if name)


def for_this_cpu(isa: str) -> Target:
    """A target with the tiles of `isa` whose code runs here, even if this CPU lacks `isa`."""
    machine, baseline = host(), BASELINES[isa]
    if isa == machine.isa:
        return machine
    if machine.is_x86 and _runs(machine, isa):
        return replace(baseline, triple=machine.triple)
    return replace(baseline, triple=machine.triple, cpu=machine.cpu, features=machine.features)


@functools.cache
def current() -> Target:
    """The target that kernels run on: the host, unless BLOCKWRIGHT_ISA names another."""
    isa = os.environ.get("BLOCKWRIGHT_ISA", "").strip().lower()
    if isa and isa not in BASELINES:
        raise ValueError(
            f"BLOCKWRIGHT_ISA must be one of {', '.join(BASELINES)}, "
            f"got {os.environ['BLOCKWRIGHT_ISA']!r}"
        )
    return for_this_cpu(isa) if isa else host()


@functools.cache
def cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


class _Cache(NamedTuple):
    size: int
    cpus: int
    """How many share it."""


def _count_cpus(listing: Path) -> int:
    """In a list such as 0-3,8. One, where the system does not say."""
    try:
        ranges = [part.split("-") for part in listing.read_text().split(",")]
        return max(sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges), 1)
    except (OSError, ValueError):
        return 1


@functools.cache
def _data_cache(level: int) -> _Cache:
    for folder in sorted((_CPUS / "cpu0/cache").glob("index*")):
        try:
            cache_level, cache_type, size = (
                (folder / name).read_text().strip() for name in ("level", "type", "size")
            )
            if int(cache_level) == level and cache_type != "Instruction" and int(size[:-1]):
                shift = {"K": 10, "M": 20}[size[-1]]
                return _Cache(int(size[:-1]) << shift, _count_cpus(folder / "shared_cpu_list"))
        except (OSError, ValueError, KeyError):
            continue
    return _Cache({1: 32 << 10, 2: 512 << 10, 3: 32 << 20}[level], 1)


def cache_bytes(level: int) -> int:
    """The size of a data cache of this CPU, or a modest guess where the system does not say."""
    return _data_cache(level).size


@functools.cache
def threads_sharing(level: int, threads: int) -> int:
    """How many of so many threads meet in one cache, as siblings or in a cluster.

    They are taken to spread over the whole machine, so that affinity never changes a result.
    """
    cpus = _data_cache(level).cpus
    return min(ceil_div(threads * cpus, _count_cpus(_CPUS / "online")), cpus, threads)


def cache_bytes_per_thread(level: int, threads: int) -> int:
    return cache_bytes(level) // threads_sharing(level, threads)


def reachable_l3_bytes(threads: int) -> int:
    """The part of L3 that so many threads can count on. Other cores' work fills the rest."""
    size, cpus = _data_cache(3)
    cores = max(cpus // _data_cache(1).cpus, 1)
    return size * min(max(threads, _CORES_IN_REACH), cores) // cores
