"""Tells a client how to log in: the challenge on a 401, and the RFC 9728 metadata it points to."""

from collections.abc import Awaitable
from urllib.parse import quote

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http import jsontext
from adcp_http.edge.options import EdgeOptions
from adcp_http.exchange import EXCHANGE, Exchange, Header, Refusal, send_json

WELL_KNOWN = "/.well-known/oauth-protected-resource"
ENDPOINTS = ("/mcp", "/sse", "/a2a")
_DOCUMENTS = {WELL_KNOWN: "/mcp"} | {WELL_KNOWN + endpoint: endpoint for endpoint in ENDPOINTS}


class ResourceMetadata:
    def __init__(self, app: ASGIApp, options: EdgeOptions) -> None:
        self.app = app
        self._document: jsontext.Json = {
            "authorization_servers": [options.jwt_issuer],
            "bearer_methods_supported": ["header"],
        }
        if options.required_scopes:
            self._document["scopes_supported"] = options.required_scopes

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        if exchange.path not in _DOCUMENTS:
            return self.app(scope, receive, send)
        if scope["method"] not in ("GET", "HEAD"):
            allow = (b"allow", b"GET, HEAD")
            raise Refusal(405, "bad_request", "Fetch this document with GET", headers=[allow])
        resource = _url(exchange, _DOCUMENTS[exchange.path])
        return send_json(send, 200, jsontext.encode({"resource": resource, **self._document}))


def challenge(exchange: Exchange, options: EdgeOptions, error: str | None) -> Header:
    endpoint = next((known for known in ENDPOINTS if exchange.path.startswith(known)), "/mcp")
    own_metadata = _url(exchange, WELL_KNOWN + endpoint) if options.oauth_enabled else None
    parameters = {
        "realm": _url(exchange, endpoint),
        "error": error,
        "scope": " ".join(options.required_scopes),
        "resource_metadata": options.resource_metadata_url or own_metadata,
    }
    written = ", ".join(f'{name}="{value}"' for name, value in parameters.items() if value)
    return b"www-authenticate", f"Bearer {written}".encode()


def _url(exchange: Exchange, path: str) -> str:
    # A mount's prefix can hold text from the request.
    return quote(exchange.base_url + path, safe=":/[]@+,=", errors="replace")
