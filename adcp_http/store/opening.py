"""Chooses the back end that a URL names."""

from importlib.util import find_spec
from pathlib import Path
from urllib.parse import parse_qsl

from adcp_http.settings import ConfigError
from adcp_http.store.backends.base import Backend
from adcp_http.store.backends.sqlite import SqliteFile, SqliteMemory
from adcp_http.store.backends.urls import DEFAULT_NAMESPACE, bad_url, take_namespace
from adcp_http.store.base import Store
from adcp_http.store.batching_store import BatchingStore


def open_store(url: str) -> Store:
    """The store at this URL. Nothing is connected or created until its first use."""
    return BatchingStore(_backend(url.strip()))


def _backend(url: str) -> Backend:
    scheme, separator, rest = url.partition("://")
    match scheme.lower() + separator:
        case "memory://" if not rest:
            return SqliteMemory()
        case "sqlite://":
            return SqliteFile(_path(url, rest))
        case "redis://" | "rediss://":
            _require("redis", extra="redis")
            from adcp_http.store.backends.redis import Redis

            return Redis(url)
        case "postgresql://" | "postgres://":
            _require("asyncpg", extra="postgresql")
            from adcp_http.store.backends.postgresql import Postgresql

            return Postgresql(url)
    raise bad_url(url, "write sqlite:///path, memory://, redis://host or postgresql://host/name")


def _path(url: str, rest: str) -> Path:
    rest, _, query = rest.partition("?")
    parameters = dict(parse_qsl(query, keep_blank_values=True))
    namespace = take_namespace(url, parameters)
    if parameters:
        raise bad_url(url, "its only parameter is namespace")
    if rest == "/:memory:":
        raise bad_url(url, "write memory:// for a store in memory")
    if not rest.startswith("/") or rest.endswith(("/", "/.")) or "\0" in rest:
        raise bad_url(url, "write sqlite:///relative/file or sqlite:////absolute/file")
    try:
        path = Path(rest[1:]).expanduser().absolute()
    except (RuntimeError, ValueError):
        raise bad_url(url, "its ~ names no user's home folder: write ~/ or a full path") from None
    # A file of its own, so that agents share no write lock.
    return path if namespace == DEFAULT_NAMESPACE else path.with_stem(f"{path.stem}.{namespace}")


def _require(module: str, *, extra: str) -> None:
    if find_spec(module) is None:
        raise ConfigError(f"This store needs an extra: pip install 'adcp-http[{extra}]'")
