"""Tasks: what buyers asked for, to approve or reject."""

import asyncio

from starlette.responses import Response

from adcp_http.console.formats import words
from adcp_http.console.forms import digest
from adcp_http.console.pages.replies import reply_in
from adcp_http.console.registry import Need, Pages, TaskView
from adcp_http.console.visit import PAGE_SIZE, Visit
from adcp_http.core.call import fit_to_show
from adcp_http.core.errors import AdcpError
from adcp_http.core.tasks.completion import MayHaveActed, Task
from adcp_http.core.tasks.records import OPEN_STATUSES
from adcp_http.server import AdcpServer

pages = Pages()

_TITLES = {
    "create_media_buy": "New order",
    "buy_products": "New order",
    "update_media_buy": "Change to an order",
    "control_media_buy": "Change to an order",
    "sync_creatives": "New creatives",
}
_TABS = {"": "Waiting", "completed": "Completed", "rejected": "Rejected", "failed": "Failed"}
_MAY_HAVE_ACTED = "An earlier try may have taken effect. Find out whether it did, and say so below"


@pages.needs
async def waiting(visit: Visit[AdcpServer]) -> list[Need]:
    found = await visit.server.tasks.page(status="submitted", limit=PAGE_SIZE + 1)
    return [
        Need(title, visit.url("/tasks/{id}", id=task.id), task.created_at, "To approve", by, "info")
        for task, title in zip(found, await _titles(visit, found.items), strict=True)
        for by in [f"From {task.principal}"]
    ]


@pages.page("/tasks", nav="Tasks", icon="tasks")
async def tasks(visit: Visit[AdcpServer]) -> Response:
    found = await visit.server.tasks.page(status=visit.query.get("status"), **visit.paging)
    titles = dict(zip((task.id for task in found), await _titles(visit, found.items), strict=True))
    return visit.render("console/tasks.html", tasks=found, titles=titles, tabs=_TABS)


@pages.page("/tasks/{id}")
async def task(visit: Visit[AdcpServer], id: str) -> Response:
    found = await _find(visit, id)
    view = await _view(visit, found)
    tool = visit.server.tools.get(found.tool)
    return visit.render(
        "console/task.html",
        task=found,
        title=await _title(visit, found),
        view=view,
        shown=_shown(found, view),
        request=fit_to_show(found.request),
        is_open=found.status in OPEN_STATUSES,
        can_approve=bool(visit.site.hooks("approve") or (tool and tool.approve)),
        past=await visit.server.actions.list(target=id, limit=PAGE_SIZE),
    )


@pages.action("/tasks/{id}/approve")
async def approve(visit: Visit[AdcpServer], id: str) -> Response:
    found, view = await _as_shown(visit, id)
    title, again = await _title(visit, found), bool(visit.field("no_effect"))
    detail = f"{title}, from {found.principal}. It goes ahead at once, and the buyer is told."
    visit.confirm("Approve this?", detail, button="Yes, approve", danger=False)
    try:
        if (hooks := visit.site.hooks("approve")) and not again:
            await hooks[-1](visit, found, view and view.shown)
        else:
            await visit.server.tasks.approve(id, again=again)
    except MayHaveActed:
        raise ValueError(_MAY_HAVE_ACTED) from None
    return visit.done(f"Approved: {title}", visit.url("/tasks"))


@pages.action("/tasks/{id}/reject")
async def reject(visit: Visit[AdcpServer], id: str) -> Response:
    (found, _), reason = await _as_shown(visit, id), visit.field("reason", required=True)
    title, no_effect = await _title(visit, found), bool(visit.field("no_effect"))
    detail = f"{title}, from {found.principal}. The buyer is told: “{reason}”"
    visit.confirm("Reject this?", detail, button="Yes, reject")
    try:
        if (hooks := visit.site.hooks("reject")) and not no_effect:
            await hooks[-1](visit, found, reason)
        else:
            error = AdcpError("TERMS_REJECTED", reason, no_effect=no_effect)
            await visit.server.tasks.reject(id, error)
    except MayHaveActed:
        raise ValueError(_MAY_HAVE_ACTED) from None
    return visit.done(f"Rejected: {title}", visit.url("/tasks"))


@pages.action("/tasks/{id}/complete")
async def complete(visit: Visit[AdcpServer], id: str) -> Response:
    found, _ = await _as_shown(visit, id)
    with reply_in(visit, required=True) as reply:
        detail = f"{found.principal} gets this reply, and nothing is run."
        visit.confirm("Complete this task?", detail, button="Yes, complete it", danger=False)
        await visit.server.tasks.complete(id, reply)
    return visit.done(f"Completed: {await _title(visit, found)}", visit.url("/tasks"))


async def _find(visit: Visit[AdcpServer], id: str) -> Task:
    if found := await visit.server.tasks.get(id):
        return found
    raise LookupError("There is no such task. One that has ended is kept only for a time")


async def _as_shown(visit: Visit[AdcpServer], id: str) -> tuple[Task, TaskView | None]:
    if (found := await _find(visit, id)).status not in OPEN_STATUSES:
        raise LookupError(f"This task has already been {found.status}, so nothing was done")
    visit.require_unchanged(_shown(found, view := await _view(visit, found)))
    return found, view


def _shown(task: Task, view: TaskView | None) -> str:
    return digest([task.created_at, task.begun, view and view.shown])


async def _view(visit: Visit[AdcpServer], task: Task) -> TaskView | None:
    for hook in visit.site.hooks("task_view"):
        view: TaskView | None = await hook(visit, task)
        if view is not None:
            return view
    return None


async def _title(visit: Visit[AdcpServer], task: Task) -> str:
    for hook in visit.site.hooks("task_title"):
        if title := await hook(visit, task):
            return str(title)
    what, brand = _TITLES.get(task.tool) or words(task.tool), task.request.get("brand")
    return f"{what} for {brand['domain']}" if type(brand) is dict and "domain" in brand else what


async def _titles(visit: Visit[AdcpServer], tasks: list[Task]) -> list[str]:
    return await asyncio.gather(*(_title(visit, task) for task in tasks))
