"""`comply_test_controller`: lets a buyer's tests set up state, in sandbox accounts only."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import Raw

from adcp_http import json
from adcp_http.concurrency import background_tasks
from adcp_http.core import accounts
from adcp_http.core.call import Agent, Call, Handler, Snapshot, Tool
from adcp_http.core.context import Context
from adcp_http.core.documents.records import Record
from adcp_http.core.documents.transaction import Transaction
from adcp_http.core.errors import AdcpError, InvalidTransition
from adcp_http.core.pipeline import Run
from adcp_http.core.protocol import schemas
from adcp_http.core.protocol.dialects import CONTROLLER
from adcp_http.core.registry import Registry, define_tool
from adcp_http.core.replies import InvalidReply, ToolResponse, build_response
from adcp_http.core.tasks.completion import Tasks
from adcp_http.core.tasks.records import OPEN_STATUSES
from adcp_http.json import Json
from adcp_http.store import Operation


class FencedTransaction(Transaction):
    """Sees only what sandbox accounts wrote, and can replace nothing else."""

    async def read(self, *keys: str) -> list[Record | None]:
        return [each if each and each.sandbox else None for each in await super().read(*keys)]

    async def texts(self, keys: Sequence[str]) -> list[Raw | None]:
        return [each.value if each else None for each in await self.read(*keys)]

    async def commit(self, also: Sequence[Operation] = (), *, durable: bool = True) -> None:
        # Read without the writes on top, so that the commit also checks what is replaced.
        writes, self.writes = self.writes, {}
        try:
            replaced = await super().read(*writes)
        finally:
            self.writes = writes
        if any(record and not record.sandbox for record in replaced):
            raise AdcpError("PERMISSION_DENIED", "That id belongs to a live account")
        await super().commit(also, durable=durable)


_FORCED_ARMS = "adcp.forced_arms"
_FIXTURES = "adcp.fixtures"
_NO_ACCOUNT = accounts.account_id_of({"sandbox": True})
_TOOLS_WITH_ARMS = ("create_media_buy", "get_products", "get_signals")
_ARMS = {"submitted": ("task_id",), "rejected": ("reason", "suggestions")}


class _TestTasks(Tasks):
    """Ends tasks inside a buyer's call, whose reply must not wait for their webhooks."""

    is_for_operators = False
    context: Json | None = None
    """Replaces the request's own in the result."""

    def _restore(self, snapshot: Snapshot) -> Call:
        call = super()._restore(snapshot)
        if self.context is not None:
            call.context = self.context
        return call

    async def _send(self, queued: Sequence[Operation]) -> None:
        pass


class Controller:
    """Plugs into a runtime with `tool`, `capabilities` and `wrap`."""

    def __init__(self, agent: Agent, registry: Registry) -> None:
        self._agent = agent
        self._registry = registry

    def tool(self) -> Tool:
        tool = self._registry.tools.get(CONTROLLER) or define_tool(
            CONTROLLER, self._handle, schemas.RELEASES, rerunnable=True
        )
        return replace(tool, admit=self._admit)

    def capabilities(self, release: str) -> Json:
        """3.0 can name only some scenarios here."""
        response = schemas.load(release, "protocol/get-adcp-capabilities-response.json")
        allowed = response["properties"]["compliance_testing"]["properties"]["scenarios"]["items"]
        named = sorted(s for s in self._scenarios(release) if s in allowed.get("enum", (s,)))
        return {"compliance_testing": {"scenarios": named}} if named else {}

    def wrap(self, run: Run) -> Run:
        return partial(self._run_with_forced_reply, run)

    async def _admit(self, call: Call) -> None:
        """Lets a controller call go on only for a sandbox account, and fences its documents."""
        reference = call.arguments.get("account", {"sandbox": True})
        if "account_id" in reference:
            # The request's own word grants nothing: only the seller knows an id's mode.
            reference = {"account_id": reference["account_id"]}
        if call.auth_info is not None:
            await accounts.resolve(call, reference, self._registry.resolve_account)
        if not call.transaction.sandbox:
            raise AdcpError("PERMISSION_DENIED", "The test controller is for sandbox accounts only")
        await call.transaction.end()
        call.transaction = FencedTransaction(call.store, call.options.lease_seconds)
        call.transaction.sandbox = True

    def _scenarios(self, release: str) -> dict[str, Handler]:
        """The seller's scenarios, and those that need nothing from the seller."""
        found: dict[str, Handler] = {}
        for name in self._agent.tools.keys() & _TOOLS_WITH_ARMS:
            found[f"force_{name}_arm"] = partial(_force_arm, name)
        if "tasks/get" in self._agent.tools:
            found["force_task_completion"] = self._force_task_completion
        found |= self._registry.scenarios
        request = schemas.load(release, "compliance/comply-test-controller-request.json")
        known = request["properties"]["scenario"].get("enum", found)
        return {name: handler for name, handler in found.items() if name in known}

    async def _handle(self, request: Json, ctx: Context) -> Json:
        scenarios, name = self._scenarios(ctx.adcp_version), request["scenario"]
        if name == "list_scenarios":
            return {"success": True, "scenarios": sorted(scenarios)}
        if name not in scenarios:
            raise AdcpError("UNSUPPORTED_FEATURE", "This seller does not have that scenario")
        params = request.get("params", {})
        if name.startswith("seed_"):
            await _refuse_another_fixture(name, params, ctx)
        return {"success": True, **(await scenarios[name](params, ctx) or {})}

    async def _run_with_forced_reply(self, run: Run, call: Call) -> ToolResponse:
        """Runs a call, making it answer `submitted` or `rejected` where a sandbox test needs that.

        A forced arm leaves the task open. A buy that registers a signed webhook is made and
        its task completed at once, since only a task lets the buyer see a webhook arrive.
        """
        tool = call.tool
        if tool.name not in _TOOLS_WITH_ARMS:
            return await run(call)
        made: list[Any] = []

        async def handler(request: Json, ctx: Context) -> Any:
            made.clear()
            if not (ctx.sandbox and ctx.auth_info and call.contract.can_hand_off):
                return await tool.handler(request, ctx)
            if forced := await _take_forced_arm(tool.name, request, ctx):
                if forced["arm"] == "rejected":
                    return {"status": "rejected", **_fields_of_arm(forced)}
                return await ctx.submit(forced.get("message"), task_id=forced["task_id"])
            result = await tool.handler(request, ctx)
            wants_webhook = tool.mutating and _awaits_signed_webhook(request)
            if not wants_webhook or build_response(call, result).outcome != "completed":
                return result
            made.append(result)
            return await ctx.submit()

        async def run_and_complete() -> ToolResponse:
            response = await run(call)
            if made and response.outcome == "submitted":
                task_id = response.structured_content["task_id"]
                await _TestTasks(self._agent).complete(task_id, made[0])
            return response

        call.tool = replace(tool, handler=handler)
        return await asyncio.shield(background_tasks.spawn(run_and_complete()))

    async def _force_task_completion(self, params: Json, ctx: Context) -> Json:
        tasks = _TestTasks(self._agent)
        task = await tasks.get(params["task_id"])
        caller = ctx.auth_info and ctx.auth_info.principal
        if task is None or not task.sandbox or task.principal != caller:
            raise AdcpError("REFERENCE_NOT_FOUND", "There is no such task")
        if task.status in OPEN_STATUSES:
            tasks.context = params["result"].get("context")  # The result is delivered as given.
            try:
                await tasks.complete(task.id, params["result"])
            except InvalidReply as invalid:
                raise AdcpError("INVALID_REQUEST", f"Bad result: {invalid}") from None
        elif task.status != "completed" or not _repeats(params["result"], task.result or {}):
            raise InvalidTransition("task", task.status, "completed with this result")
        return {"previous_state": task.status, "current_state": "completed"}


