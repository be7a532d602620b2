"""Times as UTC text of one width, which sorts as time does, and the days that they fall on."""

import time
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from adcp_http import AdcpError

# "No end" is often written as the last second of 9999, which many zones have no date for.
_FIRST_DAY, _LAST_DAY = date(1970, 1, 1), date(9999, 12, 1)
_EARLIEST, _LATEST = f"{_FIRST_DAY}T00:00:00Z", f"{_LAST_DAY}T00:00:00Z"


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


def local(moment: str, zone: ZoneInfo) -> datetime:
    return datetime.fromisoformat(min(max(moment, _EARLIEST), _LATEST)).astimezone(zone)


def clamped(day: date) -> date:
    """Far enough from the calendar's ends to add a month to, in any zone."""
    return min(max(day, _FIRST_DAY), _LAST_DAY)


def day_of(moment: str, zone: ZoneInfo) -> date:
    return local(moment, zone).date()


def last_day(end: str, zone: ZoneInfo) -> date:
    """What ends at midnight does not touch the day that then begins."""
    return day_of(later(max(end, _EARLIEST), seconds=-1), zone)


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
