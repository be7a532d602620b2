"""What delivery costs, and when that is final. Reports, invoices and credit all ask here."""

from bisect import bisect_left
from collections.abc import Iterable
from datetime import date, timedelta
from decimal import ROUND_DOWN, Decimal
from functools import cached_property, lru_cache
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from adcp_http import Documents, Json, round_money, to_decimal
from adcp_http.seller import clock
from adcp_http.seller.delivery import figures
from adcp_http.seller.delivery.figures import Figures
from adcp_http.seller.media_buys import fees
from adcp_http.seller.media_buys.buys import Buy, Package

CHARGED_PER = {"cpm": ("impressions", 1000), "cpc": ("clicks", 1), "cpcv": ("completed_views", 1)}

_FINAL_COSTS = "final_costs"


class PackageDelivery:
    """One package's figures, by date. Days are ISO dates in `zone`."""

    def __init__(self, buy: Buy, package: Package, rows: list[Figures], zone: ZoneInfo) -> None:
        self.buy, self.package, self.rows, self.zone = buy, package, rows, zone

    @cached_property
    def days_run(self) -> list[str]:
        return [day.isoformat() for day in self.package.days_run(self.zone)]

    @cached_property
    def has_fee(self) -> bool:
        """Whether its price does not depend on its figures. A test states its own spend."""
        return not self.buy.sandbox and fees.has_fee(self.package)

    @cached_property
    def charged(self) -> list[Figures]:
        """The figures with the spend that the buyer owes for each day."""
        return self._with_fees() if self.has_fee else self.priced(self.rows)

    @property
    def is_over(self) -> bool:
        has_passed = self.buy.flight_of(self.package)[1] <= clock.now()
        return self.buy.has_ended or bool(self.package.canceled) or has_passed

    @property
    def over_budget(self) -> Decimal:
        """What the figures come to beyond the budget, which is never billed."""
        most = payable(self.package.budget, self.buy.currency)
        return Decimal(0) if self.has_fee else max(spend_of(self.rows) - most, Decimal(0))

    @property
    def unrecorded_spend(self) -> Decimal:
        """An even share of the budget for each open day on which it ran with no figures yet."""
        recorded, closed = {row.date for row in self.rows}, self.final_through
        days = sum(day > closed and day not in recorded for day in self.days_run)
        return to_decimal(self.package.highest_daily_budget or 0) * days

    @property
    def final_through(self) -> str:
        """The last day that is final, or an empty text."""
        return next((row.date for row in reversed(self.rows) if row.finalized_at), "")

    def priced(self, rows: Iterable[Figures], budget: float | None = None) -> list[Figures]:
        """Rounds their spend, and stops it at the budget.

        What one day's rounding leaves is carried to the next. So a month's days add up to its
        quantity times the price, rounded once, which is what the reader of an invoice checks.
        """
        currency, budget, priced = self.buy.currency, budget or self.package.budget, []
        month, exact, earlier, spent = "", Decimal(0), Decimal(0), Decimal(0)
        for row in rows:
            if row.date[:7] != month:
                month, exact, earlier = row.date[:7], Decimal(0), spent
            cost = to_decimal(row.given.get("spend", 0))
            if not self.buy.sandbox:
                most = payable(min(budget, row.final_budget or budget), currency)
                cost = max(min(cost, most - earlier - exact), Decimal(0))
            exact += cost
            amount = earlier + round_money(exact, currency) - spent
            spent += amount
            priced.append(replace(row, given=row.given | {"spend": float(amount)}))
        return priced

    def finalized_at(self, first: str = "", after: str | None = None) -> str | None:
        """Since when nothing more can change from one day until before another, or until now."""
        rows = within(self.rows, first, after)
        if not all(row.finalized_at for row in rows):
            return None
        is_past = after is not None and after <= clock.today(self.zone).isoformat()
        is_closed = is_past or self.is_over
        if not (is_closed or rows):
            return None
        days = [day for day in self.days_run if first <= day < (after or "~")][-1:]
        days += [row.date for row in rows[-1:]]
        if after and not is_closed:
            days.append((date.fromisoformat(after) - timedelta(1)).isoformat())
        if not days:
            return None if self.buy.sandbox else self._idle_since(after if is_past else None)
        closing = within(self.rows, max(days))[:1]
        if not (closing and closing[0].finalized_at):
            return None
        return max(row.finalized_at or "" for row in rows + closing)

    def _idle_since(self, after: str | None) -> str:
        if after:
            return clock.start_of(date.fromisoformat(after), self.zone)
        canceled = self.package.cancellation or self.buy.cancellation or {}
        return str(canceled.get("canceled_at", self.buy.flight_of(self.package)[1]))

    def _with_fees(self) -> list[Figures]:
        days = {row.date: replace(row, given=row.given | {"spend": 0}) for row in self.rows}
        for earned_on, amount in fees.earned_by_day(self.buy, self.package).items():
            day = earned_on.isoformat()
            row = days.setdefault(day, Figures(package_id=self.package.package_id, date=day))
            row.given = row.given | {"spend": float(amount)}
        return [days[day] for day in sorted(days)]


