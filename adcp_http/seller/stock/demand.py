"""What a buy takes of each product's stock, day by day."""

from datetime import date
from zoneinfo import ZoneInfo

from adcp_http.seller import clock
from adcp_http.seller.media_buys.buys import Buy, Package
from adcp_http.seller.stock.ledger import WHOLE_DAY
from adcp_http.seller.stock.spans import DAY, Span, within


def impressions_of(package: Package) -> float | None:
    """Its goal, or what its budget buys if that is less. None if neither tells."""
    price = package.terms.price
    rate = price.get("fixed_price", package.bid_price) if price["pricing_model"] == "cpm" else None
    known = [package.impressions, rate and package.budget / rate * 1000]
    return min(filter(None, known), default=None)


def products_touched(before: Buy | None, after: Buy) -> list[str]:
    changed = _asked(after) ^ (_asked(before) if before else set())
    return sorted({product_id for product_id, *_ in changed if product_id})


def spans_of(
    buy: Buy, product_id: str, booked: dict[str, list[Span]], zone: ZoneInfo, today: date
) -> dict[str, list[Span]]:
    """By package. Past days keep what was `booked`, and the rest is spread over those to come."""
    spans = {}
    for package in buy.packages:
        if package.product_id != product_id:
            continue
        had = booked.get(package.package_id, [])
        if _is_off(package, buy):
            last_run = max(package.days_run(zone), default=date.min)
            spans[package.package_id] = within(had, date.min, last_run)
            continue
        start, end = buy.flight_of(package)
        first, last = clock.day_of(start, zone), clock.last_day(end, zone)
        past = within(had, first, min(last, today - DAY))
        spans[package.package_id] = past + _spread(package, past, max(first, today), last)
    return spans


def _spread(package: Package, past: list[Span], first: date, last: date) -> list[Span]:
    if first > last:
        return []
    whole = Span(first, last, WHOLE_DAY)
    if (total := impressions_of(package)) is None:
        return [whole]
    rest = total - sum(max(span.amount, 0) * span.days for span in past)
    return [whole._replace(amount=max(rest, 0) / whole.days)]


def _is_off(package: Package, buy: Buy) -> bool:
    return bool(package.canceled) or buy.status in ("canceled", "rejected")


def _asked(buy: Buy) -> set[tuple[str | None, str, tuple[str, str], float | None]]:
    return {
        (package.product_id, package.package_id, buy.flight_of(package), impressions_of(package))
        for package in buy.packages
        if not _is_off(package, buy)
    }
