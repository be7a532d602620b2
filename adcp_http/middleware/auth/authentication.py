"""Finds out who is calling. A request with no credentials passes, with no caller."""

import inspect
from base64 import b64decode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.caller import ANONYMOUS, AuthInfo
from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.middleware.auth.metadata import challenge
from adcp_http.middleware.auth.tokens import (
    GENERATED_NAME,
    TOKEN_FILE,
    StaticTokens,
    generated_token,
)
from adcp_http.middleware.buyers import records
from adcp_http.middleware.buyers.roster import Roster
from adcp_http.middleware.options import SecurityOptions
from adcp_http.settings import ConfigError
from adcp_http.store import Store, StoreUnavailable
from adcp_http.threads import PoolFull, pool_for

if TYPE_CHECKING:
    from adcp_http.middleware.auth.access_tokens import AccessTokens

Authenticate = Callable[[Exchange], Awaitable[AuthInfo | None] | AuthInfo | None]
FindSigner = Callable[[Scope], Awaitable[AuthInfo | None]]

AUTHENTICATE_THREADS = 40
MOST_REMEMBERED = 10_000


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
        find_signer: FindSigner | None = None,
    ) -> None:
        _check_callback(options, authenticate)
        self._options, self._store, self._find_signer = options, store, find_signer
        self.authenticate = authenticate
        self.access_tokens: AccessTokens | None = None
        if options.jwt_issuer is not None:
            from adcp_http.middleware.auth import access_tokens  # brings cryptography

            self.access_tokens = access_tokens.AccessTokens(options, options.jwt_issuer)
        self.token_file: Path | None = None
        """Where the generated token is, if no other way to log in is configured."""
        tokens = options.auth_tokens
        configured = tokens or options.oauth_enabled or authenticate or signatures_count
        unconfigured = not configured and options.auth != "none"
        self.needs_stored_buyers = unconfigured and store.shared_between_hosts
        if unconfigured and not store.shared_between_hosts:
            if serverless:
                raise _no_auth("On a serverless host")
            self.token_file = TOKEN_FILE.absolute()
            tokens = {GENERATED_NAME: (generated_token(self.token_file),)}
        self.tokens = StaticTokens(tokens, options.required_scopes, options.auth_token_scopes)
        self.roster = Roster(
            store,
            static_names=frozenset(tokens),
            common_scopes=options.required_scopes,
            serverless=serverless,
        )
        self._accepted: dict[int, str] = {}

    def remember(self, token: bytes, caller: AuthInfo) -> None:
        """Keeps only a hash, which is keyed anew in each process."""
        if len(self._accepted) >= MOST_REMEMBERED:
            self._accepted.clear()
        self._accepted[hash(token)] = caller.principal

    def forget(self, token: bytes | None) -> None:
        """A revoked buyer is a stranger, so that nothing more is kept of one who was erased."""
        self._accepted.pop(hash(token), None)

    def recognise(self, exchange: Exchange) -> str | None:
        """Whose request was refused, perhaps before `Auth` saw it. It grants nothing.

        It asks no issuer, callback or store, since what is over the rate limit must stay cheap.
        """
        if caller := exchange.auth_info or (ANONYMOUS if self._options.auth == "none" else None):
            return caller.principal
        if not (token := read_credentials(exchange.fields)[1]):
            return None
        caller = self.tokens.caller_of(token)
        return caller.principal if caller else self._accepted.get(hash(token))

    async def check_store(self) -> None:
        """Raises `ConfigError` if the stored buyers and the settings do not go together."""
        names = list(self._options.auth_tokens)
        if not (names or self.needs_stored_buyers):
            return
        try:
            revision, *found = await self._store.get(
                records.REVISION, *map(records.name_key, names)
            )
        except StoreUnavailable:  # It may come back, and until then nobody is let in by it.
            return
        if self.needs_stored_buyers and revision is None:
            raise _no_auth("With a shared store (MCP_STORE_URL)")
        for record in map(records.read_buyer, filter(None, found)):
            if not record.has_ended:
                raise ConfigError(
                    f"{record.name} is both a stored buyer and a name in MCP_AUTH_TOKENS: take it "
                    "out there, or end the stored one with `adcp-http buyers revoke`"
                )

    async def has_own_limit(self, scope: Scope) -> bool:
        """Whether the request is proved to be from a buyer with a limit of its own.

        The user's callback is not asked, since the address's limit is what keeps guesses from it.
        """
        fields = scope[EXCHANGE].fields
        _, token = read_credentials(fields)
        if self._options.auth == "none" or not (token or b"signature" in fields):
            return False
        if token and self.tokens.caller_of(token):
            return False
        with suppress(Refusal, StoreUnavailable):
            if await self.roster.has_limits():
                if token:
                    caller = await self.caller_of(token)
                else:
                    caller = await self._find_signer(scope) if self._find_signer else None
                if caller is not None and not caller.expired:
                    return await self.roster.is_limited(caller.principal)
        return False

    async def caller_of(self, token: bytes) -> AuthInfo | None:
        """The stored buyer or the JWT's subject. Raises `Refusal` for a JWT that is not valid."""
        if self.access_tokens is not None and token.count(b".") == 2:
            return await self.access_tokens.verify(token)
        return await self.roster.holder_of(token)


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


