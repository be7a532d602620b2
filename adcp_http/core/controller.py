"""`comply_test_controller`: lets a buyer's tests set up state, in sandbox accounts only."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from adcp_http.core import accounts, schemas
from adcp_http.core.call import Call
from adcp_http.core.context import Context
from adcp_http.core.errors import AdcpError
from adcp_http.core.fence import FencedTransaction
from adcp_http.core.lifecycles import InvalidTransition
from adcp_http.core.replies import InvalidReply
from adcp_http.core.task_records import OPEN_STATUSES
from adcp_http.core.tasks import Tasks
from adcp_http.core.tools import Handler, Tool
from adcp_http.jsontext import Json

_FORCED_ARMS = "adcp.forced_arms"
_TOOLS_WITH_ARMS = ("create_media_buy", "get_products", "get_signals")


class Controller:
    def __init__(self, tools: Mapping[str, Tool], tasks: Callable[[], Tasks]) -> None:
        self.registered: dict[str, Handler] = {}
        self._tools = tools
        self._tasks = tasks

    def scenarios(self, release: str) -> dict[str, Handler]:
        """The seller's scenarios, and those that need nothing from the seller."""
        found: dict[str, Handler] = {}
        for name in _TOOLS_WITH_ARMS:
            contract = name in self._tools and self._tools[name].contracts.get(release)
            if contract and contract.can_hand_off:
                found[f"force_{name}_arm"] = _forcing_arm_of(name)
                found["force_task_completion"] = self._force_task_completion
        found |= self.registered
        request = schemas.load(release, "compliance/comply-test-controller-request.json")
        known = request["properties"]["scenario"].get("enum", found)
        return {name: handler for name, handler in found.items() if name in known}

    async def handle(self, request: Json, ctx: Context) -> Json:
        scenarios, name = self.scenarios(ctx.adcp_version), request["scenario"]
        if name == "list_scenarios":
            return {"success": True, "scenarios": sorted(scenarios)}
        if name not in scenarios:
            raise AdcpError("UNSUPPORTED_FEATURE", "This seller does not have that scenario")
        return {"success": True, **(await scenarios[name](request.get("params", {}), ctx) or {})}

    async def _force_task_completion(self, params: Json, ctx: Context) -> Json:
        tasks = self._tasks()
        task = await tasks.get(params["task_id"])
        caller = ctx.auth_info and ctx.auth_info.principal
        if task is None or not task.sandbox or task.principal != caller:
            raise AdcpError("REFERENCE_NOT_FOUND", "There is no such task")
        if task.status in OPEN_STATUSES:
            try:
                await tasks.complete(task.id, params["result"])
            except InvalidReply as invalid:
                raise AdcpError("INVALID_REQUEST", f"Bad result: {invalid}") from None
        elif task.status != "completed" or not _repeats(params["result"], task.result or {}):
            raise InvalidTransition("task", task.status, "completed with this result")
        return {"previous_state": task.status, "current_state": "completed"}


async def admit_to_sandbox(call: Call, resolver: Handler | None) -> None:
    """Lets a controller call go on only for a sandbox account, and fences its documents."""
    reference = call.arguments.get("account", {"sandbox": True})
    if "account_id" in reference:
        # The request's own word grants nothing: only the seller knows an id's mode.
        reference = {"account_id": reference["account_id"]}
    if call.auth_info is not None:
        await accounts.resolve(call, reference, resolver)
    if not call.transaction.sandbox:
        raise AdcpError("PERMISSION_DENIED", "The test controller is for sandbox accounts only")
    call.transaction = FencedTransaction(call.store, call.options.lease_seconds)
    call.transaction.sandbox = True


def obey_forced_arm(call: Call) -> None:
    """Makes a sandbox call answer `submitted`, if the controller has asked for that."""
    tool = call.tool

    async def handler(request: Json, ctx: Context) -> Json:
        if forced := await ctx.store.get(_FORCED_ARMS, tool.name):
            await ctx.store.delete(_FORCED_ARMS, tool.name)
            return await ctx.submit(forced.get("message"), task_id=forced["task_id"])
        reply: Json = await tool.handler(request, ctx)
        return reply

    if tool.name in _TOOLS_WITH_ARMS and call.contract.can_hand_off and call.auth_info:
        call.tool = replace(tool, handler=handler)


def _forcing_arm_of(tool: str) -> Handler:
    async def force(params: Json, ctx: Context) -> Json:
        if params["arm"] != "submitted":
            raise AdcpError("INVALID_REQUEST", "Only the submitted arm can be forced here")
        await ctx.store.put(_FORCED_ARMS, tool, params)
        return {"forced": {"arm": "submitted", "task_id": params["task_id"]}}

    return force


def _repeats(result: Json, stored: Json) -> bool:
    return all(stored.get(name) == result[name] for name in result.keys() - {"status", "context"})