def of_packages(buy: Buy, rows: Iterable[Figures], zone: ZoneInfo) -> list[PackageDelivery]:
    grouped = figures.by_package(rows)
    return [PackageDelivery(buy, each, grouped[each.package_id], zone) for each in buy.packages]


def within(rows: list[Figures], first: str, after: str | None = None) -> list[Figures]:
    start, end = (bisect_left(rows, day, key=lambda row: row.date) for day in (first, after or "~"))
    return rows[start:end]


def spend_of(rows: Iterable[Figures]) -> Decimal:
    return sum((to_decimal(row.given.get("spend", 0)) for row in rows), Decimal(0))


def at_fixed_price(package: Package, metrics: Json) -> float | None:
    """What the metrics cost, unrounded, or None where only the ad server can know."""
    price = package.terms.price
    metric, per = CHARGED_PER.get(price["pricing_model"], (None, 1))
    if "fixed_price" not in price or metric not in metrics:
        return None
    return float(to_decimal(price["fixed_price"]) * metrics[metric] / per)


async def most_owed(store: Documents, buy: Buy, zone: ZoneInfo) -> Decimal:
    """All that has been or can still be billed for a buy, net of tax."""
    owed, known = Decimal(0), await store.get(_FINAL_COSTS, buy.media_buy_id) or {}
    for each in of_packages(buy, await figures.recorded(store, buy), zone):
        if not each.is_over:
            owed += fees.fee(buy, each.package) or to_decimal(each.package.budget)
        elif each.days_run and (each.has_fee or each.finalized_at()):
            owed += spend_of(each.charged)
        elif each.days_run:
            owed += to_decimal(known.get(each.package.package_id, each.package.budget))
    return owed


async def keep_final_costs(store: Documents, buy: Buy, packages: list[PackageDelivery]) -> None:
    """So that `most_owed` need not ask an ad server, in the middle of a buyer's order."""
    closed = (each for each in packages if each.is_over and each.finalized_at())
    if costs := {each.package.package_id: str(spend_of(each.charged)) for each in closed}:
        await store.put(_FINAL_COSTS, buy.media_buy_id, costs)


async def forget_final_costs(store: Documents, before: Buy, after: Buy) -> None:
    """A package that was over and gets a new end can cost more."""
    reopened = {
        old.package_id
        for old, new in zip(before.packages, after.packages, strict=False)
        if before.flight_of(old)[1] <= clock.now() < after.flight_of(new)[1]
    }
    if reopened and (known := await store.get(_FINAL_COSTS, after.media_buy_id)):
        kept = {id: cost for id, cost in known.items() if id not in reopened}
        await store.put(_FINAL_COSTS, after.media_buy_id, kept)


@lru_cache(256)
def payable(budget: float, currency: str) -> Decimal:
    """A budget may have more decimals than its currency, and must not be rounded up."""
    return to_decimal(budget).quantize(round_money(0, currency), ROUND_DOWN)
