"""Decides the client's address, scheme and host, believing only the proxies that are listed."""

import logging
import re
import socket
from collections.abc import Awaitable
from concurrent.futures import Future
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from threading import Thread
from typing import NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Exchange
from adcp_http.settings import ConfigError, ascii_host

log = logging.getLogger(__name__)

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

KEYWORDS = {
    "loopback": ("127.0.0.0/8", "::1/128"),
    "linklocal": ("169.254.0.0/16", "fe80::/10"),
    "uniquelocal": ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"),
}
CHOICES = "a hop count, or a list of loopback, linklocal, uniquelocal, IPs, CIDRs and host names"
LOOKUP_SECONDS = 5
LONGEST_ADDRESS = 80

_WITH_PORT = re.compile(r"\[(.+)\](?::[0-9]{1,5})?|([^:]+):[0-9]{1,5}")
_HOST_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}\.?")


def parse_address(text: str) -> Address | None:
    """Drops any zone, and reads an IPv4-mapped address as IPv4."""
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return address.ipv4_mapped or address if isinstance(address, IPv6Address) else address


class TrustSetting(NamedTuple):
    hops: int = 0
    networks: tuple[Network, ...] = ()
    host_names: tuple[str, ...] = ()


def parse_trust(text: str) -> TrustSetting:
    """Reads `trust_proxy`. Raises ValueError."""
    entries = [ascii_host(entry.strip()).lower() for entry in text.split(",") if entry.strip()]
    if len(entries) == 1 and re.fullmatch("[1-9][0-9]{0,2}", entries[0]):
        return TrustSetting(hops=int(entries[0]))
    if "true" in entries or "*" in entries:
        raise ValueError(f"trusting everyone lets a client choose its address; write {CHOICES}")
    names = [entry for entry in entries if entry not in KEYWORDS and _HOST_NAME.fullmatch(entry)]
    ranges = [
        written
        for entry in entries
        if entry not in names
        for written in KEYWORDS.get(entry, [entry])
    ]
    return TrustSetting(0, tuple(map(_network, ranges)), tuple(names))


def _network(text: str) -> Network:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is no address or range; write {CHOICES}") from None
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        network = IPv4Network((mapped, network.prefixlen - 96))
    if network.prefixlen == 0:
        raise ValueError(f"{text} trusts everyone, which lets a client choose its address")
    return network


def _resolve(name: str) -> list[Network]:
    answer: Future[list[Network]] = Future()

    def look_up() -> None:
        try:
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            answer.set_result([_network(str(entry[4][0]).partition("%")[0]) for entry in found])
        except (OSError, ValueError) as error:
            answer.set_exception(error)

    # getaddrinfo has no time limit, and a pool's thread would hold up the exit.
    Thread(target=look_up, daemon=True).start()
    try:
        return answer.result(LOOKUP_SECONDS)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot resolve {name} in trust_proxy (MCP_TRUST_PROXY): "
            f"{str(error) or 'no answer'}; write {CHOICES}"
        ) from None


class Hop(NamedTuple):
    ip: str | None
    """The bare address; None for text that is no address."""
    listed: bool


class Trust:
    """Express's `trust proxy`, compiled once."""

    def __init__(self, setting: str | None) -> None:
        self._hops, networks, names = parse_trust(setting or "")
        self._networks = [*networks, *(found for name in names for found in _resolve(name))]
        self.hop = lru_cache(4096)(self._read_hop)

    def _read_hop(self, text: str) -> Hop:
        if address := parse_address(text):
            return Hop(str(address), any(address in network for network in self._networks))
        written = _WITH_PORT.fullmatch(text)
        address = parse_address(written[1] or written[2]) if written else None
        return Hop(str(address) if address else None, False)

    def believes(self, peer: str) -> bool:
        return self._hops > 0 or self.hop(peer).listed

    def client(self, peer: str, forwarded_for: str) -> str:
        """Walks back from a believed peer to the first address that is not a proxy's."""
        client, steps = peer, 0
        for written in reversed(forwarded_for.split(",")):
            if not (entry := written.strip(" \t")):
                continue
            ip, listed = self.hop(entry) if len(entry) <= LONGEST_ADDRESS else (None, False)
            client = ip or client
            steps += 1
            if not listed and steps >= self._hops:
                break
        return client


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


class HandshakeScheme:
    """A page's origin is `http` or `https`, while the route still expects `ws` or `wss`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        secure = exchange.scheme in ("https", "wss")
        exchange.scheme, scope["scheme"] = ("https", "wss") if secure else ("http", "ws")
        return self.app(scope, receive, send)
