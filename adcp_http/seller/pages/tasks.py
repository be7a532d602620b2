"""Requests that wait for approval, in the publisher's words."""

import asyncio
from typing import Any

from adcp_http import AdcpError, Json, Task
from adcp_http.console import Pages, TaskView, Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.creatives import library, verdicts
from adcp_http.seller.media_buys import orders, waiting
from adcp_http.seller.pages import TEMPLATES
from adcp_http.seller.pages.wording import Wording

pages = Pages(TEMPLATES)

_TOOLS = ("create_media_buy", "buy_products", "update_media_buy", "control_media_buy")
_DECIDED_ON = ("revision", "problem", "billed_to", "payment_terms", "total_budget")


@pages.task_title
async def title(visit: Visit[Seller], task: Task) -> str | None:
    request = await _waiting(visit, task)
    if request is None or "currency" not in request:
        return None
    name = (await Wording.of(visit)).title(request.get("before", request))
    if request["kind"] == "change":
        return f"Change to {name}"
    value = visit.formats.money(request["total_budget"], request["currency"])
    return f"New order for {name}, {value}"


@pages.task_view
async def view(visit: Visit[Seller], task: Task) -> TaskView | None:
    say = await Wording.of(visit)
    if (request := await _waiting(visit, task)) is None:
        if task.sandbox or not (id := (task.result or {}).get("media_buy_id")):
            return None
        return TaskView(visit.fragment("seller/approved.html", id=id))
    creatives = await _creatives(visit.server, task)
    body = visit.fragment("seller/request.html", request=request, creatives=creatives, say=say)
    return TaskView(body, {name: request.get(name) for name in _DECIDED_ON})


@pages.approve
async def approve(visit: Visit[Seller], task: Task, shown: Any) -> None:
    if await _is_order(visit.server, task):
        await orders.approve(visit.server, task.id, revision=shown and shown["revision"])
    else:
        await visit.server.tasks.approve(task.id)


@pages.reject
async def reject(visit: Visit[Seller], task: Task, reason: str) -> None:
    if await _is_order(visit.server, task):
        await orders.reject(visit.server, task.id, reason)
    else:
        await visit.server.tasks.reject(task.id, AdcpError("TERMS_REJECTED", reason))


async def _is_order(seller: Seller, task: Task) -> bool:
    """A test's task is not, nor is that of a tool which someone has added to the seller."""
    return not task.sandbox and (
        task.tool in _TOOLS or await waiting.read(seller.shared, task.id) is not None
    )


async def _waiting(visit: Visit[Seller], task: Task) -> Json | None:
    if task.result is not None or not await _is_order(visit.server, task):
        return None
    try:
        return await orders.request(visit.server, task.id)
    except LookupError:  # It has just ended.
        return None


async def _creatives(seller: Seller, task: Task) -> list[Json]:
    """Those that the request names, as they are in the buyer's library now."""
    ids = {
        creative["creative_id"]: None
        for listed in ("packages", "new_packages", "purchases")
        for package in task.request.get(listed, ())
        for named in ("creatives", "creative_assignments")
        for creative in package.get(named, ())
    }
    keys = (library.key_in(task.account_id, id) for id in ids)
    found = await asyncio.gather(*(verdicts.about(seller, task.principal, key) for key in keys))
    return list(filter(None, found))
