"""What one request may hold. Within these limits, its cost follows its size."""

import asyncio
from typing import Any

from adcp_http import jsontext
from adcp_http.core.errors import AdcpError
from adcp_http.jsontext import InvalidJson, Json
from adcp_http.settings import Settings, option

HEAVY_BYTES = 512 * 1024
"""From this size on, a request gives way to others between one stage and the next."""

_MOST_VALUES_PER_BYTE = 64
"""`1e-323,` is seven bytes, and counts as 324 values."""


class RequestLimits(Settings):
    max_nesting: int = option(
        64,
        "MCP_MAX_NESTING",
        "transport.max_nesting",
        "The deepest nesting of arrays and objects in a request.",
        ge=8,
        le=200,
    )
    max_values: int = option(
        750_000,
        "MCP_MAX_VALUES",
        "transport.max_values",
        "The most JSON values in a request. A number of over 20 digits, written out in full, "
        "counts once for each digit.",
        ge=100,
    )
    max_anonymous_values: int = option(
        2_000,
        "MCP_MAX_ANONYMOUS_VALUES",
        "transport.max_anonymous_values",
        "The most JSON values in a request that has no credentials, within `max_values`.",
        ge=100,
    )
    max_context_bytes: int = option(
        1024 * 1024,
        "MCP_MAX_CONTEXT_BYTES",
        "adcp.max_context_bytes",
        "The largest `context`, as compact JSON. Every reply to the request repeats it.",
        ge=2,
    )


def parse(text: bytes, limits: RequestLimits, *, anonymous: bool = False) -> Any:
    """Decodes any JSON text that a caller sent, or raises `InvalidJson` with what to tell it."""
    most = limits.max_anonymous_values if anonymous else limits.max_values
    if len(text) > most and (problem := _too_many_values(text, limits, anonymous)):
        raise InvalidJson(problem)
    return jsontext.parse(text, limits.max_nesting)


def check(arguments: Json, text: bytes, limits: RequestLimits, *, anonymous: bool) -> None:
    """Refuses arguments past a limit, whether or not they came as text."""
    most = limits.max_context_bytes
    if len(text) > most and len(jsontext.encode(arguments.get("context", 0))) > most:
        problem = f"context is over {most:,} bytes (MCP_MAX_CONTEXT_BYTES): send an id instead"
        raise AdcpError("INVALID_REQUEST", problem, field="context")
    most = limits.max_anonymous_values if anonymous else limits.max_values
    if len(text) * _MOST_VALUES_PER_BYTE > most:
        could_be_over = len(text) > most or jsontext.may_hold_long_numbers(arguments)
        if could_be_over and (refusal := _too_many_values(text, limits, anonymous)):
            raise AdcpError("INVALID_REQUEST", refusal)


async def give_way() -> None:
    """Long enough for a small call to be served whole. A thread would not help: the parser and
    the validator hold the interpreter's lock."""
    await asyncio.sleep(0.005)


def _too_many_values(text: bytes, limits: RequestLimits, anonymous: bool) -> str | None:
    if anonymous and limits.max_anonymous_values < limits.max_values:
        most, name, advice = limits.max_anonymous_values, "ANONYMOUS_VALUES", "send credentials"
    else:
        most, name, advice = limits.max_values, "VALUES", "split it"
    if not jsontext.has_more_values(text, most):
        return None
    return (
        f"The request holds over {most:,} values (MCP_MAX_{name}): {advice}. "
        "A number of over 20 digits counts once for each digit"
    )
