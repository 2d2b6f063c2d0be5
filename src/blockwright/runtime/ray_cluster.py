"""Starting a Ray that stays on this machine, or joining one that the user runs."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from blockwright.core.arguments import as_int
from blockwright.core.extras import require
from blockwright.jit.cpus import usable_cpus

_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Without this file in its home folder, Ray asks the clouds' metadata services where it is.
_CLUSTER_FILE = "ray_bootstrap_config.yaml"
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def import_ray(module: str = "ray") -> Any:
    return require(module, extra="ray", purpose="running on Ray")


@contextmanager
def _set_environment(**settings: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextmanager
def _make_temporary_home() -> Iterator[str]:
    """It has the cluster file, and links to all else, so workers find packages and caches."""
    with tempfile.TemporaryDirectory(prefix="blockwright-", ignore_cleanup_errors=True) as home:
        Path(home, _CLUSTER_FILE).write_text("{}\n")
        with suppress(OSError, RuntimeError):
            for child in Path.home().iterdir():
                if child.name != _CLUSTER_FILE:
                    Path(home, child.name).symlink_to(child)
        yield home


@contextmanager
def local_ray(*, cpus: int | None = None) -> Iterator[None]:
    """Start a Ray on this machine for the length of a `with` block, and shut it down afterwards.

    By default Ray listens on every interface and asks cloud metadata services where it is. This one
    listens on loopback alone and contacts nothing else. For that, its processes get a temporary
    home folder that holds links to the contents of yours.

    Args:
        cpus: The number of CPUs that Ray may hand out. The default is all that this process may
            use, by its CPU affinity and cgroup quota.

    Yields:
        None, once Ray is running.

    Raises:
        RuntimeError: If Ray is already running in this process.
        ImportError: If the `[ray]` extra is not installed.
    """
    cpus = usable_cpus() if cpus is None else as_int(cpus, "cpus", 1)
    with _set_environment(**_LOOPBACK_ONLY), _make_temporary_home() as home:
        ray = import_ray()
        if ray.is_initialized():
            raise RuntimeError("Ray is already running in this process; use it, or shut it down")
        # It reads that variable once, and may have been imported already.
        constants: Any = sys.modules["ray._private.ray_constants"]
        constants.ENABLE_RAY_CLUSTER = False
        try:
            with _set_environment(HOME=home, USERPROFILE=home):
                # Looking for TPUs is another question to a metadata service.
                ray.init(
                    "local", num_cpus=cpus, resources={"TPU": 0}, include_dashboard=False, **_QUIET
                )
            yield
        finally:
            ray.shutdown()


@contextmanager
def _hide_stderr_on_success() -> Iterator[None]:
    """Hold back what native code prints to standard error, and show it only after a failure."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as real:
        os.dup2(held.fileno(), 2)
        try:
            yield
            held.truncate(0)
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            real.write(held.read())


@contextmanager
def connect_quietly(address: str) -> Iterator[None]:
    """Use the Ray at `address`, or start one for "local", without the logs that Ray prints."""
    with ExitStack() as stack:
        level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
        stack.enter_context(_set_environment(RAY_BACKEND_LOG_LEVEL=level))
        with _hide_stderr_on_success():
            stack.enter_context(_connect(address))
        yield


@contextmanager
def _connect(address: str) -> Iterator[None]:
    if address == "local":
        with local_ray():
            yield
        return
    if "://" in address:
        raise ValueError(
            f"Ray Data does not work through a client such as {address!r}; "
            "run this on a node of the cluster, with --ray auto or --ray HOST:PORT"
        )
    ray = import_ray()
    try:
        ray.init(address, **_QUIET)
    except ConnectionError as error:
        raise ConnectionError(f"no Ray answers at {address!r}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()
