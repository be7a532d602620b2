"""The tools with which a buyer polls and lists its own tasks."""

import asyncio
from collections import Counter
from collections.abc import Callable, Set
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

from adcp_http import json
from adcp_http.core.accounts import account_id_of, former_id_of
from adcp_http.core.call import Agent
from adcp_http.core.context import Context
from adcp_http.core.documents.collections import Documents
from adcp_http.core.errors import AdcpError
from adcp_http.core.paging import paginate, paging
from adcp_http.core.protocol import schemas
from adcp_http.core.tasks.records import (
    FACETS,
    RESULTS,
    SUMMARIES,
    Summary,
    as_summary,
    list_earlier_tasks,
    load_details,
    load_summary,
    scope_of,
    stored_tasks,
)
from adcp_http.json import Json

POLLS = ("get_task_status", "tasks/get", "tasks_get")
_EXACT_FILTERS = {
    "status": "status", "statuses": "status", "task_type": "task_type", "task_types": "task_type",
    "protocol": "protocol", "protocols": "protocol", "task_ids": "task_id",
    "has_webhook": "has_webhook",
}  # fmt: skip


class TaskTools:
    def __init__(self, agent: Agent) -> None:
        self._documents = stored_tasks(agent)
        self._ttl = agent.options.task_ttl_seconds

    def by_name(self) -> dict[str, Callable[..., Any]]:
        """3.0 has the names with a slash, which the TypeScript SDK spells `tasks_get` on MCP."""
        polls = dict.fromkeys(POLLS, self.poll)
        return polls | dict.fromkeys(("list_tasks", "tasks/list"), self.list)

    async def poll(self, request: Json, ctx: Context) -> Json:
        documents, task_id = self._documents, request["task_id"]
        summary = await load_summary(documents, task_id)
        if summary is None or not await _visible(documents, summary, ctx):
            raise AdcpError("REFERENCE_NOT_FOUND", "There is no such task", field="task_id")
        reply = summary.shown()
        # 3.0 has no way to ask for the result, and no other way to poll for it.
        wanted = request.get("include_result", ctx.adcp_version == "3.0")
        if wanted and (result := await _result(documents, summary)):
            reply["result"] = result
        if request.get("include_history"):
            reply["history"] = await _history(documents, summary)
        return reply

    async def list(self, request: Json, ctx: Context) -> Json:
        filters, sort = request.get("filters", {}), request.get("sort", {})
        field, direction = sort.get("field", "created_at"), sort.get("direction", "desc")
        documents, text = self._documents, filters.get("context_contains")
        asked = paging(request)

        async def keep(task: Summary) -> bool:
            return _matches(task, filters) and (
                text is None or await _mentions(documents, task, text)
            )

        async def show(task: Summary) -> Json:
            shown = task.shown() | {"domain": _domain(task, ctx.adcp_version)}
            if request.get("include_history"):
                shown["history"] = await _history(documents, task)
            return shown

        if "task_ids" in filters:
            named = (load_summary(documents, task_id) for task_id in set(filters["task_ids"]))
            found = [
                task
                for task in await asyncio.gather(*named)
                if task and await _visible(documents, task, ctx) and await keep(task)
            ]
            found.sort(key=attrgetter(field, "created_at", "task_id"), reverse=direction == "desc")
            page = await paginate(found, **asked).shown(show)
            statuses: Counter[str] | None = Counter(task.status for task in found)
        else:
            owner = ctx.auth_info.principal if ctx.auth_info else ""
            await list_earlier_tasks(documents, owner, self._ttl)
            order = "created_at" if field in FACETS else field
            page = results = await documents.search(
                SUMMARIES,
                scope_of(owner, ctx.account_id),
                sort=order,
                descending=direction == "desc",
                first_by=field if field in FACETS else None,
                where=_facets_wanted(filters, ctx.adcp_version),
                between=_period(filters, order.removesuffix("_at")),
                keep=(lambda task: keep(as_summary(task)))
                if filters.keys() - _EXACT_FILTERS.keys()
                else None,
                show=lambda task: show(as_summary(task)),
                **asked,
            )
            statuses = None if results.breakdown is None else results.breakdown["status"]
        query: Json = {
            "returned": len(page),
            "filters_applied": list(filters),
            "sort_applied": {"field": field, "direction": direction},
        }
        if page.total_count is not None:
            query["total_matching"] = page.total_count
        if statuses is not None:
            query["status_breakdown"] = dict(statuses)
        return {"query_summary": query, "tasks": page.items, "pagination": page.pagination}


