"""Chooses the back end that a URL names."""

from importlib.util import find_spec
from pathlib import Path

from adcp_http.settings import ConfigError
from adcp_http.store.backend import Backend
from adcp_http.store.base import Store
from adcp_http.store.grouped import GroupedStore
from adcp_http.store.sqlite import SqliteFile, SqliteMemory
from adcp_http.store.urls import bad_url


def open_store(url: str) -> Store:
    """The store at this URL. Nothing is connected or created until its first use."""
    return GroupedStore(_backend(url.strip()))


def _backend(url: str) -> Backend:
    scheme, separator, rest = url.partition("://")
    match scheme.lower() + separator:
        case "memory://" if not rest:
            return SqliteMemory()
        case "sqlite://":
            return SqliteFile(_path(url, rest))
        case "redis://" | "rediss://":
            _require("redis", extra="redis")
            from adcp_http.store.redis import Redis

            return Redis(url)
        case "postgresql://" | "postgres://":
            _require("asyncpg", extra="postgresql")
            from adcp_http.store.postgresql import Postgresql

            return Postgresql(url)
    raise bad_url(url, "write sqlite:///path, memory://, redis://host or postgresql://host/name")


def _path(url: str, rest: str) -> Path:
    if rest == "/:memory:":
        raise bad_url(url, "write memory:// for a store in memory")
    if not rest.startswith("/") or rest.endswith("/") or "?" in rest:
        raise bad_url(url, "write sqlite:///relative/file or sqlite:////absolute/file, with no ?")
    return Path(rest[1:]).expanduser().absolute()


def _require(module: str, *, extra: str) -> None:
    if find_spec(module) is None:
        raise ConfigError(f"This store needs an extra: pip install 'adcp-http[{extra}]'")
