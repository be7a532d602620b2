"""An agent bound to its options and its store, and `invoke`, which every transport calls."""

import asyncio
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from adcp_http.caller import AuthInfo
from adcp_http.concurrency import background_tasks
from adcp_http.core import capabilities
from adcp_http.core.call import Call, HttpInfo, Progress, Tool
from adcp_http.core.call_middleware import with_middleware
from adcp_http.core.context import Context
from adcp_http.core.errors import UnknownTool
from adcp_http.core.jobs import Jobs
from adcp_http.core.lifespan import Lifespan
from adcp_http.core.options import CoreOptions
from adcp_http.core.pipeline import Pipeline, Run
from adcp_http.core.protocol import tool_list
from adcp_http.core.protocol.dialects import CONTROLLER
from adcp_http.core.protocol.schemas import UNLISTED_TOOLS, contracts
from adcp_http.core.protocol.versions import Versions
from adcp_http.core.reconciliation import reconciling_job
from adcp_http.core.registry import CAPABILITIES, Registry, define_tool
from adcp_http.core.replies import ToolResponse
from adcp_http.core.storage import encrypting_job
from adcp_http.core.tasks.polling import POLLS, TaskTools
from adcp_http.history.recorder import Recorder
from adcp_http.json import Json
from adcp_http.sandbox.controller import Controller
from adcp_http.store import Store
from adcp_http.webhooks import Webhooks

Declaration = Callable[["Runtime", Context], Json]
"""Gives the capabilities that a layer outside the core provides."""


class Runtime:
    def __init__(
        self,
        registry: Registry,
        options: CoreOptions,
        store: Store,
        *,
        declare: Declaration | None = None,
        observe: Callable[[Run], Run] | None = None,
    ) -> None:
        """`declare` adds an app's own capabilities, and `observe` wraps each call."""
        self.registry, self.options, self.store = registry, options, store
        self.name, self.version = registry.name, registry.version
        self.resolve_account = registry.resolve_account
        self.tools: dict[str, Tool] = {}
        """What is served. The test controller exists only where `MCP_SANDBOX` is set."""
        self._declare = declare
        highest = registry.written_for.highest
        self._versions = Versions(
            min(highest, options.adcp_version or highest),
            options.prereleases,
            options.schema_error_code,
        )
        self._controller = Controller(self, registry) if options.sandbox else None
        self._pipeline = Pipeline(options, self._versions, registry.resolve_account)
        self._lifespan = registry.lifespan and Lifespan(registry.lifespan, self.new_context)
        self._observe = observe
        self.history = Recorder(store, options, counts_reads=observe is not None)
        self.jobs = Jobs(self, registry.jobs, self.new_context)
        if options.encryption_keys and store.persistent:
            self.jobs.add(encrypting_job(store, options.encryption_keys))
        self.tools_changed()
        registry.watchers.add(self)

    async def start(self) -> None:
        """Enters the seller's lifespan if it is not open, or raises what that raised."""
        if self._lifespan:
            await self._lifespan.enter()

    @property
    def lifespan_is_open(self) -> bool:
        return self._lifespan is not None and self._lifespan.is_open

    async def leave_lifespan(self) -> None:
        if self._lifespan:
            await self._lifespan.leave()

    @property
    def state(self) -> Any:
        return self._lifespan.state if self._lifespan else None

    def new_context(self) -> contextvars.Context:
        """For a task that belongs to this runtime, and to no request."""
        return contextvars.Context()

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
        tool = self.tools.get(tool_name)
        if tool is None:
            raise UnknownTool(tool_name)
        call = Call(self, tool, {} if args is None else args, auth_info)
        call.http, call.progress, call.push = http, progress, push
        try:
            response = await self._run(call)
        except asyncio.CancelledError:
            self.history.note_cancelled(call)
            raise
        if self.history.note(call, response):
            await self.history.save()
        return response

    def get_adcp_version(self) -> str:
        return self._versions.highest

    def tool_list(self) -> list[Json]:
        return [
            tool_list.describe(tool)
            for name, tool in self.tools.items()
            if name not in UNLISTED_TOOLS
        ]

    @cached_property
    def webhooks(self) -> Webhooks:
        return Webhooks(self.store, self.options)

    def tools_changed(self) -> None:
        for tool in self._built_in_and_declared_tools():
            if min(tool.contracts) in self._versions.releases:
                self.tools[tool.name] = tool
        self._run = self._wrapped_pipeline()
        if any(tool.reconcile for tool in self.tools.values()):
            self.jobs.add(reconciling_job(self))

    def jobs_changed(self) -> None:
        self.jobs.changed()

    async def close(self) -> None:
        """Lets running mutations finish, then releases everything."""
        self.jobs.stop()
        await background_tasks.finish()
        await self.leave_lifespan()
        await self.history.close()
        if "webhooks" in vars(self):
            await self.webhooks.close()
        await self.store.close()

    def _wrapped_pipeline(self) -> Run:
        """Innermost first. What the agent does not use is left out, and so costs nothing."""
        run: Run = self._pipeline.run
        if self._controller:
            run = self._controller.wrap(run)
        if self.registry.middleware:
            run = with_middleware(run, self.registry.middleware, self._pipeline)
        if self._lifespan:
            run = partial(self._once_started, run)
        return self._observe(run) if self._observe else run

    async def _once_started(self, run: Run, call: Call) -> ToolResponse:
        try:
            await self.start()
        except Exception as cause:
            # Whatever the cause, the buyer is to keep its key and try again.
            failure = RuntimeError("The agent's lifespan failed before it yielded")
            failure.__cause__ = cause
            return self._pipeline.refuse(call, failure)
        return await run(call)

    def _built_in_and_declared_tools(self) -> Iterator[Tool]:
        declared, releases = self.registry.tools, self.registry.written_for.releases
        yield define_tool(CAPABILITIES, self._capabilities, releases, public=True, replays=False)
        own = [tool for name, tool in declared.items() if name != CONTROLLER]
        keeps_tasks = any(name in declared for name in POLLS)
        yield from (replace(tool, seller_keeps_tasks=True) if keeps_tasks else tool for tool in own)
        if any(contract.can_hand_off for tool in own for contract in tool.contracts.values()):
            for name, function in TaskTools(self).by_name().items():
                if name not in declared and min(contracts(name)) in releases:
                    yield define_tool(name, function, releases, replays=False)
        if self._controller:
            yield self._controller.tool()

    async def _capabilities(self, request: Json, ctx: Context) -> Json:
        reply = capabilities.derive(self.tools, ctx.adcp_version, self._versions, self.options)
        if self._controller:
            reply |= self._controller.capabilities(ctx.adcp_version)
        if self._declare:
            reply = capabilities.merge(reply, self._declare(self, ctx))
        reply = capabilities.merge(reply, self.registry.capabilities)
        if extend := self.registry.extend_capabilities:
            reply = capabilities.merge(reply, await extend(request, ctx))
        return capabilities.with_version(reply)
