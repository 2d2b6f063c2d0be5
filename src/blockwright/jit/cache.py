"""Compiled kernels on disk. It is only ever a shortcut: whatever goes wrong is a miss."""

import functools
import hashlib
import os
from contextlib import suppress
from importlib import resources
from pathlib import Path

from blockwright.core.files import write_bytes
from blockwright.jit.binding import LLVM_VERSION
from blockwright.jit.target import Target

try:
    from platformdirs import user_cache_path
except ModuleNotFoundError:  # as on a bare PyTorch image

    def user_cache_path(name: str) -> Path:  # type: ignore[misc]
        raise RuntimeError("install platformdirs, or set BLOCKWRIGHT_CACHE_DIR")


KERNEL_PACKAGES = "core", "layout", "weights", "jit", "tuning", "cpu"
"""Every package that a CPU kernel's generator can import, and so take code or constants from."""

_CHECKSUM_BYTES = 32
_LARGEST_ENTRY = 16 << 20


def folder() -> Path:
    setting = os.environ.get("BLOCKWRIGHT_CACHE_DIR")
    return Path(os.path.expanduser(setting)) if setting else user_cache_path("blockwright")


@functools.cache
def sources_digest(*packages: str) -> str:
    digest = hashlib.sha256()
    for package in packages:
        files = (resources.files("blockwright") / package).iterdir()
        for file in sorted(files, key=lambda file: file.name):
            if file.is_dir() and file.name != "__pycache__":
                digest.update(sources_digest.__wrapped__(f"{package}/{file.name}").encode())
            elif file.name.endswith((".py", ".pyc")):
                digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def entry_name(symbol: str, specialisation: str, target: Target) -> str:
    """A file name that changes with anything that could change the code."""
    # A program's operators hold the elementwise functions that fused kernels emit.
    sources = sources_digest(*KERNEL_PACKAGES), sources_digest("program/operators")
    key = repr((sources, specialisation, target, LLVM_VERSION))
    return f"{symbol}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def _checksum(name: str, machine_code: bytes) -> bytes:
    # With the name in it, an entry that was copied over another does not pass.
    return hashlib.sha256(name.encode() + machine_code).digest()


def read(name: str) -> bytes | None:
    try:
        path = folder() / name
        if not path.is_file() or path.stat().st_size > _LARGEST_ENTRY:
            return None
        contents = path.read_bytes()
    except (OSError, RuntimeError):
        return None
    checksum, machine_code = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    return machine_code if checksum == _checksum(name, machine_code) else None


def write(name: str, machine_code: bytes) -> None:
    # RuntimeError: there is no folder, as for a user with no home.
    with suppress(OSError, RuntimeError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_bytes(folder() / name, _checksum(name, machine_code) + machine_code)
