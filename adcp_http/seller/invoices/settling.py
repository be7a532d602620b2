"""Sets aside the buys that have nothing left to bill, so that drafts need not read them."""

import asyncio
import logging
from contextlib import suppress

from adcp_http import AdcpServer, DocumentChanged
from adcp_http.seller import clock
from adcp_http.seller.delivery.orders import Books, Order, basis_of, read_order
from adcp_http.seller.invoices.charges import Charges
from adcp_http.seller.media_buys import buys, directory
from adcp_http.seller.media_buys.buys import Buy

log = logging.getLogger(__name__)

CHECK_EVERY_SECONDS = 3600

_DAYS_FOR_AD_SERVER = 62
"""It does not say when it corrects a figure, so it is asked for this long after a buy's end."""
_DAYS_REOPENED = 7
_WAIT_SECONDS = 30
_EVERY_MONTH = "9999-12"


async def settle_buys(server: AdcpServer, books: Books) -> None:
    """Walks the whole list, not its index, so that it also finds a buy that the index lacks."""
    basis = await basis_of(books)
    async for id, entry in server.shared.items(buys.OWNERS):
        if entry.get("settled_on") != basis:
            try:
                with suppress(DocumentChanged):  # The next run looks again.
                    await _settle(server, books, id)
            except Exception:
                log.exception("Whether %s is settled could not be found out", id)


async def reopen(server: AdcpServer, media_buy_id: str) -> None:
    """Has drafts read a buy again, for a week and then until all of it is billed."""
    async with server.transaction() as work:
        await work.shared.hold(buys.OWNERS, media_buy_id)
        if not (found := await directory.find(work.shared, work.store_for, media_buy_id)):
            raise directory.not_found(media_buy_id)
        until = clock.later(clock.now(), days=_DAYS_REOPENED)
        await buys.enlist(work.shared, *found, open_until=until)


async def _settle(server: AdcpServer, books: Books, id: str) -> None:
    """The commit fails if the buy, its figures or what it was billed have changed meanwhile."""
    async with server.transaction() as work:
        entry, basis = await work.shared.get(buys.OWNERS, id), await basis_of(books)
        if not entry or entry.get("open_until", "") > clock.now():
            return
        store = work.store_for(principal := entry["principal"])
        if not (buy := await buys.read(store, id)):
            return
        if _is_over(buy, _DAYS_FOR_AD_SERVER if books.delivery.ad_server else 0):
            async with asyncio.timeout(_WAIT_SECONDS):
                order = await read_order(books, id, work.shared, work.store_for)
            if order and _is_all_billed(order) and basis == await basis_of(books):
                noted = _months_noted(order)
                await buys.enlist(work.shared, principal, buy, settled_on=basis, noted_in=noted)
                return
        if entry.get("settled_on", "unknown") is not None:
            await buys.enlist(work.shared, principal, buy)


def _is_over(buy: Buy, days: int) -> bool:
    """Whether time alone can add nothing to it, and has not for so many days."""
    ends = [end for each in buy.packages for _, end in each.runs or ()]
    if not buy.has_ended:
        if ends or buy.status != "pending_creatives":
            return False
        # Well after a change that was begun before its end, and so would not list it again.
        ends.append(clock.later(buy.end_time, days=1))
    return clock.later(max([buy.updated_at, *ends]), days=days) <= clock.now()


def _is_all_billed(order: Order) -> bool:
    """A month's charges do not depend on later months, so this holds for each month's draft."""
    for each in order.packages:
        charges = Charges(order, each, _EVERY_MONTH)
        if charges.lines or any(note.may_follow for note in charges.left_out):
            return False
        if not (order.from_ad_server or all(row.finalized_at for row in each.rows)):
            return False  # A fee needs no figures, but these can still be made final.
    return True


def _months_noted(order: Order) -> set[str]:
    """Those whose drafts say why some of it is never billed."""
    months = set()
    for each in order.packages:
        if not each.days_run:  # Its start may be yet to come.
            months.add(f"{clock.day_of(order.buy.flight_of(each.package)[0], each.zone)}"[:7])
        for month in {row.date[:7] for row in each.rows}:
            if Charges(order, each, month).left_out:
                months.add(month)
    return months
