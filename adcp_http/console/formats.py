"""Money, numbers and dates as people write them."""

import json
import re
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal, localcontext
from typing import Any
from zoneinfo import ZoneInfo

from babel import Locale, dates, numbers

from adcp_http.selling.money import round_money, to_decimal

Amount = Decimal | float | str
Moment = datetime | date | str
"""Text is in ISO 8601."""

NOTHING = "—"
_DIGITS = 5000
"""Enough for any number that a buyer can send. Babel refuses more than the context holds."""
_CAPITALS = re.compile(r"\b(id|url|po|cpm|cpc|cpv|html|vast)(?=s?\b)", re.IGNORECASE)
FILTERS = (
    "money",
    "price",
    "number",
    "compact",
    "percent",
    "date",
    "day",
    "time",
    "hour",
    "ago",
    "until",
)


class Formats:
    """Each method that `FILTERS` names is also a filter in templates. None shows as a dash."""

    def __init__(self, timezone: str | tzinfo = "UTC", locale: str = "en_US") -> None:
        self.timezone = ZoneInfo(timezone) if isinstance(timezone, str) else timezone
        self.locale = Locale.parse(locale.replace("-", "_"))

    def money(self, amount: Amount | None, currency: str) -> str:
        if amount is None:
            return NOTHING
        return self.price(round_money(amount, currency), currency)

    def price(self, amount: Amount | None, currency: str) -> str:
        """Like `money`, but keeps any digits past the minor unit, as in $0.035 a view."""
        if amount is None:
            return NOTHING
        with localcontext(prec=_DIGITS):
            return numbers.format_currency(
                to_decimal(amount), currency, locale=self.locale, decimal_quantization=False
            )

    def number(self, value: Amount | None, exact: bool = False) -> str:
        """To three decimals, unless `exact`."""
        if value is None:
            return NOTHING
        with localcontext(prec=_DIGITS):
            return numbers.format_decimal(
                to_decimal(value), locale=self.locale, decimal_quantization=not exact
            )

    def compact(self, value: Amount) -> str:
        """1.2M, for where there is little room."""
        with localcontext(prec=_DIGITS):
            return numbers.format_compact_decimal(value, locale=self.locale, fraction_digits=1)

    def percent(self, share: Amount | None) -> str:
        """0.25 is 25%."""
        if share is None:
            return NOTHING
        pattern = "#,##0.#%" if 0 < abs(exact := to_decimal(share)) < Decimal("0.1") else None
        with localcontext(prec=_DIGITS):
            return numbers.format_percent(exact, pattern, locale=self.locale)

    def date(self, moment: Moment | None) -> str:
        return dates.format_date(self.local(moment), locale=self.locale) if moment else NOTHING

    def day(self, moment: Moment) -> str:
        """With no year, for a chart or a calendar."""
        return dates.format_skeleton("MMMd", self.local(moment), self.timezone, locale=self.locale)

    def time(self, moment: Moment | None, style: str = "short") -> str:
        """The date and the time of day. The style `medium` has seconds."""
        if not moment:
            return NOTHING
        clock = dates.format_time(self.local(moment), style, self.timezone, self.locale)
        return f"{self.date(moment)}, {clock}"

    def hour(self, moment: Moment) -> str:
        """The time of day alone."""
        return dates.format_time(self.local(moment), "short", self.timezone, self.locale)

    def ago(self, moment: Moment | None) -> str:
        """3 hours ago, or in 2 days. It is part of a sentence, and so in English."""
        if not moment:
            return NOTHING
        if abs((gap := self.local(moment) - datetime.now(UTC)).total_seconds()) < 60:
            return "just now"
        return dates.format_timedelta(gap, threshold=1, add_direction=True, locale="en")

    def until(self, start: Moment, end: Moment) -> str:
        """The days from one to the other, with what they share written once."""
        first, last = self.local(start).date(), self.local(end).date()
        if first == last:
            return self.date(first)
        return dates.format_interval(first, last, "yMMMd", locale=self.locale)

    def local(self, moment: Moment) -> datetime:
        """In this time zone. A bare date, or a time with no offset, is taken to be in it."""
        at = datetime.fromisoformat(moment if isinstance(moment, str) else moment.isoformat())
        # The last day of 9999 is a common way to say "no end", and has no day after it.
        if at.tzinfo is None or not 1 < at.year < 9999:
            return at.replace(tzinfo=self.timezone)
        return at.astimezone(self.timezone)


def is_moment(value: Any) -> bool:
    """Whether it is a time with an offset, as AdCP writes one."""
    try:
        at = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return False
    return at.tzinfo is not None


def words(name: str) -> str:
    """pending_creatives as Pending creatives."""
    spaced = name.replace("_", " ").replace("-", " ").capitalize()
    return _CAPITALS.sub(lambda found: found[0].upper(), spaced)


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, default=str)
