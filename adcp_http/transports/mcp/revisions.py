"""The revisions of MCP, and the envelope that every request carries from 2026-07-28 on."""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from adcp_http.json import Json
from adcp_http.transports.jsonrpc import INVALID_PARAMS, METHOD_NOT_FOUND, Id, Message, RpcError

MODERN = "2026-07-28"
HANDSHAKE = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
SUPPORTED = (MODERN, *HANDSHAKE)
HANDSHAKE_HEADERS = {version.encode(): version for version in HANDSHAKE}
UNSTATED = "2025-03-26"
"""What a request without session or version header speaks. The last revision with batches."""
PRIMED = "2025-11-25"
"""The first revision whose clients can read an event without data."""

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_KEY = "io.modelcontextprotocol/serverInfo"

HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
CANCELLED = -32800
MODERN_STATUS = {
    METHOD_NOT_FOUND: 404,
    HEADER_MISMATCH: 400,
    MISSING_CAPABILITY: 400,
    UNSUPPORTED_VERSION: 400,
}

_MODERN_HEADER = MODERN.encode()
_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}


def negotiate(params: Json) -> str:
    """The revision that answers an `initialize`."""
    offered = params.get("protocolVersion")
    if type(offered) is not str:
        raise RpcError(INVALID_PARAMS, "initialize needs protocolVersion, as a string")
    return offered if offered in HANDSHAKE else HANDSHAKE[0]


def has_envelope(params: Json) -> bool:
    meta = params.get("_meta")
    return type(meta) is dict and VERSION_KEY in meta


def is_modern(message: Message, version_header: bytes | None) -> bool:
    """Whether a message is of the era without handshake."""
    if message.method == "initialize":
        return version_header == _MODERN_HEADER and has_envelope(message.params)
    return version_header == _MODERN_HEADER or has_envelope(message.params)


def check_envelope(request: Message, fields: Mapping[bytes, bytes] | None) -> None:
    """Checks a 2026-07-28 request and, over HTTP, the headers that mirror it."""
    meta: Any = request.params.get("_meta")
    if type(meta) is not dict:
        meta = {}
    version = meta.get(VERSION_KEY)
    if type(version) is not str or type(meta.get(CAPABILITIES_KEY)) is not dict:
        problem = f"params._meta needs the string {VERSION_KEY} and the object {CAPABILITIES_KEY}"
        raise RpcError(INVALID_PARAMS, problem, id=request.id)
    if fields is not None:
        _check_mirror(fields, "MCP-Protocol-Version", version, request.id)
        _check_mirror(fields, "Mcp-Method", request.method, request.id)
        if (name := _NAMED_BY.get(request.method or "")) and type(request.params.get(name)) is str:
            _check_mirror(fields, "Mcp-Name", request.params[name], request.id)
    if version != MODERN:
        raise unsupported(version, request.id)


def unsupported(version: str, id: Id | None = None) -> RpcError:
    data = {"supported": SUPPORTED, "requested": version[:100]}
    return RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", data, id=id)


def _check_mirror(fields: Mapping[bytes, bytes], header: str, value: Any, id: Id | None) -> None:
    sent, expected = fields.get(header.lower().encode(), b"").strip(), value.encode()
    if header == "Mcp-Name" and sent.startswith(b"=?base64?") and sent.endswith(b"?="):
        expected = b"=?base64?%b?=" % b64encode(expected)
    if sent != expected:
        problem = f"The {header} header must be sent once, and equal its value in the body"
        raise RpcError(HEADER_MISMATCH, problem, id=id)