async def _refuse_another_fixture(scenario: str, params: Json, ctx: Context) -> None:
    """An id keeps its first fixture, within a release: each release's tests have their own."""
    ids = {name: params[name] for name in sorted(params) if name.endswith("_id")}
    if not ids or "fixture" not in params:
        return
    slot = [scenario, ids, ctx.adcp_version, _account_of(ctx)]
    key = hashlib.sha256(json.encode(slot)).hexdigest()
    first, given = await ctx.store.get(_FIXTURES, key), params["fixture"]
    if first is None:
        await ctx.store.put(_FIXTURES, key, given)
    elif fields := sorted(name for name in first | given if first.get(name) != given.get(name)):
        message = f"That id was seeded with another {', '.join(fields)[:200]}: use a new id"
        raise AdcpError("INVALID_REQUEST", message)


async def _force_arm(tool: str, params: Json, ctx: Context) -> Json:
    if params["arm"] not in _ARMS or (params["arm"] == "rejected" and ctx.adcp_version < "3.2"):
        message = "Only the submitted arm can be forced here, and in 3.2 a search's rejected arm"
        raise AdcpError("INVALID_REQUEST", message)
    await ctx.store.put(_FORCED_ARMS, f"{tool} {_account_of(ctx)}", params)
    return {"forced": {"arm": params["arm"], **_fields_of_arm(params)}}


def _fields_of_arm(params: Json) -> Json:
    return {name: params[name] for name in _ARMS[params["arm"]] if name in params}


async def _take_forced_arm(tool: str, request: Json, ctx: Context) -> Json | None:
    """The arm forced for this account, else one forced with no account named."""
    if "wholesale" in (request.get("buying_mode"), request.get("discovery_mode")):
        return None
    for key in (f"{tool} {_account_of(ctx)}", f"{tool} {_NO_ACCOUNT}"):
        forced: Json | None = await ctx.store.get(_FORCED_ARMS, key)
        # Earlier releases have no rejected arm.
        if forced and (forced["arm"] != "rejected" or ctx.adcp_version >= "3.2"):
            await ctx.store.delete(_FORCED_ARMS, key)
            return forced
    return None


def _account_of(ctx: Context) -> str | None:
    """Test credentials see all their accounts as one."""
    return None if ctx.sandbox_caller else ctx.account_id


def _awaits_signed_webhook(request: Json) -> bool:
    webhook = request.get("push_notification_config")
    return bool(webhook and "authentication" not in webhook)


def _repeats(result: Json, stored: Json) -> bool:
    return all(stored.get(name) == result[name] for name in result.keys() - {"status", "context"})
