"""JSON-RPC 2.0 over HTTP: messages read from a request, and written as bytes."""

import codecs
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import Struct
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http import json
from adcp_http.caller import AuthInfo
from adcp_http.core import limits
from adcp_http.core.errors import AdcpError, refusal_error
from adcp_http.exchange import EXCHANGE, Exchange, Reason, Refusal, send_json, yield_to_loop
from adcp_http.history.recorder import Recorder
from adcp_http.history.requests import asked_in
from adcp_http.json import Json, encode
from adcp_http.store import StoreUnavailable

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

_OUTCOMES = {
    PARSE_ERROR: "PARSE_ERROR",
    INVALID_REQUEST: "INVALID_REQUEST",
    METHOD_NOT_FOUND: "METHOD_NOT_FOUND",
    INVALID_PARAMS: "INVALID_PARAMS",
    INTERNAL_ERROR: "INTERNAL_ERROR",
}

MAX_ID_LENGTH = 256
JSON_TYPE = b"application/json"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_GZIP_MARK = b"\x1f\x8b"
_OTHER_CHARSET = re.compile(rb'charset="?(?!utf-?8)([\w-]{1,40})')

Id = str | int


class RpcError(Exception):
    """A JSON-RPC error. `id` is that of the request which caused it, if known when raised."""

    def __init__(self, code: int, message: str, data: Any = None, *, id: Id | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.data = data
        self.id = id


class Message(Struct, frozen=True):
    """A notification has no `id`. A response has no `method`, and all of it is in `params`."""

    id: Id | None
    method: str | None
    params: Json


async def read_body(http: Exchange, options: limits.RequestLimits) -> Any:
    content_type = http.fields.get(b"content-type", b"")
    if content_type != JSON_TYPE and content_type.split(b";")[0].strip().lower() != JSON_TYPE:
        raise Refusal(415, "bad_request", "Send the body as Content-Type: application/json")
    try:
        body = limits.parse(http.body, options, anonymous=http.auth_info is None)
    except json.InvalidJson as error:
        _refuse_encoded(http)
        marked = http.body.startswith(_BYTE_ORDER_MARKS)
        problem = "The body starts with a byte order mark: send UTF-8 without one"
        raise RpcError(PARSE_ERROR, problem if marked else str(error)) from None
    if len(http.body) > limits.HEAVY_BYTES:
        await limits.give_way()
    return body


def _refuse_encoded(http: Exchange) -> None:
    """Names the encoding of a body that could not be read, if that is the cause."""
    coding = http.fields.get(b"content-encoding", b"identity").lower()
    if http.body.startswith(_GZIP_MARK):
        coding = b"gzip"
    if coding not in (b"", b"identity", b"utf-8"):
        problem = f"The body has Content-Encoding {coding[:40].decode('latin-1')}: send it plain"
        raise Refusal(415, "bad_request", problem, headers=[(b"accept-encoding", b"identity")])
    charset = _OTHER_CHARSET.search(http.fields[b"content-type"].lower())
    if charset and (b"\0" in http.body or not http.body.isascii()):
        raise Refusal(415, "bad_request", f"The body's charset is {charset[1].decode()}: use UTF-8")


def read_message(value: Any) -> Message:
    if type(value) is not dict:
        raise RpcError(INVALID_REQUEST, "A JSON-RPC message must be an object")
    id, method, params = value.get("id"), value.get("method"), value.get("params")
    if type(id) is not int and "id" in value and not is_id(id):
        problem = f"id must be an integer or a string of at most {MAX_ID_LENGTH} characters"
        raise RpcError(INVALID_REQUEST, problem)
    if value.get("jsonrpc") != "2.0":
        raise RpcError(INVALID_REQUEST, 'The message needs "jsonrpc": "2.0"', id=id)
    if type(method) is not str:
        if method is None and id is not None and ("result" in value) != ("error" in value):
            return Message(id, None, value)
        raise RpcError(INVALID_REQUEST, "The message needs a method, as a string", id=id)
    if params is None:
        params = {}
    elif type(params) is not dict:
        raise RpcError(INVALID_PARAMS, "params must be an object", id=id)
    return Message(id, method, params)


def is_id(value: Any) -> bool:
    return type(value) is int or (type(value) is str and len(value) <= MAX_ID_LENGTH)


def result_message(id: Id | None, result: Any) -> bytes:
    return encode({"jsonrpc": "2.0", "id": id, "result": result})


def error_message(id: Id | None, error: RpcError) -> bytes:
    fields: Json = {"code": error.code, "message": error.message}
    if error.data is not None:
        fields["data"] = error.data
    return encode({"jsonrpc": "2.0", "id": id, "error": fields})


def request_message(method: str, params: Any, id: Id | None = None) -> bytes:
    """A request, or without `id` a notification."""
    message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
    return encode({name: value for name, value in message.items() if value is not None})


def as_rpc_error(refusal: Refusal) -> RpcError:
    code, adcp_error = refusal_error(refusal.reason, refusal.message, refusal.retry_after)
    return RpcError(code, refusal.message, {"adcp_error": refusal.error or adcp_error})


def refusal_for(error: Exception) -> Refusal | None:
    """What to answer when the user's code raises an `AdcpError` outside a call."""
    if not isinstance(error, AdcpError):
        return None
    status: int
    reason: Reason
    if error.code.startswith("AUTH_"):
        status, reason = 401, "auth_invalid" if error.code == "AUTH_INVALID" else "auth_missing"
    elif error.code == "RATE_LIMITED":
        status, reason = 429, "rate_limited"
    elif error.recovery == "transient":
        status, reason = 503, "unavailable"
    else:
        status, reason = 403, "forbidden"
    wait = int(error.retry_after) if error.retry_after else None
    return Refusal(status, reason, error.message, retry_after=wait, error=error.to_json())


def render_refusal(refusal: Refusal) -> bytes:
    """The body of a refusal, in the form that MCP and A2A clients read."""
    return error_message(None, as_rpc_error(refusal))


def store_refusal() -> Refusal:
    """What a caller is told while the store is out of reach."""
    return Refusal(503, "unavailable", "The agent's store is out of reach: retry", retry_after=1)


async def record_error(
    history: Recorder,
    error: RpcError,
    caller: AuthInfo | None,
    http: Exchange | None = None,
    request: tuple[str | None, Any] | None = None,
) -> None:
    """Puts a known caller's error in the history. `request` is by default read from the body."""
    if caller is not None and history.is_on:
        outcome = _OUTCOMES.get(error.code, f"RPC_ERROR_{abs(error.code)}")
        request = request or asked_in(http.body if http else b"")
        await history.refused(caller.principal, outcome, error.message, http, request)


Handler = Callable[[Exchange, Receive, Send], Awaitable[None]]


def route(handlers: Mapping[str, Handler], history: Recorder) -> ASGIApp:
    """An app that serves each HTTP method with its handler, and words their failures."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if (handler := handlers.get(scope["method"])) is None:
            raise not_allowed(", ".join(handlers))
        await yield_to_loop()
        http: Exchange = scope[EXCHANGE]
        try:
            await handler(http, receive, send)
        except RpcError as error:
            await record_error(history, error, http.auth_info, http)
            await send_json(send, 400, error_message(error.id, error))
        except StoreUnavailable:
            raise store_refusal() from None

    return serve


def not_allowed(methods: str) -> Refusal:
    allow = [(b"allow", methods.encode())]
    return Refusal(405, "bad_request", f"This address takes only {methods}", headers=allow)
