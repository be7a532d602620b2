"""Reads an ASGI scope into the `Exchange` that the guards go on to fill."""

from collections import defaultdict
from collections.abc import Iterable

from starlette.types import Scope

from adcp_http.exchange import Exchange, Header


def open_exchange(scope: Scope) -> Exchange:
    exchange = Exchange()
    lines = exchange.lines = scope["headers"]
    exchange.query = scope.get("query_string", b"")
    fields = dict(lines)
    exchange.fields = fields if len(fields) == len(lines) else _join_repeats(lines)
    path, prefix = scope["path"], scope.get("root_path", "")
    if prefix:
        # Mount and uvicorn leave the prefix in the path; a gateway may have taken it off.
        if path == prefix or path.startswith(prefix.rstrip("/") + "/"):
            path = "/" + path[len(prefix) :].removeprefix("/")
        prefix = prefix.rstrip("/")
    exchange.prefix = prefix
    exchange.path = path.rstrip("/")
    exchange.auth_info = exchange.request_id = exchange.rate_limit = None
    exchange.body = b""
    exchange.reply_headers = []
    return exchange


def restore_base_path(scope: Scope, base: str) -> None:
    """Puts back what a gateway took off, as `uvicorn --root-path` does, unless it is there."""
    for name in ("root_path", "app_root_path") if "app_root_path" in scope else ("root_path",):
        if not f"{scope.get(name, '')}/".startswith(f"{base}/"):
            scope[name] = base + scope.get(name, "")
    if not scope["path"].startswith(f"{base}/"):
        scope["path"] = base + scope["path"]
        if scope.get("raw_path"):
            scope["raw_path"] = base.encode() + scope["raw_path"]


def _join_repeats(lines: Iterable[Header]) -> dict[bytes, bytes]:
    values = defaultdict(list)
    for name, value in lines:
        values[name].append(value)
    return {name: b", ".join(repeats) for name, repeats in values.items()}
