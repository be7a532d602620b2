"""The days and months that reports and invoices cover."""

from collections.abc import Iterator
from datetime import date, timedelta

FREQUENCIES = ("daily", "monthly")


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
