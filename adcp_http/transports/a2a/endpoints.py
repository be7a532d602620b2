"""The HTTP routes of A2A, and one agent card that clients of both versions can read."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial

from starlette.types import ASGIApp, Receive, Send

from adcp_http.exchange import Exchange, send_json
from adcp_http.json import Json, encode
from adcp_http.runtime import Runtime
from adcp_http.transports import jsonrpc
from adcp_http.transports.a2a import names
from adcp_http.transports.a2a.dialects import DIALECTS
from adcp_http.transports.a2a.methods import TaskMethods, list_tasks
from adcp_http.transports.a2a.names import PROFILE
from adcp_http.transports.a2a.records import Records
from adcp_http.transports.a2a.requests import EXAMPLE, Request
from adcp_http.transports.a2a.sending import MessageMethods
from adcp_http.transports.jsonrpc import RpcError, route
from adcp_http.transports.options import A2aOptions
from adcp_http.transports.sse import EventStream, Streams

PATH = "/a2a"
# Clients append these to the URL that they were given, which may be the app's or an endpoint's.
CARD_PATHS = [base + name for base in ("", PATH, "/mcp") for name in names.CARD_FILES]
_BEARER = {
    "securitySchemes": {
        "bearer": {
            "type": "http",
            "scheme": "bearer",
            "httpAuthSecurityScheme": {"scheme": "bearer"},
        }
    },
    "security": [{"bearer": []}],
    "securityRequirements": [{"schemes": {"bearer": {"list": []}}}],
}


# Not required, because the official AdCP clients do not activate it.
_PROFILE = {"uri": PROFILE, "description": f"Send a data part like {EXAMPLE}", "required": False}


class AgentCard:
    def __init__(self, runtime: Runtime, description: str, *, secured: bool) -> None:
        self._runtime = runtime
        self._description = description
        self._secured = secured
        self._listed: tuple[int, list[Json]] = (-1, [])

    def at(self, url: str) -> Json:
        return {
            "name": self._runtime.name,
            "description": self._description,
            "version": self._runtime.version,
            "supportedInterfaces": [
                {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": version}
                for version in DIALECTS
            ],
            "url": url,
            "protocolVersion": "0.3.0",
            "preferredTransport": "JSONRPC",
            "capabilities": {
                "streaming": True,
                "pushNotifications": True,
                "extensions": [_PROFILE],
            },
            **(_BEARER if self._secured else {}),
            "defaultInputModes": ["application/json"],
            "defaultOutputModes": ["application/json"],
            "skills": self._skills(),
        }

    def _skills(self) -> list[Json]:
        if self._listed[0] != len(self._runtime.tools):
            self._listed = len(self._runtime.tools), list(map(_skill, self._runtime.tool_list()))
        return self._listed[1]


def _skill(tool: Json) -> Json:
    name = tool["name"]
    return {"id": name, "name": name, "description": tool["description"], "tags": ["adcp"]}


class A2aEndpoints:
    """`streams` is shared with MCP, so the same caps and the same shutdown hold for both."""

    def __init__(
        self,
        runtime: Runtime,
        options: A2aOptions,
        streams: Streams,
        *,
        secured: bool,
        serverless: bool = False,
    ) -> None:
        records = Records(runtime, options)
        messages = MessageMethods(runtime, records, serverless=serverless)
        tasks = TaskMethods(runtime, records, streams)
        self._streams = streams
        self._history = history = runtime.history
        self._card = AgentCard(runtime, options.a2a_description, secured=secured)
        self._replying: dict[str, Callable[[Request], Awaitable[bytes]]] = {
            "send": messages.send,
            "get": tasks.get,
            "list": partial(list_tasks, records),
            "cancel": tasks.cancel,
            "set_hook": tasks.set_hook,
            "get_hook": tasks.get_hook,
            "list_hooks": tasks.list_hooks,
            "delete_hook": tasks.delete_hook,
            "extended_card": _no_extended_card,
        }
        self._streaming = {"stream": messages.stream, "subscribe": tasks.subscribe}
        card = route({"GET": self._get_card, "HEAD": self._get_card}, history)
        routes = {PATH: route({"POST": self._post}, history), **dict.fromkeys(CARD_PATHS, card)}
        self.routes: dict[str, ASGIApp] = routes if options.a2a_enabled else {}

    async def _post(self, http: Exchange, receive: Receive, send: Send) -> None:
        id = None
        try:
            body = await jsonrpc.read_body(http, self._streams.options)
            message = jsonrpc.read_message(body)
            id = message.id
            request = Request(message, http)
            if (answer := self._replying.get(request.action)) is None:
                with closing(EventStream(self._streams, receive, send)) as stream:
                    await self._streaming[request.action](request, stream)
                return
            reply = await answer(request)
        except RpcError as error:
            await jsonrpc.record_error(self._history, error, http.auth_info, http)
            # With any other status, A2A clients do not read the error.
            reply = jsonrpc.error_message(error.id if id is None else id, error)
        await send_json(send, 200, reply)

    async def _get_card(self, http: Exchange, receive: Receive, send: Send) -> None:
        await send_json(send, 200, encode(self._card.at(http.base_url + PATH)))


async def _no_extended_card(request: Request) -> bytes:
    raise RpcError(names.NO_EXTENDED_CARD, "The public agent card is the only one")
