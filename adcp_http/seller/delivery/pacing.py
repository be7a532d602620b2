"""How an order's delivery stands to its goal, and the job that finds the orders that are behind."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial

from msgspec import Struct

from adcp_http import Documents, each_item, round_money, to_decimal
from adcp_http.seller import clock
from adcp_http.seller.delivery.figures import total
from adcp_http.seller.delivery.orders import Books, live_order
from adcp_http.seller.delivery.spend import PackageDelivery, spend_of
from adcp_http.seller.media_buys import buys, fees

log = logging.getLogger(__name__)

CHECK_EVERY_SECONDS = 3600
MOST_KEPT = 1000

_WAIT_SECONDS = 5
_FOUND = "upkeep", "orders_behind"
_ON_TRACK = Decimal("0.9")
_DAYS_TO_REPORT = 2
_TROUBLES = {
    "late_to_start": "Late to start",
    "under_delivering": "Under-delivering",
    "figures_overdue": "Figures overdue",
}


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


def troubles(paces: Sequence[Pace]) -> list[str]:
    """What is wrong with any of an order's packages, worst first."""
    return [words for name, words in _TROUBLES.items() if any(getattr(p, name) for p in paces)]


async def pace_if_known(
    seller: Books, media_buy_id: str, *, every_day: bool = False
) -> list[Pace] | None:
    """None if the ad server fails or hangs, so that an order can be seen and stopped even then."""
    try:
        async with asyncio.timeout(_WAIT_SECONDS):
            return await pace(seller, media_buy_id, every_day=every_day)
    except Exception:
        log.exception("The delivery of %s could not be read", media_buy_id)
        return None


async def find_behind(seller: Books) -> None:
    found: list[str] = []
    search = partial(seller.shared.search, buys.OWNERS, buys.EVERYONE, sort="created_at")
    async for entry in each_item(partial(search, where={"status": buys.OPEN})):
        if troubles(await pace_if_known(seller, entry["media_buy_id"]) or ()):
            found.append(entry["media_buy_id"])
            if len(found) == MOST_KEPT:
                break
    await seller.shared.put(*_FOUND, found)


async def last_found_behind(shared: Documents) -> list[str]:
    """Their ids, oldest first. Some may have caught up since."""
    return await shared.get(*_FOUND) or []
