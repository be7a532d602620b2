"""`CapabilityChanges`: tells subscribers when `get_adcp_capabilities` has a new answer."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from adcp_http.caller import AuthInfo
from adcp_http.core.context import Context
from adcp_http.core.documents.records import new_id
from adcp_http.core.documents.transaction import DocumentChanged
from adcp_http.core.errors import AdcpError
from adcp_http.core.jobs import JobContext
from adcp_http.core.models import Fields, fields_of
from adcp_http.core.replies import ToolResponse
from adcp_http.json import Json
from adcp_http.selling.subscribers import AgentUrl, Registration, is_active, shown, url_of
from adcp_http.timestamps import now

if TYPE_CHECKING:
    from adcp_http.types import SyncAgentNotificationConfigsResponse

_EVENT = "capabilities.changed"
_SUBSCRIBERS = ("adcp.subscribers", "agent")
_VERSIONS_TOLD = "adcp.capabilities_told"
"""Shared, by caller, so that the job need not visit those who have no subscriber."""


class CapabilityChanges:
    """Gives an agent a tool and a job. `invoke` is the server's."""

    def __init__(
        self,
        invoke: Callable[[str, Json, AuthInfo | None], Awaitable[ToolResponse]],
        *,
        agent_url: AgentUrl,
    ) -> None:
        self._invoke, self._agent_url = invoke, agent_url

    async def sync_agent_notification_configs(
        self, request: Fields, ctx: Context
    ) -> "SyncAgentNotificationConfigsResponse":
        request = fields_of(request)
        wanted, dry_run = request["notification_configs"], bool(request.get("dry_run"))
        before = await ctx.store.get(*_SUBSCRIBERS) or []
        registration = Registration(ctx, [_EVENT], self._agent_url, dry_run=dry_run)
        reply: Any = {"dry_run": True} if dry_run else {}
        try:
            registration.check(wanted)
            _refuse_future_events(wanted)
            await registration.prove(wanted, before, scope="agent")
        except AdcpError as error:
            reply |= {"action": "failed", "errors": [error.to_json()]}
            wanted = before
        else:
            reply["action"] = (
                "unchanged" if wanted == before else "updated" if wanted else "cleared"
            )
        if wanted != before and not dry_run:
            await self._save(ctx, wanted)
        reply["notification_configs"] = [shown(each) for each in wanted]
        return reply  # type: ignore[no-any-return]

    async def announce_capability_changes(self, ctx: JobContext) -> None:
        async for principal, told in ctx.shared.items(_VERSIONS_TOLD):
            version = await self._version(principal)
            is_gone = await ctx.store_for(principal).get(*_SUBSCRIBERS) is None
            if is_gone or told != version:
                with suppress(DocumentChanged):  # The next run tries again.
                    await _tell(ctx, principal, await self._change(version))

    async def _save(self, ctx: Context, subscribers: list[Json]) -> None:
        await ctx.store.put(*_SUBSCRIBERS, subscribers)
        principal = ctx.auth_info.principal if ctx.auth_info else ""
        if not any(map(is_active, subscribers)):
            await ctx.shared.delete(_VERSIONS_TOLD, principal)
        elif await ctx.shared.get(_VERSIONS_TOLD, principal) is None:
            await ctx.shared.put(_VERSIONS_TOLD, principal, await self._version(principal))

    async def _version(self, principal: str) -> str:
        """As that caller reads it, since what is declared may depend on who asks."""
        caller = AuthInfo(principal, all_scopes=True) if principal else None
        reply = await self._invoke("get_adcp_capabilities", {"adcp_version": "3.2"}, caller)
        if reply.is_error:
            raise AdcpError("SERVICE_UNAVAILABLE", "The agent cannot tell its capabilities")
        return str(reply.structured_content["adcp"]["capability_changes"]["capabilities_version"])

    async def _change(self, version: str) -> Json:
        return {
            "notification_type": _EVENT,
            "notification_id": new_id("ntf"),
            "agent_url": await url_of(self._agent_url),
            "changed_at": now(),
            "reason": "configuration_changed",
            "capabilities_version": version,
        }


async def _tell(ctx: JobContext, principal: str, change: Json) -> None:
    async with ctx.transaction() as together:
        subscribers = await together.store_for(principal).get(*_SUBSCRIBERS)
        if not subscribers:  # The buyer has been erased.
            await together.shared.delete(_VERSIONS_TOLD, principal)
            return
        for subscriber in subscribers:
            await together.send_webhook(subscriber, change, principal=principal)
        await together.shared.put(_VERSIONS_TOLD, principal, change["capabilities_version"])


def _refuse_future_events(subscribers: list[Json]) -> None:
    for number, subscriber in enumerate(subscribers):
        if subscriber.get("include_future_event_types"):
            field = f"notification_configs[{number}].include_future_event_types"
            raise AdcpError("UNSUPPORTED_FEATURE", f"Only {_EVENT} is ever sent", field=field)
