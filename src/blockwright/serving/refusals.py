"""Why a request gets no result, and how each protocol says so."""

import json
from enum import Enum

from starlette.responses import Response


class Cause(Enum):
    """OpenAI's status, type and code, and then Text Embeddings Inference's status and type."""

    INVALID = 400, "invalid_request_error", None, 422, "Validation"
    EMPTY = 400, "invalid_request_error", None, 400, "Empty"
    TOO_MANY = 400, "invalid_request_error", None, 413, "Validation"
    TOO_LONG = 400, "invalid_request_error", "context_length_exceeded", 413, "Validation"
    OTHER_TASK = 400, "invalid_request_error", None, 424, "Backend"
    WRONG_KEY = 401, "invalid_request_error", "invalid_api_key", 401, "Validation"
    NO_MODEL = 404, "invalid_request_error", "model_not_found", 404, "Validation"
    NO_ROUTE = 404, "invalid_request_error", "unknown_url", 404, "Validation"
    WRONG_METHOD = 405, "invalid_request_error", None, 405, "Validation"
    TOO_LARGE = 413, "invalid_request_error", None, 413, "Validation"
    OVERLOADED = 429, "rate_limit_error", "rate_limit_exceeded", 429, "Overloaded"
    FAILED = 500, "server_error", None, 500, "Backend"
    NOT_READY = 503, "server_error", None, 503, "Unhealthy"
    TIMED_OUT = 504, "server_error", "timeout", 504, "Backend"


_RETRY = {"Retry-After": "1"}
_HEADERS = {
    Cause.OVERLOADED: _RETRY,
    Cause.NOT_READY: _RETRY,
    Cause.WRONG_KEY: {"WWW-Authenticate": "Bearer"},
}


class RefusalError(Exception):
    def __init__(self, cause: Cause, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.cause, self.field = cause, field

    def as_response(self, path: str) -> Response:
        status, kind, code, tei_status, tei_kind = self.cause.value
        body: object = {
            "error": {"message": str(self), "type": kind, "param": self.field, "code": code}
        }
        if not path.startswith("/v1/"):
            status, body = tei_status, {"error": str(self), "error_type": tei_kind}
        return Response(json.dumps(body), status, _HEADERS.get(self.cause), "application/json")
