"""The edge as one ASGI app, and the order of its layers."""

import logging
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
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
from adcp_http.middleware.auth.authentication import Auth, Authenticate, NoAuth
from adcp_http.middleware.auth.metadata import ResourceMetadata, challenge
from adcp_http.middleware.auth.tokens import (
    GENERATED_NAME,
    TOKEN_FILE,
    StaticTokens,
    generated_token,
)
from adcp_http.middleware.body import BodyLimit, CheckSignature
from adcp_http.middleware.cors import Cors
from adcp_http.middleware.hosts import HostAndOrigin
from adcp_http.middleware.options import EdgeOptions
from adcp_http.middleware.proxy import Proxy, Trust
from adcp_http.middleware.rate_limit import RateLimit, SharedCounts
from adcp_http.middleware.security_headers import SecurityHeaders
from adcp_http.middleware.shares import HAD_TURN, Shares
from adcp_http.settings import ConfigError
from adcp_http.store import Store, StoreUnavailable

if TYPE_CHECKING:
    from adcp_http.middleware.auth.access_tokens import AccessTokens

log = logging.getLogger(__name__)


class HandshakeScheme:
    """A page's origin is `http` or `https`, while the route still expects `ws` or `wss`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        secure = exchange.scheme in ("https", "wss")
        exchange.scheme, scope["scheme"] = ("https", "wss") if secure else ("http", "ws")
        return self.app(scope, receive, send)


def as_denial(scope: Scope, send: Send) -> Send:
    """Sends an HTTP reply in answer to a handshake. A server that cannot do so answers 403."""

    async def deny(message: Message) -> None:
        if "websocket.http.response" in (scope.get("extensions") or {}):
            await send({**message, "type": f"websocket.{message['type']}"})
        elif message["type"] == "http.response.start":
            await send({"type": "websocket.close"})

    return deny


PROBES = frozenset({"/health", "/ready", "/metrics"})
_HEADS = frozenset({"http.response.start", "websocket.accept", "websocket.http.response.start"})
_REASONS: dict[int, Reason] = {401: "auth_invalid", 403: "forbidden", 429: "rate_limited"}
_CLOSE = (b"connection", b"close")
Layer = Callable[[ASGIApp], ASGIApp]


class Edge:
    """Puts an `Exchange` in the scope, runs the guards, and sends any layer's `Refusal`."""

    def __init__(
        self,
        app: ASGIApp,
        options: EdgeOptions,
        *,
        store: Store,
        render_refusal: Callable[[Refusal], bytes],
        authenticate: Authenticate | None = None,
        serverless: bool = False,
        bind_host: str = "127.0.0.1",
        check_signature: CheckSignature | None = None,
        probes: Container[str] = PROBES,
        read_error: Callable[[Exception], Refusal | None] = lambda error: None,
    ) -> None:
        """`probes` are asked by machines that know only an address, so they pass any Host, with
        no count, caller or body. `read_error` knows the errors that are meant for the caller.
        """
        self.app = app
        self._probes = probes
        self._read_error = read_error
        self._base_path = options.base_path
        self._options = options
        self._render_refusal = render_refusal
        self._shared_counts = None if serverless else SharedCounts(store)
        self._access_tokens = _access_tokens(options)
        _check_callback(options, authenticate)
        self.token_file: Path | None = None
        """Where the generated token is, if no other way to log in is configured."""
        configured = options.auth_tokens or options.oauth_enabled or authenticate
        if not (configured or check_signature or options.auth == "none"):
            _check_one_host(store, serverless)
            self.token_file = TOKEN_FILE.absolute()

        origins = options.cors_origin
        proxy = partial(Proxy, trust=Trust(options.trust_proxy), serverless=serverless)
        headers = partial(
            SecurityHeaders,
            policy=options.helmet_csp,
            framing=options.helmet_frame_options,
            hsts_seconds=options.helmet_hsts_max_age if options.helmet_hsts else None,
        )
        hosts = partial(
            HostAndOrigin,
            allowed_hosts=options.allowed_hosts,
            origins=origins,
            bind_host=bind_host,
            serverless=serverless,
        )
        cors = partial(Cors, origins=origins, credentials=options.cors_credentials)
        rate_limit = partial(RateLimit, options=options, shared=self._shared_counts)
        auth = NoAuth if options.auth == "none" else self._auth_layer(authenticate)
        self._shares = Shares(app, options, signatures_count=check_signature is not None)
        self._guarded = _wrap(
            self._shares,
            proxy,
            headers,
            hosts,
            cors if origins else None,
            rate_limit if options.rate_limit_max else None,
            partial(ResourceMetadata, options=options) if options.oauth_enabled else None,
            auth,
            partial(BodyLimit, options=options, check_signature=check_signature),
        )
        self._handshake = _wrap(
            app,
            proxy,
            HandshakeScheme,
            headers,
            hosts,
            rate_limit if options.rate_limit_max else None,
            auth,
        )
        self._probed = _wrap(app, proxy, headers, cors if origins else None)

    def _auth_layer(self, authenticate: Authenticate | None) -> Layer:
        tokens = self._options.auth_tokens
        if self.token_file is not None:
            tokens = {GENERATED_NAME: (generated_token(self.token_file),)}
        return partial(
            Auth,
            options=self._options,
            tokens=StaticTokens(tokens, self._options.required_scopes),
            access_tokens=self._access_tokens,
            authenticate=authenticate,
        )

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
                message["headers"] = [*message.get("headers", ()), *exchange.reply_headers]
                if exchange.auth_info is None and HAD_TURN not in scope:
                    return self._send_in_turn(exchange, message, send)
            return send(message)

        if is_http:
            layers = self._probed if exchange.path in self._probes else self._guarded
        else:
            layers = self._handshake
        try:
            await layers(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise  # Only the server can break off a reply that is under way.
            refusal = self._read_error(error) or _as_refusal(error, scope)
            reply = send_with_headers if is_http else as_denial(scope, send_with_headers)
            with suppress(OSError):  # how a server may say that the client has gone
                await self._refuse(exchange, refusal, reply)

    async def _send_in_turn(self, exchange: Exchange, head: Message, send: Send) -> None:
        await self._shares.hold_reply(exchange, is_probe=exchange.path in self._probes)
        if self._shares.leaves_much_unread(exchange) and _CLOSE not in head["headers"]:
            head["headers"].append(_CLOSE)
        await send(head)

    def _refuse(self, exchange: Exchange, refusal: Refusal, send: Send) -> Awaitable[None]:
        headers = [(b"cache-control", b"no-store"), *refusal.headers]
        given = {name.lower() for name, _ in headers}
        if refusal.status == 401 and b"www-authenticate" not in given:
            error = "invalid_token" if refusal.reason == "auth_invalid" else None
            headers.append(challenge(exchange, self._options, error))
        if refusal.retry_after is not None and b"retry-after" not in given:
            headers.append((b"retry-after", b"%d" % refusal.retry_after))
        return send_json(send, refusal.status, self._render_refusal(refusal), headers)

    async def close(self) -> None:
        """Ends the edge's own background work. The store is its owner's to close."""
        for part in (self._shared_counts, self._access_tokens):
            if part is not None:
                await part.close()


def _wrap(app: ASGIApp, *outermost_first: Layer | None) -> ASGIApp:
    for layer in reversed(outermost_first):
        app = layer(app) if layer else app
    return app


def _access_tokens(options: EdgeOptions) -> "AccessTokens | None":
    if options.jwt_issuer is None:
        return None
    from adcp_http.middleware.auth.access_tokens import AccessTokens

    return AccessTokens(options, options.jwt_issuer)


def _check_callback(options: EdgeOptions, authenticate: Authenticate | None) -> None:
    if authenticate is not None and not callable(authenticate):
        raise ConfigError("authenticate must be a function that returns an AuthInfo or None")
    if authenticate is not None and options.auth == "none":
        raise ConfigError("auth (MCP_AUTH) is none, so authenticate would never run: remove one")
    if options.required_scopes and not (options.oauth_enabled or authenticate):
        raise ConfigError(
            "required_scopes (MCP_AUTH_REQUIRED_SCOPES) needs credentials that carry scopes: "
            "set MCP_AUTH_JWT_ISSUER or pass authenticate"
        )


def _check_one_host(store: Store, serverless: bool) -> None:
    if serverless or store.shared_between_hosts:
        where = "On a serverless host" if serverless else "With a shared store (MCP_STORE_URL)"
        raise ConfigError(
            f"{where}, each replica would generate a token of its own: set "
            "MCP_AUTH_TOKENS=name:token or MCP_AUTH_JWT_ISSUER, or MCP_AUTH=none for no auth"
        )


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
