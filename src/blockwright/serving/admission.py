"""What every request goes through: its key, the queue's bound, its size, and its deadline."""

import asyncio
import hmac
import logging
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from blockwright.core.errors import MissingExtraError
from blockwright.serving.limits import Limits
from blockwright.serving.metrics import Metrics
from blockwright.serving.refusals import Cause, RefusalError
from blockwright.tasks.generator import PromptTooLongError

ON_END = "blockwright.on_end"
"""The key in a request's scope of an `ExitStack`, which is closed however the request ends."""

_OPEN_PATHS = "/health", "/docs", "/openapi.json"
_UPLOADS_AT_ONCE = 8
_STALL_SECONDS = 10  # a client that sends nothing for so long loses its place
_CLIENT_LEFT = 499


def route_path(scope: Scope) -> str:
    """Without the prefix at which the application is mounted."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def _takes_uploads(path: str) -> bool:
    return path.startswith("/v1/audio/") or (path.startswith("/models/") and path.count("/") == 2)


def _explain(error: Exception) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, PromptTooLongError):
        return RefusalError(Cause.TOO_LONG, str(error))
    if isinstance(error, ValueError | TypeError | OverflowError | RecursionError):
        return RefusalError(Cause.INVALID, str(error))
    if isinstance(error, MissingExtraError):
        return RefusalError(Cause.FAILED, str(error))
    # Its message may quote the request, so only its place is logged.
    place = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("blockwright").error("a request raised %s\n%s", type(error).__name__, place)
    return RefusalError(Cause.FAILED, f"the server failed with {type(error).__name__}")


class _Exchange:
    """One request and its answer, as the routes see them."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.headers, self.path = dict(scope["headers"]), route_path(scope)
        self.status, self.has_ended, self._chunks = 0, False, list[bytes]()

    async def read_body(self, on_bytes: Callable[[int], None]) -> None:
        has_more = True
        while has_more:
            async with asyncio.timeout(_STALL_SECONDS):
                message = await self._receive()
            if message["type"] == "http.disconnect":
                self.status, self.has_ended = _CLIENT_LEFT, True
                return
            on_bytes(len(chunk := message.get("body", b"")))
            self._chunks.append(chunk)
            has_more = message.get("more_body", False)

    async def expire_when_client_leaves(self, deadline: asyncio.Timeout) -> None:
        if (await self._receive())["type"] == "http.disconnect" and not self.has_ended:
            self.status, self.has_ended = _CLIENT_LEFT, True
            if not deadline.expired():
                deadline.reschedule(0)

    async def receive(self) -> Message:
        if not self._chunks:
            await asyncio.Future()  # a disconnect comes to the routes as a cancellation
        body, self._chunks = b"".join(self._chunks), []
        return {"type": "http.request", "body": body}

    async def send(self, message: Message) -> None:
        self.status = self.status or message["status"]
        self.has_ended |= "body" in message and not message.get("more_body")
        await self._send(message)

    async def refuse(self, refusal: RefusalError) -> None:
        response = refusal.as_response(self.path)
        if not self.status:
            await response(self.scope, self.receive, self.send)
        elif not self.has_ended:  # a stream of events, whose status has gone out already
            self.status, event = response.status_code, b"data: %b\n\n" % bytes(response.body)
            ending = self.send({"type": "http.response.body", "body": event})
            await asyncio.wait([task := asyncio.ensure_future(ending)], timeout=_STALL_SECONDS)
            task.cancel()


class Admission:
    """ASGI middleware. Only POSTs count against the bounds, so `/health` always answers."""

    def __init__(
        self,
        app: ASGIApp,
        limits: Limits,
        api_key: str | None,
        metrics: Metrics,
        check_ready: Callable[[], None],
    ) -> None:
        self._app, self._limits, self._metrics = app, limits, metrics
        self._key, self._check_ready = api_key and api_key.encode(), check_ready
        self._requests = self._bytes = 0
        metrics.in_progress.set_function(lambda: self._requests)

    def _check_key(self, exchange: _Exchange) -> None:
        if self._key and exchange.path not in _OPEN_PATHS:
            scheme, _, key = exchange.headers.get(b"authorization", b"").partition(b" ")
            if not hmac.compare_digest(key.strip(), self._key) or scheme.lower() != b"bearer":
                message = "give this server's API key, as the header 'Authorization: Bearer KEY'"
                raise RefusalError(Cause.WRONG_KEY, message)

    def _admit(self, exchange: _Exchange, on_end: ExitStack) -> Callable[[int], None]:
        """It returns what counts the body's bytes as they come."""
        limits, size = self._limits, 0
        is_upload = _takes_uploads(exchange.path)
        most = limits.max_upload_bytes if is_upload else limits.max_body_bytes

        def check_size(count: int) -> None:
            if count > most:
                raise RefusalError(Cause.TOO_LARGE, f"the body may have at most {most:,} bytes")

        def add_bytes(count: int) -> None:
            nonlocal size
            size, self._bytes = size + count, self._bytes + count
            check_size(size)
            if self._bytes > _UPLOADS_AT_ONCE * max(limits.max_upload_bytes, most):
                raise RefusalError(Cause.OVERLOADED, "the server holds too many bytes; try again")

        def leave() -> None:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

        self._check_ready()
        check_size(int(exchange.headers.get(b"content-length", 0)))
        if self._requests >= limits.max_requests:
            message = f"the server has {self._requests:,} requests already; try again"
            raise RefusalError(Cause.OVERLOADED, message)
        self._requests += 1
        on_end.callback(leave)
        return add_bytes

    async def _run_post(self, exchange: _Exchange) -> None:
        with ExitStack() as on_end:
            exchange.scope[ON_END], add_bytes = on_end, self._admit(exchange, on_end)
            async with asyncio.timeout(self._limits.timeout) as deadline:
                await exchange.read_body(add_bytes)
                if not exchange.has_ended:
                    watch = asyncio.create_task(exchange.expire_when_client_leaves(deadline))
                    try:
                        await self._app(exchange.scope, exchange.receive, exchange.send)
                    finally:
                        watch.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange, began = _Exchange(scope, receive, send), time.perf_counter()
        try:
            self._check_key(exchange)
            if scope["method"] == "POST":
                await self._run_post(exchange)
            else:
                await self._app(scope, receive, exchange.send)
        except TimeoutError:
            message = f"the request timed out after {time.perf_counter() - began:.1f} s"
            await exchange.refuse(RefusalError(Cause.TIMED_OUT, message))
        except Exception as error:
            await exchange.refuse(_explain(error))
        route = getattr(scope.get("route"), "path", "none")
        self._metrics.request_seconds(route, exchange.status).observe(time.perf_counter() - began)
        return None
