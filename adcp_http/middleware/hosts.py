"""Refuses foreign Host and Origin headers, which is what stops DNS rebinding."""

from collections.abc import Awaitable, Sequence
from functools import lru_cache

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.middleware.origins import (
    DEFAULT_PORTS,
    LONGEST_NAME,
    LOOPBACK_NAMES,
    Authority,
    parse_authority,
    parse_host_pattern,
)
from adcp_http.middleware.proxy import PROXIED, parse_address


class HostAndOrigin:
    def __init__(
        self,
        app: ASGIApp,
        allowed_hosts: Sequence[str],
        origins: Sequence[str],
        *,
        bind_host: str,
        serverless: bool,
    ) -> None:
        self.app = app
        named = {*allowed_hosts, *LOOPBACK_NAMES, parse_host_pattern(bind_host) or "localhost"}
        self._names = named - {"*"}
        self._suffixes = tuple(name[1:] for name in named if name.startswith("*."))
        self._serverless = serverless
        self._proxies_decide = not allowed_hosts
        self._any_host = "*" in allowed_hosts or (serverless and not allowed_hosts)
        self._origins = {origin.encode() for origin in origins}
        self._own_origins = lru_cache(256)(self._origins_if_listed)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        host = exchange.host
        own = self._own_origins(host, exchange.scheme) if len(host) <= LONGEST_NAME else None
        if own is None:
            raise Refusal(400, "bad_request", "The Host header is missing or is not a host name")
        passes = own or self._any_host or (self._proxies_decide and PROXIED in scope)
        if not passes and (self._serverless or not _is_bind_host(host, scope)):
            raise Refusal(403, "forbidden", self._explain(host))
        origin = exchange.fields.get(b"origin")
        if not (
            origin is None or origin in own or origin in self._origins or b"*" in self._origins
        ):
            shown = origin[:LONGEST_NAME].decode("latin-1")
            raise Refusal(
                403, "forbidden", f"The origin {shown!r} is not allowed: add it to MCP_CORS_ORIGIN"
            )
        return self.app(scope, receive, send)

    def _explain(self, host: str) -> str:
        other_way = ", or name your proxy in MCP_TRUST_PROXY" if self._proxies_decide else ""
        return f"The host {host!r} is not allowed: add it to MCP_ALLOWED_HOSTS{other_way}"

    def _origins_if_listed(self, host: str, scheme: str) -> frozenset[bytes] | None:
        """The server's own origins. An unlisted host has none: a rebound name supplies both."""
        authority = parse_authority(host)
        if authority is None:
            return None
        if not self._is_listed(authority, scheme):
            return frozenset()
        return frozenset(authority.origin(own).encode() for own in (scheme, "https"))

    def _is_listed(self, authority: Authority, scheme: str) -> bool:
        # A proxy that ends TLS may leave the scheme unsaid.
        ports = [authority.port] if authority.port else [DEFAULT_PORTS.get(scheme), 443]
        spellings = [authority.name, *(f"{authority.name}:{port}" for port in ports)]
        return any(name in self._names or name.endswith(self._suffixes) for name in spellings)


def _is_bind_host(host: str, scope: Scope) -> bool:
    """The socket's own address, as after `uvicorn --host`, or a test client's `testserver`.

    A name that public DNS could hold never counts, since an adapter may copy it from the header.
    """
    bound = str((scope.get("server") or [""])[0])
    authority = parse_authority(host)
    if authority is None or not (bound.isalnum() or parse_address(bound)):
        return False
    return authority.name == parse_host_pattern(bound)
