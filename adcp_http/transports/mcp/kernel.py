"""Plain MCP tools, resources and prompts, served by the `mcp` SDK. Imported on first need."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mcp_types as types
from mcp.server.connection import Connection
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions
from mcp.server.mcpserver import MCPServer
from mcp.server.request_state import AESGCMRequestStateCodec, RequestStateSecurity
from mcp.server.runner import ServerRunner, serve_one
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import validate_mcp_param_headers
from pydantic import ValidationError

from adcp_http.jsontext import Json
from adcp_http.store import Check, Conflict, Put
from adcp_http.transports.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, RpcError
from adcp_http.transports.mcp.backchannel import Outbound, RequestContext
from adcp_http.transports.mcp.call import LISTS, McpCall, Profile
from adcp_http.transports.mcp.changes import Changes
from adcp_http.transports.mcp.dispatch import Dispatcher
from adcp_http.transports.mcp.revisions import CAPABILITIES_KEY, CLIENT_KEY, MODERN

MAX_SUBSCRIPTIONS = 100
MAX_URI_LENGTH = 900
_STATE_KEY = "mcp/request-state-key"

Context = ServerRequestContext[Any, Any]


class Kernel:
    def __init__(self, name: str, version: str, dispatcher: Callable[[], Dispatcher]) -> None:
        self._dispatcher = dispatcher
        self.changes = Changes(dispatcher)
        self._security = RequestStateSecurity(
            keys=[secrets.token_bytes(32)], bind_principal=_principal
        )
        self._has_shared_key = False
        self.mcp = MCPServer(
            name,
            version=version,
            log_level=None,
            subscriptions=self.changes,
            request_state_security=self._security,
        )
        # The session manager is the public way to the low-level server. It is never run.
        self.mcp.streamable_http_app()
        self._server = self.mcp.session_manager.app
        add = self._server.add_request_handler
        add("subscriptions/listen", types.SubscriptionsListenRequestParams, self.changes.listen)
        add("resources/subscribe", types.SubscribeRequestParams, _subscribe)
        add("resources/unsubscribe", types.UnsubscribeRequestParams, _unsubscribe)
        add("logging/setLevel", types.SetLevelRequestParams, _set_level)

    def has_tool(self, name: str) -> bool:
        return self._input_schema(name) is not None

    def capabilities(self, reachable: bool) -> Json:
        changes = NotificationOptions(reachable, reachable, reachable)
        offer = self._server.get_capabilities(changes)
        if offer.resources is not None:
            offer.resources.subscribe = reachable
        return offer.model_dump(mode="json", by_alias=True, exclude_none=True)

    async def serve(self, call: McpCall) -> Json:
        # Our nginx configuration marks a POST that it sends again. Only AdCP tools are safe to.
        if call.method == "tools/call" and call.http and b"x-resent" in call.http.fields:
            problem = "The connection to a worker was lost, and this call may already have run"
            raise RpcError(INTERNAL_ERROR, problem)
        if call.version == MODERN:
            await self._prepare_modern(call)
        connection, context = await self._connect(call)
        try:
            return await serve_one(
                self._server, context, call.method, call.params,
                connection=connection, lifespan_state={},
            )  # fmt: skip
        except MCPError as error:
            raise RpcError(error.code, error.message, error.data) from None
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise RpcError(INVALID_PARAMS, f"Invalid params: check {where[:200]}") from None

    async def take(self, call: McpCall) -> None:
        if call.method != "notifications/initialized":
            connection, context = await self._connect(call)
            await ServerRunner(self._server, connection, {}).on_notify(
                context, call.method, call.params
            )

    async def _connect(self, call: McpCall) -> tuple[Connection, Any]:
        if call.peer is None or call.version == MODERN:
            meta = call.params.get("_meta") if call.version == MODERN else None
            meta = meta if type(meta) is dict else {}
            client, capabilities = meta.get(CLIENT_KEY), meta.get(CAPABILITIES_KEY)
            connection = Connection.from_envelope(call.version, client, capabilities)
            return connection, RequestContext(call, "debug")
        profile = await call.peer.profile()
        outbound = Outbound(call.peer, call.peer, profile.log_level)
        connection = Connection.from_envelope(
            call.version, profile.client, profile.capabilities, outbound=outbound
        )
        return connection, RequestContext(call, profile.log_level)

    async def _prepare_modern(self, call: McpCall) -> None:
        if call.method == "subscriptions/listen":
            await self.changes.signals.start()
        elif call.method != "tools/list" and not self._has_shared_key:
            await self._share_key()
        if call.method == "tools/call" and (headers := call.headers) is not None:
            schema = self._input_schema(call.params["name"])
            arguments = call.params.get("arguments") or {}
            if rejection := validate_mcp_param_headers(schema, arguments, headers):
                raise RpcError(rejection.code, rejection.message, rejection.data)

    async def _share_key(self) -> None:
        """`requestState` is sealed by one worker and may come back to any other."""
        store = self._dispatcher().core.store
        while (key := (await store.get(_STATE_KEY))[0]) is None:
            with suppress(Conflict):
                await store.commit(
                    [Check(_STATE_KEY, None), Put(_STATE_KEY, secrets.token_bytes(32))]
                )
        self._security.codec = AESGCMRequestStateCodec([key])
        self._has_shared_key = True

    def _input_schema(self, name: str) -> Any:
        lookup = self._server.get_tool_input_schema
        return lookup(name) if lookup else None


def _call_of(ctx: Context) -> McpCall:
    assert isinstance(ctx.request, McpCall)
    return ctx.request


def _principal(ctx: Context) -> str | None:
    return caller.principal if (caller := _call_of(ctx).auth_info) else None


async def _subscribe(ctx: Context, params: types.SubscribeRequestParams) -> types.EmptyResult:
    def add(profile: Profile) -> None:
        uris = {*profile.topics, params.uri} - {LISTS}
        if len(uris) > MAX_SUBSCRIPTIONS or not 0 < len(params.uri) <= MAX_URI_LENGTH:
            limits = f"{MAX_SUBSCRIPTIONS} URIs of 1 to {MAX_URI_LENGTH} characters"
            raise MCPError(INVALID_PARAMS, f"A client may subscribe to {limits}")
        if params.uri not in profile.topics:
            profile.topics.append(params.uri)

    if (peer := _call_of(ctx).peer) is None:
        raise MCPError(METHOD_NOT_FOUND, "resources/subscribe needs a session")
    await peer.change(add)
    return types.EmptyResult()


async def _unsubscribe(ctx: Context, params: types.UnsubscribeRequestParams) -> types.EmptyResult:
    def remove(profile: Profile) -> None:
        profile.topics = [each for each in profile.topics if each == LISTS or each != params.uri]

    if (peer := _call_of(ctx).peer) is not None:
        await peer.change(remove)
    return types.EmptyResult()


async def _set_level(ctx: Context, params: types.SetLevelRequestParams) -> types.EmptyResult:
    if (peer := _call_of(ctx).peer) is not None:
        await peer.change(lambda profile: setattr(profile, "log_level", params.level))
    return types.EmptyResult()
