"""Calls another agent's tools over MCP, through the guard."""

import re
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from itertools import count
from typing import Self

import httpx2

from adcp_http import json
from adcp_http.json import Json, as_object, object_in
from adcp_http.outbound.client import OutboundClient, Reply
from adcp_http.outbound.guard import Blocked, Unreachable
from adcp_http.outbound.urls import parse_url

_HANDSHAKE, _NO_HANDSHAKE = "2025-11-25", "2026-07-28"
_HAS_NO_HANDSHAKE = (-32022, -32601)
_SESSION, _VERSION = "Mcp-Session-Id", "MCP-Protocol-Version"
_IDENTITY = {"name": "adcp-http", "version": "1"}
_FIT_FOR_A_HEADER = re.compile(r"[!-~]{1,8192}")


class Refused(Exception):
    """The agent answered with an error, and would do so again."""

    def __init__(self, code: object) -> None:
        self.code = code
        super().__init__(f"it answered {str(code)[:64]!r}")


def require_bearer(token: str) -> None:
    if not _FIT_FOR_A_HEADER.fullmatch(token):
        raise Blocked("a bearer token is up to 8192 printable ASCII characters, with no space")


class RemoteAgent:
    """One conversation, as `async with`. Raises `Blocked`, `Unreachable` or `Refused`."""

    def __init__(self, client: OutboundClient, url: str, token: str | None) -> None:
        self._client, self._url = client, url
        self._ids = count(1)
        self._headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }
        if token is not None:
            require_bearer(token)
            self._headers["Authorization"] = f"Bearer {token}"

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            self._client = await stack.enter_async_context(self._client.keeping_connections())
            await self._shake_hands()
            self._connections = stack.pop_all()
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        async with self._connections:
            if _SESSION in self._headers and failure is None:
                with suppress(Blocked, Unreachable):
                    await self._client.delete(self._url, self._headers)

    async def _shake_hands(self) -> None:
        offer = {"protocolVersion": _HANDSHAKE, "capabilities": {}, "clientInfo": _IDENTITY}
        try:
            welcome, reply = await self._ask("initialize", offer)
        except Refused as refusal:
            if refusal.code not in _HAS_NO_HANDSHAKE:
                raise
            self._headers[_VERSION] = _NO_HANDSHAKE
            return
        agreed = {_VERSION: welcome.get("protocolVersion"), _SESSION: reply.headers.get(_SESSION)}
        for name, value in agreed.items():
            if isinstance(value, str) and _FIT_FOR_A_HEADER.fullmatch(value):
                self._headers[name] = value
        await self._post({"method": "notifications/initialized"})

    async def call(self, tool: str, arguments: Json) -> Json:
        params: Json = {"name": tool, "arguments": arguments}
        if self._headers.get(_VERSION) == _NO_HANDSHAKE:
            self._headers |= {"Mcp-Method": "tools/call", "Mcp-Name": tool}
            params["_meta"] = {
                "io.modelcontextprotocol/protocolVersion": _NO_HANDSHAKE,
                "io.modelcontextprotocol/clientCapabilities": {},
                "io.modelcontextprotocol/clientInfo": _IDENTITY,
            }
        result, _ = await self._ask("tools/call", params)
        content = as_object(result.get("structuredContent")) or _object_in_text(result)
        error = as_object(content.get("adcp_error"))
        if error.get("recovery") == "transient":
            raise Unreachable(str(Refused(error.get("code"))))
        if error or result.get("isError"):
            raise Refused(error.get("code", "an error"))
        return content

    async def _ask(self, method: str, params: Json) -> tuple[Json, Reply]:
        id = next(self._ids)
        reply = await self._post({"id": id, "method": method, "params": params})
        url = parse_url(self._url.strip())
        if id == 1 and reply.status in (404, 405) and url.target == "/":
            self._url = f"{url.origin}/mcp"  # Agents are often named by their origin alone.
            return await self._ask(method, params)
        if reply.status >= 500 or reply.status in (408, 429):
            raise Unreachable(f"HTTP {reply.status}")
        if reply.status in (401, 403):
            raise Refused(f"HTTP {reply.status}")
        for message in _messages_in(reply):
            if "error" in message:
                raise Refused(as_object(message["error"]).get("code"))
            if message.get("id") == id and "result" in message:
                return as_object(message["result"]), reply
        raise Unreachable(f"HTTP {reply.status}, with no MCP result")

    async def _post(self, message: Json) -> Reply:
        body = json.encode({"jsonrpc": "2.0", **message})
        return await self._client.post(self._url, self._headers, body, read=True)


def _messages_in(reply: Reply) -> Iterator[Json]:
    kind = reply.headers.get("content-type", "").lower()
    if not kind.startswith("text/event-stream"):
        return iter([object_in(reply.body)])
    stream = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=reply.body)
    stream.request = httpx2.Request("POST", "/")
    return (object_in(event.data) for event in httpx2.EventSource(stream, max_event_size=None))


def _object_in_text(result: Json) -> Json:
    blocks = result.get("content")
    text = as_object(blocks[0]).get("text") if blocks and isinstance(blocks, list) else None
    return object_in(text) if isinstance(text, str) else {}
