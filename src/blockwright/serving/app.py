"""The ASGI application."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import prometheus_client as prometheus
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from blockwright import __version__
from blockwright.serving.admission import Admission, route_path
from blockwright.serving.bodies import catalog_of, explain_errors, respond
from blockwright.serving.limits import Limits
from blockwright.serving.metrics import Metrics
from blockwright.serving.models import ModelCatalog
from blockwright.serving.refusals import Cause, RefusalError
from blockwright.serving.routes import (
    any_task,
    openai_audio,
    openai_completions,
    openai_embeddings,
    tei,
)
from blockwright.serving.shortcut import JsonShortcut

# FastAPI's own would record messages that quote a request, and can send them elsewhere.
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)

_operations = APIRouter(tags=["Operations"])


@_operations.head("/health", include_in_schema=False)
@_operations.get("/health")
async def health(request: Request) -> Response:
    """Status 200 once every model has warmed up, and 503 before."""
    catalog_of(request).check_ready()
    return respond({"status": "ready"})


@_operations.get("/metrics")
async def metrics(request: Request) -> Response:
    """For Prometheus."""
    text = prometheus.generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)


async def _refuse_fields(request: Request, error: Any) -> Response:
    return explain_errors(error.errors()).as_response(route_path(request.scope))


async def _refuse_route(request: Request, error: Any) -> Response:
    cause = {404: Cause.NO_ROUTE, 405: Cause.WRONG_METHOD}.get(error.status_code, Cause.INVALID)
    message = f"{error.detail}; /docs lists the routes and their fields"
    return RefusalError(cause, message).as_response(route_path(request.scope))


def _declare_key(app: FastAPI) -> None:
    """So that the page of routes can send it. `Admission` is what checks it."""
    describe = app.openapi

    def describe_with_key() -> dict[str, Any]:
        schema = describe()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"key": []}]}

    app.openapi = describe_with_key  # type: ignore[method-assign]


def build_app(
    catalog: ModelCatalog, limits: Limits, api_key: str | None, measures: Metrics
) -> FastAPI:
    @asynccontextmanager
    async def warm_up(app: FastAPI) -> AsyncIterator[None]:
        app.state.warming = asyncio.wrap_future(catalog.warming)
        yield

    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it would quote a body
    app = FastAPI(
        title="Blockwright",
        version=__version__,
        lifespan=warm_up,
        redoc_url=None,
        telemetry=_NO_TELEMETRY,
        exception_handlers={RequestValidationError: _refuse_fields, HTTPException: _refuse_route},
    )
    app.state.catalog, app.state.metrics = catalog, measures
    routers = [
        one.router for one in (openai_embeddings, tei, openai_completions, openai_audio, any_task)
    ]
    for router in routers:
        app.include_router(router)
    app.include_router(tei.router, prefix="/models/{name}", include_in_schema=False)
    app.include_router(_operations)
    if api_key:
        _declare_key(app)
    app.add_middleware(JsonShortcut, routers)
    app.add_middleware(Admission, limits, api_key, measures, catalog.check_ready)
    return app
