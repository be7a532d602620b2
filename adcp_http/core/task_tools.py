"""The tools with which a buyer polls and lists its own tasks."""

from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import Any

from adcp_http import jsontext
from adcp_http.core import schemas
from adcp_http.core.context import Context
from adcp_http.core.documents import Documents
from adcp_http.core.errors import AdcpError
from adcp_http.core.paging import paginate, paging
from adcp_http.core.task_records import SUMMARIES, load_details, task_documents
from adcp_http.core.tasks import RESULTS
from adcp_http.core.transaction import Transaction
from adcp_http.jsontext import Json

_PRIVATE = ("owner", "account_id")
_EXACT_FILTERS = {
    "status": "status", "statuses": "status", "task_type": "task_type", "task_types": "task_type",
    "protocol": "protocol", "protocols": "protocol", "task_ids": "task_id",
    "has_webhook": "has_webhook",
}  # fmt: skip


class TaskTools:
    def __init__(self, begin: Callable[[], Transaction]) -> None:
        self._begin = begin

    def by_name(self) -> dict[str, Callable[..., Any]]:
        """3.0 has the names with a slash; 3.1 added the others."""
        return {
            "get_task_status": self.poll,
            "list_tasks": self.list,
            "tasks/get": self.poll,
            "tasks/list": self.list,
        }

    async def poll(self, request: Json, ctx: Context) -> Json:
        documents, task_id = task_documents(self._begin()), request["task_id"]
        summary = await documents.get(SUMMARIES, task_id)
        if summary is None or not _visible(summary, ctx):
            raise AdcpError("REFERENCE_NOT_FOUND", "There is no such task", field="task_id")
        reply = _shown(summary)
        # 3.0 has no way to ask for the result, and no other way to poll for it.
        wanted = request.get("include_result", ctx.adcp_version == "3.0")
        if wanted and (result := await documents.get(RESULTS, task_id)):
            reply["result"] = result
        if request.get("include_history"):
            reply["history"] = await _history(documents, summary)
        return reply

    async def list(self, request: Json, ctx: Context) -> Json:
        documents = task_documents(self._begin())
        filters, sort = request.get("filters", {}), request.get("sort", {})
        field, direction = sort.get("field", "created_at"), sort.get("direction", "desc")
        owner = ctx.auth_info.principal if ctx.auth_info else ""
        found = [
            summary
            async for summary in documents.each(SUMMARIES, where={"owner": owner})
            if _visible(summary, ctx) and await _matches(documents, summary, filters)
        ]
        found.sort(key=lambda task: (task[field], task["task_id"]), reverse=direction == "desc")
        page = paginate(found, **paging(request))
        return {
            "query_summary": {
                "total_matching": len(found),
                "returned": len(page),
                "status_breakdown": dict(Counter(task["status"] for task in found)),
                "filters_applied": list(filters),
                "sort_applied": {"field": field, "direction": direction},
            },
            "tasks": [_shown(task) | {"domain": _domain(task, ctx.adcp_version)} for task in page],
            "pagination": page.pagination,
        }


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


async def _matches(documents: Documents, summary: Json, filters: Json) -> bool:
    for name, wanted in filters.items():
        moment, _, side = name.partition("_")
        if name in _EXACT_FILTERS:
            if summary[_EXACT_FILTERS[name]] not in (wanted if type(wanted) is list else [wanted]):
                return False
        elif moment in ("created", "updated") and side in ("after", "before"):
            gap = datetime.fromisoformat(summary[f"{moment}_at"]) - _moment(wanted, name)
            if gap.total_seconds() * (1 if side == "after" else -1) <= 0:
                return False
    if (text := filters.get("context_contains")) is None:
        return True
    request = (await load_details(documents, summary["task_id"])).call.request
    return text in jsontext.encode(request.get("context", {})).decode()


def _moment(text: str, name: str) -> datetime:
    try:
        return datetime.fromisoformat(text.upper())
    except ValueError:
        raise AdcpError("INVALID_REQUEST", "Not a usable time", field=f"filters.{name}") from None


async def _history(documents: Documents, summary: Json) -> list[Json]:
    request = (await load_details(documents, summary["task_id"])).call.request
    request = {name: value for name, value in request.items() if not _holds_secrets(name)}
    history = [{"timestamp": summary["created_at"], "type": "request", "data": request}]
    if result := await documents.get(RESULTS, summary["task_id"]):
        history.append({"timestamp": summary["updated_at"], "type": "response", "data": result})
    return history


def _holds_secrets(field: str) -> bool:
    return field == "push_notification_config" or field.endswith("_webhook")
