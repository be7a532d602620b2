"""What one package is owed for and has not been billed, or was billed and is no longer owed."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from zoneinfo import ZoneInfo

from msgspec import Struct

from adcp_http import round_money, to_decimal
from adcp_http.seller import clock
from adcp_http.seller.delivery import spend
from adcp_http.seller.delivery.figures import Figures
from adcp_http.seller.delivery.orders import Order
from adcp_http.seller.delivery.spend import PackageDelivery, spend_of
from adcp_http.seller.invoices.ledger import Line


class LeftOut(Struct, frozen=True):
    package_id: str
    reason: str
    may_follow: bool
    """Whether it can still come on a later invoice."""


class Charges:
    """Compares each month up to `month` with what was billed for it, so nothing is billed twice."""

    def __init__(
        self, order: Order, delivery: PackageDelivery, month: str, product_name: str = ""
    ) -> None:
        self._delivery, self._month, self._product_name = delivery, month, product_name
        self._package, self._buy = delivery.package, delivery.buy
        self._billed = [
            each for each in order.billed if each.package_id == self._package.package_id
        ]
        self._rows = [row for row in delivery.rows if row.date[:7] <= month]
        self._held_back = Decimal(0)
        self._excess: dict[str, Decimal] = {}
        self._from_ad_server = order.from_ad_server

    @cached_property
    def lines(self) -> list[tuple[str | None, Line]]:
        """Each with the invoice that it takes something off, or None if it is a new charge."""
        lines: list[tuple[str | None, Line]] = []
        budget = spend.payable(self._package.budget, self._buy.currency)
        room = max(budget - sum(each.amount for each in self._billed), Decimal(0))
        for month in sorted(
            {*self._due, *(e.month for e in self._billed if e.month <= self._month)}
        ):
            billed = [each for each in self._billed if each.month == month]
            amount = self._amounts_due[month] - sum(each.amount for each in billed)
            quantity = self._quantity(self._due[month]) - sum(each.quantity for each in billed)
            if amount > room:
                self._held_back += amount
            elif amount > 0:
                room -= amount
                lines.append((None, self._line(month, amount, quantity, is_first=not billed)))
            elif amount < 0 and self._may_be_credited(month):
                for each in reversed(billed):
                    if part := max(amount, -each.amount):
                        fewer = max(quantity, -each.quantity)
                        lines.append((each.invoice, self._line(month, part, fewer, is_first=False)))
                        amount, quantity = amount - part, quantity - fewer
        return lines

    @property
    def left_out(self) -> list[LeftOut]:
        return [LeftOut(self._package.package_id, *each) for each in self._reasons()]

    @cached_property
    def _due(self) -> defaultdict[str, list[Figures]]:
        delivery, months = self._delivery, defaultdict(list)
        if delivery.has_fee:
            rows = [row for row in delivery.charged if row.given["spend"]]
        else:
            rows = delivery.priced(r for r in self._rows if r.finalized_at and self._has_run(r))
        for row in rows:
            if row.date[:7] <= self._month:
                months[row.date[:7]].append(row)
        return months

    @cached_property
    def _amounts_due(self) -> defaultdict[str, Decimal]:
        return defaultdict(Decimal, {month: spend_of(rows) for month, rows in self._due.items()})

    @cached_property
    def _days_run(self) -> set[str]:
        """Also in the time zone that it was sold in, in which its figures may have been taken."""
        zone = ZoneInfo(self._package.terms.timezone)
        as_sold = [] if zone == self._delivery.zone else self._package.days_run(zone)
        return {*self._delivery.days_run, *map(str, as_sold)}

    def _has_run(self, row: Figures) -> bool:
        return row.date in self._days_run

    def _may_be_credited(self, month: str) -> bool:
        """Figures that are missing, or that an ad server has reopened, earn no credit note."""
        rows = [row for row in self._rows if row.date[:7] == month]
        is_reopened = self._from_ad_server and not all(row.finalized_at for row in rows)
        return self._delivery.has_fee or (bool(rows) and not is_reopened)

    @property
    def _unit(self) -> str:
        model = self._package.terms.price["pricing_model"]
        return "days" if self._delivery.has_fee else spend.CHARGED_PER[model][0]

    def _quantity(self, rows: list[Figures]) -> int:
        if self._delivery.has_fee:
            return len(rows)
        return int(sum(row.given.get(self._unit, 0) for row in rows))

    def _line(self, month: str, amount: Decimal, quantity: int, *, is_first: bool) -> Line:
        price, given = self._package.terms.price, self._buy.given
        names = given.get("name"), (given.get("brand") or {}).get("domain")
        notes = ["Added since an earlier invoice"] * (not is_first and amount > 0)
        if self._is_capped(month):
            notes.append(f"Limited to the budget of {self._money(self._package.budget)}")
        return Line(
            description=self._product_name,
            amount=round_money(amount, self._buy.currency),
            month=month,
            media_buy_id=self._buy.media_buy_id,
            package_id=self._package.package_id,
            campaign=", ".join(filter(None, names)) or None,
            po_number=given.get("po_number"),
            pricing_model=price["pricing_model"],
            rate=to_decimal(price["fixed_price"]) if "fixed_price" in price else None,
            time_unit=price.get("parameters", {}).get("time_unit"),
            quantity=quantity,
            unit=self._unit,
            note=". ".join(notes) or None,
        )

    def _beyond_budget(self, month: str) -> Decimal:
        if month not in self._excess:
            days = {row.date for row in self._due[month]}
            counted = spend_of(row for row in self._rows if row.date in days)
            self._excess[month] = (
                round_money(counted, self._buy.currency) - self._amounts_due[month]
            )
        return self._excess[month]

    def _is_capped(self, month: str) -> bool:
        return not self._delivery.has_fee and self._beyond_budget(month) > 0

    def _reasons(self) -> Iterator[tuple[str, bool]]:
        delivery = self._delivery
        months = {self._month, *(line.month or "" for _, line in self.lines)}
        if self._held_back:
            yield (
                f"{self._money(self._held_back)} fits the budget once a credit note is issued",
                True,
            )
        if not self._days_run and self._was_to_start:
            yield f"It has not run: the buy is {self._buy.status}", False
        if delivery.has_fee:
            return
        idle = [r for r in self._rows if not self._has_run(r) and r.given.get("spend")]
        if idle := [row for row in idle if row.date[:7] == self._month]:
            yield f"It did not run on {_days(idle)}, which has {self._money(spend_of(idle))}", False
        if waiting := [r for r in self._rows if not r.finalized_at and self._has_run(r)]:
            amount = self._money(spend_of(waiting))
            yield f"The figures for {_days(waiting)} are not final yet: {amount}", True
        known, closed = {row.date for row in self._rows}, delivery.final_through
        open_days = (day for day in delivery.days_run if day > closed and day[:7] <= self._month)
        if missing := [day for day in open_days if day not in known]:
            yield f"There are no figures for {_span(missing)}", True
        for month in sorted(filter(self._is_capped, months)):
            amount = self._money(self._beyond_budget(month))
            yield f"{amount} was delivered beyond the budget in {month}", False

    @property
    def _was_to_start(self) -> bool:
        start = self._buy.flight_of(self._package)[0]
        is_past = start <= clock.now()
        return is_past and f"{clock.day_of(start, self._delivery.zone):%Y-%m}" == self._month

    def _money(self, amount: Decimal | float) -> str:
        return f"{round_money(amount, self._buy.currency):,} {self._buy.currency}"


def _days(rows: list[Figures]) -> str:
    return _span([row.date for row in rows])


def _span(days: list[str]) -> str:
    return days[0] if len(days) == 1 else f"{len(days)} days from {days[0]} to {days[-1]}"
