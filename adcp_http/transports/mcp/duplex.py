"""MCP over a two-way link with one client, such as stdio."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import Any

from adcp_http.caller import AuthInfo
from adcp_http.concurrency import TaskSet
from adcp_http.json import Json
from adcp_http.transports import jsonrpc
from adcp_http.transports.jsonrpc import Id, Message, RpcError
from adcp_http.transports.mcp import revisions
from adcp_http.transports.mcp.call import LISTS, Channel, McpCall, Peer, Profile
from adcp_http.transports.mcp.dispatch import Dispatcher

Write = Callable[[bytes], Awaitable[None]]
Link = AbstractAsyncContextManager[tuple[AsyncIterator[Any], Write]]
"""While open, gives the client's messages, decoded, and a way to write ours.

In the place of a message that cannot be read, it gives an `RpcError`.
"""


class DuplexPeer(Peer):
    """One client, for as long as its link is open."""

    def __init__(self, dispatcher: Dispatcher, caller: AuthInfo) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._caller = caller
        self._profile = Profile(version=revisions.HANDSHAKE[0], topics=[LISTS])
        self._shook_hands = False
        self._asked: dict[Id, asyncio.Future[Json]] = {}
        self._jobs = TaskSet()

    async def serve(self, link: Link, serving: asyncio.Event) -> None:
        async with link as (incoming, self._write):
            with ExitStack() as cleanup:
                cleanup.callback(self._jobs.cancel)
                if sdk_bridge := self._dispatcher.sdk_bridge:
                    cleanup.callback(await sdk_bridge.changes.relay(self._tell))
                serving.set()
                async for message in incoming:
                    await self._receive(message)
                await self._finish_calls()

    async def profile(self) -> Profile:
        return self._profile

    async def change(self, edit: Callable[[Profile], object]) -> None:
        edit(self._profile)

    async def send(self, message: bytes) -> None:
        await self._write(message)

    async def ask(self, channel: Channel, id: str, request: bytes) -> Json:
        answer = self._asked[id] = asyncio.Future[Json]()
        try:
            await channel.send(request)
            return await answer
        finally:
            del self._asked[id]

    async def answered(self, id: Id, response: Json) -> None:
        if (answer := self._asked.get(id)) and not answer.done():
            answer.set_result(response)

    async def _receive(self, wire: Any) -> None:
        try:
            if isinstance(wire, RpcError):
                raise wire
            call = self._call_for(jsonrpc.read_message(wire))
        except RpcError as error:
            if not isinstance(wire, dict) or not wire.keys() & {"result", "error"}:
                await jsonrpc.record_error(self._dispatcher.runtime.history, error, self._caller)
                self._jobs.spawn(self.send(jsonrpc.error_message(error.id, error)))
            return
        if call.id is None or not call.method:
            await self._dispatcher.take(call)
        else:
            self._jobs.spawn(self._answer(call))
            await asyncio.sleep(0)  # it starts before the next message, which may cancel it

    def _call_for(self, message: Message) -> McpCall:
        if message.id is not None and message.method and revisions.is_modern(message, None):
            revisions.check_envelope(message, None)
            return McpCall(message, revisions.MODERN, self._caller, None, self, self)
        self._shook_hands = self._shook_hands or message.method == "initialize"
        return McpCall(message, self._profile.version, self._caller, None, self, self)

    async def _answer(self, call: McpCall) -> None:
        response = await self._dispatcher.answer(call)
        if not call.cancelled:
            await self.send(response)

    def _tell(self, topic: str, notice: bytes) -> None:
        if self._shook_hands and topic in self._profile.topics:
            self._jobs.spawn(self.send(notice))

    async def _finish_calls(self) -> None:
        """The client has no more to say, but may still read what it asked for."""
        while running := self._jobs.running():
            for call in list(self.calls):
                if call.method == "subscriptions/listen":
                    call.cancel()
            for id in self._asked:
                error = {"code": jsonrpc.INTERNAL_ERROR, "message": "The client has left"}
                await self.answered(id, {"error": error})
            await asyncio.wait(running, timeout=0.1)
