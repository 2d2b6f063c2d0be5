"""The public ways to make a server. Each imports its extra only when it is called."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from blockwright.core.arguments import as_int
from blockwright.core.extras import require
from blockwright.core.files import PathLike
from blockwright.runtime.ray_cluster import import_ray
from blockwright.serving.limits import Limits

Paths = PathLike | Iterable[PathLike] | Mapping[str, PathLike]

_PACKAGES = "fastapi", "uvicorn", "prometheus_client", "python_multipart"


def name_files(paths: Paths | Iterable[tuple[str, PathLike]]) -> dict[str, str]:
    """By default, a model is named after its file, without the ending."""
    listed: Any = [paths] if isinstance(paths, str | os.PathLike) else paths
    listed = listed.items() if isinstance(listed, Mapping) else listed
    pairs = [one if isinstance(one, tuple) else (Path(one).stem, one) for one in listed]
    names = [name for name, _ in pairs]
    for name in names:
        if (is_repeated := names.count(name) > 1) or not name or "/" in name:
            fault = "is given twice" if is_repeated else "is empty or has a slash"
            raise ValueError(
                f"each model needs a name of its own, but {name!r} {fault}; give one as NAME=FILE"
            )
    if not names:
        raise ValueError("there is no file to serve")
    return {name: os.fspath(path) for name, path in pairs}


def create_app(
    paths: Paths,
    *,
    threads: int | None = None,
    device: str = "cpu",
    api_key: str | None = None,
    truncate: bool = False,
    cache_tokens: int | None = None,
    limits: Limits | None = None,
) -> Any:
    """Make the application of `blockwright serve`, to run on an ASGI server of your own.

    It needs the `[serve]` extra. It warms up when the server starts, or else at its first request.

    Args:
        paths: A `.bwx` file, a list of them, or a dict of them by the names that requests use.
        threads, device: For each model, as `bw.runtime.load` takes them.
        api_key: What clients must send as their bearer token. Without one, anyone is served.
        truncate: Whether a text that is past a model's limit is cut. Otherwise it is refused.
        cache_tokens: The room in each language model's KV cache, as `bw.pipeline` takes it.
        limits: What it accepts. The default is `Limits()`.

    Returns:
        A FastAPI application.

    Raises:
        FormatError: If a file is damaged, or is not a program.
        ValueError: If two models have one name, or the key is empty.
        ImportError: If the `[serve]` extra is not installed.
    """
    for package in _PACKAGES:
        require(package, extra="serve", purpose="serving")
    from blockwright.runtime import load
    from blockwright.serving.app import build_app
    from blockwright.serving.metrics import Metrics
    from blockwright.serving.models import ModelCatalog, ServedModel
    from blockwright.tasks.programs import ProgramModel

    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ValueError("the API key is empty, or has a space or a line break at one end")
    limits, metrics = limits or Limits(), Metrics()
    room = None if cache_tokens is None else as_int(cache_tokens, "cache_tokens", 1)
    programs = {
        name: load(path, threads=threads, device=device) for name, path in name_files(paths).items()
    }
    served = (
        ServedModel(name, ProgramModel(program, cache_tokens=room), limits, metrics, truncate)
        for name, program in programs.items()
    )
    return build_app(ModelCatalog(served), limits, api_key, metrics)


def _keep_replica_on_loopback() -> None:
    """Each replica also listens for other deployments, on every interface, and has no setting."""
    replica = import_ray("ray.serve._private.replica")
    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")


class _Replica:
    def __init__(self, make_app: Any) -> None:
        if import_ray().util.get_node_ip_address() == "127.0.0.1":  # as under `local_ray`
            _keep_replica_on_loopback()
        self._app = make_app()
        self._app.state.catalog.warm_up()  # Ray sends it requests as soon as this returns

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def ray_application(paths: Paths, *, replicas: int = 1, threads: int = 1, **options: Any) -> Any:
    """Make the same application as replicas on Ray Serve, for `ray.serve.run`.

    It needs the `[serve]` and `[ray]` extras. Under `bw.runtime.local_ray`, the replicas listen on
    loopback alone.

    Args:
        paths: As `create_app` takes them. Every node must have the files at these paths.
        replicas: How many copies run. Each has its own queue, cache and metrics.
        threads: The threads of each, for which it takes as many of Ray's CPUs.
        **options: The rest of `create_app`'s.

    Returns:
        The bound deployment.
    """
    serve, limits = import_ray("ray.serve"), options.get("limits") or Limits()
    files = {name: os.path.abspath(path) for name, path in name_files(paths).items()}
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="blockwright",
        num_replicas=as_int(replicas, "replicas", 1),
        ray_actor_options={"num_cpus": as_int(threads, "threads", 1)},
        # So that the replica's own bound is met first, and clients get its 429.
        max_ongoing_requests=4 * limits.max_requests,
        max_queued_requests=limits.max_requests,
        graceful_shutdown_timeout_s=limits.timeout,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(partial(create_app, files, threads=threads, **options))
