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
def _environment(**settings: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextmanager
def _home_with_cluster_file() -> Iterator[str]:
    """All else in it links to the real one, so workers find the user's packages and caches."""
    with tempfile.TemporaryDirectory(prefix="blockwright-", ignore_cleanup_errors=True) as home:
        Path(home, _CLUSTER_FILE).write_text("{}\n")
        with suppress(OSError, RuntimeError):
            for entry in Path.home().iterdir():
                if entry.name != _CLUSTER_FILE:
                    Path(home, entry.name).symlink_to(entry)
        yield home


@contextmanager
def local_ray(*, cpus: int | None = None) -> Iterator[None]:
    """A Ray for this block, which listens on loopback alone and contacts nothing else."""
    cpus = usable_cpus() if cpus is None else as_int(cpus, "cpus", 1)
    with _environment(**_LOOPBACK_ONLY), _home_with_cluster_file() as home:
        ray = import_ray()
        if ray.is_initialized():
            raise RuntimeError("Ray is already running in this process; use it, or shut it down")
        # It reads that variable once, and may have been imported already.
        constants: Any = sys.modules["ray._private.ray_constants"]
        constants.ENABLE_RAY_CLUSTER = False
        try:
            with _environment(HOME=home, USERPROFILE=home):
                # Looking for TPUs is another question to a metadata service.
                ray.init(
                    "local", num_cpus=cpus, resources={"TPU": 0}, include_dashboard=False, **_QUIET
                )
            yield
        finally:
            ray.shutdown()


@contextmanager
def _unless_it_fails() -> Iterator[None]:
    """Hold back what native code prints to standard error."""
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
def ray_at(address: str) -> Iterator[None]:
    """For a command, which prints only its own errors."""
    with ExitStack() as stack:
        level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
        stack.enter_context(_environment(RAY_BACKEND_LOG_LEVEL=level))
        with _unless_it_fails():
            stack.enter_context(_joined(address))
        yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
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
