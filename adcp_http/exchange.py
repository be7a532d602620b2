"""What the middleware hands to the layers inside it, and how they answer or refuse a request."""

import types
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Literal, Protocol

from starlette.datastructures import Headers
from starlette.types import Scope, Send

from adcp_http.caller import AuthInfo

Header = tuple[bytes, bytes]
Reason = Literal[
    "bad_request", "auth_missing", "auth_invalid", "forbidden", "rate_limited", "unavailable"
]

SMALL_REPLY_BYTES = 32 * 1024
"""Larger replies go out at once: keeping several in memory costs more than waiting saves."""

EXCHANGE = "adcp_http.exchange"
"""The key of the `Exchange` in the ASGI scope."""


class Exchange:
    """One HTTP request as the middleware resolved it. Handlers see it as `ctx.http`."""

    __slots__ = (
        "auth_info", "body", "fields", "host", "ip", "lines", "path", "prefix", "query",
        "quota", "rate_limit", "reply_headers", "request_id", "scheme",
    )  # fmt: skip

    # It keeps no link back to the scope: that cycle would hold each body until a collection.
    lines: list[Header]
    query: bytes
    fields: dict[bytes, bytes]
    """Request headers by lower-case name; repeated lines are joined with ", "."""
    ip: str
    scheme: str
    host: str
    prefix: str
    """Where the app is mounted, with no trailing slash."""
    path: str
    """The path below `prefix`, with no trailing slash."""
    auth_info: AuthInfo | None
    """None when no credentials were sent. Wrong credentials never get this far."""
    body: bytes
    request_id: str | None
    reply_headers: list[Header]
    """Added to whatever reply goes out."""
    rate_limit: "RequestCounter | None"
    quota: tuple[tuple[Header, Header], int, float] | None
    """That limit's own headers, the requests left of it, and the seconds until it starts again."""

    @property
    def headers(self) -> Headers:
        return Headers(raw=self.lines)

    @property
    def base_url(self) -> str:
        """The app's address as the client reached it."""
        return f"{self.scheme}://{self.host}{self.prefix}"


class RequestCounter(Protocol):
    async def count_more(self, exchange: Exchange, requests: int) -> None:
        """Counts an exchange as this many more requests, or raises `Refusal`."""

    def take_back(self, exchange: Exchange) -> None:
        """Stops counting an exchange, because another limit counts it instead."""


class Refusal(Exception):
    """Raised by any layer before the reply starts. The middleware sends it, with its headers."""

    def __init__(
        self,
        status: int,
        reason: Reason,
        message: str,
        *,
        retry_after: int | None = None,
        headers: Sequence[Header] = (),
        error: dict[str, Any] | None = None,
    ) -> None:
        """`error` is the user's own wording, to send in place of the one for `reason`."""
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.message = message
        self.retry_after = retry_after
        self.headers = headers
        self.error = error
        self.claimed_caller: str | None = None
        """Who the request said it was from, and could not prove."""


async def send_json(send: Send, status: int, body: bytes, headers: Iterable[Header] = ()) -> None:
    fields = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    fields += headers
    await yield_to_loop(len(body))
    await send({"type": "http.response.start", "status": status, "headers": fields})
    await send({"type": "http.response.body", "body": body})


async def send_status(send: Send, status: int, headers: Iterable[Header] = ()) -> None:
    """Sends a reply with no body."""
    fields = [] if status == 204 else [(b"content-length", b"0")]
    await yield_to_loop()
    await send({"type": "http.response.start", "status": status, "headers": [*fields, *headers]})
    await send({"type": "http.response.body", "body": b""})


@types.coroutine
def yield_to_loop(holding_bytes: int = 0) -> Generator[None, None, None]:
    """Parts one stage from the next, so that under load all requests go through a stage together.

    That keeps the processor's caches warm, and wakes the peer once instead of once a reply.
    """
    if holding_bytes < SMALL_REPLY_BYTES:
        yield  # what `asyncio.sleep(0)` does, without its two frames


def open_exchange(scope: Scope) -> Exchange:
    exchange = Exchange()
    lines = exchange.lines = scope["headers"]
    exchange.query = scope.get("query_string", b"")
    fields = dict(lines)
    exchange.fields = fields if len(fields) == len(lines) else _join_repeats(lines)
    path, prefix = scope["path"], scope.get("root_path", "")
    if prefix:
        # Mount and uvicorn leave the prefix in the path; a gateway may have taken it off.
        if path == prefix or path.startswith(prefix.rstrip("/") + "/"):
            path = "/" + path[len(prefix) :].removeprefix("/")
        prefix = prefix.rstrip("/")
    exchange.prefix = prefix
    exchange.path = path.rstrip("/")
    exchange.auth_info = exchange.request_id = exchange.rate_limit = exchange.quota = None
    exchange.body = b""
    exchange.reply_headers = []
    return exchange


def restore_base_path(scope: Scope, base: str) -> None:
    """Puts back what a gateway took off, as `uvicorn --root-path` does, unless it is there."""
    for name in ("root_path", "app_root_path") if "app_root_path" in scope else ("root_path",):
        if not f"{scope.get(name, '')}/".startswith(f"{base}/"):
            scope[name] = base + scope.get(name, "")
    if not scope["path"].startswith(f"{base}/"):
        scope["path"] = base + scope["path"]
        if scope.get("raw_path"):
            scope["raw_path"] = base.encode() + scope["raw_path"]


def _join_repeats(lines: Iterable[Header]) -> dict[bytes, bytes]:
    values = defaultdict(list)
    for name, value in lines:
        values[name].append(value)
    return {name: b", ".join(repeats) for name, repeats in values.items()}
