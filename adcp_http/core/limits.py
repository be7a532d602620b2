"""What one request may hold. Within these limits, its cost follows its size."""

import asyncio
import gc
from typing import Any, ClassVar

from adcp_http import json
from adcp_http.core.errors import AdcpError
from adcp_http.json import InvalidJson, Json
from adcp_http.settings import Settings, option

HEAVY_BYTES = 512 * 1024
"""From this size on, a request gives way to others between one stage and the next."""

_MOST_VALUES_PER_BYTE = 64
"""`1e-323,` is seven bytes, and counts as 324 values."""


class RequestLimits(Settings):
    shared_sections: ClassVar[tuple[str, ...]] = ("transport",)

    max_nesting: int = option(
        64,
        "MCP_MAX_NESTING",
        "transport.max_nesting",
        "The deepest nesting of arrays and objects in a request.",
        ge=8,
        le=200,
    )
    max_values: int = option(
        525_000,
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
    most = _most_values(limits, anonymous)
    if len(text) > most:
        could_be_over = json.most_values(text) > most or json.may_hold_huge_integers(text)
        if could_be_over and (problem := _too_many_values(text, limits, anonymous)):
            raise InvalidJson(problem)
    if len(text) <= HEAVY_BYTES or not gc.isenabled():
        return json.parse(text, limits.max_nesting)
    gc.disable()  # It would go over the growing document again and again, and free nothing.
    try:
        return json.parse(text, limits.max_nesting)
    finally:
        gc.enable()


def check(arguments: Json, text: bytes, limits: RequestLimits, *, anonymous: bool) -> None:
    """Refuses arguments past a limit, whether or not they came as text."""
    most = limits.max_context_bytes
    if len(text) > most and len(json.encode(arguments.get("context", 0))) > most:
        problem = f"context is over {most:,} bytes (MCP_MAX_CONTEXT_BYTES): send an id instead"
        raise AdcpError("INVALID_REQUEST", problem, field="context")
    most = _most_values(limits, anonymous)
    if len(text) * _MOST_VALUES_PER_BYTE > most:
        could_be_over = len(text) > most and json.most_values(text) > most
        could_be_over = could_be_over or json.may_hold_long_numbers(arguments)
        if could_be_over and (refusal := _too_many_values(text, limits, anonymous)):
            raise AdcpError("INVALID_REQUEST", refusal)


class EmbeddedTexts:
    """Decodes the JSON texts inside one request. They share its limits with `around`."""

    def __init__(self, limits: RequestLimits, around: bytes, *, anonymous: bool) -> None:
        self._around = around
        self._limits = limits
        self._anonymous = anonymous
        self._values_left = _most_values(limits, anonymous)
        self.found = False

    def decode(self, text: str) -> Any:
        """Raises `InvalidJson`."""
        if self._around and not self.found:
            self._values_left -= json.count_values(self._around, self._values_left)
        encoded, self.found = text.encode(), True
        self._values_left -= json.count_values(encoded, self._values_left)
        if self._values_left < 0:
            raise InvalidJson(_values_refusal(self._limits, self._anonymous))
        return json.parse(encoded, self._limits.max_nesting)

    def check_nesting(self, arguments: bytes) -> None:
        """Raises `InvalidJson` if they would be too deep in the `params` of a message."""
        if self.found:
            json.parse(b"[[%b]]" % arguments, self._limits.max_nesting)


async def give_way() -> None:
    """Long enough for a small call to be served whole. A thread would not help: the parser and
    the validator hold the interpreter's lock."""
    await asyncio.sleep(0.005)


def _most_values(limits: RequestLimits, anonymous: bool) -> int:
    return min(limits.max_anonymous_values, limits.max_values) if anonymous else limits.max_values


def _too_many_values(text: bytes, limits: RequestLimits, anonymous: bool) -> str | None:
    most = _most_values(limits, anonymous)
    return _values_refusal(limits, anonymous) if json.has_more_values(text, most) else None


def _values_refusal(limits: RequestLimits, anonymous: bool) -> str:
    name, advice = "VALUES", "split it"
    if (most := _most_values(limits, anonymous)) < limits.max_values:
        name, advice = "ANONYMOUS_VALUES", "send credentials"
    return (
        f"The request holds over {most:,} values (MCP_MAX_{name}): {advice}. "
        "A number of over 20 digits counts once for each digit"
    )
