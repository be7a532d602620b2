"""The publisher's side of delivery: recording what has run, and making it final."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import date
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from adcp_http import Json, round_money
from adcp_http.seller import clock, credit
from adcp_http.seller.agent import Seller
from adcp_http.seller.delivery import figures, spend
from adcp_http.seller.delivery.figures import COUNTS, Figures
from adcp_http.seller.delivery.orders import unsettled_orders
from adcp_http.seller.delivery.spend import PackageDelivery, spend_of, within
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.buys import buy_id_of
from adcp_http.seller.media_buys.directory import owned

ENTERED_COUNTS = ("impressions", "clicks", "completed_views")
"""What a report, a form or a command can give, besides the spend."""
_LARGEST_FIGURE = 10**13


class Entry:
    """A package's figures while they are being changed, by hand or by an import."""

    def __init__(self, before: PackageDelivery) -> None:
        self.before = before
        self.changed: dict[str, Figures] = {}
        self.recorded = {row.date: row for row in before.rows}
        self._days_run = set(before.days_run)
        self._final_through = before.final_through
        self._now = clock.now()

    @property
    def after(self) -> PackageDelivery:
        rows, before = self.recorded | self.changed, self.before
        in_order = figures.with_finality([replace(rows[day]) for day in sorted(rows)])
        return PackageDelivery(before.buy, before.package, in_order, before.zone)

    @property
    def is_correction(self) -> bool:
        return any(day <= self._final_through for day in self.changed)

    def why_not_run(self, day: str) -> str | None:
        if day in self._days_run or day in self.recorded:  # Perhaps in an earlier time zone.
            return None
        days, id = self.before.days_run, self.before.package.package_id
        if not days:
            return f"{id} has not run on {day}, or at all: the buy is {self.before.buy.status}"
        span = f"from {days[0]} to {days[-1]}, in {self.before.zone.key}"
        why = "it was paused or had no creative" if days[0] < day < days[-1] else f"it ran {span}"
        return f"{id} has not run on {day}: {why}"

    def set(self, day: str, metrics: Json, *, final: bool, correct: bool) -> None:
        """In place of the day's figures. Raises `ValueError`, and then changes nothing."""
        if why := self.why_not_run(day):
            raise ValueError(why)
        package, old = self.before.package, self.recorded.get(day)
        row = Figures(package_id=package.package_id, date=day, given=self._with_spend(metrics))
        is_same = _counted(row) == _counted(old)
        if day > self._final_through:
            if final:
                row.finalized_at, row.final_budget = self._now, package.budget
            if final or not (old and is_same):
                self.changed[day] = row
        elif not is_same:
            if not correct:
                raise ValueError(
                    f"The figures of {package.package_id} are final through "
                    f"{self._final_through}, and these for {day} differ. If the final ones are "
                    "wrong, make this a correction, with its reason"
                )
            closing = within(self.before.rows, day)[0]
            row.finalized_at, row.final_budget = self._now, closing.final_budget
            self.changed[day] = row

    def _with_spend(self, metrics: Json) -> Json:
        for name, value in metrics.items():
            if name not in COUNTS:
                raise ValueError(f"{name} is not a figure: give any of {', '.join(COUNTS)}")
            if not 0 <= value < _LARGEST_FIGURE:
                raise ValueError(f"{name} cannot be {value}")
        package = self.before.package
        if self.before.has_fee:
            if "spend" in metrics:
                raise ValueError(f"{package.package_id} is billed its fee: leave the spend out")
            return metrics
        cost = metrics.get("spend", spend.at_fixed_price(package, metrics))
        if cost is None and any(metrics.values()):
            price = package.terms.price
            is_fixed = "fixed_price" in price
            needed = spend.CHARGED_PER[price["pricing_model"]][0] if is_fixed else "spend"
            raise ValueError(
                f"The price of {package.package_id} and these figures do not give the spend: "
                f"state the {needed}"
            )
        return metrics | {"spend": float(cost or 0)}


async def record_delivery(
    seller: Seller,
    package_id: str,
    day: str | None,
    metrics: Json,
    *,
    final: bool = False,
    correction: str | None = None,
) -> Json:
    """Sets what a package delivered on one day, by default today. Gives what that costs.

    `final` closes that day and those before it. Only a `correction`, which is its reason,
    changes a closed day.
    """
    async with _entering(seller, package_id) as entry:
        day = (date.fromisoformat(day) if day else clock.today(entry.before.zone)).isoformat()
        entry.set(day, metrics, final=final, correct=bool(correction))
        after = entry.after
        if entry.changed and "spend" not in metrics:
            _refuse_over_budget(entry.before, after)
    if entry.changed:
        was = old.given if (old := entry.recorded.get(day)) else None
        details = {"date": day, "figures": metrics, "before": was, "final": final}
        action = "delivery.correct" if correction else "delivery.record"
        await seller.actions.record(action, package_id, **details, reason=correction)
    rows = within(after.charged, day, day + "~")
    shown = {"package_id": package_id, "date": day, **figures.total(rows)}
    return shown | {"currency": after.buy.currency, "is_final": day <= after.final_through}


