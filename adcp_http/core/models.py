"""Requests as pydantic models, for handlers that want one, and as dicts again for our helpers."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from adcp_http.core.errors import AdcpError
from adcp_http.core.protocol.violations import Violation, schema_error

log = logging.getLogger(__name__)

Fields = Mapping[str, Any] | BaseModel


def fields_of(value: Fields) -> Mapping[str, Any]:
    """A model's fields as they were sent, without the defaults that it filled in."""
    if isinstance(value, dict) or not isinstance(value, BaseModel):
        return value
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True)


def as_model(model: type[BaseModel], request: Mapping[str, Any], error_code: str) -> BaseModel:
    """The request has passed its schema, so only a rule of the seller's own is the buyer's fault.

    Where a model of the `adcp` package refuses `format_ids`, it extends one of the same name that
    takes them, which that package exports as `Legacy…`.
    """
    try:
        return model.model_validate(request)
    except ValidationError as error:
        first = error.errors()[0]
    violation = Violation(first["loc"], first["type"], f"is refused: {first['msg']}")
    official = [
        base
        for base in model.__mro__
        if base.__module__.startswith("adcp.") and issubclass(base, BaseModel)
    ]
    if not official or (model is not official[0] and _read(official[0], request)):
        raise schema_error(error_code, [violation])
    for base in official[1:]:
        is_legacy = model is official[0] and base.__name__ == model.__name__
        if is_legacy and (instance := _read(base, request)):
            return instance
    log.error(
        "%s cannot hold a valid request, as %r. Use a Legacy model of adcp.types, or dict",
        *(model.__name__, str(violation)),
    )
    message = f"The request is valid, but this seller cannot read {violation.field or 'it'}"
    raise AdcpError("UNSUPPORTED_FEATURE", message, field=violation.field)


def _read(model: type[BaseModel], request: Mapping[str, Any]) -> BaseModel | None:
    try:
        return model.model_validate(request)
    except ValidationError:
        return None
