"""Applies an update to a media buy, checking each change against what the buy allows."""

from collections.abc import Iterator

from adcp_http import MEDIA_BUY, AdcpError, Json
from adcp_http.seller import clock
from adcp_http.seller.media_buys import actions, packages

_CLOCK_SKEW_MINUTES = 5
_ACTION_FOR_FIELD = {
    "targeting_overlay": "update_targeting",
    "pacing": "update_pacing",
    "creatives": "update_creative_assignments",
    "creative_assignments": "update_creative_assignments",
}


class Changes:
    def __init__(self, buy: Json, *, approved: bool) -> None:
        self.promises_more = False
        """Whether something that the publisher has guaranteed is being changed."""
        self.reduced: list[Json] = []
        """The packages whose budgets have gone down."""
        self._buy = buy
        self._approved = approved

    def cancel(self, request: Json) -> None:
        self._take("cancel", self._buy["packages"])
        MEDIA_BUY.move(self._buy, "canceled")
        self._buy["cancellation"] = cancellation("buyer", request.get("cancellation_reason"))

    def to_buy(self, request: Json) -> None:
        buy = self._buy
        changed = buy | {name: request[name] for name in ("paused", "pacing") if name in request}
        for name in ("start_time", "end_time"):
            if name in request:
                changed[name] = clock.in_utc(request[name], name)
        has_started = buy["status"] in ("active", "paused")
        if has_started and request.get("start_time") == "asap":
            changed["start_time"] = buy["start_time"]
        is_moved = changed["start_time"] != buy["start_time"]
        if is_moved and has_started:
            message = "The media buy has started, so its start cannot be moved"
            raise AdcpError("INVALID_STATE", message, field="start_time")
        if is_moved or changed["end_time"] != buy["end_time"]:
            check_flight(changed, may_start_in_past=self._approved or not is_moved)
        for action in _actions_between(buy, changed):
            self._take(action, buy["packages"])
        buy |= changed

    def to_package(self, package: Json, asked: Json, field: str) -> None:
        if package.get("canceled"):
            code = "NOT_CANCELLABLE" if asked.get("canceled") else "INVALID_STATE"
            raise AdcpError(code, "The package has been canceled", field=field)
        if asked.get("canceled"):
            self._take("remove_packages", [package])
            ended = cancellation("buyer", asked.get("cancellation_reason"))
            package |= {"canceled": True, "cancellation": ended}
            return
        packages.check_purchase_is_kept(package, asked, field)
        flight = {name: self._buy[name] for name in ("start_time", "end_time")}
        changed = dict(package)
        packages.apply(changed, asked, field)
        taken = [action for name, action in _ACTION_FOR_FIELD.items() if name in asked]
        for action in [*taken, *_actions_between(flight | package, flight | changed)]:
            self._take(action, [package])
        if changed["budget"] < package["budget"]:
            self.reduced.append(package)
        package |= changed

    def _take(self, action: str, affected: list[Json]) -> None:
        actions.require(self._buy, affected, action)
        self.promises_more |= action in actions.NEW_PROMISES and actions.is_guaranteed(affected)


def check_flight(buy: Json, *, may_start_in_past: bool) -> None:
    if buy["end_time"] <= max(buy["start_time"], clock.now()):
        message = "end_time must be in the future, and after start_time"
        raise AdcpError("INVALID_REQUEST", message, field="end_time")
    if not may_start_in_past and buy["start_time"] < clock.now(minutes_ago=_CLOCK_SKEW_MINUTES):
        message = 'start_time is in the past: send a later time, or "asap"'
        raise AdcpError("INVALID_REQUEST", message, field="start_time")


def cancellation(by: str, reason: str | None) -> Json:
    return {"canceled_at": clock.now(), "canceled_by": by} | ({"reason": reason} if reason else {})


def _actions_between(old: Json, new: Json) -> Iterator[str]:
    """What it takes to get from one state of a buy or a package to another."""
    if new.get("paused", False) != old.get("paused", False):
        yield "pause" if new["paused"] else "resume"
    if new["start_time"] != old["start_time"]:
        yield "update_flight_dates"
    if new["end_time"] != old["end_time"]:
        yield "extend_flight" if new["end_time"] > old["end_time"] else "shorten_flight"
    for amount in ("budget", "impressions"):
        if new.get(amount, 0) != old.get(amount, 0):
            yield "increase_budget" if new[amount] > old.get(amount, 0) else "decrease_budget"
