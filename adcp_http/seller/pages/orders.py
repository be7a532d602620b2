"""Orders: the list, one order with its delivery, and stopping it."""

import asyncio

from markupsafe import Markup
from starlette.responses import Response

from adcp_http import Json, Page, paginate
from adcp_http.console import Need, Pages, Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.delivery import pacing
from adcp_http.seller.delivery.pacing import Pace
from adcp_http.seller.media_buys import export, orders
from adcp_http.seller.pages import TEMPLATES
from adcp_http.seller.pages.wording import Wording

pages = Pages(TEMPLATES)

_BEHIND = "behind"
_TABS = {
    "": ("Open", orders.OPEN),
    _BEHIND: ("Behind", orders.OPEN),
    "pending": ("Not started", ("pending_creatives", "pending_start")),
    "active": ("Active", ("active",)),
    "paused": ("Paused", ("paused",)),
    "completed": ("Completed", ("completed",)),
    "canceled": ("Canceled", ("canceled",)),
    "all": ("All", ()),
}
_FEW = 5
_ROWS = 15
"""Fewer than in other lists, since each row works out its delivery."""
_PACKAGES_SHOWN = 8


@pages.needs
async def falling_behind(visit: Visit[Seller]) -> list[Need]:
    say, needs = await Wording.of(visit), []
    for order in await _with_pace(visit, await _behind(visit, limit=_FEW)):
        for kind in order["troubles"][:1]:
            detail = f"From {order['buyer']}, {say.flight(order)}"
            url = visit.url("/orders/{id}", id=order["media_buy_id"])
            needs.append(Need(say.title(order), url, order["known_on"], kind, detail))
    return needs


@pages.buyer_section
async def latest_of_buyer(visit: Visit[Seller], buyer: str) -> Markup | None:
    if not (found := await orders.search(visit.server, buyer=buyer, limit=_FEW)):
        return None
    say = await Wording.of(visit)
    return visit.fragment("seller/buyer_orders.html", orders=found, buyer=buyer, say=say)


@pages.page("/orders", nav="Orders", icon="orders")
async def listed(visit: Visit[Seller]) -> Response:
    cursor = visit.paging["cursor"]
    if id := visit.query.get("id", "").strip():
        found = Page(await orders.named(visit.server, [id]), None)
    elif visit.query.get("status") == _BEHIND:
        found = await _behind(visit, limit=_ROWS, cursor=cursor)
    else:
        statuses, buyer = _wanted(visit)
        found = await orders.search(
            visit.server, statuses=statuses, buyer=buyer, limit=_ROWS, cursor=cursor
        )
    return visit.render(
        "seller/orders.html",
        page=found,
        orders=await _with_pace(visit, found),
        tabs={name: label for name, (label, _) in _TABS.items()},
        say=await Wording.of(visit),
    )


@pages.page("/orders/export")
async def as_csv(visit: Visit[Seller]) -> Response:
    statuses, buyer = _wanted(visit)
    return visit.download("orders.csv", export.as_csv(visit.server, statuses, buyer=buyer))


@pages.page("/orders/{id}")
async def order(visit: Visit[Seller], id: str) -> Response:
    found = await orders.order(visit.server, id)
    paces = await pacing.pace_if_known(visit.server, id, every_day=True)
    return visit.render(
        "seller/order.html",
        order=found | _standing(found, paces),
        packages=paginate(found["packages"], limit=_PACKAGES_SHOWN, cursor=visit.paging["cursor"]),
        paces={each.package_id: each for each in paces or ()},
        is_open=found["status"] in orders.OPEN,
        past=await visit.server.actions.list(target=id, limit=2 * _FEW),
        longest_reason=orders.LONGEST_REASON,
        say=await Wording.of(visit),
    )


@pages.action("/orders/{id}/pause")
async def pause(visit: Visit[Seller], id: str) -> Response:
    await _as_shown(visit, id)
    reason = visit.field("reason", required=True)
    await orders.pause(visit.server, id, reason, revision=visit.shown)
    return visit.done("Paused. Stop it in your ad server too")


@pages.action("/orders/{id}/resume")
async def resume(visit: Visit[Seller], id: str) -> Response:
    await _as_shown(visit, id)
    await orders.resume(visit.server, id, revision=visit.shown)
    return visit.done("The pause is lifted")


@pages.action("/orders/{id}/cancel")
async def cancel(visit: Visit[Seller], id: str) -> Response:
    found, reason = await _as_shown(visit, id), visit.field("reason", required=True)
    detail = (
        f"{(await Wording.of(visit)).title(found)}, from {found['buyer']}, ends now. What has run "
        f"is still billed. The buyer is told: “{reason}”"
    )
    visit.confirm("Cancel this order?", detail, button="Yes, cancel it")
    await orders.cancel(visit.server, id, reason, revision=visit.shown)
    return visit.done("Canceled. Stop it in your ad server too")


async def _as_shown(visit: Visit[Seller], id: str) -> Json:
    found = await orders.order(visit.server, id)
    visit.require_unchanged(found["revision"])
    return found


def _wanted(visit: Visit[Seller]) -> tuple[tuple[str, ...], str | None]:
    if (tab := visit.query.get("status", "")) not in _TABS:
        raise LookupError("There is no such list of orders")
    return _TABS[tab][1], visit.query.get("buyer", "").strip() or None


async def _behind(visit: Visit[Seller], *, limit: int, cursor: str | None = None) -> Page[Json]:
    ids = paginate(await pacing.last_found_behind(visit.server.shared), limit=limit, cursor=cursor)
    return Page(await orders.named(visit.server, ids), ids.cursor)


async def _with_pace(visit: Visit[Seller], page: Page[Json]) -> list[Json]:
    ids = (each["media_buy_id"] for each in page)
    paces = await asyncio.gather(*(pacing.pace_if_known(visit.server, id) for id in ids))
    return [each | _standing(each, found) for each, found in zip(page, paces, strict=True)]


def _standing(order: Json, paces: list[Pace] | None) -> Json:
    reported = (each.days[-1].date for each in paces or () if each.days)
    return {
        "spend": None if paces is None else sum(each.spend for each in paces),
        "known_on": max(reported, default=order["start_time"]),
        "troubles": pacing.troubles(paces or []) if order["status"] in orders.OPEN else [],
    }
