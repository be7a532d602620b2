"""Applies an update to a media buy, checking each change against what the buy allows."""

from collections.abc import Iterator
from copy import copy

from adcp_http import AdcpError, Json
from adcp_http.seller import clock
from adcp_http.seller.media_buys import actions, packages
from adcp_http.seller.media_buys.buys import Buy, Package

_CLOCK_SKEW_MINUTES = 5
_AS_GIVEN = ("name", "invoice_recipient", "pacing")
_ACTION_FOR_FIELD = {
    "targeting_overlay": "update_targeting",
    "pacing": "update_pacing",
    "creatives": "update_creative_assignments",
    "creative_assignments": "update_creative_assignments",
}


class Changes:
    def __init__(self, buy: Buy, *, approved: bool) -> None:
        self.promises_more = False
        """Whether something that the publisher has guaranteed is being changed."""
        self.reduced: list[Package] = []
        """The packages whose budgets have gone down."""
        self._buy = buy
        self._approved = approved

    def cancel(self, request: Json) -> None:
        self._take("cancel", self._buy.packages)
        self._buy.move_to("canceled")
        self._buy.cancellation = cancellation("buyer", request.get("cancellation_reason"))

    def to_buy(self, request: Json) -> None:
        buy, before = self._buy, copy(self._buy)
        buy.given |= {name: request[name] for name in _AS_GIVEN if name in request}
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
            check_flight(buy, may_start_in_past=self._approved or not is_moved)
        for action in _schedule_actions(before, buy, buy):
            self._take(action, buy.packages, before)

    def to_package(self, package: Package, asked: Json, field: str) -> None:
        if package.canceled:
            code = "NOT_CANCELLABLE" if asked.get("canceled") else "INVALID_STATE"
            raise AdcpError(code, "The package has been canceled", field=field)
        if asked.get("canceled"):
            self._take("remove_packages", [package])
            package.canceled = True
            package.cancellation = cancellation("buyer", asked.get("cancellation_reason"))
            return
        packages.check_purchase_is_kept(package, asked, field)
        before = copy(package)
        packages.apply(package, asked, field)
        for action in (
            *(action for name, action in _ACTION_FOR_FIELD.items() if name in asked),
            *_schedule_actions(before, package, self._buy),
            *_budget_actions(before, package),
        ):
            self._take(action, [package])
        if package.budget < before.budget:
            self.reduced.append(package)

    def _take(self, action: str, affected: list[Package], before: Buy | None = None) -> None:
        actions.require(before or self._buy, affected, action)
        self.promises_more |= action in actions.NEW_PROMISES and actions.is_guaranteed(affected)


def check_flight(buy: Buy, *, may_start_in_past: bool) -> None:
    if buy.end_time <= max(buy.start_time, clock.now()):
        message = "end_time must be in the future, and after start_time"
        raise AdcpError("INVALID_REQUEST", message, field="end_time")
    if not may_start_in_past and buy.start_time < clock.now(minutes_ago=_CLOCK_SKEW_MINUTES):
        message = 'start_time is in the past: send a later time, or "asap"'
        raise AdcpError("INVALID_REQUEST", message, field="start_time")


def cancellation(by: str, reason: str | None) -> Json:
    return {"canceled_at": clock.now(), "canceled_by": by} | ({"reason": reason} if reason else {})


def _schedule_actions(old: Buy | Package, new: Buy | Package, buy: Buy) -> Iterator[str]:
    """What it takes to get from one state of a buy or a package to another."""
    if bool(new.paused) != bool(old.paused):
        yield "pause" if new.paused else "resume"
    if (new.start_time or buy.start_time) != (old.start_time or buy.start_time):
        yield "update_flight_dates"
    old_end, new_end = old.end_time or buy.end_time, new.end_time or buy.end_time
    if new_end != old_end:
        yield "extend_flight" if new_end > old_end else "shorten_flight"


def _budget_actions(old: Package, new: Package) -> Iterator[str]:
    for was, now in (old.budget, new.budget), (old.impressions or 0, new.impressions or 0):
        if now != was:
            yield "increase_budget" if now > was else "decrease_budget"
