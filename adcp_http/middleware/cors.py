"""Lets pages on the listed origins read replies, refusals included."""

import re
from collections.abc import Awaitable, Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Exchange, Header, send_status

VARY = (b"vary", b"Origin")
# By name, because browsers take `*` literally when a request has credentials.
EXPOSED = (
    b"access-control-expose-headers",
    b"Mcp-Session-Id, WWW-Authenticate, Retry-After, X-Request-Id, A2A-Extensions, "
    b"RateLimit-Policy, RateLimit-Limit, RateLimit-Remaining, RateLimit-Reset",
)
USUAL_HEADERS = (
    b"Accept, Authorization, Content-Type, Last-Event-ID, "
    b"Mcp-Method, Mcp-Name, Mcp-Protocol-Version, Mcp-Session-Id"
)
_HEADER_NAMES = re.compile(rb"[\w!#$%&'*+.^`|~, -]{1,4096}")


class Cors:
    def __init__(self, app: ASGIApp, origins: Sequence[str], *, credentials: bool) -> None:
        self.app = app
        extra = [(b"access-control-allow-credentials", b"true")] if credentials else []
        self._grants: dict[bytes, list[Header]] = {
            origin: [(b"access-control-allow-origin", origin), *extra, EXPOSED]
            for origin in map(str.encode, origins)
        }
        self._anyone = self._grants.get(b"*")

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        exchange.reply_headers.append(VARY)
        fields = exchange.fields
        if b"origin" in fields and (grant := self._grants.get(fields[b"origin"], self._anyone)):
            exchange.reply_headers += grant
            if scope["method"] == "OPTIONS" and b"access-control-request-method" in fields:
                return send_status(send, 204, _preflight_headers(fields))
        return self.app(scope, receive, send)


def _preflight_headers(fields: dict[bytes, bytes]) -> list[Header]:
    # `Mcp-Param-*` and custom credentials have no fixed names, so the page's own are echoed.
    asked = fields.get(b"access-control-request-headers", b"")
    allowed = USUAL_HEADERS + b", " + asked if _HEADER_NAMES.fullmatch(asked) else USUAL_HEADERS
    return [
        (b"access-control-allow-methods", b"GET, POST, DELETE, OPTIONS"),
        (b"access-control-allow-headers", allowed.strip()),
        (b"access-control-max-age", b"600"),
    ]
