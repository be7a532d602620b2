"""The middleware around a tiny app, called in process."""

import json
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.responses import JSONResponse

from adcp_http.applications import build_stack
from adcp_http.exchange import EXCHANGE, Refusal
from adcp_http.middleware.options import SecurityOptions
from adcp_http.store import open_store

STACK_ARGUMENTS = ("store", "authenticate", "serverless", "bind_host", "check_signature")
TOKEN = "acme-secret"
BEARER = {"authorization": f"Bearer {TOKEN}"}


async def describe(scope, receive, send):
    """Answers with what the middleware resolved. `/private` needs a caller, and `/broken` fails."""
    exchange = scope[EXCHANGE]
    caller = exchange.auth_info
    if exchange.path == "/broken":
        raise RuntimeError("marker-42")
    if exchange.path == "/private" and caller is None:
        raise Refusal(401, "auth_missing", "Log in")
    seen = {name: getattr(exchange, name) for name in ("ip", "scheme", "host", "prefix", "path")}
    seen |= {"principal": caller and caller.principal, "size": len(exchange.body)}
    await JSONResponse(seen)(scope, receive, send)


def render_refusal(refusal):
    return json.dumps({"reason": refusal.reason, "message": refusal.message}).encode()


def make_stack(app=describe, **settings):
    """Takes options and `build_stack`'s arguments alike. Unless told otherwise, TOKEN is acme's."""
    arguments = {name: settings.pop(name) for name in STACK_ARGUMENTS if name in settings}
    if "auth" not in settings:
        settings.setdefault("auth_tokens", {"acme": TOKEN})
    arguments.setdefault("store", open_store("memory://"))
    return build_stack(app, SecurityOptions(**settings), render_refusal=render_refusal, **arguments)


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes

    def __getitem__(self, name):
        return json.loads(self.body)[name]


def http_scope(path="/mcp", headers=(), *, peer="127.0.0.1", **overrides):
    """`headers` is a dict, or pairs to repeat a name. Host is localhost unless it says more."""
    pairs = list(headers.items() if isinstance(headers, dict) else headers)
    if "host" not in dict(pairs):
        pairs.append(("host", "localhost"))
    return {
        "type": "http",
        "method": "POST",
        "scheme": "http",
        "path": path,
        "query_string": b"",
        "client": (peer, 50000),
        "server": ("127.0.0.1", 8000),
        "headers": [(name.encode(), value.encode("latin-1")) for name, value in pairs],
    } | overrides


async def call(app, *arguments, chunks=(b"",), complete=True, **keywords):
    """One request, byte for byte as given. Takes the arguments of `http_scope`."""
    incoming = [{"type": "http.request", "body": chunk, "more_body": True} for chunk in chunks]
    if complete:
        incoming[-1]["more_body"] = False
    sent = []

    async def receive():
        return incoming.pop(0) if incoming else {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    await app(http_scope(*arguments, **keywords), receive, send)
    start, *parts = sent
    body = b"".join(part.get("body", b"") for part in parts)
    return Reply(start["status"], Headers(raw=start["headers"]), body)
