"""The stock, credit and charges that follow from orders as they are shown, by the manual alone.

It uses nothing of the seller's. Times are UTC text, as the seller shows them.
"""

from collections import Counter
from datetime import datetime, timedelta
from fractions import Fraction
from functools import cache
from math import ceil, floor, inf
from zoneinfo import ZoneInfo

ZONE = ZoneInfo("America/New_York")
MINOR = {"USD": 100, "JPY": 1, "KWD": 1000}
WHOLE = inf


@cache
def exact(number):
    return Fraction(str(number))


def rounded(amount, currency):
    return Fraction(floor(amount * MINOR[currency] + Fraction(1, 2)), MINOR[currency])


@cache
def day_of(moment, seconds=0):
    return (datetime.fromisoformat(moment) + timedelta(seconds=seconds)).astimezone(ZONE).date()


@cache
def days(start, end):
    first = day_of(start)
    return [first + timedelta(n) for n in range((day_of(end, -1) - first).days + 1)]


def flight(shown):
    return days(shown["start_time"], shown["end_time"])


def fee(shown):
    if shown["pricing_model"] == "time":
        length = 7 if shown["time_unit"] == "week" else 1
        return exact(shown["price"]) * ceil(len(flight(shown)) / length)
    return exact(shown["price"]) if shown["pricing_model"] == "flat_rate" else None


def size(shown):
    bought = shown["pricing_model"] == "cpm" and shown["budget"] * 1000 / shown["price"]
    return min(filter(None, [bought, shown.get("impressions")]), default=WHOLE)


def spread(shown, today, old=None):
    """Past days keep what the `old` package had, and the rest goes evenly to the others."""
    had = old.stock if old else {}
    past = {day: had[day] for day in flight(shown) if day < today and day in had}
    if had and max(had) != flight(shown)[-1]:
        past = {day: n for day, n in past.items() if day in old.ran}
    left = [day for day in flight(shown) if day >= today]
    rest = max(size(shown) - sum(n for n in past.values() if n != WHOLE), 0)
    return past | {day: rest / len(left) for day in left}


class Package:
    def __init__(self, buy):
        self.buy, self.shown = buy, None
        self.stock, self.shares, self.ran = {}, {}, set()
        self.figures, self.closed = {}, {}
        """By day: what it cost, and the budget when the day was made final."""

    @property
    def is_off(self):
        return self.shown.get("canceled") or self.buy.shown["status"] == "canceled"

    def follow(self, shown, today):
        old, self.shown = self.shown, shown
        if self.is_off:
            self.stock = {day: self.stock[day] for day in self.ran if day in self.stock}
            return
        is_moved = not old or any(old[n] != shown[n] for n in ("start_time", "end_time"))
        if is_moved or size(old) != size(shown):
            self.stock = spread(shown, today, self)
        if is_moved and (whole := fee(shown)):
            kept = {day: n for day, n in self.shares.items() if day < today and self.ran}
            rest = max(whole - sum(kept.values()), 0)
            left = [day for day in flight(shown) if day not in kept]
            sums = [rounded(rest * n / len(left), shown["currency"]) for n in range(len(left) + 1)]
            self.shares = kept | {day: sums[n + 1] - sums[n] for n, day in enumerate(left)}

    def live(self, since, until):
        """Time passes, and nobody does anything."""
        buy, shown = self.buy.shown, self.shown
        is_paused = buy["paused"] or buy.get("publisher_pause") or shown.get("paused")
        is_ready = shown["approvals"] and buy["status"] != "pending_creatives"
        start, end = max(since, shown["start_time"]), shown["end_time"]
        if is_ready and not (self.is_off or is_paused) and start <= until and start < end:
            self.ran |= {day for day in days(start, end) if day <= day_of(until)}

    def close(self, through):
        open_days = (day for day in self.ran if day <= through)
        self.closed = dict.fromkeys(open_days, exact(self.shown["budget"])) | self.closed

    def due(self):
        """By month."""
        months, currency = Counter(), self.shown["currency"]
        if self.shares:
            for day in self.ran:
                months[f"{day:%Y-%m}"] += self.shares[day]
            return months
        for day in sorted(self.figures.keys() & self.closed.keys()):
            month, most = f"{day:%Y-%m}", min(exact(self.shown["budget"]), self.closed[day])
            earlier = sum(rounded(n, currency) for each, n in months.items() if each != month)
            months[month] += min(self.figures[day], max(most - earlier - months[month], 0))
        return Counter({month: rounded(n, currency) for month, n in months.items()})

    def cost(self, now):
        """What it takes of the buyer's credit."""
        buy, whole = self.buy.shown, sum(self.shares.values()) or exact(self.shown["budget"])
        if buy["status"] in ("completed", "canceled"):
            is_known = self.shares or self.ran <= self.closed.keys()
            return sum(self.due().values()) if is_known else whole
        return 0 if buy["end_time"] <= now or (self.is_off and not self.ran) else whole


class Buy:
    def __init__(self):
        self.shown, self.packages = None, {}

    def follow(self, shown, today):
        self.shown = shown
        for each in shown["packages"]:
            self.packages.setdefault(each["package_id"], Package(self)).follow(each, today)


def taken(stocks, limit):
    """By day, of a product whose `limit` is a number of impressions, or 1 if it is exclusive."""
    total = Counter()
    for stock in stocks:
        total.update({day: limit if limit == 1 or n == WHOLE else n for day, n in stock.items()})
    return total
