"""Makes a buy as a request asks, or changes one, checking each step. Nothing here is stored."""

import math
from collections.abc import Iterator
from copy import copy
from datetime import datetime, timedelta
from decimal import Decimal

from adcp_http import AdcpError, Json, round_money, to_decimal
from adcp_http.seller import clock, refusals
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.media_buys import actions, fees, packages, requests
from adcp_http.seller.media_buys.buys import Buy, Package

_CLOCK_SKEW_MINUTES = 5
_AS_GIVEN = (
    "name", "invoice_recipient", "pacing", "governance_context", "buyer_ref", "buyer_campaign_ref",
    "opportunity",
)  # fmt: skip
_FIXED_AT_PURCHASE = ("advertiser_industry", "agency_estimate_number", "brand", "po_number")
_ACTION_FOR_FIELD = {
    "targeting_overlay": "update_targeting",
    "creatives": "update_creative_assignments",
    "creative_assignments": "update_creative_assignments",
}


class Changes:
    """What one request does to a buy, which it changes in place.

    A request that `waited` was priced, and its start was checked, on the day that it came.
    """

    def __init__(self, buy: Buy, on_sale: CatalogueView, release: str, *, waited: bool) -> None:
        self.buy = buy
        self.promises_more = False
        """Whether something that the publisher guarantees is being added or changed."""
        self.touched: list[Package] = []
        """In the order of the request's `packages`."""
        self.added: list[Package] = []
        self.reduced: list[Package] = []
        """The packages whose budgets have gone down."""
        self.on_sale = on_sale
        self._release = release
        self._waited = waited

    def create(self, request: Json) -> None:
        """The buy is as `Buy.new` gave it."""
        requests.check(request, self._release)
        requests.check_is_no_change(request)
        listed_in = packages_field(request)
        if listed_in not in request:
            raise AdcpError("INVALID_REQUEST", "A media buy needs packages", field=listed_in)
        _check_flight(self.buy, may_start_in_past=self._waited)
        packages.take_daily_cap(self.buy, request)
        self._add(request[listed_in], listed_in)
        self._check_whole(request, "INVALID_REQUEST")

    def update(self, request: Json) -> None:
        buy = self.buy
        if request.get("canceled"):
            self._take("cancel", buy.packages)
            buy.cancel("buyer", request.get("cancellation_reason"))
            return
        requests.check(request, self._release)
        named = request.get("packages", ())
        refusals.require_few(packages.MOST_PER_BUY, len(named), "packages", field="packages")
        before = buy.copy()
        self._to_buy(request, before)
        for number, asked in enumerate(named):
            field = f"packages[{number}]"
            self._to_package(buy.package(asked["package_id"], f"{field}.package_id"), asked, field)
        if "new_packages" in request:
            actions.require(buy, buy.packages, "add_packages")
            self._add(request["new_packages"], "new_packages")
        elif "total_budget" in request and not named:
            self._scale_to(request["total_budget"])
        for old, new in zip(before.packages, buy.packages, strict=False):
            if not new.canceled:
                self._weigh(before, old, new)
            elif (flight := before.flight_of(old)) != buy.flight_of(new):
                new.start_time, new.end_time = flight  # What it earned of a fee rests on these.
        self._check_whole(request, "VALIDATION_ERROR")

    def _to_buy(self, request: Json, before: Buy) -> None:
        buy = self.buy
        packages.check_is_kept(buy.given, request, _FIXED_AT_PURCHASE, "")
        buy.given |= {name: request[name] for name in _AS_GIVEN if name in request}
        packages.take_daily_cap(buy, request)
        if buy.given.get("invoice_recipient") != before.given.get("invoice_recipient"):
            self.promises_more |= actions.is_guaranteed(buy.packages)
        if request.get("paused") is False and (pause := buy.publisher_pause):
            message = f"Only the publisher can resume this media buy. It says: {pause.reason}"
            raise AdcpError("INVALID_STATE", message, field="paused")
        buy.paused = request.get("paused", buy.paused)
        has_started = buy.status in ("active", "paused")
        if "start_time" in request and not (has_started and request["start_time"] == "asap"):
            buy.start_time = clock.in_utc(request["start_time"], "start_time")
        if "end_time" in request:
            buy.end_time = clock.in_utc(request["end_time"], "end_time")
        is_moved = buy.start_time != before.start_time
        if is_moved and has_started:
            message = "The media buy has started, so its start cannot be moved"
            raise AdcpError("INVALID_STATE", message, field="start_time")
        if is_moved or buy.end_time != before.end_time:
            _check_flight(buy, may_start_in_past=self._waited or not is_moved)
        for action in _schedule_actions(before, buy, buy):
            self._take(action, buy.packages, before)
        for action in _spending_actions(before, buy):
            actions.require(before, buy.packages, action)

    def _to_package(self, package: Package, asked: Json, field: str) -> None:
        self.touched.append(package)
        if package.canceled:
            code = "NOT_CANCELLABLE" if asked.get("canceled") else "INVALID_STATE"
            raise AdcpError(code, "The package has been canceled", field=field)
        if asked.get("canceled"):
            self._take("remove_packages", [package])
            package.cancel("buyer", asked.get("cancellation_reason"))
            return
        packages.check_purchase_is_kept(package, asked, field)
        before = copy(package)
        packages.apply(package, asked, field, self._release)
        _check_past_is_kept(self.buy, before, package, field)
        if self.buy.flight_of(package)[0] != self.buy.flight_of(before)[0]:
            self._check_fee_starts_ahead(package, field)
        for action in (
            *(action for name, action in _ACTION_FOR_FIELD.items() if name in asked),
            *_schedule_actions(before, package, self.buy),
        ):
            self._take(action, [package])

    def _add(self, wanted: list[Json], listed_in: str) -> None:
        buy = self.buy
        if len(buy.packages) + len(wanted) > packages.MOST_PER_BUY:
            message = f"A media buy can have {packages.MOST_PER_BUY} packages at most"
            raise AdcpError("INVALID_REQUEST", message, field=listed_in)
        for number, asked in enumerate(wanted):
            field = f"{listed_in}[{number}]"
            requests.check_is_no_change(asked, f"{field}.")
            package = packages.new_package(asked, buy, self.on_sale, field, self._release)
            if buy.revision and fees.has_fee(package):
                package.start_time = package.start_time or max(buy.start_time, clock.now())
                self._check_fee_starts_ahead(package, field)
            buy.packages.append(package)
            self.added.append(package)
        self.promises_more |= actions.is_guaranteed(self.added)

    def _check_fee_starts_ahead(self, package: Package, field: str) -> None:
        """Days gone by would take a share of the fee, which they can never earn."""
        is_past = self.buy.flight_of(package)[0] < clock.now(minutes_ago=_CLOCK_SKEW_MINUTES)
        if is_past and fees.has_fee(package) and not self._waited:
            message = f"{package.product_id} is sold for a fee, so it cannot start in the past"
            raise AdcpError("INVALID_REQUEST", message, field=f"{field}.start_time")

    def _scale_to(self, total: Json) -> None:
        """Each package keeps its share, and the rounded budgets add up to the total."""
        buy = self.buy
        wanted, whole = to_decimal(total["amount"]), buy.budget
        if total["currency"] != buy.currency or wanted == whole or not whole:
            return
        passed = given = Decimal(0)
        for package in buy.open_packages:
            passed += to_decimal(package.budget)
            share = round_money(wanted * passed / whole, buy.currency) - given
            given += share
            packages.take_budget(package, float(share), "total_budget")
            self.touched.append(package)

    def _weigh(self, before: Buy, old: Package, new: Package) -> None:
        """What follows from a package's new budget and dates, however they were asked for."""
        if new.budget != old.budget:
            self._take("increase_budget" if new.budget > old.budget else "decrease_budget", [new])
        if (new.impressions or 0) != (old.impressions or 0):
            self._take("increase_budget" if new.aims_above(old) else "decrease_budget", [new])
        for action in _spending_actions(old, new):
            actions.require(self.buy, [new], action)
        bids_less = (new.bid_price or 0) < (old.bid_price or 0)
        if new.bid_price != old.bid_price:
            actions.require(self.buy, [new], "decrease_budget" if bids_less else "increase_budget")
        self.promises_more |= bids_less and new.terms.guaranteed
        if old.runs:
            start, end = map(datetime.fromisoformat, before.flight_of(old))
            daily = old.budget / max((end - start) / timedelta(days=1), 1)
            new.highest_daily_budget = max(daily, old.highest_daily_budget or 0)
        if new.budget < old.budget:
            self.reduced.append(new)
        buys_more = new.budget > old.budget or bids_less
        if fees.has_fee(new) and before.flight_of(old) != self.buy.flight_of(new):
            packages.check_dates(new, self.buy)
            new.past_fees = fees.past_shares(before, old)
            fees.check(self.buy, new, "packages")
            self.promises_more = True
            buys_more |= (fees.fee(self.buy, new) or 0) > (fees.fee(before, old) or 0)
        if buys_more and not self._waited:
            packages.require_price_stands(new, self.buy, self.on_sale)

    def _check_whole(self, request: Json, wrong_total: str) -> None:
        buy = self.buy
        if not buy.open_packages:
            message = "That would leave no package: cancel the media buy instead"
            raise AdcpError("INVALID_REQUEST", message, field="packages")
        for package in buy.open_packages:
            packages.check_dates(package, buy)
            fees.check(buy, package, packages_field(request))
        if total := request.get("total_budget"):
            amounts = {round_money(each, buy.currency) for each in (total["amount"], buy.budget)}
            if total["currency"] != buy.currency or len(amounts) > 1:
                message = (
                    "total_budget must be the sum of the packages' budgets, in their currency: "
                    f"{buy.budget} {buy.currency}"
                )
                raise AdcpError(wrong_total, message, field="total_budget")

    def _take(self, action: str, affected: list[Package], before: Buy | None = None) -> None:
        actions.require(before or self.buy, affected, action)
        self.promises_more |= action in actions.NEW_PROMISES and actions.is_guaranteed(affected)


