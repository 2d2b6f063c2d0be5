"""Writing files so that an interruption never damages an existing one.

A file is written in a hidden folder beside it, which also catches the temporary files of other
libraries' writers. The folder holds a lock for as long as its writer lives.
"""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]

_LOCK = ".lock"


def _try_lock(file: BinaryIO) -> bool:
    """False if another writer has it, or if the file system or an old filelock has no locks."""
    try:
        from filelock import lock_descriptor  # here, since most commands start without it

        return lock_descriptor(file.fileno(), blocking=False)
    except (OSError, ImportError):
        return False


def _remove_stale(folder: Path, prefix: str) -> None:
    """Remove what killed writers of one file left behind."""
    pattern = re.compile(rf"\.?{re.escape(prefix)}(\.[0-9a-f]{{12}}\.tmp)+")
    for name in filter(pattern.fullmatch, os.listdir(folder)):
        with suppress(OSError):
            stale = folder / name
            if not stale.is_dir():  # as version 1 left them
                stale.unlink()
            elif (stale / name).exists():  # so its writer has had the time to lock it
                with (stale / _LOCK).open("rb+") as lock:
                    is_dead = _try_lock(lock)
                if is_dead:
                    shutil.rmtree(stale)


@contextmanager
def _reserve(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yield the file that `path` stands for, and a new, empty one to take its place."""
    final = Path(os.path.realpath(path))
    if final.is_dir():
        raise IsADirectoryError(f"cannot write {os.fspath(path)}: it is a folder")
    if final.exists() and not final.is_file():
        raise OSError(f"cannot write {os.fspath(path)}: it is not a regular file")
    prefix = f".{final.name[:64]}"
    with suppress(OSError):
        _remove_stale(final.parent, prefix)
    folder = final.with_name(f"{prefix}.{os.urandom(6).hex()}.tmp")
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            folder.mkdir()
            _try_lock(stack.enter_context((folder / _LOCK).open("wb")))
            (folder / folder.name).touch()
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        yield final, folder / folder.name


def check_writable(path: PathLike, *endings: str) -> None:
    """Raise now, before any long work, what `atomic_path` would raise after it.

    Insisting on one of the `endings` keeps a slip from replacing a model or its data.
    """
    if Path(path).suffix.lower() not in endings:
        raise ValueError(f"{os.fspath(path)} must end in {' or '.join(endings)}")
    with _reserve(path):
        pass


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error.

    A symbolic link is followed, and an existing file keeps its permissions. What killed writers
    of `path` left is removed first.
    """
    with _reserve(path) as (final, temporary):
        # Read now, because some writers replace the file with one of mode 0600.
        mode = stat.S_IMODE((final if final.exists() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)
        temporary.replace(final)


@contextmanager
def lock_output(lock: Path, output: PathLike) -> Iterator[None]:
    """Keep other runs from writing `output`, for as long as this one holds the file `lock`."""
    import filelock

    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {os.fspath(output)}") from None
    with held:
        yield


def refuse_to_replace(source: PathLike | None, *outputs: PathLike | None) -> None:
    """Raise if any of `outputs` is the file `source`, by whatever name."""
    if source is None or not Path(source).is_file():
        return
    for output in outputs:
        if output is not None and Path(output).exists() and Path(output).samefile(source):
            raise ValueError(f"cannot write {os.fspath(output)}: it is also an input")


def write_bytes(path: PathLike, data: bytes) -> None:
    """Replace `path` with `data`, atomically."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(data)
