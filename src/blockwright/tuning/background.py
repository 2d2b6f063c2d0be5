"""Running the machine search in a process of its own, which nothing waits for.

Whoever searches holds a lock on a file in the cache folder. The starter takes it and hands it down,
so that many processes which start together start one search.
"""

import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from blockwright.jit import cache, target
from blockwright.tuning import store
from blockwright.tuning.kinds import KINDS
from blockwright.tuning.setting import autotunes

State = Literal["done", "running", "off", "unavailable", "failed", "not started"]

_MOST_ATTEMPTS = 3  # in a row that store nothing
_MOST_SECONDS = 900  # that a search may last, and so that anything waits for one
_POLL_SECONDS = 0.1

# The fork leaves the starter no child. Process 1 would adopt the orphan, and never reap it.
_PROGRAM = """
import os, signal, sys
if os.getppid() != 1 and os.fork():
    os._exit(0)
os.nice(19)
try:
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
except (AttributeError, OSError):
    pass
seconds, root, *folders = sys.argv[1:]
signal.signal(signal.SIGALRM, signal.SIG_DFL)
signal.alarm(int(seconds))
sys.path += folders
from importlib import machinery, util
spec = machinery.PathFinder.find_spec("blockwright", [root])
sys.modules["blockwright"] = package = util.module_from_spec(spec)
spec.loader.exec_module(package)
from blockwright.cpu import machine_search
machine_search.complete()
"""

_locks: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _close_locks() -> None:
    """A forked child's copy would hold the lock for as long as that child lived."""
    for lock in list(_locks):
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_locks)


def _lock_path() -> Path:
    return store.machine_path(target.current()).with_name("search.lock")


def _attempts_path() -> Path:
    """It has a byte for each attempt."""
    return store.machine_path(target.current()).with_suffix(".attempts")


def _take_lock(seconds: float) -> BinaryIO:
    """It lasts until every copy of the file is closed. `BlockingIOError` says that it is taken."""
    if sys.platform == "win32":
        raise OSError("a lock cannot be handed down on Windows")
    import fcntl

    deadline = time.monotonic() + seconds
    _lock_path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        with _lock_path().open("ab") as opened:
            # From 3 on: were a standard stream closed, the search's own would replace the lock.
            descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, 3)
        file = stack.enter_context(open(descriptor, "ab", buffering=0))
        _locks.add(file)
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_POLL_SECONDS)
            else:
                stack.pop_all()
                return file


def _is_done() -> bool:
    return store.read_machine_winners(target.current()).keys() >= KINDS.keys()


def _has_failed() -> bool:
    return _attempts_path().exists() and _attempts_path().stat().st_size >= _MOST_ATTEMPTS


def _can_start_python() -> bool:
    """In a frozen or embedding program, `sys.executable` would run that program again."""
    is_frozen = getattr(sys, "frozen", False) or "__compiled__" in globals()
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not is_frozen and sys.platform != "win32"


def _is_wanted() -> bool:
    return autotunes(default=True) and _can_start_python() and not (_is_done() or _has_failed())


def _library_folders() -> list[str]:
    """Where this process imports from, less the current folder and the script's."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "."
    private = {os.path.realpath("."), os.path.dirname(os.path.realpath(script))}
    folders = (os.fspath(folder) for folder in sys.path if os.path.isabs(folder))
    return [folder for folder in folders if os.path.realpath(folder) not in private]


def _spawn(lock: BinaryIO) -> None:
    import subprocess

    with _attempts_path().open("ab") as attempts:
        attempts.write(b".")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "BLOCKWRIGHT_CACHE_DIR": str(cache.folder().absolute()),
        "BLOCKWRIGHT_AUTOTUNE": "0",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    arguments = str(_MOST_SECONDS), str(Path(__file__).absolute().parents[2]), *_library_folders()
    process = subprocess.Popen(
        [sys.executable, "-P", "-S", "-c", _PROGRAM, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[lock.fileno()],
        cwd="/",
        env=environment,
        # Not a new session: Linux would give that an equal share of the CPU, however nice it is.
        process_group=0,
    )
    threading.Thread(target=process.wait, daemon=True).start()


@functools.cache
def start_once() -> None:
    """Start the search if this machine has no result, and return at once."""
    # RuntimeError: there is no cache folder, or no thread to be had.
    with suppress(OSError, RuntimeError, ValueError):
        if _is_wanted():
            with _take_lock(0) as lock:
                if _is_wanted():
                    _spawn(lock)


def finish() -> None:
    """Return once no search is running, and none is still to start. Call it before timing."""
    # A GPU's image may lack llvmlite, and then nothing is searched.
    with suppress(OSError, RuntimeError, ImportError):
        while _is_wanted() or _lock_path().exists():
            with _take_lock(_MOST_SECONDS) as lock:
                if not _is_wanted():
                    break
                _spawn(lock)
    store.machine_winners.cache_clear()


@contextmanager
def excluded() -> Iterator[None]:
    """Wait for a running search, and let none start meanwhile."""
    with ExitStack() as stack:
        with suppress(OSError, RuntimeError):
            stack.enter_context(_take_lock(_MOST_SECONDS))
        yield


def note_progress() -> None:
    """A search that has stored something may be resumed, however it ends."""
    _attempts_path().unlink(missing_ok=True)


def state() -> State:
    try:
        if _is_done():
            return "done"
        if _lock_path().exists():
            _take_lock(0).close()
        if not autotunes(default=True):
            return "off"
        if not _can_start_python():
            return "unavailable"
        return "failed" if _has_failed() else "not started"
    except BlockingIOError:
        return "running"
    except (OSError, RuntimeError):
        return "unavailable"