def packages_field(request: Json) -> str:
    """Where a request lists its packages. That of `buy_products` has a `feed_version`."""
    return "purchases" if "feed_version" in request and "packages" not in request else "packages"


def _check_flight(buy: Buy, *, may_start_in_past: bool) -> None:
    if buy.end_time <= max(buy.start_time, clock.now()):
        message = "end_time must be in the future, and after start_time"
        raise AdcpError("INVALID_REQUEST", message, field="end_time")
    if not may_start_in_past and buy.start_time < clock.now(minutes_ago=_CLOCK_SKEW_MINUTES):
        message = 'start_time is in the past: send a later time, or "asap"'
        raise AdcpError("INVALID_REQUEST", message, field="start_time")


def _check_past_is_kept(buy: Buy, old: Package, new: Package, field: str) -> None:
    (old_start, old_end), (start, end), now = buy.flight_of(old), buy.flight_of(new), clock.now()
    if start != old_start and old.has_started:
        message = "The package has started, so its start cannot be moved"
        raise AdcpError("INVALID_STATE", message, field=f"{field}.start_time")
    if end != old_end and end <= now:
        message = "end_time must be in the future: to stop the package now, cancel it"
        raise AdcpError("INVALID_REQUEST", message, field=f"{field}.end_time")


def _spending_actions(old: Buy | Package, new: Buy | Package) -> Iterator[str]:
    """These change how fast a budget is spent and not its size, so they promise nothing new."""
    if old.given.get("pacing") != new.given.get("pacing"):
        yield "update_pacing"
    was, cap = (each.given.get("daily_budget_cap", math.inf) for each in (old, new))
    if cap != was:
        yield "increase_budget" if cap > was else "decrease_budget"


def _schedule_actions(old: Buy | Package, new: Buy | Package, buy: Buy) -> Iterator[str]:
    """What it takes to get from one state of a buy or a package to another."""
    if bool(new.paused) != bool(old.paused):
        yield "pause" if new.paused else "resume"
    if (new.start_time or buy.start_time) != (old.start_time or buy.start_time):
        yield "update_flight_dates"
    old_end, new_end = old.end_time or buy.end_time, new.end_time or buy.end_time
    if new_end != old_end:
        yield "extend_flight" if new_end > old_end else "shorten_flight"
