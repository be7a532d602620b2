"""Finds out who is calling. A request with no credentials passes, with no caller."""

import inspect
from base64 import b64decode
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.caller import AuthInfo
from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.middleware.auth.metadata import challenge
from adcp_http.middleware.auth.tokens import (
    GENERATED_NAME,
    TOKEN_FILE,
    StaticTokens,
    generated_token,
)
from adcp_http.middleware.options import SecurityOptions
from adcp_http.settings import ConfigError
from adcp_http.store import Store
from adcp_http.threads import PoolFull, pool_for

if TYPE_CHECKING:
    from adcp_http.middleware.auth.access_tokens import AccessTokens

Authenticate = Callable[[Exchange], Awaitable[AuthInfo | None] | AuthInfo | None]

ANONYMOUS = AuthInfo("anonymous", all_scopes=True)

AUTHENTICATE_THREADS = 40


class AuthSources:
    """The ways to log in that are configured, checked against each other."""

    def __init__(
        self,
        options: SecurityOptions,
        authenticate: Authenticate | None,
        store: Store,
        *,
        serverless: bool,
        signatures_count: bool,
    ) -> None:
        _check_callback(options, authenticate)
        self.authenticate = authenticate
        self.access_tokens: AccessTokens | None = None
        if options.jwt_issuer is not None:
            from adcp_http.middleware.auth import access_tokens  # brings cryptography

            self.access_tokens = access_tokens.AccessTokens(options, options.jwt_issuer)
        self.token_file: Path | None = None
        """Where the generated token is, if no other way to log in is configured."""
        tokens = options.auth_tokens
        configured = tokens or options.oauth_enabled or authenticate or signatures_count
        if not configured and options.auth != "none":
            _check_one_host(store, serverless)
            self.token_file = TOKEN_FILE.absolute()
            tokens = {GENERATED_NAME: (generated_token(self.token_file),)}
        self.tokens = StaticTokens(tokens, options.required_scopes, options.auth_token_scopes)


def _check_callback(options: SecurityOptions, authenticate: Authenticate | None) -> None:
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


class NoAuth:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope[EXCHANGE].auth_info = ANONYMOUS
        return self.app(scope, receive, send)


class Auth:
    """Tries static tokens, then JWTs, then the user's callback."""

    def __init__(self, app: ASGIApp, options: SecurityOptions, sources: AuthSources) -> None:
        self.app = app
        self._options = options
        self._tokens = sources.tokens
        self._access_tokens = sources.access_tokens
        self._authenticate = sources.authenticate
        self._required_scopes = frozenset(options.required_scopes)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        name, token = read_credentials(exchange.fields)
        if token is not None:
            caller = self._tokens.caller_of(token)
            if caller is None or (name and name != caller.principal.encode()):
                return self._ask_others(token, scope, receive, send)
            exchange.auth_info = caller
        elif self._authenticate is not None:
            return self._ask_others(None, scope, receive, send)
        return self.app(scope, receive, send)

    async def _ask_others(
        self, token: bytes | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        exchange: Exchange = scope[EXCHANGE]
        caller, refusal = None, None
        if self._access_tokens is not None and token and token.count(b".") == 2:
            try:
                caller = await self._access_tokens.verify(token)
            except Refusal as failure:
                refusal = failure
        if caller is None and self._authenticate is not None:
            caller = await _call(self._authenticate, exchange)
        if caller is None and token is not None:
            raise refusal or Refusal(401, "auth_invalid", "The credentials are not valid")
        if caller is not None and caller.expired:
            raise Refusal(401, "auth_invalid", "The credentials have expired")
        if caller is not None and not self._required_scopes.issubset(caller.scopes):
            missing = " ".join(sorted(self._required_scopes.difference(caller.scopes)))
            header = challenge(exchange, self._options, "insufficient_scope")
            raise Refusal(
                403, "forbidden", f"The credentials lack scope {missing}", headers=[header]
            )
        exchange.auth_info = caller
        await self.app(scope, receive, send)


def read_credentials(fields: dict[bytes, bytes]) -> tuple[bytes, bytes | None]:
    """Basic's user name, and the token: None if none was sent, empty if it cannot be read."""
    header = fields.get(b"authorization")
    if not header:
        # The official Python client can put a scheme here too.
        return b"", fields.get(b"x-adcp-auth", b"").removeprefix(b"Bearer ").strip() or None
    scheme, _, value = header.partition(b" ")
    scheme = scheme.lower()
    if scheme == b"bearer":
        return b"", value.strip()
    if scheme == b"basic":
        try:
            name, _, password = b64decode(value.strip(), validate=True).partition(b":")
        except ValueError:
            return b"", b""
        return name, password
    return b"", b""


async def _call(authenticate: Authenticate, exchange: Exchange) -> AuthInfo | None:
    if inspect.iscoroutinefunction(authenticate):
        result: object = authenticate(exchange)
    else:
        pool = pool_for(id(authenticate), AUTHENTICATE_THREADS)
        try:
            await pool.reserve()
        except PoolFull:
            problem = "Credentials cannot be checked just now. Try again shortly"
            raise Refusal(503, "unavailable", problem, retry_after=2) from None
        result = await pool.run(authenticate, exchange)
    if inspect.isawaitable(result):
        result = await result
    if result is None or isinstance(result, AuthInfo):
        return result
    raise TypeError(f"authenticate must return an AuthInfo or None, not {type(result).__name__}")
