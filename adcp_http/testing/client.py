"""A buyer in the test's own process, with a store in memory and no way out."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import ExitStack, asynccontextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from adcp_http import json
from adcp_http.caller import AuthInfo
from adcp_http.core.call import Call
from adcp_http.core.errors import AdcpError
from adcp_http.core.models import Fields
from adcp_http.core.options import CoreOptions
from adcp_http.core.pipeline import Run
from adcp_http.core.replies import ToolResponse, failure
from adcp_http.core.tasks.completion import Task
from adcp_http.json import Json
from adcp_http.server import AdcpServer
from adcp_http.store import Operation, Put
from adcp_http.store.backends.sqlite import SqliteMemory
from adcp_http.store.batching_store import BatchingStore
from adcp_http.transports.mcp.runtime import McpRuntime, serving
from adcp_http.webhooks import Webhooks
from adcp_http.webhooks.outbox import DELIVERIES, read_delivery

Result = TypeVar("Result")


class TestResponse(ToolResponse, frozen=True):
    __test__ = False

    exception: Exception | None = None
    """What went wrong in the agent, which the buyer is never told."""


@dataclass(frozen=True)
class QueuedWebhook:
    url: str
    payload: Json
    principal: str


class TestClient:
    """Calls an agent as one buyer. Each `with` block has a new store, and runs the lifespan."""

    __test__ = False

    def __init__(
        self,
        server: AdcpServer,
        principal: str | None = "buyer",
        *,
        scopes: Sequence[str] | None = None,
        options: CoreOptions | None = None,
        raise_exceptions: bool = False,
    ) -> None:
        """A `principal` of None has no credentials, and one without `scopes` has them all."""
        if not isinstance(server, AdcpServer):
            raise TypeError(f"TestClient needs an AdcpServer, not {type(server).__qualname__}")
        self.server = server
        self.auth_info = _caller(principal, scopes)
        self._options = options
        self._raise_exceptions = raise_exceptions
        self._blocks: list[_Block] = []

    def __enter__(self) -> Self:
        self._blocks.append(_Block(self.server, self._options))
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.pop().close()

    def as_caller(self, principal: str | None, *, scopes: Sequence[str] | None = None) -> Self:
        """Another buyer of the same agent and store."""
        other = copy(self)
        other.auth_info = _caller(principal, scopes)
        return other

    def call(self, tool: str, args: Fields | None = None) -> TestResponse:
        """Runs the whole pipeline. Raises `UnknownTool` for a tool that the agent lacks."""
        response = self._block.run(self._invoke(tool, args))
        if response.exception and self._raise_exceptions:
            raise response.exception
        return response

    @property
    def tasks(self) -> list[Task]:
        """Every caller's open tasks, oldest first."""
        return self._block.run(self.server.tasks.list())

    def approve(self, task_id: str) -> Json:
        """Runs the tool's `approve` function as an operator would, and gives the task's result."""
        return self._block.run(self.server.tasks.approve(task_id))

    def reject(self, task_id: str, error: AdcpError) -> None:
        self._block.run(self.server.tasks.reject(task_id, error))

    def run_job(self, name: str) -> Any:
        """Runs it now, and returns or raises what it does."""
        return self._block.run(self._block.runtime.jobs.run(name))

    def run(self, work: Awaitable[Result]) -> Result:
        """Awaits it on the agent's event loop, which is where the lifespan opened its resources."""
        return self._block.run(work)

    @property
    def webhooks(self) -> list[QueuedWebhook]:
        """All that the agent has queued, for any caller, oldest first. None is sent."""
        return list(self._block.store.webhooks.values())

    @property
    def _block(self) -> "_Block":
        if not self._blocks:
            raise RuntimeError("Use the client in a block: with TestClient(server) as buyer")
        return self._blocks[-1]

    async def _invoke(self, tool: str, args: Fields | None) -> TestResponse:
        # As on the wire, the handler gets a copy, and dates and models as their JSON.
        sent = json.decode(json.encode_exactly(args))
        known = self.server.tools.get(tool)
        if self.auth_info is None and known and not known.public:  # which a transport sees to
            refusal = AdcpError("AUTH_MISSING", "This request needs credentials")
            response = failure(Call(self.server, known, sent, None), refusal)
        else:
            response = await self.server.invoke(tool, sent, self.auth_info)
        if isinstance(response, TestResponse):
            return response
        return TestResponse(response.body, response.outcome, response.is_error)


def _caller(principal: str | None, scopes: Sequence[str] | None) -> AuthInfo | None:
    if principal is None:
        return None
    return AuthInfo(principal, scopes or (), all_scopes=scopes is None)


def _usual_options(server: AdcpServer) -> CoreOptions:
    """An app limits new keys as it does requests, and a test makes both at full speed."""
    options = server.options if server.is_bound else CoreOptions()
    if options.origin_of("new_keys_per_minute") == "default":
        return options.model_copy(update={"new_keys_per_minute": None})
    return options


class _Block:
    """The agent as it runs for one `with` block, on an event loop in a thread of its own."""

    def __init__(self, server: AdcpServer, options: CoreOptions | None) -> None:
        self.store = _RecordingStore()
        with ExitStack() as stack:
            self.runtime: McpRuntime = stack.enter_context(
                server.bound(
                    options or _usual_options(server), store=self.store, observe=_with_exceptions
                )
            )
            self.runtime.webhooks = _UnsentWebhooks(self.store, self.runtime.options)
            self._portal: BlockingPortal = stack.enter_context(start_blocking_portal())
            stack.enter_context(self._portal.wrap_async_context_manager(self._running()))
            self.close = stack.pop_all().close

    def run(self, work: Awaitable[Result]) -> Result:
        async def on_this_runtime() -> asyncio.Future[Result]:
            serving.set(self.runtime)  # which an inner block has displaced as the default
            # In a task of its own: what `pytest.fail` raises would end the portal.
            await asyncio.wait([task := asyncio.ensure_future(work)])
            return task

        return self._portal.call(on_this_runtime).result()

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        serving.set(self.runtime)
        try:
            await self.runtime.start()
            yield
        finally:
            await self.runtime.close()


def _with_exceptions(run: Run) -> Run:
    async def observed(call: Call) -> ToolResponse:
        response = await run(call)
        return TestResponse(response.body, response.outcome, response.is_error, call.exception)

    return observed


class _RecordingStore(BatchingStore):
    """Notes webhooks as they are committed, since the outbox keeps no order between them."""

    def __init__(self) -> None:
        super().__init__(SqliteMemory())
        self.webhooks: dict[str, QueuedWebhook] = {}

    async def commit(self, operations: Sequence[Operation], *, durable: bool = True) -> list[int]:
        totals = await super().commit(operations, durable=durable)
        for put in operations:
            if isinstance(put, Put) and put.key.startswith(DELIVERIES):
                queued = read_delivery(put.value)
                payload = json.decode(queued.body)
                self.webhooks[put.key] = QueuedWebhook(queued.url, payload, queued.owner)
        return totals


class _UnsentWebhooks(Webhooks):
    def start(self) -> None:
        pass

    async def send_now(self, queued: Sequence[Operation]) -> None:
        pass

    async def drain(self) -> dict[str, Any]:
        raise RuntimeError("A TestClient sends no webhook: read the queued ones in its `webhooks`")
