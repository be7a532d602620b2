"""Amounts over runs of days. Their cost follows the number of runs, however long each is."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from itertools import pairwise
from typing import NamedTuple

DAY = timedelta(days=1)
LAST_DAY = date.max - DAY
_NOISE = 1e-6
"""A total that is spread over three days does not quite add up again."""


class Span(NamedTuple):
    first: date
    last: date
    amount: float
    """On each of the days."""

    @property
    def days(self) -> int:
        return (self.last - self.first).days + 1


def bookable(amount: float) -> int:
    """Rounds down, so that all that is shown as left can be had."""
    return int(amount + _NOISE / 2)


def within(spans: Iterable[Span], first: date, last: date) -> list[Span]:
    cut = (Span(max(each.first, first), min(each.last, last), each.amount) for each in spans)
    return [each for each in cut if each.first <= each.last]


def summed(spans: Iterable[Span]) -> Iterator[Span]:
    """The total on each day from the first to the last, in order."""
    steps = defaultdict[date, float](float)
    for first, last, amount in spans:
        steps[first] += amount
        steps[last + DAY] -= amount
    level = 0.0
    for first, following in pairwise(sorted(steps)):
        level += steps[first]
        yield Span(first, following - DAY, level)


def excess(spans: Iterable[Span], over: Iterable[Span]) -> list[Span]:
    """By how much the first are above the second, on the days when they are."""
    difference = summed([*spans, *(Span(first, last, -amount) for first, last, amount in over)])
    return [each for each in difference if each.amount > _NOISE]


def runs(spans: Iterable[Span]) -> list[tuple[date, date]]:
    """The first and last day of each unbroken run, given spans in order."""
    joined: list[tuple[date, date]] = []
    for first, last, _ in spans:
        continues = joined and joined[-1][1] + DAY == first
        joined.append((joined.pop()[0] if continues else first, last))
    return joined


def in_words(days: Iterable[tuple[date, date]]) -> str:
    return ", ".join(
        f"from {first} on"
        if last == LAST_DAY
        else f"{first}"
        if first == last
        else f"{first} to {last}"
        for first, last in days
    )
