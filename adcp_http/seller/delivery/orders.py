"""Orders with their delivery, outside a call: what has run, and how that stands to its goal."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Protocol

from msgspec import Struct

from adcp_http import AuthInfo, Documents, Json, each_item, round_money, to_decimal
from adcp_http.seller import clock
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.delivery.figures import BuyContext, total
from adcp_http.seller.delivery.reports import Delivery
from adcp_http.seller.delivery.spend import PackageDelivery, spend_of
from adcp_http.seller.invoices import ledger
from adcp_http.seller.invoices.ledger import Billed
from adcp_http.seller.media_buys import buys, directory, fees
from adcp_http.seller.media_buys.buys import Buy

_ON_TRACK = Decimal("0.9")
_DAYS_TO_REPORT = 2


class Books(Protocol):
    """The parts of a `Seller` that say what has run and what it costs."""

    catalogue: LiveCatalogue
    delivery: Delivery

    @property
    def shared(self) -> Documents: ...

    def store_for(self, principal: str) -> Documents: ...


@dataclass(frozen=True)
class Order:
    principal: str
    buy: Buy
    packages: list[PackageDelivery]
    from_ad_server: bool
    billed: list[Billed]


async def read_order(
    seller: Books, id: str, shared: Documents, store_for: Callable[[str], Documents]
) -> Order | None:
    """Through these documents, so that a transaction notices if any of it changes."""
    if not (found := await directory.find(shared, store_for, id)):
        return None
    principal, buy = found
    return await _order(seller, principal, buy, store_for(principal), shared)


async def _order(
    seller: Books, principal: str, buy: Buy, store: Documents, shared: Documents
) -> Order:
    ctx = BuyContext(AuthInfo(principal), buy.account_id, store, shared)
    packages = await seller.delivery.of(buy, ctx)
    billed = await ledger.billed(store, buy.media_buy_id)
    return Order(principal, buy, packages, bool(seller.delivery.ad_server), billed)


async def live_order(seller: Books, id: str) -> Order:
    if (order := await read_order(seller, id, seller.shared, seller.store_for)) is None:
        raise directory.not_found(id)
    return order


async def basis_of(seller: Books) -> str:
    """The settings that decide what an ended buy costs. It is settled only while they stay."""
    zone = (await seller.catalogue.current()).publisher.zone
    return f"{'ad server' if seller.delivery.ad_server else 'recorded'} {zone.key}"


async def unsettled_orders(
    seller: Books, principal: str | None = None, month: str | None = None
) -> AsyncIterator[Order]:
    """Live buys that may have something to bill, or a note in `month`'s drafts, oldest first."""
    entries = [e async for e in _unsettled(seller, month) if principal in (None, e["principal"])]
    async for some in directory.buys_of(seller.store_for, entries):
        reads = (_order(seller, by, buy, seller.store_for(by), seller.shared) for by, buy in some)
        for order in await asyncio.gather(*reads):
            yield order


async def _unsettled(seller: Books, month: str | None) -> AsyncIterator[Json]:
    """The index comes last, since a buy that leaves one of the other lists meanwhile joins it."""
    shared = seller.shared
    await directory.add_earlier(shared, seller.store_for)
    search = partial(shared.search, buys.OWNERS, sort="created_at", limit=500)
    bases = {each.get("settled_on") for each, _ in await shared.counts(buys.OWNERS, buys.EVERYONE)}
    if others := bases - {None, await basis_of(seller)}:
        async for entry in each_item(partial(search, buys.EVERYONE, where={"settled_on": others})):
            yield entry
    if month:
        async for entry in each_item(partial(search, buys.scope_noted_in(month))):
            yield entry
    async for entry in shared.each(buys.OWNERS, where=buys.UNSETTLED):
        yield entry


class Day(Struct, frozen=True):
    date: str
    impressions: int
    clicks: int
    spend: Decimal
    is_final: bool
    delivered: Decimal
    """So far, in the goal's metric."""
    expected: Decimal
    """By the end of this day, at an even pace."""


class Pace(Struct, frozen=True, kw_only=True):
    package_id: str
    product_id: str | None
    currency: str
    goal_metric: str
    """`impressions` if the buyer ordered a number of them, else `spend`."""
    goal: Decimal
    delivered: Decimal
    expected: Decimal
    """By the end of the last day that has figures."""
    spend: Decimal
    final_through: str | None
    late_to_start: bool
    """Its start has passed, and it has not run."""
    figures_overdue: bool
    """It ran two or more days ago, after the last day that has figures."""
    under_delivering: bool
    """It has less than nine tenths of what was expected."""
    days: list[Day]


async def pace(seller: Books, media_buy_id: str, *, every_day: bool = True) -> list[Pace]:
    """Each package's delivery against its goal, with every day or only the latest."""
    order = await live_order(seller, media_buy_id)
    return [_pace(each, every_day) for each in order.packages]


def _pace(delivery: PackageDelivery, every_day: bool) -> Pace:
    buy, package, zone = delivery.buy, delivery.package, delivery.zone
    metric = "impressions" if package.impressions else "spend"
    goal = to_decimal(package.impressions or fees.fee(buy, package) or package.budget)
    start, end = map(datetime.fromisoformat, buy.flight_of(package))
    first = 0 if every_day else -1
    days, delivered = [], to_decimal(total(delivery.charged[:first])[metric])
    for row in delivery.charged[first:]:
        metrics = total([row])
        delivered += to_decimal(metrics[metric])
        following = datetime.fromisoformat(row.date).replace(tzinfo=zone) + timedelta(1)
        until = min(following, end, datetime.fromisoformat(clock.now()))
        due = goal * to_decimal(max((until - start) / (end - start), 0))
        expected = round(due, 0) if package.impressions else round_money(due, buy.currency)
        counts = int(metrics["impressions"]), int(metrics.get("clicks", 0))
        cost = round_money(metrics["spend"], buy.currency)
        days.append(Day(row.date, *counts, cost, bool(row.finalized_at), delivered, expected))
    expected = days[-1].expected if days else Decimal(0)
    overdue = (clock.today(zone) - timedelta(_DAYS_TO_REPORT)).isoformat()
    reported = delivery.rows[-1].date if delivery.rows else ""
    is_wanted = not (package.canceled or buy.status in ("canceled", "rejected"))
    return Pace(
        package_id=package.package_id,
        product_id=package.product_id,
        currency=buy.currency,
        goal_metric=metric,
        goal=goal,
        delivered=delivered,
        expected=expected,
        spend=round_money(spend_of(delivery.charged), buy.currency),
        final_through=delivery.final_through or None,
        late_to_start=is_wanted
        and not delivery.days_run
        and buy.flight_of(package)[0] <= clock.now(),
        figures_overdue=any(reported < day <= overdue for day in delivery.days_run),
        under_delivering=is_wanted
        and delivered < expected * _ON_TRACK
        and not (delivery.has_fee and metric == "spend"),
        days=days,
    )
