"""Writing files so that an interruption never damages an existing one."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


def _reserve(path: PathLike) -> tuple[Path, Path]:
    """The file that `path` stands for, and a new, empty one beside it."""
    final = Path(os.path.realpath(path))
    if final.is_dir():
        raise IsADirectoryError(f"cannot write {os.fspath(path)}: it is a folder")
    if final.exists() and not final.is_file():
        raise OSError(f"cannot write {os.fspath(path)}: it is not a regular file")
    temporary = final.with_name(f".{final.name[:64]}.{os.urandom(6).hex()}.tmp")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    return final, temporary


def check_writable(path: PathLike, *endings: str) -> None:
    """Raise now, before any long work, what `atomic_path` would raise after it.

    Insisting on one of the `endings` keeps a slip from replacing a model or its data.
    """
    if Path(path).suffix.lower() not in endings:
        raise ValueError(f"{os.fspath(path)} must end in {' or '.join(endings)}")
    _reserve(path)[1].unlink()


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error.

    A symbolic link is followed, and an existing file keeps its permissions.
    """
    final, temporary = _reserve(path)
    try:
        # Read now, because some writers replace the file with one of mode 0600.
        mode = stat.S_IMODE((final if final.exists() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)
        temporary.replace(final)
    finally:
        temporary.unlink(missing_ok=True)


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
