"""Reads a URL once, for the guard, the connection and the signature alike."""

import re
import string
from ipaddress import IPv6Address
from typing import NamedTuple
from urllib.parse import quote

from adcp_http.settings import ascii_host

DEFAULT_PORTS = {"http": 80, "https": 443}
_PARTS = re.compile(
    r"(?P<scheme>https?)://(?P<userinfo>[^/?#@\\]*@)?(?P<host>\[[0-9a-f:.]+\]|[^/?#:@\[\]]+)"
    r"(?::(?P<port>[0-9]{0,5}))?(?P<target>[/?][^#]*)?(?:#.*)?",
    re.IGNORECASE | re.ASCII,
)
_NAME = re.compile(r"[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*")
_CONTROL = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
_UNRESERVED = frozenset(string.ascii_letters + string.digits + "-._~")


class BadUrl(ValueError):
    """The message never quotes the URL, which may hold a secret."""


class Url(NamedTuple):
    scheme: str
    host: str
    """Lower-case ASCII. An IPv6 address keeps its brackets."""
    port: int
    target: str
    """The path and query, as they go on the wire."""
    has_userinfo: bool

    @property
    def authority(self) -> str:
        return self.host if self.port == DEFAULT_PORTS[self.scheme] else f"{self.host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def canonical(self) -> str:
        """AdCP's one spelling of this URL."""
        path, mark, query = self.target.partition("?")
        path = _ESCAPE.sub(_plain_escape, _without_dot_segments(path))
        return f"{self.origin}{path}{mark}{query}"


def parse_url(text: str) -> Url:
    parts = None if _CONTROL.search(text) else _PARTS.fullmatch(text)
    if parts is None:
        raise BadUrl("it is not a well-formed http or https URL")
    scheme = parts["scheme"].lower()
    port = int(parts["port"] or DEFAULT_PORTS[scheme])
    if not 0 < port < 65536:
        raise BadUrl("its port is not between 1 and 65535")
    target = quote(parts["target"] or "", safe=string.punctuation)
    target = target if target.startswith("/") else f"/{target}"
    return Url(scheme, _host(parts["host"]), port, target, bool(parts["userinfo"]))


def canonical_url(text: str) -> str:
    """The spelling by which AdCP compares agents' URLs. What is no web URL stays as it is."""
    try:
        return parse_url(text).canonical
    except BadUrl:
        return text


def _host(written: str) -> str:
    try:
        if written.startswith("["):
            IPv6Address(written[1:-1])
            return written.lower()
        written = ascii_host(written)
    except ValueError:
        raise BadUrl("its host is not valid") from None
    name = written.lower().removesuffix(".")
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise BadUrl("its host is not valid")
    return name


def _without_dot_segments(path: str) -> str:
    """RFC 3986, section 5.2.4. Repeated slashes stay."""
    if "/." not in path:
        return path
    segments = path.split("/")[1:]
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    if segments[-1] in (".", ".."):
        kept.append("")
    return "/" + "/".join(kept)


def _plain_escape(escape: re.Match[str]) -> str:
    character = chr(int(escape[0][1:], 16))
    return character if character in _UNRESERVED else escape[0].upper()
