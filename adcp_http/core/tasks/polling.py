"""The tools with which a buyer polls and lists its own tasks."""

import asyncio
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import Any

from adcp_http import jsontext
from adcp_http.core.context import Context
from adcp_http.core.data.documents import Documents
from adcp_http.core.data.records import key_part
from adcp_http.core.data.transaction import Transaction
from adcp_http.core.errors import AdcpError
from adcp_http.core.paging import Page, cursor_at, paging, position_in
from adcp_http.core.protocol import schemas
from adcp_http.core.tasks.records import (
    OPEN_STATUSES,
    RESULTS,
    SUMMARIES,
    load_details,
    stored_tasks,
)
from adcp_http.jsontext import Json

_BATCH = 100
_PRIVATE = ("owner", "account_id")
_EXACT_FILTERS = {
    "status": "status", "statuses": "status", "task_type": "task_type", "task_types": "task_type",
    "protocol": "protocol", "protocols": "protocol", "task_ids": "task_id",
    "has_webhook": "has_webhook",
}  # fmt: skip


class TaskTools:
    def __init__(self, begin: Callable[[], Transaction]) -> None:
        self._documents = stored_tasks(begin)

    def by_name(self) -> dict[str, Callable[..., Any]]:
        """3.0 has the names with a slash, which the TypeScript SDK spells `tasks_get` on MCP."""
        polls = dict.fromkeys(("get_task_status", "tasks/get", "tasks_get"), self.poll)
        return polls | dict.fromkeys(("list_tasks", "tasks/list"), self.list)

    async def poll(self, request: Json, ctx: Context) -> Json:
        documents, task_id = self._documents, request["task_id"]
        summary = await documents.get(SUMMARIES, task_id)
        if summary is None or not _visible(summary, ctx):
            raise AdcpError("REFERENCE_NOT_FOUND", "There is no such task", field="task_id")
        reply = _shown(summary)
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
        found = await _candidates(self._documents, filters, ctx)
        found = [task for task in found if _visible(task, ctx) and _matches(task, filters)]
        if (text := filters.get("context_contains")) is not None:
            found = await _mentioning(self._documents, found, text)
        page = _page(found, field, direction == "desc", **paging(request))
        tasks = [_shown(task) | {"domain": _domain(task, ctx.adcp_version)} for task in page]
        if request.get("include_history"):
            histories = await asyncio.gather(*(_history(self._documents, task) for task in tasks))
            tasks = [task | {"history": past} for task, past in zip(tasks, histories, strict=True)]
        return {
            "query_summary": {
                "total_matching": len(found),
                "returned": len(page),
                "status_breakdown": dict(Counter(task["status"] for task in found)),
                "filters_applied": list(filters),
                "sort_applied": {"field": field, "direction": direction},
            },
            "tasks": tasks,
            "pagination": page.pagination,
        }


async def _candidates(documents: Documents, filters: Json, ctx: Context) -> list[Json]:
    """Reads no more tasks than the ids, the account and the statuses asked for allow."""
    if "task_ids" in filters:
        named = (documents.get(SUMMARIES, task_id) for task_id in set(filters["task_ids"]))
        return [task for task in await asyncio.gather(*named) if task]
    where: Json = {"owner": ctx.auth_info.principal if ctx.auth_info else ""}
    if ctx.account_id is not None:
        where["account_id"] = ctx.account_id
    if statuses := filters.get("status") or filters.get("statuses"):
        where["status"] = statuses
    return [task async for task in documents.each(SUMMARIES, where=where)]


def _page(
    tasks: list[Json], field: str, descending: bool, *, limit: int, cursor: str | None
) -> Page[Json]:
    """The cursor names a place in the order, so tasks that come and go shift nothing."""
    places = {f"{task[field]} {key_part(task['task_id'])}": task for task in tasks}
    order = sorted(places, reverse=descending)
    if cursor:
        last = position_in(cursor)
        order = [place for place in order if (place < last if descending else place > last)]
    following = cursor_at(order[limit - 1]) if len(order) > limit else None
    return Page([places[place] for place in order[:limit]], following, len(tasks))


def _visible(summary: Json, ctx: Context) -> bool:
    return (
        ctx.auth_info is not None
        and summary["owner"] == ctx.auth_info.principal
        and ctx.account_id in (None, summary["account_id"])
        and summary["task_type"] in schemas.task_types(ctx.adcp_version)
    )


def _shown(summary: Json) -> Json:
    return {name: value for name, value in summary.items() if name not in _PRIVATE}


def _domain(summary: Json, release: str) -> str:
    """A listing has fewer domains than there are protocols."""
    domains = ("signals",) if release == "3.0" else ("signals", "creative")
    return str(summary["protocol"]) if summary["protocol"] in domains else "media-buy"


def _matches(summary: Json, filters: Json) -> bool:
    for name, wanted in filters.items():
        moment, _, side = name.partition("_")
        if name in _EXACT_FILTERS:
            if summary[_EXACT_FILTERS[name]] not in (wanted if type(wanted) is list else [wanted]):
                return False
        elif moment in ("created", "updated") and side in ("after", "before"):
            gap = datetime.fromisoformat(summary[f"{moment}_at"]) - _moment(wanted, name)
            if gap.total_seconds() * (1 if side == "after" else -1) <= 0:
                return False
    return True


async def _mentioning(documents: Documents, tasks: list[Json], text: str) -> list[Json]:
    """The tasks with this text in their request or result."""
    escaped, found = jsontext.encode(text)[1:-1], []
    for start in range(0, len(tasks), _BATCH):
        batch = tasks[start : start + _BATCH]
        histories = await asyncio.gather(*(_history(documents, task) for task in batch))
        for task, history in zip(batch, histories, strict=True):
            if any(escaped in jsontext.encode(entry["data"]) for entry in history):
                found.append(task)
    return found


def _moment(text: str, name: str) -> datetime:
    try:
        return datetime.fromisoformat(text.upper())
    except ValueError:
        raise AdcpError("INVALID_REQUEST", "Not a usable time", field=f"filters.{name}") from None


async def _result(documents: Documents, summary: Json) -> Any:
    # A task may end between two reads, and a result beside an open status would mislead.
    if summary["status"] not in OPEN_STATUSES:
        return await documents.get(RESULTS, summary["task_id"])
    return None


async def _history(documents: Documents, summary: Json) -> list[Json]:
    request = (await load_details(documents, summary["task_id"])).call.shown_request
    history = [{"timestamp": summary["created_at"], "type": "request", "data": request}]
    if result := await _result(documents, summary):
        history.append({"timestamp": summary["updated_at"], "type": "response", "data": result})
    return history
