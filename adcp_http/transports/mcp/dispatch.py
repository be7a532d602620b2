"""Answers MCP requests, whichever transport brought them."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Raw

from adcp_http.caller import AuthInfo
from adcp_http.exchange import Refusal
from adcp_http.history.requests import asked_by
from adcp_http.json import Json, encode, is_object_text
from adcp_http.runtime import Runtime
from adcp_http.store import StoreUnavailable
from adcp_http.transports import jsonrpc
from adcp_http.transports.jsonrpc import INVALID_PARAMS, Message, RpcError
from adcp_http.transports.mcp.call import McpCall, Profile
from adcp_http.transports.mcp.revisions import CANCELLED, MODERN, SERVER_KEY, SUPPORTED, negotiate

if TYPE_CHECKING:
    from adcp_http.transports.mcp.sdk import SdkBridge
    from adcp_http.transports.mcp.sessions.manager import Sessions

log = logging.getLogger(__name__)

OPEN_METHODS = frozenset({"initialize", "server/discover", "ping", "tools/list"})
MAX_CAPABILITIES_BYTES = 4096
_NEEDS_CREDENTIALS = "This call needs credentials: send Authorization: Bearer <token>"
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}
_LIST_FIELDS = {
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "prompts/list": "prompts",
}


def read_profile(params: Json) -> Profile:
    """What to remember of an `initialize`. It needs no credentials, so it is kept small."""
    client, capabilities = params.get("clientInfo", {}), params.get("capabilities", {})
    if type(client) is not dict or type(capabilities) is not dict:
        raise RpcError(INVALID_PARAMS, "clientInfo and capabilities must be objects")
    if len(encode(capabilities)) > MAX_CAPABILITIES_BYTES:
        raise RpcError(INVALID_PARAMS, f"capabilities is over {MAX_CAPABILITIES_BYTES} bytes")
    names = {k: v[:200] for k in ("name", "title", "version") if type(v := client.get(k)) is str}
    return Profile(version=negotiate(params), client=names, capabilities=capabilities)


class Dispatcher:
    """Serves AdCP tools, the handshake and discovery itself, and the rest through `sdk_bridge`."""

    def __init__(self, runtime: Runtime, sdk_bridge: "Callable[[], SdkBridge | None]") -> None:
        self.runtime = runtime
        self._sdk_bridge = sdk_bridge
        self.sessions: Sessions | None = None
        self.can_listen = True
        """Whether clients can hold a stream open, to be told of changes."""
        self.challenges_handshake: Callable[[], bool] = lambda: False
        self._identity = {"name": runtime.name, "version": runtime.version}
        self._stamp = {"resultType": "complete", "_meta": {SERVER_KEY: self._identity}}
        self._listed: tuple[int, list[Raw]] = (-1, [])

    @property
    def sdk_bridge(self) -> "SdkBridge | None":
        """There is one once the user has touched `server.mcp`."""
        return self._sdk_bridge()

    def admit(self, message: Message, caller: AuthInfo | None) -> None:
        """Refuses a request that needs credentials, before anything else is revealed."""
        if caller is not None or message.id is None or message.method in (None, "ping"):
            return
        if message.method in OPEN_METHODS:
            self.admit_handshake(caller)
            return
        name = message.params.get("name")
        if message.method == "tools/call" and type(name) is str:
            tool = self.runtime.tools.get(name)
            if tool is not None and tool.public:
                return
        raise Refusal(401, "auth_missing", _NEEDS_CREDENTIALS)

    def admit_handshake(self, caller: AuthInfo | None) -> None:
        if caller is None and self.challenges_handshake():
            raise Refusal(401, "auth_missing", _NEEDS_CREDENTIALS)

    async def answer(self, call: McpCall) -> bytes:
        """The response to a request, which runs in the current task until done or cancelled."""
        task = call.task = asyncio.current_task()
        if call.peer is not None:
            call.peer.calls.add(call)
        try:
            return jsonrpc.result_message(call.id, await self.result(call))
        except asyncio.CancelledError:
            if not call.cancelled or (task and task.cancelling() > 1):
                raise
            call.failure = RpcError(CANCELLED, "The request was cancelled")
        except RpcError as error:
            call.failure = error.with_traceback(None)
        except StoreUnavailable:
            call.failure = jsonrpc.as_rpc_error(jsonrpc.store_refusal())
        except Exception:
            log.exception("MCP request %r failed", call.method)
            call.failure = RpcError(jsonrpc.INTERNAL_ERROR, "Internal error")
        finally:
            call.task = None
            if call.cancelled and task:
                task.uncancel()
            if call.peer is not None:
                call.peer.calls.discard(call)
        if not call.cancelled:
            history, request = self.runtime.history, asked_by(call.method, call.params)
            await jsonrpc.record_error(history, call.failure, call.auth_info, call.http, request)
        return jsonrpc.error_message(call.id, call.failure)

    async def result(self, call: McpCall) -> Json:
        """The result, parts of which may be JSON already, or `RpcError`."""
        if call.method != "tools/call":
            return await self._other_result(call)
        name, arguments = call.params.get("name"), call.params.get("arguments")
        if arguments is None:
            arguments = {}
        if type(name) is not str or not (
            type(arguments) is dict or (name in self.runtime.tools and is_object_text(arguments))
        ):
            raise RpcError(INVALID_PARAMS, "tools/call needs a name, and an object as arguments")
        if name not in self.runtime.tools:
            if self.sdk_bridge is None or not self.sdk_bridge.has_tool(name):
                raise RpcError(INVALID_PARAMS, f"Unknown tool {name[:100]!r}: see tools/list")
            await self.runtime.start()
            return await self.sdk_bridge.serve(call)
        progress = call.progress if "_meta" in call.params else None
        response = await self.runtime.invoke(
            name, arguments, call.auth_info, http=call.http, progress=progress
        )
        result = {
            "content": response.content,
            "structuredContent": Raw(response.body),
            "isError": response.is_error,
        }
        return result | self._stamp if call.version == MODERN else result

    async def take(self, call: McpCall) -> None:
        """Acts on a message that gets no answer: a notification, or the client's response."""
        if not call.method:
            if call.peer is not None and call.id is not None:
                await call.peer.answered(call.id, call.params)
        elif call.method == "notifications/cancelled":
            if call.peer is not None and jsonrpc.is_id(call.params.get("requestId")):
                await call.peer.cancel(call.params["requestId"])
        elif self.sdk_bridge is not None and call.auth_info is not None:
            await self.sdk_bridge.take(call)

    async def announce(self, topic: str, notice: bytes) -> None:
        if self.sessions is not None:
            await self.sessions.announce(topic, notice)

    def welcome(self, version: str, *, reachable: bool) -> Json:
        """The result of `initialize`. Only a `reachable` client can be told of changes."""
        return {
            "protocolVersion": version,
            "capabilities": self._capabilities(reachable=reachable),
            "serverInfo": self._identity,
        }

    async def _other_result(self, call: McpCall) -> Json:
        modern = call.version == MODERN
        match call.method:
            case "tools/list":
                return await self._list_tools(call)
            case "server/discover" if modern:
                offer = {"capabilities": self._capabilities(reachable=True)}
                return {"supportedVersions": SUPPORTED, **offer, **_UNCACHED, **self._stamp}
            case "ping" if not modern:
                return {}
            case "initialize" if not modern:
                return await self._initialize(call)
            case "subscriptions/listen" if not self.can_listen:
                pass
            case method if self.sdk_bridge is not None and method not in OPEN_METHODS:
                await self.runtime.start()
                return await self.sdk_bridge.serve(call)
            case method if method in _LIST_FIELDS:
                # Some clients ask whatever is declared, and drop a server that answers an error.
                empty: Json = {_LIST_FIELDS[method]: []}
                return empty | _UNCACHED | self._stamp if modern else empty
        problem = f"Method not found in MCP {call.version}: {call.method[:100]}"
        raise RpcError(jsonrpc.METHOD_NOT_FOUND, problem)

    async def _initialize(self, call: McpCall) -> Json:
        told = read_profile(call.params)

        def remember(profile: Profile) -> None:
            profile.version, profile.client = told.version, told.client
            profile.capabilities = told.capabilities

        if call.peer is not None:
            await call.peer.change(remember)
        return self.welcome(told.version, reachable=call.peer is not None)

    async def _list_tools(self, call: McpCall) -> Json:
        tools = self.runtime.tools
        if self._listed[0] != len(tools):
            self._listed = len(tools), [Raw(encode(tool)) for tool in self.runtime.tool_list()]
        result = {"tools": self._listed[1]}
        if self.sdk_bridge is not None:
            plain = (await self.sdk_bridge.serve(call))["tools"]
            result["tools"] = [*result["tools"], *(t for t in plain if t["name"] not in tools)]
        return result | _UNCACHED | self._stamp if call.version == MODERN else result

    def _capabilities(self, *, reachable: bool) -> Json:
        if self.sdk_bridge is None:
            return {"tools": {}}
        return self.sdk_bridge.capabilities(reachable and self.can_listen)