def _facets_wanted(filters: Json, release: str) -> Json:
    wanted: dict[str, Set[Any]] = {"task_type": schemas.task_types(release)}
    for name in filters.keys() & _EXACT_FILTERS.keys():
        values = set(filters[name]) if type(filters[name]) is list else {filters[name]}
        wanted[_EXACT_FILTERS[name]] = values & wanted.get(_EXACT_FILTERS[name], values)
    return wanted


def _period(filters: Json, moment: str) -> tuple[str | None, str | None]:
    """The seconds in which the filters on this moment begin and end."""
    after, before = (
        _moment(filters[name], name).isoformat()[:19] if name in filters else None
        for name in (f"{moment}_after", f"{moment}_before")
    )
    return after, before


async def _visible(documents: Documents, summary: Summary, ctx: Context) -> bool:
    return (
        ctx.auth_info is not None
        and summary.owner == ctx.auth_info.principal
        and summary.task_type in schemas.task_types(ctx.adcp_version)
        and (
            ctx.account_id in (None, summary.account_id)
            or ctx.account_id == await _present_account_id(documents, summary)
        )
    )


async def _present_account_id(documents: Documents, summary: Summary) -> str | None:
    """For a task that the first release stored under its account's former id."""
    reference = (await load_details(documents, summary.task_id)).call.request.get("account")
    is_former = reference and former_id_of(reference) == summary.account_id
    return account_id_of(reference) if is_former else None


def _domain(summary: Summary, release: str) -> str:
    """A listing has fewer domains than there are protocols."""
    domains = ("signals",) if release == "3.0" else ("signals", "creative")
    return summary.protocol if summary.protocol in domains else "media-buy"


def _matches(summary: Summary, filters: Json) -> bool:
    for name, wanted in filters.items():
        moment, _, side = name.partition("_")
        if name in _EXACT_FILTERS:
            allowed = wanted if type(wanted) is list else [wanted]
            if getattr(summary, _EXACT_FILTERS[name]) not in allowed:
                return False
        elif moment in ("created", "updated") and side in ("after", "before"):
            gap = datetime.fromisoformat(getattr(summary, f"{moment}_at")) - _moment(wanted, name)
            if gap.total_seconds() * (1 if side == "after" else -1) <= 0:
                return False
    return True


async def _mentions(documents: Documents, task: Summary, text: str) -> bool:
    """Whether the text is in the task's request or result."""
    escaped, history = json.encode(text)[1:-1], await _history(documents, task)
    return any(escaped in json.encode(entry["data"]) for entry in history)


def _moment(text: str, name: str) -> datetime:
    try:
        return datetime.fromisoformat(text.upper()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise AdcpError("INVALID_REQUEST", "Not a usable time", field=f"filters.{name}") from None


async def _result(documents: Documents, summary: Summary) -> Any:
    # A task may end between two reads, and a result beside an open status would mislead.
    if not summary.is_open:
        return await documents.get(RESULTS, summary.task_id)
    return None


async def _history(documents: Documents, summary: Summary) -> list[Json]:
    request = (await load_details(documents, summary.task_id)).call.shown_request
    history = [{"timestamp": summary.created_at, "type": "request", "data": _without_bank(request)}]
    if result := await _result(documents, summary):
        history.append({"timestamp": summary.updated_at, "type": "response", "data": result})
    return history


def _without_bank(value: Any) -> Any:
    """AdCP lets no reply repeat a business entity's bank details."""
    if isinstance(value, dict):
        names = value.keys() - {"bank"} if "legal_name" in value else value
        return {name: _without_bank(member) for name, member in value.items() if name in names}
    return [_without_bank(member) for member in value] if isinstance(value, list) else value
