"""A server bound, once, to its options and store, with MCP in front of it."""

import asyncio
import logging
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

from adcp_http.caller import AuthInfo
from adcp_http.concurrency import TaskSet
from adcp_http.runtime import Runtime
from adcp_http.store import Owner
from adcp_http.transports.mcp.dispatch import Dispatcher
from adcp_http.transports.mcp.duplex import DuplexPeer, Link

if TYPE_CHECKING:
    from adcp_http.transports.mcp.sdk import SdkBridge

log = logging.getLogger(__name__)

serving: ContextVar["McpRuntime | None"] = ContextVar("serving", default=None)
"""The runtime whose request this is, which `server.tasks` and the like then mean."""


class McpRuntime(Runtime):
    def __init__(
        self, *runtime: Any, owner: str, sdk_bridge: "Callable[[], SdkBridge | None]", **hooks: Any
    ) -> None:
        super().__init__(*runtime, **hooks)
        store_id, keys = self.options.store_id, self.options.encryption_keys
        self.owner = self.store.belong_to(Owner(owner, store_id, keys=keys))
        self.dispatcher = Dispatcher(self, sdk_bridge)
        self.connections = TaskSet()

    def new_context(self) -> Context:
        context = Context()
        context.run(serving.set, self)
        return context

    async def connect(self, link: Link, auth_info: AuthInfo) -> None:
        """Returns once serving."""
        self.owner.serving = True
        await self.start()
        started = asyncio.Event()

        async def serve() -> None:
            serving.set(self)
            await DuplexPeer(self.dispatcher, auth_info).serve(link, started)

        connection = self.connections.spawn(serve())
        connection.add_done_callback(lambda _: started.set())
        await started.wait()
        if connection.done():
            connection.result()
        connection.add_done_callback(_log_failure)

    async def close(self) -> None:
        """Ends the connections, and releases everything else."""
        self.connections.cancel()
        await self.connections.finish()
        if (sdk_bridge := self.dispatcher.sdk_bridge) is not None:
            sdk_bridge.changes.close(self.store)
        if self.dispatcher.sessions is not None:
            self.dispatcher.sessions.close()
        await super().close()


def _log_failure(connection: asyncio.Task[None]) -> None:
    if not connection.cancelled() and (error := connection.exception()):
        log.error("An MCP connection failed", exc_info=error)
