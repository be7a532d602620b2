"""Plain MCP tools, resources and prompts, served by the `mcp` SDK. Imported on first need."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from typing import Any, Protocol, get_args

import anyio
import mcp_types as types
from mcp.server.connection import Connection
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.request_state import AESGCMRequestStateCodec, RequestStateSecurity
from mcp.server.runner import ServerRunner, serve_one
from mcp.server.subscriptions import ListenHandler
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError, NoBackChannelError
from mcp.shared.inbound import validate_mcp_param_headers
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.subscriptions import (
    ResourceUpdated,
    ServerEvent,
    event_from_wire,
    event_to_notification,
)
from mcp.shared.transport_context import TransportContext
from mcp_types import REQUEST_TIMEOUT, ErrorData, LoggingLevel
from pydantic import ValidationError

from adcp_http.core.errors import AdcpError
from adcp_http.json import Json, decode, encode
from adcp_http.runtime import Runtime
from adcp_http.store import Notify, Store
from adcp_http.store.retries import get_or_create
from adcp_http.transports.jsonrpc import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    RpcError,
    request_message,
)
from adcp_http.transports.mcp.call import LISTS, Channel, McpCall, Peer, Profile
from adcp_http.transports.mcp.revisions import CAPABILITIES_KEY, CLIENT_KEY, MODERN
from adcp_http.transports.mcp.signals import Signals

LOG_LEVELS: tuple[str, ...] = get_args(LoggingLevel)
CHANNEL = "mcp.changes"
MAX_SUBSCRIPTIONS = 100
MAX_URI_LENGTH = 900
_STATE_KEY = "mcp/request-state-key"

Context = ServerRequestContext[Any, Any]
Params = Mapping[str, Any] | None


class Outbound:
    """Sends on one channel. Requests also need a `peer`, to which the answer comes."""

    def __init__(self, channel: Channel | None, peer: Peer | None, log_level: str) -> None:
        self._channel = channel
        self._peer = peer
        self._muted = LOG_LEVELS[: LOG_LEVELS.index(log_level)]

    @property
    def can_send_request(self) -> bool:
        return self._peer is not None and self._channel is not None and self._channel.reaches_client

    async def notify(self, method: str, params: Params, opts: CallOptions | None = None) -> None:
        muted = method == "notifications/message" and params and params["level"] in self._muted
        if self._channel is not None and not muted:
            await self._channel.send(request_message(method, params))

    async def send_raw_request(
        self, method: str, params: Params, opts: CallOptions | None = None
    ) -> Json:
        if self._peer is None or self._channel is None or not self._channel.reaches_client:
            raise NoBackChannelError(method)
        id = secrets.token_hex(12)
        try:
            async with asyncio.timeout((opts or {}).get("timeout")):
                response = await self._peer.ask(
                    self._channel, id, request_message(method, params, id)
                )
        except TimeoutError:
            await self.notify("notifications/cancelled", {"requestId": id})
            raise MCPError(REQUEST_TIMEOUT, f"The client did not answer {method}") from None
        if "error" in response:
            raise MCPError.from_error_data(ErrorData.model_validate(response["error"]))
        result: Json = response["result"]
        return result


class RequestContext(Outbound):
    def __init__(self, call: McpCall, log_level: str) -> None:
        super().__init__(call.channel, None if call.version == MODERN else call.peer, log_level)
        self.request_id = call.id
        self.progress_token = call.progress_token
        self.progress = call.progress
        self.cancel_requested = anyio.Event()
        self.message_metadata = ServerMessageMetadata(
            request_context=call, close_sse_stream=call.pause_stream
        )
        self.transport = TransportContext(
            kind="streamable-http" if call.http else "stream",
            can_send_request=self.can_send_request,
            headers=call.headers,
        )


class Announcer(Protocol):
    """The runtime in use, and the way to its sessions."""

    runtime: Runtime

    async def announce(self, topic: str, notice: bytes) -> None: ...


def notice_of(event: ServerEvent) -> tuple[str, bytes]:
    """The event's topic, and its notification for a client that shook hands."""
    method = event_to_notification(event, {}).method
    if isinstance(event, ResourceUpdated):
        return event.uri, request_message(method, {"uri": event.uri})
    return LISTS, request_message(method, None)


class Changes:
    """The SDK's `SubscriptionBus`, on the store."""

    def __init__(self, announcer: Callable[[], Announcer]) -> None:
        self._signals: dict[Store, Signals] = {}
        # The transports cap streams, for each caller.
        self.listen = ListenHandler(self, max_subscriptions=2**31)
        self._announcer = announcer
        self._listeners: dict[object, Callable[[ServerEvent], None]] = {}
        self._has_new_listeners = False

    @property
    def signals(self) -> Signals:
        runtime = self._announcer().runtime
        if runtime.store not in self._signals:
            self._signals[runtime.store] = Signals(runtime, CHANNEL, self._hear)
        return self._signals[runtime.store]

    def close(self, store: Store) -> None:
        self.end_listening()
        if signals := self._signals.pop(store, None):
            signals.stop()

    async def publish(self, event: ServerEvent) -> None:
        topic, notice = notice_of(event)
        announcer = self._announcer()
        await announcer.runtime.store.commit([Notify(CHANNEL, notice.decode())], durable=False)
        await announcer.announce(topic, notice)

    def subscribe(self, listener: Callable[[ServerEvent], None]) -> Callable[[], None]:
        token = object()
        self._listeners[token] = listener
        self._has_new_listeners = True

        def unsubscribe() -> None:
            self._listeners.pop(token, None)

        return unsubscribe

    async def relay(self, deliver: Callable[[str, bytes], None]) -> Callable[[], None]:
        """Calls `deliver` with each topic and notification. Returns how to stop."""
        await self.signals.start()
        return self.subscribe(lambda event: deliver(*notice_of(event)))

    def end_listening(self) -> None:
        """Ends the `subscriptions/listen` streams. Their clients listen again and refetch."""
        if self._has_new_listeners:  # at shutdown, every stream asks for this
            self._has_new_listeners = False
            self.listen.close()

    def _hear(self, message: str | None) -> None:
        if message is None:
            self.end_listening()
            return
        notice = decode(message)
        if event := event_from_wire(notice["method"], notice.get("params")):
            for listener in list(self._listeners.values()):
                listener(event)


class _TellsAdcpErrors(MCPServer[Any]):
    """The SDK would take a tool's `AdcpError` for a crash, and keep its words from the caller."""

    async def call_tool(
        self, name: str, arguments: Json, context: Any = None
    ) -> types.CallToolResult | types.InputRequiredResult:
        try:
            return await super().call_tool(name, arguments, context)
        except ToolError as failure:
            if not isinstance(error := failure.__cause__, AdcpError):
                raise
            # As text, since clients hold structured content to the tool's output schema.
            raise ToolError(encode({"adcp_error": error.to_json()}).decode()) from None


class SdkBridge:
    def __init__(self, name: str, version: str, announcer: Callable[[], Announcer]) -> None:
        self._announcer = announcer
        self.changes = Changes(announcer)
        self._security = RequestStateSecurity(
            keys=[secrets.token_bytes(32)], bind_principal=_principal
        )
        self._has_shared_key = False
        self.mcp: MCPServer[Any] = _TellsAdcpErrors(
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
        store = self._announcer().runtime.store
        key = await get_or_create(store, _STATE_KEY, lambda: secrets.token_bytes(32))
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