async def finalize(seller: Seller, package_id: str, through: str) -> Json:
    """Closes a package's days up to this one. Those with no figures delivered nothing."""
    through = date.fromisoformat(through).isoformat()
    async with _entering(seller, package_id) as entry:
        before = entry.before
        days = [day for day in before.days_run if before.final_through < day <= through]
        rows = [row for row in within(before.rows, "", through + "~") if not row.finalized_at]
        if last := max([*days[-1:], *(row.date for row in rows[-1:])], default=None):
            empty = Figures(package_id=package_id, date=last, given={"impressions": 0})
            entry.changed[last] = replace(
                entry.recorded.get(last, empty),
                finalized_at=clock.now(),
                final_budget=before.package.budget,
            )
    if entry.changed:
        await seller.actions.record("delivery.finalize", package_id, through=last)
    return {
        "package_id": package_id,
        "final_through": entry.after.final_through or None,
        "days_without_figures": [day for day in days if day not in entry.recorded],
    }


async def provisional(seller: Seller, through: str) -> list[str]:
    """The packages that have figures up to this day which are not final yet."""
    return [each.package_id for each in await with_provisional(seller, through)]


class Provisional(Struct, frozen=True, kw_only=True):
    """What `finalize` would make final of one package."""

    package_id: str
    buyer: str
    order_name: str | None
    product_id: str | None
    first: str
    last: str
    days_without_figures: int
    impressions: int
    spend: Decimal
    currency: str


async def with_provisional(seller: Seller, through: str) -> list[Provisional]:
    require_own_figures(seller)
    return [
        _provisional(order.principal, each, through)
        async for order in unsettled_orders(seller)
        for each in order.packages
        if any(not row.finalized_at and row.date <= through for row in each.rows)
    ]


def _provisional(buyer: str, delivery: PackageDelivery, through: str) -> Provisional:
    closed, currency = delivery.final_through, delivery.buy.currency
    recorded = {row.date for row in delivery.rows}
    days = sorted(day for day in {*delivery.days_run, *recorded} if closed < day <= through)
    rows = within(delivery.charged, days[0], through + "~")
    return Provisional(
        package_id=delivery.package.package_id,
        buyer=buyer,
        order_name=delivery.buy.given.get("name"),
        product_id=delivery.package.product_id,
        first=days[0],
        last=days[-1],
        days_without_figures=len(set(days) - recorded),
        impressions=figures.total(rows)["impressions"],
        spend=round_money(spend_of(rows), currency),
        currency=currency,
    )


def require_own_figures(seller: Seller) -> None:
    if seller.delivery.ad_server:
        raise ValueError("This seller takes its figures from its ad server: change them there")


def rows_with(rows: list[Figures], entries: list[Entry]) -> list[Figures]:
    changed = {(row.package_id, row.date): row for e in entries for row in e.changed.values()}
    return list(({(row.package_id, row.date): row for row in rows} | changed).values())


@asynccontextmanager
async def _entering(seller: Seller, package_id: str) -> AsyncIterator[Entry]:
    require_own_figures(seller)
    principal, buy = await owned(seller, buy_id_of(package_id) or package_id)
    zone = (await seller.catalogue.current()).publisher.zone
    async with seller.turn(principal, media_buy_id=buy.media_buy_id), seller.transaction() as work:
        store = work.store_for(principal)
        await store.hold(buys.BUYS, buy.media_buy_id)
        buy = await buys.read(store, buy.media_buy_id) or buy
        rows = await figures.recorded(store, buy)
        packages = {each.package.package_id: each for each in spend.of_packages(buy, rows, zone)}
        if package_id not in packages:
            raise LookupError(
                f"There is no package {package_id}: name one of {', '.join(packages)}"
            )
        yield (entry := Entry(packages[package_id]))
        if entry.changed:
            await figures.replace(store, buy, rows_with(rows, [entry]))
            await buys.unsettle(work.shared, buy)
        if entry.is_correction:
            await credit.count_again(work.shared, principal)


def _refuse_over_budget(before: PackageDelivery, after: PackageDelivery) -> None:
    """Most likely a slip of the hand. Stating the spend says that it is not."""
    currency = after.buy.currency
    spent, budget = round_money(spend_of(after.rows), currency), after.package.budget
    if spent > spend.payable(budget, currency) and spend_of(after.rows) > spend_of(before.rows):
        raise ValueError(
            f"These figures would bring the spend to {spent:,}, over the budget of "
            f"{round_money(budget, currency):,}: check them, or state the spend"
        )


def _counted(row: Figures | None) -> Json:
    return {name: value for name, value in row.given.items() if value} if row else {}
