"""Stock: a month's calendar for each product that has a limit, and blocking days."""

from calendar import monthrange
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Self

from starlette.responses import Response

from adcp_http import paginate
from adcp_http.console import Pages, Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.media_buys import orders
from adcp_http.seller.pages import TEMPLATES, fields
from adcp_http.seller.pages.wording import Wording
from adcp_http.seller.stock import calendar
from adcp_http.seller.stock.reservations import PAST_KEPT

pages = Pages(TEMPLATES)

_PRODUCTS_SHOWN = 9
_ROWS = 15
_LAST_YEAR = 9000
_BROWSED_BACK = PAST_KEPT - timedelta(1)
"""A ledger forgets older days, which would then look free."""
_BROWSED_AHEAD = timedelta(550)


@dataclass(frozen=True)
class Month:
    first: date
    today: date

    @classmethod
    async def asked_for(cls, visit: Visit[Seller]) -> Self:
        today = await visit.server.catalogue.today()
        try:
            first = date.fromisoformat(f"{visit.query.get('month') or format(today, '%Y-%m')}-01")
        except ValueError:
            raise ValueError(f"There is no such month: write it as {today:%Y-%m}") from None
        if first <= today - _BROWSED_BACK or first.year > _LAST_YEAR:
            raise LookupError(f"Stock is shown for {_BROWSED_BACK.days} days back at most")
        return cls(first, today)

    @property
    def last(self) -> date:
        return self.first.replace(day=monthrange(self.first.year, self.first.month)[1])

    @property
    def earlier(self) -> str | None:
        first = (self.first - timedelta(1)).replace(day=1)
        return f"{first:%Y-%m}" if first > self.today - _BROWSED_BACK else None

    @property
    def later(self) -> str | None:
        first = self.last + timedelta(1)
        return f"{first:%Y-%m}" if first < self.today + _BROWSED_AHEAD else None


@pages.page("/stock", nav="Stock", icon="calendar")
async def products(visit: Visit[Seller]) -> Response:
    month, cursor = await Month.asked_for(visit), visit.paging["cursor"]
    found = await calendar.calendar(
        visit.server, month.first, month.last, limit=_PRODUCTS_SHOWN, cursor=cursor
    )
    return visit.render("seller/stock.html", products=found, month=month)


@pages.page("/stock/{id}")
async def product(visit: Visit[Seller], id: str) -> Response:
    month = await Month.asked_for(visit)
    [found] = await calendar.calendar(visit.server, month.first, month.last, product_id=id)
    blocks_first = sorted(found.taken, key=lambda each: (each.kind != "block", each.first))
    taken = paginate(blocks_first, limit=_ROWS, cursor=visit.paging["cursor"])
    booked = await orders.named(visit.server, {each.id for each in taken if each.kind == "order"})
    say = await Wording.of(visit)
    return visit.render(
        "seller/product_stock.html",
        product=found,
        month=month,
        taken=taken,
        titles={each["media_buy_id"]: say.title(each) for each in booked},
        tasks={e.id for e in taken if e.kind == "hold" and await visit.server.tasks.get(e.id)},
        shown=await calendar.block_ids(visit.server, id),
    )


@pages.action("/stock/{id}/block")
async def block(visit: Visit[Seller], id: str) -> Response:
    visit.require_unchanged(await calendar.block_ids(visit.server, id))
    first = fields.day(visit, "first_day")
    last = fields.day(visit, "last_day") if visit.field("last_day") else first
    await calendar.block(
        visit.server,
        id,
        first,
        last,
        daily_impressions=fields.count(visit, "impressions"),
        note=visit.field("note") or None,
    )
    today = await visit.server.catalogue.today()
    to = visit.url("/stock/{id}", id=id, month=f"{max(first, today):%Y-%m}")
    return visit.done(f"Blocked: {visit.formats.until(first, last)}", to)


@pages.action("/stock/{id}/blocks/{block_id}/remove")
async def unblock(visit: Visit[Seller], id: str, block_id: str) -> Response:
    if block_id not in await calendar.block_ids(visit.server, id):
        raise LookupError("That block has already been removed")
    detail = f"What is blocked on {visit.shown} goes on sale at once, and any buyer can take it."
    visit.confirm("Remove this block?", detail, button="Yes, unblock", danger=False)
    await calendar.unblock(visit.server, id, block_id)
    return visit.done(f"On sale again: {visit.shown}")
