"""Finds out which operator is at the console. No other path reads the cookie, and no header
that a buyer sends is read here."""

from collections.abc import Callable
from typing import Protocol
from urllib.parse import quote

from starlette.requests import cookie_parser
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.caller import AuthInfo
from adcp_http.exchange import EXCHANGE, Exchange, Refusal, send_status

CONSOLE, SIGN_IN = "/console", "/sign-in"
COOKIE = "adcp_console"
OPERATOR = "adcp_http.operator"
"""In the scope of each request for the console: the operator, or None."""


class Named(Protocol):
    @property
    def name(self) -> str: ...


class SignIns(Protocol):
    async def exist(self) -> bool: ...

    async def signed_in(self, token: str) -> Named | None: ...


def is_console(path: str) -> bool:
    return path == CONSOLE or path.startswith(CONSOLE + "/")


class OperatorAuth:
    def __init__(self, app: ASGIApp, operators: Callable[[], SignIns]) -> None:
        self.app = app
        self._operators = operators

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        operators = self._operators()
        # HTTP/2 sends each cookie on a line of its own.
        token = cookie_parser("; ".join(exchange.headers.getlist("cookie"))).get(COOKIE)
        operator = scope[OPERATOR] = await operators.signed_in(token) if token else None
        if operator is not None:
            # For the body limit and the shares. This request can reach nothing but the console.
            exchange.auth_info = AuthInfo(f"operator {operator.name}")
        elif not await operators.exist():
            raise Refusal(404, "bad_request", "There is nothing at this path. MCP is at /mcp")
        elif scope["method"] == "POST" and exchange.path != CONSOLE + SIGN_IN:
            # Before the body limit, which would answer a late upload with JSON.
            place = f"{quote(exchange.prefix)}{CONSOLE}{SIGN_IN}?ended=yes"
            return await send_status(send, 303, [(b"location", place.encode())])
        return await self.app(scope, receive, send)
