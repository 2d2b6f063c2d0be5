"""Asking the operating system for the Arm extensions that LLVM's own query leaves out.

On Linux LLVM reports only a few, and on macOS none. The CPU's name cannot stand in for them: LLVM
may not know the chip, and a virtual machine may hide what the chip has.
"""

import ctypes
import sys
from typing import NamedTuple

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _Extension(NamedTuple):
    hwcap: int
    hwcap_bit: int
    sysctl_name: bytes


# Each one that a kernel asks `Target.has` about, under LLVM's name for it.
_EXTENSIONS = {
    "dotprod": _Extension(_AT_HWCAP, 20, b"hw.optional.arm.FEAT_DotProd"),
    "i8mm": _Extension(_AT_HWCAP2, 13, b"hw.optional.arm.FEAT_I8MM"),
    "bf16": _Extension(_AT_HWCAP2, 14, b"hw.optional.arm.FEAT_BF16"),
}


def detect_features() -> dict[str, bool]:
    """Whether this process may use each extension. Other systems are left to LLVM."""
    ask = {"linux": _ask_linux, "darwin": _ask_macos}.get(sys.platform)
    return {name: ask(extension) for name, extension in _EXTENSIONS.items()} if ask else {}


def _ask_linux(extension: _Extension) -> bool:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return bool(getauxval(ctypes.c_ulong(extension.hwcap)) >> extension.hwcap_bit & 1)


def _ask_macos(extension: _Extension) -> bool:
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    failed = ctypes.CDLL(None).sysctlbyname(
        extension.sysctl_name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return not failed and bool(value.value)
