"""Listening for requests until a signal comes, with uvicorn or on Ray Serve."""

import asyncio
import gc
import ipaddress
import socket
import time
from collections.abc import Callable
from typing import Any

from blockwright.core.extras import require
from blockwright.core.interrupts import Interrupts
from blockwright.runtime.ray_cluster import connect_quietly, import_ray

Announce = Callable[[str], object]

_POLL_SECONDS = 0.5
_IDLE_SECONDS = 75  # longer than clients and load balancers keep an idle connection


def _find_address(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except socket.gaierror as error:
        raise ValueError(f"--host {host!r} is no address: {error.strerror}") from None
    return family, address


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(_find_address(host, 0)[1][0]).is_loopback


def _format_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_app(app: Any, host: str, port: int, timeout: float, announce: Announce) -> None:
    """It returns once a signal has come, and the accepted requests are answered or timed out."""
    uvicorn = require("uvicorn", extra="serve", purpose="serving")
    family, address = _find_address(host, port)
    listener = socket.create_server(address, family=family, backlog=2048)
    url = _format_url(*listener.getsockname()[:2])
    # A line of the access log has the request's path and query, which a client wrote.
    options = {"access_log": False, "log_level": "error", "server_header": False, "ws": "none"}
    waits = {"timeout_keep_alive": _IDLE_SECONDS, "timeout_graceful_shutdown": timeout}
    config = uvicorn.Config(app, proxy_headers=False, **waits, **options)
    server, interrupts = uvicorn.Server(config), Interrupts()

    async def serve() -> None:
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(0.005)
        try:
            await app.state.warming
            gc.freeze()  # or each full collection would stop every request to walk the models
            announce(f"Ready at {url}")
            while not (serving.done() or interrupts.received):  # uvicorn does not heed SIGHUP
                await asyncio.wait([serving], timeout=_POLL_SECONDS)
        finally:
            server.should_exit = True
            await serving

    # uvicorn raises a signal again when it has finished, which would end the process as a failure.
    with (
        listener,
        interrupts.hold(),
        asyncio.Runner(loop_factory=config.get_loop_factory()) as run,
    ):
        run.run(serve())


def run_on_ray(application: Any, cluster: str, host: str, port: int, announce: Announce) -> None:
    serve = import_ray("ray.serve")
    with connect_quietly(cluster):
        serve.start(
            http_options={"host": host, "port": port}, logging_config={"enable_access_log": False}
        )
        # Where Serve runs already, it keeps its own address.
        actual = import_ray("ray.serve.context")._get_global_client().http_config
        if (actual.host, actual.port) != (host, port):
            raise ValueError(
                f"Serve already listens at {_format_url(actual.host, actual.port)} on this "
                "cluster; give that --host and --port"
            )
        try:
            serve.run(application, name="blockwright")
            with (interrupts := Interrupts()).hold():
                announce(f"Ready at {_format_url(host, port)}")
                while not interrupts.received:
                    time.sleep(_POLL_SECONDS)
        finally:
            serve.delete("blockwright")
