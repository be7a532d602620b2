"""Decides from a request's body whether it may go on without a good signature."""

import logging
import re
from collections.abc import Collection, Iterator

from adcp_http import jsontext
from adcp_http.caller import AuthInfo
from adcp_http.core.limits import RequestLimits, parse
from adcp_http.jsontext import Json
from adcp_http.settings import ConfigError, nearest
from adcp_http.signing.options import SigningOptions
from adcp_http.transports.a2a.requests import invocations_in

logger = logging.getLogger(__name__)

# An operation and a JSON-RPC method are never matched against each other's lists.
Call = tuple[str, str]
OPERATION, METHOD = "operation", "method"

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
            logger.warning("%s came unsigned from %r", name, caller and caller.principal)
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
    except jsontext.InvalidJson:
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
        elif type(value) is str and jsontext.opens(value) and _may_register(value, inside):
            return True
    return False


def _may_register(text: str, inside: bool) -> bool:
    """The core may decode this text. One that spells names in escapes is taken to hide some."""
    if _ESCAPED_NAME.search(text):
        return True
    return "authentication" in text and (inside or _names_a_webhook(text))


def _names_a_webhook(name: str) -> bool:
    return "notificationconfig" in name.lower().replace("_", "")
