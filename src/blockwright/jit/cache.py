"""Compiled kernels on disk. It is only ever a shortcut: whatever goes wrong is a miss."""

import functools
import hashlib
import os
from contextlib import suppress
from importlib import resources
from pathlib import Path

import platformdirs

from blockwright.core.files import write_bytes
from blockwright.jit.compiler import LLVM_VERSION
from blockwright.jit.target import Target

_CHECKSUM_BYTES = 32
_LARGEST_ENTRY = 16 << 20


def folder() -> Path:
    chosen = os.environ.get("BLOCKWRIGHT_CACHE_DIR")
    return (
        Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("blockwright")
    )


@functools.cache
def sources_digest(*rooms: str) -> str:
    digest = hashlib.sha256()
    for room in rooms:
        files = (resources.files("blockwright") / room).iterdir()
        for file in sorted(files, key=lambda file: file.name):
            if file.is_dir() and file.name != "__pycache__":
                digest.update(sources_digest.__wrapped__(f"{room}/{file.name}").encode())
            elif file.name.endswith((".py", ".pyc")):
                digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def entry_name(symbol: str, specialisation: str, target: Target) -> str:
    """A file name that changes with anything that could change the code."""
    sources = sources_digest("jit", "cpu", "tuning", "program/operators")
    key = repr((sources, specialisation, target, LLVM_VERSION))
    return f"{symbol}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def _checksum(name: str, code: bytes) -> bytes:
    # With the name in it, an entry that was copied over another does not pass.
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    try:
        path = folder() / name
        if not path.is_file() or path.stat().st_size > _LARGEST_ENTRY:
            return None
        entry = path.read_bytes()
    except (OSError, RuntimeError):
        return None
    checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(name, code) else None


def write(name: str, code: bytes) -> None:
    # RuntimeError: the user has no home folder.
    with suppress(OSError, RuntimeError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_bytes(folder() / name, _checksum(name, code) + code)
