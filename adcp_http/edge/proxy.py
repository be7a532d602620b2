"""Decides the client's address, scheme and host."""

import logging
from collections.abc import Awaitable
from functools import lru_cache

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.edge.addresses import Trust
from adcp_http.exchange import EXCHANGE, Exchange

log = logging.getLogger(__name__)

PROXIED = "adcp_http.proxied"
"""Set in the scope when a trusted proxy forwarded the request."""
AS_RECEIVED = "adcp_http.as_received"
"""Set in the scope by a launcher whose server applies no forwarded header itself."""
UNKNOWN = "unknown"
LOOPBACK = "127.0.0.1"

_FOR, _PROTO, _HOST = b"x-forwarded-for", b"x-forwarded-proto", b"x-forwarded-host"
_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_LONGEST_REMEMBERED = 256


class Proxy:
    def __init__(self, app: ASGIApp, trust: Trust, *, serverless: bool) -> None:
        self.app = app
        self._trust = trust
        self._serverless = serverless
        self._warned = False
        self._recall = lru_cache(4096)(self._judge)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        fields = exchange.fields
        exchange.host = fields.get(b"host", b"").decode("latin-1")
        if _FOR in fields or _PROTO in fields or _HOST in fields:
            self._follow(exchange, scope, receive)
        else:
            peer = _peer_in(scope)
            exchange.ip = (self._trust.hop(peer).ip or peer) if ":" in peer else peer
            exchange.scheme = scope.get("scheme", "http")
        return self.app(scope, receive, send)

    def _follow(self, exchange: Exchange, scope: Scope, receive: Receive) -> None:
        fields = exchange.fields
        chain = fields.get(_FOR, b"").decode("latin-1")
        on_lambda = "aws.event" in scope
        if on_lambda or AS_RECEIVED in scope:
            peer, scheme = _from_adapter(scope)
        elif self._serverless:
            peer, scheme = _from_socket(scope, receive) or _from_adapter(scope)
        else:
            peer, scheme = _from_socket(scope, receive) or _without_socket(scope, fields, chain)
        proto, host = fields.get(_PROTO, b""), fields.get(_HOST, b"")
        short = len(chain) + len(proto) + len(host) <= _LONGEST_REMEMBERED
        ip, believed = (self._recall if short else self._judge)(peer, chain, proto, host)
        if believed:
            scope[PROXIED] = True
            scheme, exchange.host = believed[0] or scheme, believed[1] or exchange.host
        elif on_lambda or (self._serverless and ip in chain):
            pass  # The host's adapter has already put the client in the scope.
        elif not self._warned:
            self._warned = True
            log.warning(
                "Ignoring X-Forwarded-* headers from %s. If that is your proxy, name it in "
                "MCP_TRUST_PROXY: until then its clients share one address and one rate limit.",
                ip,
            )
        exchange.ip, exchange.scheme = ip, scheme
        # The server's access log and Starlette's Request read these.
        scope["client"], scope["scheme"] = (ip, 0), scheme

    def _judge(
        self, peer: str, chain: str, proto: bytes, host: bytes
    ) -> tuple[str, tuple[str | None, str] | None]:
        """The client's address, and the forwarded scheme and host if the peer is believed."""
        ip = self._trust.hop(peer).ip or peer
        if not self._trust.believes(ip):
            return ip, None
        scheme = _SCHEMES.get(_leftmost(proto).lower())
        return self._trust.client(ip, chain), (scheme, _leftmost(host))


def _leftmost(header: bytes) -> str:
    return header.partition(b",")[0].strip().decode("latin-1")


def _peer_in(scope: Scope) -> str:
    client = scope.get("client")
    if client and client[0]:
        return str(client[0])
    server = scope.get("server")
    on_unix_socket = server is not None and server[1] is None
    return LOOPBACK if on_unix_socket else UNKNOWN


def _from_adapter(scope: Scope) -> tuple[str, str]:
    return _peer_in(scope), scope.get("scheme", "https")


def _from_socket(scope: Scope, receive: Receive) -> tuple[str, str] | None:
    """uvicorn applies forwarded headers to the scope before we run; its socket still knows."""
    try:
        about = receive.__self__.transport.get_extra_info  # type: ignore[attr-defined]
    except AttributeError:
        return None
    peer, scheme = about("peername"), "https" if about("sslcontext") else "http"
    if isinstance(peer, tuple):
        return peer[0], scheme
    # No address means a Unix socket, or a client that has already gone.
    return _peer_in({"server": scope.get("server")}), scheme


def _without_socket(scope: Scope, fields: dict[bytes, bytes], chain: str) -> tuple[str, str]:
    """Undoes uvicorn's rewrite by its traces, for when other middleware hides the socket."""
    scheme = scope.get("scheme", "http")
    if fields.get(_PROTO, b"").endswith(scheme.encode()):
        scheme = "http"
    host, port = scope.get("client") or ("", 0)
    if not host or host not in chain:
        return _peer_in(scope), scheme
    if port == 0:  # No socket has this port, and uvicorn rewrites only for loopback.
        return LOOPBACK, scheme
    # A remote client can send its own address and port, so this proves no loopback peer.
    written_with_port = f"{host}:" in chain or f"[{host}]:" in chain
    return UNKNOWN if written_with_port else host, scheme
