"""Tells a client how to log in: the challenge on a 401, and the RFC 9728 metadata it points to."""

from collections.abc import Awaitable
from urllib.parse import quote

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http import json
from adcp_http.exchange import EXCHANGE, Exchange, Header, Refusal, send_json
from adcp_http.middleware.options import SecurityOptions

WELL_KNOWN = "/.well-known/oauth-protected-resource"
ENDPOINTS = ("/mcp", "/sse", "/a2a")


class ResourceMetadata:
    def __init__(self, app: ASGIApp, options: SecurityOptions) -> None:
        self.app = app
        self._document: json.Json = {
            "authorization_servers": [options.jwt_issuer],
            "bearer_methods_supported": ["header"],
        }
        if options.scopes_to_request:
            self._document["scopes_supported"] = options.scopes_to_request

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        if not (exchange.path.startswith(WELL_KNOWN) and (endpoint := _described(exchange))):
            return self.app(scope, receive, send)
        if scope["method"] not in ("GET", "HEAD"):
            allow = (b"allow", b"GET, HEAD")
            raise Refusal(405, "bad_request", "Fetch this document with GET", headers=[allow])
        resource = _url(exchange, endpoint)
        return send_json(send, 200, json.encode({"resource": resource, **self._document}))


def _described(exchange: Exchange) -> str | None:
    """RFC 9728 puts the endpoint's whole path last, so that may have the prefix in it."""
    named = exchange.path.removeprefix(WELL_KNOWN) or "/mcp"
    return next((each for each in ENDPOINTS if named in (each, exchange.prefix + each)), None)


def challenge(exchange: Exchange, options: SecurityOptions, error: str | None) -> Header:
    endpoint = next((known for known in ENDPOINTS if exchange.path.startswith(known)), "/mcp")
    own_metadata = _url(exchange, WELL_KNOWN + endpoint) if options.oauth_enabled else None
    parameters = {
        "realm": _url(exchange, endpoint),
        "error": error,
        "scope": " ".join(options.scopes_to_request),
        "resource_metadata": options.resource_metadata_url or own_metadata,
    }
    written = ", ".join(f'{name}="{value}"' for name, value in parameters.items() if value)
    return b"www-authenticate", f"Bearer {written}".encode()


def _url(exchange: Exchange, path: str) -> str:
    # A mount's prefix can hold text from the request.
    return quote(exchange.base_url + path, safe=":/[]@+,=", errors="replace")
