"""Getting a kernel's address: from memory, from the disk cache, or by compiling it."""

import os
import sys
import threading
import time
from typing import Protocol

from blockwright.core.units import format_seconds
from blockwright.jit import cache, compiler
from blockwright.jit.builder import Builder
from blockwright.jit.target import Target


class Kernel(Protocol):
    """One specialisation. It is hashable, and its repr holds all that shapes its code."""

    @property
    def name(self) -> str: ...
    def emit(self, k: Builder) -> None: ...


_loaded: dict[tuple[Kernel, Target], int] = {}
_load_seconds: list[float] = []
_loading = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM halfway through another thread's kernel.
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )


def symbol_of(kernel: Kernel, target: Target) -> str:
    return f"{kernel.name}_{target.isa}"


def build(kernel: Kernel, target: Target, symbol: str | None = None) -> Builder:
    k = Builder(target, symbol or symbol_of(kernel, target))
    kernel.emit(k)
    return k


def generate(kernel: Kernel, target: Target, symbol: str | None = None) -> str:
    """The IR of a kernel whose tile fits the registers."""
    k = build(kernel, target, symbol)
    if k.registers_needed > target.registers:
        raise ValueError(
            f"{kernel.name} exceeds the registers: it keeps {k.registers_needed} vectors live, "
            f"but {target.isa} has {target.registers}"
        )
    return k.finish()


def load(kernel: Kernel, target: Target) -> int:
    """The address of the kernel's code, valid until the process ends."""
    with _loading:
        if (kernel, target) not in _loaded:
            _loaded[kernel, target] = _fetch_or_compile(kernel, target)
        return _loaded[kernel, target]


def load_seconds() -> list[float]:
    """How long each kernel of this process took to compile, or to come from the cache."""
    return list(_load_seconds)


def _fetch_or_compile(kernel: Kernel, target: Target) -> int:
    level, symbol = debug_level(), symbol_of(kernel, target)
    start = time.perf_counter()
    cache_name = cache.entry_name(symbol, repr(kernel), target)
    machine_code = cached = cache.read(cache_name)
    if machine_code is None:
        machine_code = compiler.to_object(generate(kernel, target), target)
        cache.write(cache_name, machine_code)
    address = compiler.link(machine_code, symbol)
    _load_seconds.append(time.perf_counter() - start)
    if level >= 1:
        origin = "compiled" if cached is None else "loaded from the cache"
        duration = format_seconds(_load_seconds[-1])
        print(f"blockwright: {symbol} {origin} in {duration}", file=sys.stderr)
    if level >= 2:
        print(generate(kernel, target), file=sys.stderr)
    if level >= 3:
        print(compiler.to_assembly(generate(kernel, target), target), file=sys.stderr)
    return address


def debug_level() -> int:
    setting = os.environ.get("BLOCKWRIGHT_DEBUG", "").strip() or "0"
    if not setting.isdecimal():
        raise ValueError(
            f"BLOCKWRIGHT_DEBUG must be 0, 1 (timings), 2 (and IR) or 3 (and assembly), "
            f"got {setting!r}"
        )
    return int(setting)
