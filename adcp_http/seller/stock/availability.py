"""What a search with dates says of the stock that is left. It never says who has the rest."""

from datetime import date, datetime, time
from zoneinfo import ZoneInfo

from adcp_http import AdcpError, Json
from adcp_http.seller import clock
from adcp_http.seller.catalogue.products import Catalogue
from adcp_http.seller.stock.ledger import Capacity
from adcp_http.seller.stock.reservations import Stock, capacity_in
from adcp_http.seller.stock.spans import DAY, Span, bookable, in_words, runs, summed

_WITH_NO_END = 30 * DAY
_MOST_WINDOWS = 200


def has_dates(filters: Json) -> bool:
    return not filters.keys().isdisjoint(("start_date", "end_date", "availability_horizon"))


async def with_what_is_left(
    stock: Stock, catalogue: Catalogue, products: list[Json], filters: Json, release: str
) -> list[Json]:
    """Gives each limited product a forecast. For a flight, one that is sold out is left out."""
    first, last = days_asked(filters, catalogue)
    ledgers = await stock.ledgers(product["product_id"] for product in products)
    shown = []
    for product in products:
        id = product["product_id"]
        if id not in ledgers or not (capacity := capacity_in(catalogue, id)):
            shown.append(product)
            continue
        left = ledgers[id].left(capacity, max(first, catalogue.today), last)
        if any(bookable(span.amount) for span in left) or "availability_horizon" in filters:
            windows = _windows(left, first, last)
            zone = catalogue.publisher.zone if release >= "3.2" else None
            forecast = {
                "points": [_point(each, capacity, zone) for each in windows[:_MOST_WINDOWS]],
                "forecast_range_unit": "availability",
                "method": "estimate",
                "currency": product["pricing_options"][0]["currency"],
                "generated_at": clock.now(),
            }
            shown.append(product | {"forecast": forecast})
    return shown


def days_asked(filters: Json, catalogue: Catalogue) -> tuple[date, date]:
    if horizon := filters.get("availability_horizon"):
        start, end = (clock.in_utc(horizon[name], name) for name in ("start_time", "end_time"))
        zone = catalogue.publisher.zone
        first, last = clock.day_of(start, zone), clock.last_day(end, zone)
    else:
        first = _date(filters, "start_date") or catalogue.today
        last = _date(filters, "end_date") or clock.clamped(first + _WITH_NO_END)
    if last < first:
        message = f"The dates end before they start, which is on {first}"
        raise AdcpError("INVALID_REQUEST", message, field="end_date")
    return first, last


def _date(filters: Json, name: str) -> date | None:
    try:
        day = date.fromisoformat(filters[name]) if name in filters else None
    except ValueError:
        raise AdcpError("INVALID_REQUEST", "There is no such date", field=name) from None
    return day and clock.clamped(day)


def _windows(left: list[Span], first: date, last: date) -> list[Span]:
    """Every day is in one, and neighbours differ."""
    windows: list[Span] = []
    for span in summed([Span(first, last, 0), *left]):
        amount = bookable(span.amount)
        begins = windows.pop().first if windows and windows[-1].amount == amount else span.first
        windows.append(Span(begins, span.last, amount))
    return windows


def _point(window: Span, capacity: Capacity, zone: ZoneInfo | None) -> Json:
    """Before AdCP 3.2 a point has no dates but those in its label."""
    status = "available" if window.amount else "unavailable"
    impressions = {"impressions": {"mid": int(window.amount) * window.days}}
    point: Json = {
        "label": f"{in_words(runs([window]))}: {status}",
        "metrics": impressions if capacity.impressions or not window.amount else {},
    }
    if zone:
        start, end = (
            datetime.combine(day, time(), zone).isoformat()
            for day in (window.first, window.last + DAY)
        )
        dimensions = [{"kind": "time", "start_time": start, "end_time": end}]
        point |= {"availability_status": status, "dimensions": dimensions}
    return point
