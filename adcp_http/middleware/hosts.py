"""Reads hosts and origins, and refuses foreign ones, which is what stops DNS rebinding."""

import re
from collections.abc import Awaitable, Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.middleware.proxy import PROXIED, parse_address
from adcp_http.settings import ascii_host

LONGEST_NAME = 300
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
DEFAULT_PORTS = {"http": 80, "https": 443}

_AUTHORITY = re.compile(r"([a-z0-9_-]+(?:\.[a-z0-9_-]+)*\.?|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*")
_URL = re.compile(r"[\w%:/?@!$&'()*+,;=.~\[\]-]+", re.ASCII)


class Authority(NamedTuple):
    name: str
    port: int | None

    def __str__(self) -> str:
        return self.name if self.port is None else f"{self.name}:{self.port}"

    def origin(self, scheme: str) -> str:
        return f"{scheme}://{self.name if self.port == DEFAULT_PORTS.get(scheme) else self}"


def parse_authority(text: str) -> Authority | None:
    """Reads `name` or `name:port`, as in a Host header."""
    found = _AUTHORITY.fullmatch(text.lower()) if text.isascii() else None
    if not found or len(text) > LONGEST_NAME or int(found[2] or 0) > 65535:
        return None
    name = found[1].removesuffix(".")
    if name.startswith("["):
        if not (address := parse_address(name[1:-1])):
            return None
        name = f"[{address}]" if address.version == 6 else str(address)
    return Authority(name, int(found[2]) if found[2] else None)


def parse_origin(text: str) -> str | None:
    """Gives an origin as browsers write it, or None if it is not one."""
    scheme, _, rest = text.strip().partition("://")
    scheme, authority = scheme.lower(), _typed_authority(rest.rstrip("/"))
    return authority.origin(scheme) if authority and _SCHEME.fullmatch(scheme) else None


def parse_host_pattern(text: str) -> str | None:
    """Reads an entry of `allowed_hosts`: `*`, `*.name`, `name`, `name:port` or a pasted URL."""
    text = text.strip().rpartition("://")[2].partition("/")[0].removesuffix(":*")
    if text == "*":
        return text
    wildcard = "*." if text.startswith("*.") else ""
    if ":" in text and parse_address(text):
        text = f"[{text}]"
    authority = _typed_authority(text.removeprefix(wildcard))
    return f"{wildcard}{authority}" if authority else None


def check_secure_url(url: str) -> str:
    """Raises ValueError unless it is https, or http to this machine."""
    parts = urlsplit(url)
    authority = parse_authority(parts.netloc)
    if authority is None or not _URL.fullmatch(url):
        raise ValueError("write a full URL, such as https://login.example.com")
    if parts.scheme != "https" and not (
        parts.scheme == "http" and authority.name in LOOPBACK_NAMES
    ):
        raise ValueError("the URL must be https, unless its host is localhost")
    return url


def _typed_authority(text: str) -> Authority | None:
    name, colon, port = text.partition(":")
    try:
        return parse_authority(ascii_host(name) + colon + port)
    except ValueError:
        return None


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
