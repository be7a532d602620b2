"""The server that a publisher builds: what they declare, and their way to its runtime."""

from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload
from weakref import WeakSet

from adcp_http.buyers.service import Buyers
from adcp_http.caller import LOCAL, AuthInfo
from adcp_http.core.call import Handler, HttpInfo, Progress, Tool, begin
from adcp_http.core.call_middleware import Middleware
from adcp_http.core.documents.collections import SHARED, Documents, committing, private
from adcp_http.core.idempotency.unsettled import Unsettled
from adcp_http.core.jobs import Job, Jobs, JobTransaction
from adcp_http.core.models import Fields, fields_of
from adcp_http.core.operators import Operators
from adcp_http.core.options import CoreOptions
from adcp_http.core.pipeline import Run
from adcp_http.core.protocol.schemas import RELEASES
from adcp_http.core.protocol.versions import Versions
from adcp_http.core.registry import Registry, as_handler
from adcp_http.core.replies import ToolResponse
from adcp_http.core.storage import Storage
from adcp_http.core.tasks.completion import Tasks
from adcp_http.core.turns import Turn, in_turn, names_given
from adcp_http.history.actions import Actions
from adcp_http.history.calls import Calls
from adcp_http.json import Json, decode, encode
from adcp_http.runtime import Declaration
from adcp_http.sandbox.compliance import Compliance
from adcp_http.store import Store, open_store
from adcp_http.transports.jsonrpc import read_message, result_message
from adcp_http.transports.mcp import revisions
from adcp_http.transports.mcp.call import McpCall
from adcp_http.transports.mcp.duplex import Link
from adcp_http.transports.mcp.runtime import McpRuntime, serving
from adcp_http.webhooks import Webhooks

if TYPE_CHECKING:
    from mcp.server.mcpserver import MCPServer

    from adcp_http.transports.mcp.sdk import SdkBridge
    from adcp_http.transports.mcp.sdk_link import Transport

Function = TypeVar("Function", bound=Callable[..., Any])


def _may_give_a_context(function: object) -> bool:
    undecorated = isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
    return callable(function) and not any(is_kind(function) for is_kind in undecorated)


