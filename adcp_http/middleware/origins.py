"""Host names, origins and URLs, brought to one spelling."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from adcp_http.middleware.proxy import parse_address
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
