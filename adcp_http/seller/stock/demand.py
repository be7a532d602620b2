"""What a buy takes of each product's stock, day by day."""

from datetime import date
from zoneinfo import ZoneInfo

from adcp_http.seller import clock
from adcp_http.seller.media_buys.buys import Buy, Package
from adcp_http.seller.stock.ledger import WHOLE_DAY
from adcp_http.seller.stock.spans import DAY, Span, runs, within


def impressions_of(package: Package) -> float | None:
    """Its goal, or what its budget buys if that is less. None if neither tells."""
    price = package.terms.price
    rate = price.get("fixed_price", package.bid_price) if price["pricing_model"] == "cpm" else None
    known = [package.impressions, rate and package.budget / rate * 1000]
    return min(filter(None, known), default=None)


def products_touched(before: Buy | None, after: Buy) -> list[str]:
    changed = _asked(after) ^ (_asked(before) if before else set())
    return sorted({product_id for product_id, *_ in changed if product_id})


def unchanged(before: Buy, after: Buy) -> list[str]:
    """The ids of the packages that ask for just what they did."""
    same = [package_id for _, package_id, *_ in _asked(before) & _asked(after)]
    return sorted(same + canceled(before))


def canceled(buy: Buy) -> list[str]:
    return [package.package_id for package in buy.packages if _is_off(package, buy)]


def spread_evenly(buy: Buy, product_id: str, zone: ZoneInfo) -> dict[str, list[Span]]:
    """Stands for what was booked, where no ledger has kept that."""
    whole = {
        package.package_id: _spread(package, [], *_days_of(package, buy, zone))
        for package in buy.packages
        if package.product_id == product_id
    }
    return spans_of(buy, product_id, whole, zone, date.min + DAY)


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
        first, last = _days_of(package, buy, zone)
        past = within(had, first, min(last, today - DAY))
        if past and had[-1].last != last:  # A new end is how it makes up for days that it lost.
            ran = runs(Span(day, day, 0) for day in package.days_run(zone))
            past = [span for days in ran for span in within(past, *days)]
        spans[package.package_id] = past + _spread(package, past, max(first, today), last)
    return spans


def _days_of(package: Package, buy: Buy, zone: ZoneInfo) -> tuple[date, date]:
    start, end = buy.flight_of(package)
    return clock.day_of(start, zone), clock.last_day(end, zone)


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
