"""Reads a store's URL, and shows it without its secrets."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit

from adcp_http.settings import ConfigError, ascii_host
from adcp_http.store.backends.base import StoreRefused

DEFAULT_NAMESPACE = "adcp"

# Greedy, so that a password with a stray `@`, `/` or `&` in it is hidden whole.
_USER_PASSWORD = re.compile(r"^((?>[^:@]*://|)[^:]*:).*@", re.DOTALL)
_REDIS_PASSWORD = re.compile(r"^(\W*(?:redis|valkey)[^:]*://)[^:]*@", re.IGNORECASE)
_NAMED_PASSWORD = re.compile(
    r"((?:pass(?:word|wd)?|pwd|secret|token|\bauth|_key)\s*=).*", re.DOTALL | re.IGNORECASE
)
_CUT_SHORT = re.compile(r"^([^:@]*://[^:@/\[]*:)(?!\d*(?:[/?,]|$))[^@]*$", re.DOTALL)
"""No host follows the password, as when a `#` in it began a comment in a file of settings."""
_NAMESPACE = re.compile(r"[a-z][a-z0-9_]{0,39}")


def hide_password(url: str) -> str:
    """The URL, fit for a message or a log, even if it is malformed."""
    if url.lower().startswith("sqlite:///"):
        return url
    url = _REDIS_PASSWORD.sub(r"\1***@", url)  # As redis-cli takes it, with no colon.
    url = _CUT_SHORT.sub(r"\1***", url)
    named = _NAMED_PASSWORD.search(url)
    if named is None:
        return _USER_PASSWORD.sub(r"\1***@", url)
    head = url[: named.end(1)]
    if "@" not in head and "@" in url[named.end(1) :]:
        head = re.sub(r"(://[^:]*:).*", r"\1", head)
    return _USER_PASSWORD.sub(r"\1***@", head) + "***"


WRONG_LOGIN = "check the user and the password, and percent-encode any % + & @ / ? # in them"


def bad_url(url: str, fix: str) -> ConfigError:
    return ConfigError(f"Bad store URL {hide_password(url)!r} (as in MCP_STORE_URL): {fix}")


def take_namespace(url: str, parameters: dict[str, str]) -> str:
    namespace = parameters.pop("namespace", DEFAULT_NAMESPACE)
    if not _NAMESPACE.fullmatch(namespace):
        raise bad_url(url, "a namespace is up to 40 of a-z, 0-9 and _, and starts with a-z")
    return namespace


class ServerUrl:
    """The URL of a database server: our parameters, and the rest for its driver."""

    def __init__(self, url: str, vetted: Sequence[str]) -> None:
        """`vetted` names the server's settings that the URL may tell us not to check."""
        self.shown = hide_password(url)
        self.parts = _split(url)
        pairs = parse_qsl(self.parts.query, keep_blank_values=True)
        self.parameters = dict(pairs)
        for name, value in pairs:
            if value != self.parameters[name]:
                raise self.bad(f"it gives {self.naming(name)} twice: keep one")
        self.namespace = take_namespace(url, self.parameters)
        waived = self.parameters.pop("dangerously_ignore", "").lower().replace(",", " ")
        self.waived = set(waived.split())
        if self.waived - set(vetted):
            raise bad_url(url, f"dangerously_ignore takes a list from {', '.join(vetted)}")

    def bad(self, fix: str) -> ConfigError:
        return bad_url(self.shown, fix)

    def naming(self, parameter: str) -> str:
        """What follows an `&` in a password looks like a parameter, and must not be shown."""
        shown = re.search(rf"[?&]{re.escape(parameter)}(=|&|$)", self.shown)
        return parameter if shown else "a parameter after the password (write an & in that as %26)"

    def require_files(self, *parameters: str) -> None:
        for name in parameters:
            if (path := self.parameters.get(name)) and not Path(path).exists():
                raise StoreRefused(f"{name} in the store's URL names no file: give its full path")

    def for_driver(self, netloc: str | None = None) -> str:
        parts = self.parts
        query = f"?{urlencode(self.parameters)}" if self.parameters else ""
        return f"{parts.scheme}://{netloc or parts.netloc}{parts.path}{query}"

    def vet(self, found: Mapping[str, str], safe: Mapping[str, str]) -> None:
        """Refuses a server whose settings could lose what it has acknowledged."""
        unsafe = [name for name in safe if found.get(name) != safe[name]]
        if unsafe := [name for name in unsafe if name not in self.waived]:
            faults = " and ".join(f"{name} is {found.get(name, 'hidden')}" for name in unsafe)
            fixes = " and ".join(f"{name} to {safe[name]}" for name in unsafe)
            waiver = ",".join(sorted(self.waived.union(unsafe)))
            raise StoreRefused(
                f"{faults}, so it could lose a booking: set {fixes} on the server,"
                f" or accept the risk with ?dangerously_ignore={waiver} in the URL"
            )


def _split(url: str) -> SplitResult:
    """Refuses what a driver would misread, since its error could quote part of the password."""
    try:
        parts = urlsplit(url)
        user, at, hosts = parts.netloc.rpartition("@")
        parts = parts._replace(netloc=user + at + ",".join(map(_server, hosts.split(","))))
        names = "".join(pair.partition("=")[0] for pair in parts.query.split("&"))
        if "#" not in url and parts.netloc.count("@") < 2 and "@" not in parts.path + names:
            return parts
    except ValueError:
        pass
    raise bad_url(url, "check the port, and percent-encode any @ / ? # [ ] in the password")


def _server(written: str) -> str:
    """`host:port`, in ASCII. Raises ValueError."""
    _ = urlsplit(f"//{written}").port
    name, colon, port = written.partition(":")
    return ascii_host(name) + colon + port
