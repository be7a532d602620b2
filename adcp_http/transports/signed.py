"""Verifies signed requests in front of every transport, and turns away those that must be."""

import logging
import re
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import replace
from urllib.parse import quote, unquote

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http import json
from adcp_http.caller import ANONYMOUS, AuthInfo
from adcp_http.core.limits import RequestLimits, parse
from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.json import Json
from adcp_http.settings import ConfigError, nearest
from adcp_http.signing.buyers import BuyerKey
from adcp_http.signing.message import Message, SignatureError
from adcp_http.signing.options import SigningOptions
from adcp_http.signing.verifier import BODY_MALFORMED, Verifier
from adcp_http.store import Store
from adcp_http.transports.a2a.dialects import METHODS
from adcp_http.transports.a2a.requests import invocations_in

log = logging.getLogger(__name__)

# An operation and a JSON-RPC method are never matched against each other's lists.
Call = tuple[str, str]
OPERATION, METHOD = "operation", "method"

Admit = Callable[[Exchange, AuthInfo, bool], Awaitable[None]]
"""Makes a signer the exchange's caller, or refuses it. The flag says whether to count it."""

_NEVER_FORGIVEN = ("request_signature_header_malformed", BODY_MALFORMED)
_ESCAPED_NAME = re.compile(r"\\u00(3\d|[4-7][\da-fA-F])")


class Policy:
    def __init__(
        self, options: SigningOptions, operations: Collection[str] | None, limits: RequestLimits
    ) -> None:
        self._limits = limits
        if operations is not None:
            _require_known((*options.signing_required_for, *options.signing_warn_for), operations)
        self._required = _calls(options.signing_required_for, options.signing_methods_required_for)
        self._warned = _calls(options.signing_warn_for, options.signing_methods_warn_for)
        self._warned -= self._required
        self._signed_only = {buyer.caller for buyer in options.signing_buyers if buyer.signed_only}

    def demand(self, body: bytes, caller: AuthInfo | None) -> str | None:
        """Why this unsigned request needs a signature, if it does."""
        messages = _messages(body, self._limits)
        calls = {call for message in messages for call in _calls_in(message)}
        if caller is None or caller.principal in self._signed_only:
            for _, name in calls & self._required:
                return f"{name} needs a signature"
        could_register = b"authentication" in body or b"\\u" in body
        if could_register and any(map(_registers_credentials, messages)):
            return "it registers credentials for a webhook"
        for _, name in calls & self._warned:
            log.warning("%s came unsigned from %r", name, caller and caller.principal)
        return None

    def forgives(self, body: bytes, caller: AuthInfo | None) -> bool:
        """Whether a failed signature is only logged: every message must be on trial."""
        if caller is None or not self._warned:
            return False
        messages = _messages(body, self._limits)
        return bool(messages) and all(map(self._is_on_trial, messages))

    def _is_on_trial(self, message: Json) -> bool:
        calls = {*_calls_in(message)}
        judged = {call for call in calls if call[0] == OPERATION} or calls
        on_trial = bool(judged) and judged <= self._warned and not calls & self._required
        return on_trial and not _registers_credentials(message)


def _require_known(names: tuple[str, ...], operations: Collection[str]) -> None:
    for name in names:
        if name not in operations:
            meant = nearest(name, operations)
            advice = f"did you mean {meant}?" if meant else "take it out"
            raise ConfigError(f"[signing] lists {name}, which this agent does not serve: {advice}")


def _calls(operations: tuple[str, ...], methods: tuple[str, ...]) -> set[Call]:
    return {(OPERATION, name) for name in operations} | {(METHOD, name) for name in methods}


def _messages(body: bytes, limits: RequestLimits) -> list[Json]:
    """Reads the body with the transports' own parser, so both see the same calls."""
    try:
        value = parse(body, limits)
    except json.InvalidJson:
        return []
    return [item for item in (value if type(value) is list else [value]) if type(item) is dict]


def _calls_in(message: Json) -> Iterator[Call]:
    method = message.get("method")
    if isinstance(method, str):
        yield METHOD, method
    params = message.get("params")
    if type(params) is dict:
        if method == "tools/call":
            names = [params.get("name")]
        else:
            names = [data["skill"] for data in invocations_in(params)]
        yield from ((OPERATION, name) for name in names if isinstance(name, str))


def _registers_credentials(message: Json) -> bool:
    """Looks for `authentication` in any notification config, AdCP's or A2A's, at any depth."""
    pending = [(_names_a_webhook(str(message.get("method"))), message.get("params"))]
    while pending:
        inside, value = pending.pop()
        if type(value) is list:
            pending += [(inside, item) for item in value if type(item) in (dict, list, str)]
        elif type(value) is dict:
            if inside and value.get("authentication") is not None:
                return True
            pending += [
                (inside or _names_a_webhook(name), item)
                for name, item in value.items()
                if type(item) in (dict, list, str)
            ]
        elif type(value) is str and json.opens(value) and _may_register(value, inside):
            return True
    return False


def _may_register(text: str, inside: bool) -> bool:
    """The core may decode this text. One that spells names in escapes is taken to hide some."""
    if _ESCAPED_NAME.search(text):
        return True
    return "authentication" in text and (inside or _names_a_webhook(text))


def _names_a_webhook(name: str) -> bool:
    return "notificationconfig" in name.lower().replace("_", "")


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
        self.admit: Admit | None = None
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
            log.warning("A signature from %s failed: %s", exchange.ip, error)
            raise _refused(error) from None

    async def find_signer(self, scope: Scope) -> AuthInfo | None:
        """Who signed the head, before the body is read."""
        exchange: Exchange = scope[EXCHANGE]
        message = Message(scope.get("method", "GET"), _url(exchange, scope), exchange.fields, b"")
        try:
            return (await self._verifier.verify(message, head_only=True)).auth_info
        except SignatureError:
            return None

    async def _verify(self, exchange: Exchange, scope: Scope) -> None:
        method = scope.get("method", "GET")  # A WebSocket's scope has none.
        message = Message(method, _url(exchange, scope), exchange.fields, exchange.body)
        other = _other(exchange)
        try:
            signer = await self._verifier.verify(message)
        except SignatureError as error:
            log.warning("A signature from %s failed: %s", exchange.ip, error)
            if error.code in _NEVER_FORGIVEN or not self._policy.forgives(exchange.body, other):
                raise _refused(error) from None
        else:
            caller = _one_caller(signer, other)
            if self.admit is None:
                exchange.auth_info = caller
            else:
                await self.admit(exchange, caller, other is None)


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
    return None if caller is None or caller.principal == ANONYMOUS.principal else caller


def _one_caller(signer: BuyerKey, other: AuthInfo | None) -> AuthInfo:
    signed = signer.auth_info
    if other is None:
        return signed
    if other.principal != signed.principal:
        log.warning(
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
    refusal = _challenge(error.code, f"The signature was refused: {error.code}")
    refusal.claimed_caller = error.caller
    return refusal


def _challenge(code: str, message: str) -> Refusal:
    header = (b"www-authenticate", f'Signature error="{code}"'.encode())
    missing = code == "request_signature_required"
    return Refusal(401, "auth_missing" if missing else "auth_invalid", message, headers=[header])
