"""Whether a kernel may use Intel's tile registers.

LLVM reports them wherever the CPU has them, but Linux ends a process that uses them without asking.
"""

import ctypes
import functools
import sys

from blockwright.jit.target import Target, host

_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def is_usable(target: Target, feature: str) -> bool:
    """`feature` is "amx-int8" or "amx-bf16"."""
    return target.isa == "avx512" and target.has(feature) and _ask_permission()


@functools.cache
def _ask_permission() -> bool:
    """It covers every thread, and forked children. It makes signal frames 8 KiB larger."""
    if sys.platform != "linux" or not host().has("amx-tile"):
        return False
    words = _SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, words))
