"""A raw JSON-RPC client for /mcp, which shows the wire as it is."""

import itertools
import json
from contextlib import asynccontextmanager
from typing import NamedTuple

import httpx2

MODERN = "2026-07-28"
LATEST_HANDSHAKE = "2025-11-25"
BOTH = "application/json, text/event-stream"

_ids = itertools.count(1)


class Event(NamedTuple):
    name: str
    id: str | None
    data: str

    @property
    def message(self):
        return json.loads(self.data) if self.data else None


class EventParser:
    """Takes an SSE body in pieces. Comment lines come out as events named "comment"."""

    def __init__(self):
        self._rest = b""

    def feed(self, chunk):
        *blocks, self._rest = (self._rest + chunk).split(b"\n\n")
        for block in blocks:
            fields = dict(line.split(": ", 1) for line in block.decode().split("\n"))
            name = "comment" if "" in fields else fields.get("event", "message")
            yield Event(name, fields.get("id"), fields.get("data", ""))


async def events(response, *, comments=False):
    """The events of a streamed response, as they come."""
    parser = EventParser()
    async for chunk in response.aiter_bytes():
        for event in parser.feed(chunk):
            if comments or event.name != "comment":
                yield event


async def messages(response):
    async for event in events(response):
        if event.data:
            yield event.message


def messages_in(response):
    """Every JSON-RPC message of a response that has been read, be it JSON or SSE."""
    if response.headers["content-type"] == "text/event-stream":
        return [event.message for event in EventParser().feed(response.content) if event.data]
    return [response.json()]


def request(method, params=None, **fields):
    return {"jsonrpc": "2.0", "id": next(_ids), "method": method, "params": params or {}} | fields


def notification(method, params=None):
    return {"jsonrpc": "2.0", "method": method, "params": params or {}}


def tool_call(name, arguments=None, **meta):
    params = {"name": name, "arguments": arguments or {}}
    return request("tools/call", params | ({"_meta": meta} if meta else {}))


def initialize(version=LATEST_HANDSHAKE, capabilities=None):
    client = {"name": "tests", "version": "1"}
    params = {"protocolVersion": version, "capabilities": capabilities or {}, "clientInfo": client}
    return request("initialize", params)


def modern(message):
    """The body and headers of a 2026-07-28 request, which needs no session."""
    params = message["params"]
    envelope = {
        "io.modelcontextprotocol/protocolVersion": MODERN,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    headers = {"mcp-protocol-version": MODERN, "mcp-method": message["method"]}
    if name := params.get("name") or params.get("uri"):
        headers["mcp-name"] = name
    return message | {"params": params | {"_meta": envelope | params.get("_meta", {})}}, headers


class Rpc:
    """`async with Rpc(worker.url, token=...) as rpc: await rpc.call("get_products", {...})`.

    It speaks 2026-07-28 until `initialize()`. Given several URLs, it takes them in strict turn.
    Given `app=`, it calls that in process, where a stream arrives only once it has ended.
    """

    def __init__(self, *urls, token=None, app=None, headers=None):
        self.headers = {"accept": BOTH, **(headers or {})}
        if token:
            self.headers["authorization"] = f"Bearer {token}"
        self.http = httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app) if app else None,
            timeout=60,
            trust_env=False,
            verify=False,  # plain HTTP on loopback; loading certificates is slow
        )
        self._urls = itertools.cycle(urls or ["http://localhost"])
        self.shook_hands = False

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.http.aclose()

    @property
    def session_id(self):
        return self.headers.get("mcp-session-id")

    async def initialize(self, version=LATEST_HANDSHAKE, capabilities=None):
        self.shook_hands = True
        response = await self.post(initialize(version, capabilities))
        assert response.status_code == 200, response.text
        result = messages_in(response)[-1]["result"]
        self.headers["mcp-protocol-version"] = result["protocolVersion"]
        if session_id := response.headers.get("mcp-session-id"):
            self.headers["mcp-session-id"] = session_id
        return result

    def build(self, method, message=None, *, url=None, headers=None):
        mirrored = {}
        if message is not None and not self.shook_hands:
            message, mirrored = modern(message)
        headers = self.headers | mirrored | (headers or {})
        url = f"{url or next(self._urls)}/mcp"
        return self.http.build_request(method, url, json=message, headers=headers)

    async def post(self, message, **where):
        """The HTTP response to one message."""
        return await self.http.send(self.build("POST", message, **where))

    async def delete(self, **where):
        return await self.http.send(self.build("DELETE", **where))

    @asynccontextmanager
    async def stream(self, message=None, **where):
        """The response to a POST, or with no message to a GET, before its body is read."""
        request = self.build("GET" if message is None else "POST", message, **where)
        response = await self.http.send(request, stream=True)
        try:
            yield response
        finally:
            await response.aclose()

    async def result(self, message, **where):
        response = await self.post(message, **where)
        assert response.status_code == 200, response.text
        answer = messages_in(response)[-1]
        assert answer["id"] == message["id"] and "result" in answer, answer
        return answer["result"]

    async def call(self, name, arguments=None, **where):
        """The structured content of a tool's result, which may be an AdCP error."""
        return (await self.result(tool_call(name, arguments), **where))["structuredContent"]
