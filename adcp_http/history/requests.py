"""Finds what a request that reached no tool was asking for, whichever protocol it spoke."""

from contextlib import suppress
from typing import Any

import msgspec

from adcp_http.json import Json

_LONGEST_NAME = 100


class _Arguments(msgspec.Struct):
    """Only what a record shows, so that the rest of a large request is never built."""

    idempotency_key: str | None = None
    media_buy_id: str | None = None


class _Invocation(msgspec.Struct):
    skill: str | None = None
    input: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class _Part(msgspec.Struct):
    data: _Invocation | None = None


class _Message(msgspec.Struct):
    parts: list[_Part] = []


class _Params(msgspec.Struct):
    name: str | None = None
    arguments: msgspec.Raw = msgspec.Raw()
    message: _Message | None = None


class _Request(msgspec.Struct):
    method: str
    params: msgspec.Raw = msgspec.Raw()


def asked_in(body: bytes) -> tuple[str | None, Json | None]:
    """The tool, or else the JSON-RPC method, and a few of the arguments."""
    name, arguments = None, None
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        request = msgspec.json.decode(body, type=_Request)
        name = request.method
        params = msgspec.json.decode(request.params, type=_Params)
        given = params.arguments
        name = params.name if name == "tools/call" and params.name else name
        for part in params.message.parts if params.message else ():
            if part.data and part.data.skill:
                name, given = part.data.skill, part.data.input or part.data.parameters
        arguments = msgspec.structs.asdict(msgspec.json.decode(given, type=_Arguments))
    return name and name[:_LONGEST_NAME], arguments


def asked_by(method: str, params: Json) -> tuple[str | None, Any]:
    """The same, of an MCP message that has been read."""
    name = params.get("name") if method == "tools/call" else None
    return (name if type(name) is str else method)[:_LONGEST_NAME], params.get("arguments")
