"""MCP over a transport of the `mcp` SDK, such as stdio: two streams of messages."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from typing import Any

import anyio
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from adcp_http.caller import AuthInfo
from adcp_http.jsontext import Json
from adcp_http.transports import jsonrpc, revisions
from adcp_http.transports.call import LISTS, Call, Channel, Peer, Profile
from adcp_http.transports.dispatch import Dispatcher
from adcp_http.transports.jsonrpc import Id, Message, RpcError

Transport = AbstractAsyncContextManager[tuple[Any, Any]]


class DuplexPeer(Peer):
    """One client, for as long as its transport is open."""

    def __init__(self, dispatcher: Dispatcher, caller: AuthInfo) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._caller = caller
        self._profile = Profile(version=revisions.HANDSHAKE[0], topics=[LISTS])
        self._shook_hands = False
        self._asked: dict[Id, asyncio.Future[Json]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._outgoing: Any = None

    async def serve(self, transport: Transport, serving: asyncio.Event) -> None:
        async with transport as (incoming, self._outgoing), incoming, self._outgoing:
            with ExitStack() as cleanup:
                cleanup.callback(self._cancel_tasks)
                if kernel := self._dispatcher.kernel:
                    cleanup.callback(await kernel.changes.relay(self._tell))
                serving.set()
                with suppress(anyio.ClosedResourceError):
                    async for item in incoming:
                        if not isinstance(item, Exception):  # the transport has answered those
                            await self._receive(item)
                await self._finish_calls()

    async def profile(self) -> Profile:
        return self._profile

    async def change(self, edit: Callable[[Profile], object]) -> None:
        edit(self._profile)

    async def send(self, message: bytes) -> None:
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            await self._outgoing.send(
                SessionMessage(jsonrpc_message_adapter.validate_json(message))
            )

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

    async def _receive(self, item: SessionMessage) -> None:
        wire = item.message.model_dump(mode="json", by_alias=True, exclude_unset=True)
        try:
            call = self._call_for(jsonrpc.read_message(wire))
        except RpcError as error:
            if "method" in wire:
                self._spawn(self.send(jsonrpc.error_message(error.id, error)))
            return
        if call.id is None or not call.method:
            await self._dispatcher.take(call)
        else:
            self._spawn(self._answer(call))
            await asyncio.sleep(0)  # it starts before the next message, which may cancel it

    def _call_for(self, message: Message) -> Call:
        if message.id is not None and message.method and revisions.is_modern(message, None):
            revisions.check_envelope(message, None)
            return Call(message, revisions.MODERN, self._caller, None, self, self)
        self._shook_hands = self._shook_hands or message.method == "initialize"
        return Call(message, self._profile.version, self._caller, None, self, self)

    async def _answer(self, call: Call) -> None:
        response = await self._dispatcher.answer(call)
        if not call.cancelled:
            await self.send(response)

    def _tell(self, topic: str, notice: bytes) -> None:
        if self._shook_hands and topic in self._profile.topics:
            self._spawn(self.send(notice))

    async def _finish_calls(self) -> None:
        """The client has no more to say, but may still read what it asked for."""
        while self._tasks:
            for call in list(self.calls):
                if call.method == "subscriptions/listen":
                    call.cancel()
            for id in self._asked:
                error = {"code": jsonrpc.INTERNAL_ERROR, "message": "The client has left"}
                await self.answered(id, {"error": error})
            await asyncio.wait(self._tasks, timeout=0.1)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
