"""Runs a request through the middleware, and words whatever refuses it or fails."""

import logging
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adcp_http.exchange import (
    EXCHANGE,
    Exchange,
    Reason,
    Refusal,
    open_exchange,
    restore_base_path,
    send_json,
)
from adcp_http.middleware.auth.authentication import AuthSources
from adcp_http.middleware.auth.metadata import challenge
from adcp_http.middleware.auth.operators import CONSOLE, is_console
from adcp_http.middleware.options import SecurityOptions
from adcp_http.middleware.rate_limit import SharedCounts, with_reply_headers
from adcp_http.middleware.refusal_page import send_page, wants_page
from adcp_http.middleware.shares import HAD_TURN, Shares
from adcp_http.store import StoreUnavailable

log = logging.getLogger(__name__)


def as_denial(scope: Scope, send: Send) -> Send:
    """Sends an HTTP reply in answer to a handshake. A server that cannot do so answers 403."""

    async def deny(message: Message) -> None:
        if "websocket.http.response" in (scope.get("extensions") or {}):
            await send({**message, "type": f"websocket.{message['type']}"})
        elif message["type"] == "http.response.start":
            await send({"type": "websocket.close"})

    return deny


_HEADS = frozenset({"http.response.start", "websocket.accept", "websocket.http.response.start"})
_REASONS: dict[int, Reason] = {401: "auth_invalid", 403: "forbidden", 429: "rate_limited"}
_CLOSE = (b"connection", b"close")
OnRefusal = Callable[[Exchange, Refusal, str | None], Awaitable[None]]
"""Is also given the caller's name, if that is known."""
Layers = Sequence[Middleware | None]
"""Outermost first. None stands for a layer that is turned off."""


class MiddlewareStack:
    """Puts an `Exchange` in the scope, runs the layers, and sends any layer's `Refusal`."""

    def __init__(
        self,
        shares: Shares,
        options: SecurityOptions,
        *,
        for_requests: Layers,
        for_websockets: Layers,
        for_probes: Layers,
        for_console: Layers,
        probes: Container[str],
        auth: AuthSources,
        shared_counts: SharedCounts | None,
        render_refusal: Callable[[Refusal], bytes],
        read_error: Callable[[Exception], Refusal | None],
        on_refusal: OnRefusal | None,
    ) -> None:
        """`shares` holds the app. `read_error` knows the errors that are meant for the caller."""
        self.app = shares.app
        self.token_file = auth.token_file
        self.auth = auth
        self.serves_console = bool(for_console)
        self._shares = shares
        self._options = options
        self._base_path = options.base_path
        self._guarded = _wrap(shares, for_requests)
        self._handshake = _wrap(self.app, for_websockets)
        self._probed = _wrap(self.app, for_probes)
        self._console = _wrap(shares, for_console)
        self._probes = probes
        self._shared_counts = shared_counts
        self._render_refusal = render_refusal
        self._read_error = read_error
        self._on_refusal = on_refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_http = scope["type"] == "http"
        if not is_http and scope["type"] != "websocket":
            await self.app(scope, receive, send)
            return
        if self._base_path:
            restore_base_path(scope, self._base_path)
        exchange = scope[EXCHANGE] = open_exchange(scope)
        started = False

        def send_with_headers(message: Message) -> Awaitable[None]:
            nonlocal started
            if message["type"] in _HEADS:
                started = True
                message = {**message}  # the app may send the same one again
                message["headers"] = with_reply_headers(message.get("headers", ()), exchange)
                if exchange.auth_info is None and HAD_TURN not in scope:
                    return self._send_in_turn(exchange, message, send)
            return send(message)

        if not is_http:
            layers = self._handshake
        elif CONSOLE in exchange.path and self.serves_console and is_console(exchange.path):
            layers = self._console
        else:
            layers = self._probed if exchange.path in self._probes else self._guarded
        try:
            await layers(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise  # Only the server can break off a reply that is under way.
            refusal = self._read_error(error) or _as_refusal(error, scope)
            if self._on_refusal is not None:
                await self._on_refusal(exchange, refusal, self.auth.recognise(exchange))
            reply = send_with_headers if is_http else as_denial(scope, send_with_headers)
            as_page = layers is self._console and wants_page(exchange, refusal)
            with suppress(OSError):  # how a server may say that the client has gone
                await self._refuse(exchange, refusal, reply, as_page=as_page)

    async def _send_in_turn(self, exchange: Exchange, head: Message, send: Send) -> None:
        await self._shares.hold_reply(exchange, is_probe=exchange.path in self._probes)
        if self._shares.leaves_much_unread(exchange) and _CLOSE not in head["headers"]:
            head["headers"].append(_CLOSE)
        await send(head)

    def _refuse(
        self, exchange: Exchange, refusal: Refusal, send: Send, *, as_page: bool
    ) -> Awaitable[None]:
        headers = [(b"cache-control", b"no-store"), *refusal.headers]
        given = {name.lower() for name, _ in headers}
        if refusal.status == 401 and b"www-authenticate" not in given:
            error = "invalid_token" if refusal.reason == "auth_invalid" else None
            headers.append(challenge(exchange, self._options, error))
        if refusal.retry_after is not None and b"retry-after" not in given:
            headers.append((b"retry-after", b"%d" % refusal.retry_after))
        body = self._render_refusal(refusal)  # For a page too, since this counts it.
        if as_page:
            return send_page(send, refusal, headers)
        return send_json(send, refusal.status, body, headers)

    async def close(self) -> None:
        """Ends the layers' background work. The store is its owner's to close."""
        for part in (self._shared_counts, self.auth.access_tokens, self.auth.roster):
            if part is not None:
                await part.close()


def _wrap(app: ASGIApp, layers: Layers) -> ASGIApp:
    for layer, args, kwargs in filter(None, reversed(layers)):
        app = layer(app, *args, **kwargs)
    return app


def _as_refusal(error: Exception, scope: Scope) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):  # from `authenticate`
        status = error.status_code
        reason = _REASONS.get(status, "bad_request" if status < 500 else "unavailable")
        headers = [(k.lower().encode(), v.encode()) for k, v in (error.headers or {}).items()]
        return Refusal(status, reason, str(error.detail), headers=headers)
    if isinstance(error, StoreUnavailable):
        log.error("The store is unavailable: %s", error)
        return Refusal(503, "unavailable", "The server's store is unavailable", retry_after=1)
    log.error("Failed to serve %s %r", scope.get("method", "GET"), scope["path"], exc_info=error)
    return Refusal(500, "unavailable", "The server failed to handle the request")
