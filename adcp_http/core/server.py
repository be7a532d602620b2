"""The agent: its tools, its state, and `invoke`, which every transport calls."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import cached_property, partial
from typing import Any, TypeVar, overload

from adcp_http.caller import AuthInfo
from adcp_http.core import background, capabilities
from adcp_http.core.call import Call, HttpInfo, Progress
from adcp_http.core.capabilities import Declaration
from adcp_http.core.context import Context
from adcp_http.core.data.documents import SHARED, Documents, private
from adcp_http.core.data.transaction import Transaction
from adcp_http.core.data.workspace import Workspace, committing
from adcp_http.core.errors import UnknownTool
from adcp_http.core.idempotency.unsettled import Unsettled
from adcp_http.core.options import CoreOptions
from adcp_http.core.pipeline import Pipeline, Run
from adcp_http.core.protocol import tool_list
from adcp_http.core.protocol.dialects import CONTROLLER
from adcp_http.core.protocol.schemas import RELEASES, UNLISTED_TOOLS
from adcp_http.core.protocol.versions import Versions
from adcp_http.core.registry import CAPABILITIES, Registry
from adcp_http.core.response import ToolResponse
from adcp_http.core.sandbox.compliance import Compliance
from adcp_http.core.sandbox.controller import Controller
from adcp_http.core.snapshots import Snapshot
from adcp_http.core.tasks.completion import Tasks
from adcp_http.core.tasks.polling import TaskTools
from adcp_http.core.tools import Tool, as_handler
from adcp_http.jsontext import Json
from adcp_http.store import Store, open_store
from adcp_http.webhooks import Webhooks

Function = TypeVar("Function", bound=Callable[..., Any])


class AdcpCore:
    def __init__(
        self,
        name: str,
        version: str,
        *,
        adcp_version: str = RELEASES[-1],
        resolve_account: Callable[..., Any] | None = None,
        capabilities: Mapping[str, Any] | None = None,
        store: str | Store | None = None,
    ) -> None:
        self.name = name
        self.version = version
        self._written_for = Versions(adcp_version)
        self._resolver = as_handler(resolve_account) if resolve_account else None
        self._declared = capabilities or {}
        self._own_store = open_store(store) if isinstance(store, str) else store
        self._declare: Declaration | None = None
        self._observe: Callable[[Run], Run] | None = None

        task_tools = TaskTools(self._begin).by_name()
        self._registry = Registry(name, self._written_for.releases, task_tools)
        self._controller = Controller(self._registry.tools, self._begin, self._restore)
        self._registry.add(CONTROLLER, self._controller.handle, rerunnable=True)
        self._registry.add(CAPABILITIES, self._capabilities, public=True, replays=False)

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
    ) -> Callable[[Function], Function]: ...

    def tool(
        self,
        function: Any = None,
        /,
        *,
        public: bool = False,
        rerunnable: bool = False,
        reconcile: Callable[..., Any] | None = None,
    ) -> Any:
        """Registers the AdCP tool that has the function's name.

        `public` lets it answer without credentials. `rerunnable` promises that its only effects
        are in `ctx.store` and `ctx.shared`. `reconcile` finds out what became of a call whose
        outcome is unknown.
        """
        traits: Json = {"public": public, "rerunnable": rerunnable, "reconcile": reconcile}
        if function is None:
            return lambda function: self.tool(function, **traits)
        self._registry.register(function, **traits)
        return function

    async def invoke(
        self,
        tool_name: str,
        args: Json | None = None,
        auth_info: AuthInfo | None = None,
        *,
        http: HttpInfo | None = None,
        progress: Progress | None = None,
        push: Json | None = None,
    ) -> ToolResponse:
        """Runs the whole pipeline. It trusts `auth_info`: authenticate before you call it."""
        tool = self.tools.get(tool_name)
        if tool is None:
            raise UnknownTool(tool_name)
        call = Call(tool, {} if args is None else args, auth_info, self.store, self.options)
        call.http, call.progress, call.push = http, progress, push
        return await self._run(call)

    def get_adcp_version(self) -> str:
        """The highest AdCP release served."""
        return self._versions.highest

    def tool_list(self) -> list[Json]:
        return [
            tool_list.describe(tool)
            for name, tool in self.tools.items()
            if name not in UNLISTED_TOOLS
        ]

    def store_for(self, principal: str) -> Documents:
        """A caller's documents, for code outside a call. Each write lands at once."""
        return Documents(private(principal), self._begin, at_once=True)

    @property
    def shared(self) -> Documents:
        return Documents(SHARED, self._begin, at_once=True)

    def transaction(self) -> AbstractAsyncContextManager[Workspace]:
        """Commits at the end of the block, or raises `DocumentChanged` and writes nothing."""
        return committing(self._begin())

    @property
    def tasks(self) -> Tasks:
        return Tasks(self._begin, self._restore)

    @property
    def unsettled(self) -> Unsettled:
        return Unsettled(self.store, self._restore)

    @property
    def compliance(self) -> Compliance:
        return Compliance(self._begin, self._controller, lambda: self.options.sandbox)

    @cached_property
    def tools(self) -> dict[str, Tool]:
        """What is served. The test controller exists only where `MCP_SANDBOX` is set."""
        return self._registry.serve(self._versions.releases, sandbox=self.options.sandbox)

    @cached_property
    def options(self) -> CoreOptions:
        return CoreOptions()

    @cached_property
    def store(self) -> Store:
        return self._own_store or open_store(self.options.store_url)

    @cached_property
    def webhooks(self) -> Webhooks:
        return Webhooks(self.store, self.options)

    def configure(
        self,
        options: CoreOptions,
        *,
        store: Store | None = None,
        declare: Declaration | None = None,
        observe: Callable[[Run], Run] | None = None,
    ) -> None:
        """How an app gives the core its options, its capabilities and its view of each call."""
        derived = ["_run", "_versions", "tools", "webhooks"]
        if "options" in vars(self) and self.options.store_url != options.store_url:
            derived.append("store")
        for name in derived:
            vars(self).pop(name, None)
        self.options, self._declare, self._observe = options, declare, observe
        if store is not None:
            self.store = store

    async def close(self) -> None:
        """Lets running mutations finish, then releases everything."""
        await background.finish()
        if "webhooks" in vars(self):
            await self.webhooks.close()
        if "store" in vars(self):
            await self.store.close()

    @cached_property
    def _versions(self) -> Versions:
        highest = self._written_for.highest
        return Versions(
            min(highest, self.options.adcp_version or highest), self.options.prereleases
        )

    @cached_property
    def _run(self) -> Run:
        run: Run = Pipeline(self._versions, self._resolver, self.webhooks, self.options).run
        if self.options.sandbox:
            run = partial(self._controller.steer, run)
        return self._observe(run) if self._observe else run

    def _begin(self) -> Transaction:
        return Transaction(self.store, self.options.lease_seconds)

    def _restore(self, snapshot: Snapshot) -> Call:
        if snapshot.tool not in self.tools:
            raise LookupError(f"That call was to {snapshot.tool}, which {self.name} does not have")
        return snapshot.restore(self.tools, self.store, self.options)

    async def _capabilities(self, request: Json, ctx: Context) -> Json:
        reply = capabilities.derive(self.tools, ctx.adcp_version, self._versions, self.options)
        if self.options.sandbox:
            scenarios = self._controller.scenarios(ctx.adcp_version)
            reply |= capabilities.compliance_testing(scenarios, ctx.adcp_version)
        if self._declare:
            reply = capabilities.merge(reply, self._declare(ctx))
        reply = capabilities.merge(reply, self._declared)
        if extend := self._registry.extend_capabilities:
            reply = capabilities.merge(reply, await extend(request, ctx))
        return reply
