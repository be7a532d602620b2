"""Days and months, as they fall in the publisher's time zone."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from adcp_http.seller import clock

FREQUENCIES = ("daily", "monthly")


def day_of(moment: str, zone: ZoneInfo) -> date:
    return datetime.fromisoformat(moment).astimezone(zone).date()


def today(zone: ZoneInfo) -> date:
    return day_of(clock.now(), zone)


def start_of(day: date, zone: ZoneInfo) -> str:
    return clock.in_utc(datetime.combine(day, time(), zone).isoformat(), "date")


def around(day: date, frequency: str) -> tuple[date, date]:
    """The first day of the period that holds this day, and that of the next."""
    if frequency == "daily":
        return day, day + timedelta(1)
    first = day.replace(day=1)
    return first, (first + timedelta(31)).replace(day=1)


def between(first: date, after: date, frequency: str) -> Iterator[tuple[date, date]]:
    """Periods that cover these days with no gap. The first and last may be cut short."""
    while first < after:
        end = min(around(first, frequency)[1], after)
        yield first, end
        first = end
