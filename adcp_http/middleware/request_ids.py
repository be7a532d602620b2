"""Gives each request an id, for the log, the handler and the reply."""

import re
from collections.abc import Awaitable
from random import getrandbits

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Exchange

_is_safe = re.compile(rb"[A-Za-z0-9][A-Za-z0-9_.:=+/-]{0,127}").fullmatch


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange | None = scope.get(EXCHANGE)
        if exchange is not None:
            give_id(exchange)
        return self.app(scope, receive, send)


def give_id(exchange: Exchange) -> None:
    id = exchange.fields.get(b"x-request-id")
    if id is None or not _is_safe(id):
        id = b"%016x" % getrandbits(64)
    exchange.request_id = id.decode()
    exchange.reply_headers.append((b"x-request-id", id))
