"""Times as UTC text of one width, which therefore sorts and compares as time does."""

import time
from datetime import UTC, datetime, timedelta

from adcp_http import AdcpError


def now(*, minutes_ago: int = 0) -> str:
    return _text(datetime.fromtimestamp(time.time(), UTC) - timedelta(minutes=minutes_ago))


def in_utc(moment: str, field: str) -> str:
    if moment == "asap":
        return now()
    try:
        return _text(datetime.fromisoformat(moment.upper()).astimezone(UTC))
    except (ValueError, OverflowError):
        raise AdcpError("INVALID_REQUEST", "There is no such time", field=field) from None


def _text(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")
