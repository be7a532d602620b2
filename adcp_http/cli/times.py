"""Times as people type them: `10`, `yesterday 3pm`, `friday`, `2h ago`, `2030-01-31 10:00`."""

import re
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

from dateutil import parser, tz
from dateutil.relativedelta import relativedelta

from adcp_http.cli.common import SECONDS_IN

LEEWAY = timedelta(hours=1)
"""How far off a time of day may be."""

_AGO = re.compile(
    r"(\d{1,5}(?:\.\d+)?|an?) ?"
    r"(s|sec|second|m|min|minute|h|hr|hour|d|day|w|week)s?( ago)?",
    re.IGNORECASE,
)
_NAMED_DAY = re.compile(r"\b(today|yesterday)\b", re.IGNORECASE)
_FILLER = re.compile(r"\b(around|about|last|o'clock)\b", re.IGNORECASE)
_BARE_TIME = re.compile(
    r"(?:^|(?<=day )|(?<=at ))(\d{1,2})(?:\.(\d\d))?$|^(\d{1,2})\.(\d\d)(?= ?[ap]m)"
)
_DAY_OR_MONTH_FIRST = re.compile(r"(?<![\d/.:-])(\d{1,2})[/.-](\d{1,2})(?![\d:])")
_BEFORE_OFFSET = re.compile(r"(UTC|GMT) ?(?=[+-])", re.IGNORECASE)
_HINT = 'write it like 10:30, "yesterday 3pm", "2h ago" or "2030-01-31 10:30"'


class Moment(NamedTuple):
    at: datetime
    is_whole_day: bool = False

    @property
    def end(self) -> datetime:
        return self.at + timedelta(days=1, microseconds=-1) if self.is_whole_day else self.at

    @property
    def around(self) -> tuple[datetime, datetime]:
        if self.is_whole_day:
            return self.at, self.end
        return _later(self.at, -LEEWAY), _later(self.at, LEEWAY)


def read_zone(name: str | None) -> tzinfo:
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name.strip()) if name else tz.tzlocal()
    except (LookupError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone: name one like Europe/Paris") from None


def read_time(text: str, now: datetime) -> Moment:
    """The latest time that fits and is not to come. It is in the zone of `now` unless it says."""
    plain = " ".join(_FILLER.sub("", text).split())
    if plain.lower() == "now":
        return Moment(now)
    if ago := _AGO.fullmatch(plain):
        count = float(ago[1]) if ago[1][0].isdecimal() else 1
        return Moment(_later(now, -timedelta(seconds=count * SECONDS_IN[ago[2][0].lower()])))

    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    if named := _NAMED_DAY.search(plain):
        today -= timedelta(days=named[1].lower() == "yesterday")
        if not (plain := _NAMED_DAY.sub("", plain).strip(" ,")):
            return Moment(today, is_whole_day=True)
    # The library would take 10 and 10.30 for a day, and UTC+2 for two hours behind.
    plain = _BARE_TIME.sub(lambda m: f"{m[1] or m[3]}:{m[2] or m[4] or '00'}", plain.lower())
    plain = _BEFORE_OFFSET.sub("", plain.replace("noon", "12:00")).upper()
    pair = _DAY_OR_MONTH_FIRST.search(plain)
    if pair and int(pair[1]) != int(pair[2]) and max(int(pair[1]), int(pair[2])) <= 12:
        raise ValueError(f"{text!r} could have its day or its month first: {_HINT}")

    def zone_of(name: str | None, offset: int | None) -> tzinfo | None:
        if name and offset is None:  # CST alone is three zones.
            raise LookupError(name)
        return now.tzinfo if offset is None else tz.tzoffset(name, offset)

    def counted_from(day: datetime) -> datetime:
        return parser.parse(plain, default=day, tzinfos=zone_of)

    try:
        at = counted_from(today)
        is_whole_day = counted_from(today.replace(hour=1)).hour != at.hour
        soon = now + LEEWAY
        earlier = relativedelta(days=1), relativedelta(days=7), relativedelta(years=1)
        for back in () if named else earlier:
            at = at if at <= soon else counted_from(today - back)
    except LookupError as error:
        problem = f"give {error.args[0]} as an offset such as -05:00, or with --timezone"
        raise ValueError(f"Cannot read the time {text!r}: {problem}") from None
    except (ValueError, OverflowError):
        raise ValueError(f"Cannot read the time {text!r}: {_HINT}") from None
    return Moment(at, is_whole_day)


def _later(at: datetime, span: timedelta) -> datetime:
    """In real time, even if the clocks change meanwhile."""
    return datetime.fromtimestamp(at.timestamp() + span.total_seconds(), at.tzinfo)
