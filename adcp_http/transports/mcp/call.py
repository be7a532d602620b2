"""A request being served, and the client that it came from."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec
from starlette.datastructures import Headers

from adcp_http.caller import AuthInfo
from adcp_http.exchange import Exchange
from adcp_http.json import Json
from adcp_http.transports.jsonrpc import Id, Message, RpcError, request_message

LISTS = ""
"""The topic of changes to the lists of tools, prompts and resources. Other topics are URIs."""


class Channel(Protocol):
    """A way to the client for messages other than a request's response."""

    @property
    def reaches_client(self) -> bool: ...

    async def send(self, message: bytes) -> None: ...


class Profile(msgspec.Struct, omit_defaults=True, kw_only=True):
    """What a client that shook hands has told us."""

    version: str
    client: Json = {}
    capabilities: Json = {}
    log_level: str = "debug"
    topics: list[str] = []


class Peer(ABC):
    """A client with a session or a connection. As a channel, it is outside any request."""

    __slots__ = ("calls",)
    reaches_client = True

    def __init__(self) -> None:
        self.calls: set[McpCall] = set()

    @abstractmethod
    async def profile(self) -> Profile: ...

    @abstractmethod
    async def change(self, edit: Callable[[Profile], object]) -> None: ...

    @abstractmethod
    async def send(self, message: bytes) -> None: ...

    @abstractmethod
    async def ask(self, channel: Channel, id: str, request: bytes) -> Json:
        """Sends a request on `channel`, and returns the client's response."""

    @abstractmethod
    async def answered(self, id: Id, response: Json) -> None:
        """Takes the client's response to a request of ours."""

    async def cancel(self, id: Id) -> None:
        self.cancel_here(id)

    def cancel_here(self, id: Id | None = None) -> bool:
        """Cancels the calls with this id, or all, that run in this process."""
        calls = [call for call in self.calls if id is None or call.id == id]
        for call in calls:
            call.cancel()
        return bool(calls)


class McpCall:
    """One request. A handler of `server.mcp` finds it at `ctx.request_context.request`."""

    __slots__ = (
        "auth_info",
        "cancelled",
        "channel",
        "failure",
        "http",
        "id",
        "method",
        "params",
        "pause_stream",
        "peer",
        "task",
        "version",
    )

    def __init__(
        self,
        message: Message,
        version: str,
        auth_info: AuthInfo | None,
        http: Exchange | None = None,
        peer: Peer | None = None,
        channel: Channel | None = None,
    ) -> None:
        self.id, self.method, self.params = message.id, message.method or "", message.params
        self.version = version
        self.auth_info = auth_info
        self.http = http
        self.peer = peer
        self.channel = channel
        self.pause_stream: Callable[[], Awaitable[None]] | None = None
        self.task: asyncio.Task[object] | None = None
        self.cancelled = False
        self.failure: RpcError | None = None

    @property
    def headers(self) -> Headers | None:
        return self.http.headers if self.http else None

    @property
    def progress_token(self) -> Id | None:
        meta = self.params.get("_meta")
        token = meta.get("progressToken") if type(meta) is dict else None
        return token if type(token) in (str, int) else None

    async def progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        if (token := self.progress_token) is None or self.channel is None or self.task is None:
            return
        params: Json = {"progressToken": token, "progress": progress}
        if total is not None:
            params["total"] = total
        if message is not None:
            params["message"] = message
        await self.channel.send(request_message("notifications/progress", params))

    def cancel(self) -> None:
        if self.task is not None and not self.cancelled and self.task is not asyncio.current_task():
            self.cancelled = True
            self.task.cancel()
