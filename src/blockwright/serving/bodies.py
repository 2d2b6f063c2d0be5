"""What the routes share: checking a request's fields, and writing JSON."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic_core
from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, Field, model_validator

from blockwright.serving.models import ModelCatalog
from blockwright.serving.refusals import Cause, RefusalError

_TEXTS = "str", "constrained-str"  # as pydantic names them

Element = TypeVar("Element")
ListOf = Annotated[list[Element], Field(fail_fast=True)]
Inputs = str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]]
"""A text or its token ids, or a list of either."""


class Body(BaseModel):
    """A null stands for the default. Any field that it does not know is refused."""

    # With a limit on its length, a text is also checked to be valid Unicode.
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, str_max_length=1 << 31
    )
    without_effect: ClassVar[Sequence[str]] = ()
    """The protocol's fields that cannot change a result."""
    neutral_values: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """Those that are not supported, with the values at which they ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if value is not None
            and name not in cls.without_effect
            and not any(_is_same(value, one) for one in cls.neutral_values.get(name, ()))
        }


def _is_same(a: Any, b: Any) -> bool:
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def explain_errors(errors: Sequence[Any]) -> RefusalError:
    """From pydantic's. Of a union's alternatives, the one that got furthest says the most."""
    error = max(errors, key=lambda one: len(one["loc"]))
    place = [part for part in error["loc"] if part != "body"]
    if error["type"] == "json_invalid" or not place:
        message = "the body must be a JSON object, sent with 'Content-Type: application/json'"
        reason = error["type"] == "json_invalid" and error.get("ctx", {}).get("error")
        return RefusalError(Cause.INVALID, message + f" ({reason})" * bool(reason))
    # The other parts name a union's alternatives.
    names = [str(part)[:80] for part in place if "[" not in str(part) and part not in _TEXTS]
    field = ".".join(names)
    if error["type"] == "extra_forbidden":
        return RefusalError(
            Cause.INVALID, f"{field} is not supported, or not with this value", field
        )
    return RefusalError(Cause.INVALID, f"{field}: {error['msg']}", field)


def list_inputs(inputs: Inputs) -> Sequence[Any]:
    is_one = isinstance(inputs, str) or (inputs and isinstance(inputs[0], int))
    return [inputs] if is_one else inputs


def catalog_of(request: Request) -> ModelCatalog:
    catalog: ModelCatalog = request.app.state.catalog
    return catalog


def to_json(data: Any) -> bytes:
    """What is not finite becomes the text "NaN", "Infinity" or "-Infinity"."""
    return pydantic_core.to_json(data, inf_nan_mode="strings", fallback=lambda x: x.tolist())


def respond(data: Any) -> Response:
    return Response(to_json(data), media_type="application/json")
