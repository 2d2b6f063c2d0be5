"""A short way to the routes that take JSON, since FastAPI's layers cost as much as a small model.

Only a sound request takes it. Any other goes on to FastAPI, which says what is wrong.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from blockwright.serving.admission import route_path


def _find_json_routes(routers: Iterable[APIRouter]) -> Iterator[APIRoute]:
    for router in routers:
        for route in router.routes:
            if isinstance(route, APIRoute) and "body" in route.endpoint.__annotations__:
                yield route


class JsonShortcut:
    """ASGI middleware, behind `Admission`, which gives a body as one message."""

    def __init__(self, app: ASGIApp, routers: Iterable[APIRouter]) -> None:
        self._app, self._routes = app, {route.path: route for route in _find_json_routes(routers)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get(route_path(scope)) if scope.get("method") == "POST" else None
        if route is None or (b"content-type", b"application/json") not in scope["headers"]:
            return await self._app(scope, receive, send)
        unread = [await receive()]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        body_class: Any = route.endpoint.__annotations__["body"]
        try:
            body = body_class.model_validate(json.loads(unread[0]["body"]))
        except (ValueError, RecursionError):
            return await self._app(scope, receive_again, send)
        scope["route"] = route
        response = await route.endpoint(body, Request(scope, receive_again))
        await response(scope, receive, send)
        return None
