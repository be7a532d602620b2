"""Times as UTC text of one width, which sorts as time does, and the days that they fall on."""

import time
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from adcp_http import AdcpError


def now(*, minutes_ago: int = 0) -> str:
    return _second(int(time.time()) - 60 * minutes_ago)


@lru_cache(maxsize=4)
def _second(timestamp: int) -> str:
    return _text(datetime.fromtimestamp(timestamp, UTC))


def in_utc(moment: str, field: str) -> str:
    if moment == "asap":
        return now()
    try:
        return _text(datetime.fromisoformat(moment.upper()).astimezone(UTC))
    except (ValueError, OverflowError):
        raise AdcpError("INVALID_REQUEST", "There is no such time", field=field) from None


def later(moment: str, **span: float) -> str:
    start = datetime.fromisoformat(moment)
    return _text(start + min(timedelta(**span), datetime.max.replace(tzinfo=UTC) - start))


def day_of(moment: str, zone: ZoneInfo) -> date:
    return datetime.fromisoformat(moment).astimezone(zone).date()


def today(zone: ZoneInfo) -> date:
    return day_of(now(), zone)


def start_of(day: date, zone: ZoneInfo) -> str:
    return in_utc(datetime.combine(day, datetime.min.time(), zone).isoformat(), "date")


def days(start: str, end: str, zone: ZoneInfo, *, up_to: str | None = None) -> list[date]:
    """The days in this zone that a span touches. One that ends at midnight ends the day before."""
    last_moment = max(start, min(later(end, seconds=-1), up_to or end))
    first, last = day_of(start, zone), day_of(last_moment, zone)
    return [date.fromordinal(n) for n in range(first.toordinal(), last.toordinal() + 1)]


def _text(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")