class AdcpServer:
    """An AdCP agent. Register its tools with `@server.tool`, and serve it with `create_app`."""

    def __init__(
        self,
        name: str,
        version: str,
        *,
        adcp_version: str = RELEASES[-1],
        resolve_account: Callable[..., Any] | None = None,
        capabilities: Mapping[str, Any] | None = None,
        store: str | Store | None = None,
        lifespan: "Callable[[AdcpServer], AbstractAsyncContextManager[Any]] | None" = None,
    ) -> None:
        if lifespan is not None and not _may_give_a_context(lifespan):
            raise TypeError(
                "lifespan must be a function of (server) that gives an async context manager: "
                "put @contextlib.asynccontextmanager on an async def that yields once"
            )
        self.name = name
        self.version = version
        self.store_owner = name
        """The name that its store knows it by. Change it before the server is first used."""
        resolver = as_handler(resolve_account) if resolve_account else None
        opener = partial(lifespan, self) if lifespan else None
        self._registry = Registry(
            name, version, Versions(adcp_version), resolver, capabilities or {}, opener
        )
        self.pages: list[object] = []
        """What `add_pages` was given."""
        self._own_store = open_store(store) if isinstance(store, str) else store
        self._stores: dict[str, Store] = {}
        self._sdk_bridge: SdkBridge | None = None
        self._runtimes = WeakSet[McpRuntime]()
        self._default_runtime: McpRuntime | None = None
        self.buyers = Buyers(lambda: self.runtime)

    @overload
    def tool(self, function: Function, /) -> Function: ...

    @overload
    def tool(
        self,
        /,
        *,
        public: bool = False,
        rerunnable: bool = False,
        reconcile: Callable[..., Any] | None = None,
        approve: Callable[..., Any] | None = None,
        release: Callable[..., Any] | None = None,
        scopes: Sequence[str] = (),
    ) -> Callable[[Function], Function]: ...

    def tool(
        self,
        function: Any = None,
        /,
        *,
        public: bool = False,
        rerunnable: bool = False,
        reconcile: Callable[..., Any] | None = None,
        approve: Callable[..., Any] | None = None,
        release: Callable[..., Any] | None = None,
        scopes: Sequence[str] = (),
    ) -> Any:
        """Registers the AdCP tool that has the function's name.

        `public` lets it answer without credentials. `rerunnable` promises that its only effects
        are in `ctx.store` and `ctx.shared`. `reconcile` finds out what became of a call, or of
        a task's completion, whose outcome is unknown. `approve` completes the tool's task when
        an operator approves it, and `release` frees what the task held when it is rejected or
        fails. A caller needs all of `scopes`, for a replay too.
        """
        traits: Json = {"public": public, "rerunnable": rerunnable, "reconcile": reconcile}
        traits |= {"approve": approve, "release": release, "scopes": scopes}
        if function is None:
            return lambda function: self.tool(function, **traits)
        self._registry.register(function, **traits)
        return function

    def every(
        self, *, seconds: float, timeout: float | None = None
    ) -> Callable[[Function], Function]:
        """Registers a function of (ctx) as a job, which runs once a period over all workers.

        A run is stopped after `timeout` seconds: by default its period, or an hour if that is more.
        """

        def register(function: Function) -> Function:
            if not hasattr(function, "__name__"):
                raise TypeError("A job is known by its name, so give a function that has one")
            self._registry.schedule(Job(function.__name__, function, seconds, timeout))
            return function

        return register

    def middleware(self, function: Middleware) -> Middleware:
        """Wraps every AdCP call in `async def f(call, call_next)`. The first is outermost."""
        self._registry.add_middleware(function)
        return function

    def well_known(self, name: str, content: Callable[[], Awaitable[Json]]) -> None:
        """Has apps that are made later serve `await content()` at `/.well-known/NAME`, to all."""
        self._registry.well_known[name] = content

    def add_pages(self, pages: object) -> None:
        """Adds to the console: a `Pages` or a list of them, or "module:attribute" for either.

        That module is imported only when someone opens the console.
        """
        self.pages.append(pages)

    @property
    def mcp(self) -> "MCPServer[Any]":
        """Registers plain MCP tools, resources and prompts. First use imports the `mcp` SDK."""
        if self._sdk_bridge is None:
            from adcp_http.transports.mcp.sdk import SdkBridge

            self._sdk_bridge = SdkBridge(self.name, self.version, lambda: self.runtime.dispatcher)
        return self._sdk_bridge.mcp

    @property
    def compliance(self) -> Compliance:
        return Compliance(self, self._registry.scenarios)

    def store_under(self, options: CoreOptions) -> Store:
        """Runtimes that name one URL share a store, so that `memory://` is one place too."""
        url = options.store_url
        if self._own_store is None and url not in self._stores:
            self._stores[url] = open_store(url)
        return self._own_store or self._stores[url]

    def bind(
        self,
        options: CoreOptions,
        *,
        store: Store | None = None,
        declare: Declaration | None = None,
        observe: Callable[[Run], Run] | None = None,
    ) -> McpRuntime:
        """A new runtime, which becomes the default. Those made before stay as they are."""
        self.runtime = runtime = McpRuntime(
            self._registry,
            options,
            store or self.store_under(options),
            owner=self.store_owner,
            sdk_bridge=lambda: self._sdk_bridge,
            declare=declare,
            observe=observe,
        )
        self._runtimes.add(runtime)
        return runtime

    @contextmanager
    def bound(self, options: CoreOptions, **parts: Any) -> Iterator[McpRuntime]:
        """Like `bind`, for one block."""
        before = self._default_runtime
        runtime = self.bind(options, **parts)
        self._runtimes.remove(runtime)  # It is for the block to close.
        try:
            yield runtime
        finally:
            self._default_runtime = before

    @property
    def is_bound(self) -> bool:
        return self._default_runtime is not None

    @property
    def runtime(self) -> McpRuntime:
        """The one that is serving this request, else the newest, else one from the environment."""
        runtime = serving.get()
        if runtime is not None and runtime.registry is self._registry:
            return runtime
        return self._default_runtime or self.bind(CoreOptions())

    @runtime.setter
    def runtime(self, default: McpRuntime) -> None:
        self._default_runtime = default

    async def start(self) -> None:
        """Enters the lifespan now, and not at the first call. Raises what that raised."""
        await self.runtime.start()

    @property
    def state(self) -> Any:
        """What the lifespan yielded, for code that has no `ctx`."""
        return self.runtime.state

    async def invoke(
        self,
        tool_name: str,
        args: Fields | None = None,
        auth_info: AuthInfo | None = None,
        *,
        http: HttpInfo | None = None,
        progress: Progress | None = None,
        push: Json | None = None,
    ) -> ToolResponse:
        """Runs the whole pipeline. It trusts `auth_info`: authenticate before you call it."""
        runtime = self.runtime
        runtime.owner.serving = True
        arguments = args if args is None or isinstance(args, dict) else cast(Json, fields_of(args))
        return await runtime.invoke(
            tool_name, arguments, auth_info, http=http, progress=progress, push=push
        )

    async def dispatch_test_request(
        self, request: Mapping[str, Any], auth_info: AuthInfo | None = None
    ) -> Json:
        """For tests: the MCP result of `{"method": …, "params": …}`, with no transport.

        `auth_info` is believed as given. Raises `RpcError` for an unknown method or tool.
        """
        message = read_message(decode(encode({"jsonrpc": "2.0", "id": 0, **request})))
        modern = revisions.is_modern(message, None)
        call = McpCall(message, revisions.MODERN if modern else revisions.HANDSHAKE[0], auth_info)
        answer = result_message(0, await self.runtime.dispatcher.result(call))
        result: Json = decode(answer)["result"]
        return result

    async def connect(self, transport: "Transport", auth_info: AuthInfo | None = None) -> None:
        """Takes over a transport of the `mcp` SDK, such as `stdio_server()`.

        Returns once serving. The caller is `local` unless `auth_info` names another.
        """
        from adcp_http.transports.mcp.sdk_link import sdk_link

        await self.connect_link(sdk_link(transport), auth_info)

    async def connect_link(self, link: Link, auth_info: AuthInfo | None = None) -> None:
        await self.runtime.connect(link, auth_info or LOCAL)

    async def wait_closed(self) -> None:
        """Returns when every transport given to `connect` has ended."""
        for runtime in list(self._runtimes):
            await runtime.connections.finish()

    async def close(self) -> None:
        """Ends the connections, lets running mutations finish, then releases everything."""
        for runtime in list(self._runtimes):
            await runtime.close()

    def get_adcp_version(self) -> str:
        """The highest AdCP release served."""
        return self.runtime.get_adcp_version()

    def tool_list(self) -> list[Json]:
        return self.runtime.tool_list()

    def store_for(self, principal: str) -> Documents:
        """A caller's documents, for code outside a call. Each write lands at once."""
        return Documents(private(principal), lambda: begin(self), at_once=True)

    @property
    def shared(self) -> Documents:
        return Documents(SHARED, lambda: begin(self), at_once=True)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[JobTransaction]:
        """Commits at the end of the block, or raises `DocumentChanged` and writes nothing."""
        async with committing(transaction := begin(self)):
            yield JobTransaction(self, transaction)

    def turn(self, principal: str, **ids: str | Iterable[str]) -> AbstractAsyncContextManager[None]:
        """Runs a block when none of the caller's mutations that name these ids is running."""
        turn = Turn(self.store, self.options.lease_seconds, principal, names_given(ids))
        return in_turn(turn, self.options.turn_wait_seconds)

    @property
    def tasks(self) -> Tasks:
        return Tasks(self)

    @property
    def unsettled(self) -> Unsettled:
        return Unsettled(self.runtime)

    @property
    def calls(self) -> Calls:
        return Calls(self.store, self.runtime.history)

    @property
    def actions(self) -> Actions:
        return Actions(self.store)

    @property
    def storage(self) -> Storage:
        return Storage(self.store, self.options.encryption_keys)

    @property
    def operators(self) -> Operators:
        return Operators(self.store)

    @property
    def jobs(self) -> Jobs:
        return self.runtime.jobs

    @property
    def webhooks(self) -> Webhooks:
        return self.runtime.webhooks

    @property
    def tools(self) -> dict[str, Tool]:
        return self.runtime.tools

    @property
    def resolve_account(self) -> Handler | None:
        return self._registry.resolve_account

    @property
    def options(self) -> CoreOptions:
        return self.runtime.options

    @property
    def store(self) -> Store:
        return self.runtime.store
