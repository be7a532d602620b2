"""Verifies signed requests in front of every transport, and turns away those that must be."""

import logging
from collections.abc import Collection
from dataclasses import replace
from urllib.parse import quote, unquote

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.caller import AuthInfo
from adcp_http.core.limits import RequestLimits
from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.settings import ConfigError
from adcp_http.signing.buyers import BuyerKey
from adcp_http.signing.message import Message, SignatureError
from adcp_http.signing.options import SigningOptions
from adcp_http.signing.verifier import BODY_MALFORMED, Verifier
from adcp_http.store import Store
from adcp_http.transports.a2a.dialects import METHODS
from adcp_http.transports.signing_policy import Policy

logger = logging.getLogger(__name__)

ANONYMOUS = "anonymous"
_NEVER_FORGIVEN = ("request_signature_header_malformed", BODY_MALFORMED)


class SignedRequests:
    """`release` is the highest that the agent serves, and `operations` are its tools."""

    def __init__(
        self,
        app: ASGIApp,
        options: SigningOptions,
        *,
        store: Store,
        limits: RequestLimits,
        release: str = "3.2",
        operations: Collection[str] | None = None,
    ) -> None:
        _require_both_spellings(options.signing_methods_required_for)
        self._app = app
        self._verifier = Verifier(options, store, release)
        self._policy = Policy(options, operations, limits)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope.get(EXCHANGE)
        # Public documents are for anyone, even a crawler that signs in a profile of its own.
        if exchange is not None and not exchange.path.startswith("/.well-known/"):
            if b"signature" in exchange.fields or b"signature-input" in exchange.fields:
                await self._verify(exchange, scope)
            elif exchange.body and (why := self._policy.demand(exchange.body, _other(exchange))):
                raise _challenge("request_signature_required", f"Sign this request: {why}")
        await self._app(scope, receive, send)

    async def check_head(self, scope: Scope) -> None:
        """Refuses a forged signature before its large body is read."""
        exchange: Exchange = scope[EXCHANGE]
        message = Message(scope["method"], _url(exchange, scope), exchange.fields, b"")
        try:
            await self._verifier.verify(message, head_only=True)
        except SignatureError as error:
            logger.warning("A signature from %s failed: %s", exchange.ip, error)
            raise _refused(error) from None

    async def _verify(self, exchange: Exchange, scope: Scope) -> None:
        method = scope.get("method", "GET")  # A WebSocket's scope has none.
        message = Message(method, _url(exchange, scope), exchange.fields, exchange.body)
        other = _other(exchange)
        try:
            signer = await self._verifier.verify(message)
        except SignatureError as error:
            logger.warning("A signature from %s failed: %s", exchange.ip, error)
            if error.code in _NEVER_FORGIVEN or not self._policy.forgives(exchange.body, other):
                raise _refused(error) from None
        else:
            exchange.auth_info = _one_caller(signer, other)


def _require_both_spellings(methods: tuple[str, ...]) -> None:
    """Methods match exactly, so A2A's other name for one would be a way round the rule."""
    actions = {METHODS[method][1]: method for method in methods if method in METHODS}
    for method, (_, action) in METHODS.items():
        if action in actions and method not in methods:
            raise ConfigError(
                f"signing.methods_required_for lists {actions[action]}, which A2A also calls "
                f"{method}: list both"
            )


def _other(exchange: Exchange) -> AuthInfo | None:
    """The caller by another credential. With authentication off, nobody has shown one."""
    caller = exchange.auth_info
    return None if caller is None or caller.principal == ANONYMOUS else caller


def _one_caller(signer: BuyerKey, other: AuthInfo | None) -> AuthInfo:
    signed = signer.auth_info
    if other is None:
        return signed
    if other.principal != signed.principal:
        logger.warning(
            "Buyer %s signed a request that carries the credentials of %r. If they are one "
            "caller, give that name as the buyer's principal in [[signing.buyers]]",
            signer.buyer.name,
            other.principal,
        )
        raise Refusal(
            401,
            "auth_invalid",
            "The signature and the other credential belong to different callers: send only one",
        )
    scopes = tuple(dict.fromkeys([*other.scopes, *signed.scopes]))
    return replace(other, scopes=scopes, claims={**other.claims, **signed.claims})


def _url(exchange: Exchange, scope: Scope) -> str:
    """The URL as the client wrote it, before any trusted proxy."""
    raw = scope.get("raw_path")
    path = raw.decode("latin-1") if raw else quote(scope["path"])
    query = exchange.query.decode("latin-1")
    if (prefix := exchange.prefix) and not f"{unquote(path)}/".startswith(f"{prefix}/"):
        path = quote(prefix) + path  # A gateway took the prefix off.
    return f"{exchange.scheme}://{exchange.host}{path}{'?' if query else ''}{query}"


def _refused(error: SignatureError) -> Refusal:
    return _challenge(error.code, f"The signature was refused: {error.code}")


def _challenge(code: str, message: str) -> Refusal:
    header = (b"www-authenticate", f'Signature error="{code}"'.encode())
    missing = code == "request_signature_required"
    return Refusal(401, "auth_missing" if missing else "auth_invalid", message, headers=[header])
