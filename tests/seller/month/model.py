"""What a publisher should book, run and bill, worked out from the manual alone.

It uses nothing of the seller's. Money is in minor units, and a time is the publisher's date.
"""

from collections import Counter
from dataclasses import dataclass, field
from datetime import date, timedelta
from fractions import Fraction
from math import floor

GUARANTEED = ("sport", "skin")
EXCLUSIVE = "skin"
DAILY_IMPRESSIONS = {"sport": 30_000}
TAX = Fraction("0.08875")


def rounded(amount):
    return floor(amount + Fraction(1, 2))


def days(first, end):
    return [first + timedelta(n) for n in range((end - first).days)]


@dataclass
class Creative:
    url: str
    status: str = "pending_review"


@dataclass(eq=False)
class Package:
    product: str
    option: str
    price: int
    budget: int
    creative: Creative
    id: str = ""
    canceled: bool = False
    ran: set[date] = field(default_factory=set)
    shares: dict[date, int] = field(default_factory=dict)
    """Of its fee."""
    stock: dict[date, Fraction] = field(default_factory=dict)
    impressions: dict[date, int] = field(default_factory=dict)
    final: dict[date, int] = field(default_factory=dict)
    """The budget that it had when each day was closed."""

    @property
    def has_fee(self):
        return not self.option.startswith("cpm")

    def plan(self, flight, today):
        """Past days stay as they were, and the rest is spread over those that are left."""
        if self.has_fee:
            kept = {day: n for day, n in self.shares.items() if day < today and self.ran}
            fee = self.price * (len(flight) if self.option.startswith("day") else 1)
            rest, left = max(fee - sum(kept.values()), 0), [d for d in flight if d not in kept]
            so_far = [rounded(Fraction(rest * n, len(left))) for n in range(len(left) + 1)]
            self.shares = kept | {day: so_far[n + 1] - so_far[n] for n, day in enumerate(left)}

    def reserve(self, flight, today):
        past = {day: n for day, n in self.stock.items() if day < today}
        rest = max(Fraction(self.budget * 1000, self.price) - sum(past.values()), 0)
        left = [day for day in flight if day >= today]
        self.stock = past | {day: rest / len(left) for day in left}

    def close(self, first, last):
        self.final = dict.fromkeys(days(first, last + timedelta(1)), self.budget) | self.final

    def due(self):
        """By month."""
        months = Counter()
        if self.has_fee:
            for day in self.ran:
                months[f"{day:%Y-%m}"] += self.shares[day]
            return months
        for day in sorted(self.impressions.keys() & self.final.keys()):
            month = f"{day:%Y-%m}"
            earlier = sum(rounded(n) for each, n in months.items() if each != month)
            room = max(min(self.budget, self.final[day]) - earlier - months[month], 0)
            months[month] += min(Fraction(self.impressions[day] * self.price, 1000), room)
        return Counter({month: rounded(amount) for month, amount in months.items()})


@dataclass(eq=False)
class Buy:
    buyer: str
    currency: str
    first: date
    end: date
    packages: list[Package]
    id: str = ""
    is_asap: bool = False
    is_ready: bool = False
    paused_by: set[str] = field(default_factory=set)
    canceled: bool = False

    @property
    def flight(self):
        return days(self.first, self.end)

    @property
    def open_packages(self):
        return [] if self.canceled else [each for each in self.packages if not each.canceled]

    def running(self, today):
        approved = [each for each in self.open_packages if each.creative.status == "approved"]
        self.is_ready |= approved == self.open_packages
        is_on = self.is_ready and self.first <= today < self.end and not self.paused_by
        return approved if is_on else []


@dataclass(eq=False)
class Request:
    """A new buy, or one package's new budget, or a new end."""

    buy: Buy
    subject: Package | str
    value: int | date | None = None
    task_id: str = ""
    lapses_at: float = 0
    has_ended: bool = False

    @property
    def must_wait(self):
        if isinstance(package := self.subject, Package):
            return package.product in GUARANTEED and self.value > package.budget
        return any(
            each.product in GUARANTEED or (each.has_fee and self.subject == "end")
            for each in self.buy.open_packages
        )

    def carry_out(self, today):
        buy, touched = self.buy, self.buy.open_packages
        if isinstance(self.subject, Package):
            self.subject.budget, touched = self.value, [self.subject]
        elif self.subject == "end":
            buy.end = self.value
        elif buy.is_asap:
            buy.first = today
        for package in touched:
            package.reserve(buy.flight, today)
            if package is not self.subject:
                package.plan(buy.flight, today)


def oversold(buys, today):
    """The days from today on, and those that ran, on which a product has more than it can take."""
    taken = Counter()
    for buy in buys:
        for package in buy.packages:
            coming = package.stock if package in buy.open_packages else {}
            for day in {day for day in coming if day >= today} | package.ran:
                if package.product == EXCLUSIVE:
                    taken[EXCLUSIVE, day] += 1
                elif most := DAILY_IMPRESSIONS.get(package.product):
                    taken[package.product, day] += package.stock[day] / most
    return [each for each, share in taken.items() if share > 1]