def _no_auth(where: str) -> ConfigError:
    return ConfigError(
        f"{where}, each replica would generate a token of its own: set MCP_AUTH_TOKENS=name:token "
        "or MCP_AUTH_JWT_ISSUER, run `adcp-http buyers add NAME` on Redis or PostgreSQL, or set "
        "MCP_AUTH=none for no auth"
    )


class NoAuth:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope[EXCHANGE].auth_info = ANONYMOUS
        return self.app(scope, receive, send)


class Auth:
    """Tries static tokens, then stored buyers and JWTs, then the user's callback."""

    def __init__(self, app: ASGIApp, options: SecurityOptions, sources: AuthSources) -> None:
        self.app = app
        self._options = options
        self._tokens = sources.tokens
        self._sources = sources
        self._roster = sources.roster
        self._authenticate = sources.authenticate
        self._required_scopes = frozenset(options.required_scopes)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        name, token = read_credentials(exchange.fields)
        if token is not None:
            caller = self._tokens.caller_of(token)
            if caller is None and not name and self._roster.admit_at_once(exchange, token):
                return self.app(scope, receive, send)
            if caller is None or (name and name != caller.principal.encode()):
                return self._ask_others(name, token, scope, receive, send)
            exchange.auth_info = caller
        elif self._authenticate is not None:
            return self._ask_others(name, None, scope, receive, send)
        return self.app(scope, receive, send)

    async def _ask_others(
        self, name: bytes, token: bytes | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        exchange: Exchange = scope[EXCHANGE]
        caller, refusal = None, None
        if token:
            try:
                caller = await self._sources.caller_of(token)
            except Refusal as failure:
                refusal = failure
            if caller and name and records.looks_like_token(token):
                caller = caller if name == caller.principal.encode() else None
        if caller is None and self._authenticate is not None:
            caller = await _call(self._authenticate, exchange)
        if caller is None and token is not None:
            if records.looks_like_token(token):
                self._sources.forget(token)
            raise refusal or Refusal(401, "auth_invalid", "The credentials are not valid")
        if caller is not None and token:
            self._sources.remember(token, caller)
        if caller is not None and caller.expired:
            raise Refusal(401, "auth_invalid", "The credentials have expired")
        if caller is not None and not self._required_scopes.issubset(caller.scopes):
            missing = " ".join(sorted(self._required_scopes.difference(caller.scopes)))
            header = challenge(exchange, self._options, "insufficient_scope")
            raise Refusal(
                403, "forbidden", f"The credentials lack scope {missing}", headers=[header]
            )
        if caller is not None:
            try:
                await self._roster.admit(exchange, caller)
            except Refusal as failure:
                if failure.status == 401:
                    self._sources.forget(token)
                raise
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
            await pool.reserve(exchange.ip)
        except PoolFull:
            problem = "Credentials cannot be checked just now. Try again shortly"
            raise Refusal(503, "unavailable", problem, retry_after=2) from None
        result = await pool.run(authenticate, exchange)
    if inspect.isawaitable(result):
        result = await result
    if result is None or isinstance(result, AuthInfo):
        return result
    raise TypeError(f"authenticate must return an AuthInfo or None, not {type(result).__name__}")
