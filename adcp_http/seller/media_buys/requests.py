"""The fields of a booking or a change that this seller refuses, whatever the buy."""

from typing import Annotated, Any, Literal

import msgspec

from adcp_http import AdcpError, Json
from adcp_http.seller.refusals import refuse_unsupported

_LARGEST_TOTAL = 1e15
_UNSUPPORTED = (
    "artifact_webhook", "bidding", "budget_cap_timezone", "frequency_cap", "io_acceptance",
)  # fmt: skip
_UNSUPPORTED_IN_PACKAGE = (
    "audience_evidence_pins", "audience_evidence_requirements", "catalog_ids", "catalogs",
    "committed_metrics", "keyword_targets_add", "min_spend_target", "negative_keywords_add",
    "performance_standards",
)  # fmt: skip

# What earlier releases had, or a buyer may put at the wrong level, and what to send instead.
_GONE = {
    "account_id": "account",
    "active": "paused",
    "bid_price": "packages[].bid_price",
    "brand_manifest": "brand",
    "budget": "total_budget or packages[].budget",
    "campaign_name": "name",
    "campaign_ref": "buyer_campaign_ref",
    "creative_assignments": "packages[].creative_assignments",
    "creatives": "packages[].creatives",
    "currency": "a pricing_option_id in that currency",
    "daily_budget": "daily_budget_cap",
    "end_date": "end_time",
    "flight_end_date": "end_time",
    "flight_start_date": "start_time",
    "impressions": "packages[].impressions",
    "package_updates": "packages",
    "product_ids": "packages[].product_id",
    "promoted_offering": "brand",
    "start_date": "start_time",
    "status": "paused or canceled",
    "targeting": "packages[].targeting_overlay",
    "targeting_overlay": "packages[].targeting_overlay",
    "updates": "its fields at the top of the request",
    "webhook_auth_token": "push_notification_config",
    "webhook_url": "push_notification_config",
}
_GONE_FROM_PACKAGE = {
    "active": "paused",
    "catalog": "the package without it",
    "cpm": "a pricing_option_id, and for an auction bid_price",
    "creative_ids": "creative_assignments",
    "currency": "a pricing_option_id in that currency",
    "daily_budget": "daily_budget_cap",
    "end_date": "end_time",
    "format_selection": "format_ids",
    "formats": "format_ids",
    "optimization_goal": "optimization_goals",
    "pricing_model": "a pricing_option_id with that model",
    "products": "product_id, with one package for each product",
    "start_date": "start_time",
    "status": "paused or canceled",
    "targeting": "targeting_overlay",
}


class _Money(msgspec.Struct):
    amount: Annotated[float, msgspec.Meta(ge=0)]
    currency: str


class _Bidding(msgspec.Struct):
    bid_amount: float = 0
    max_bid: float = 0


# A buyer on an earlier release may send what came later, which its own schema does not check.
_SHAPES: dict[str, Any] = {
    "name": Annotated[str, msgspec.Meta(min_length=1, max_length=255)],
    "bidding": _Bidding | None,
    "budget_allocation": dict[str, Any],
    "daily_budget_cap": Annotated[float, msgspec.Meta(ge=0)] | None,
    "governance_context": str,
    "opportunity": dict[str, Any],
    "pacing": Literal["even", "asap", "front_loaded"],
    "paused": bool,
    "total_budget": _Money,
}


def check(request: Json, release: str) -> None:
    _check_common(request, release, _GONE, "")
    refuse_unsupported(request, _UNSUPPORTED)
    if request.get("budget_allocation", {}).get("mode", "fixed") != "fixed":
        refuse_unsupported(request, ["budget_allocation"])
    if request.get("total_budget", {}).get("amount", 0) > _LARGEST_TOTAL:
        message = f"total_budget can be {_LARGEST_TOTAL:,.0f} at most"
        raise AdcpError("INVALID_REQUEST", message, field="total_budget")
    closure = {"status": "closed", "close_reason": "accepted_with_seller"}
    if any(request.get("opportunity", {}).get(k, v) != v for k, v in closure.items()):
        message = "A booking closes its opportunity as accepted_with_seller: leave the status out"
        raise AdcpError("INVALID_REQUEST", message, field="opportunity.status")


def check_is_no_change(asked: Json, prefix: str = "") -> None:
    """A new buy or package has no use for what only an update does."""
    for name in filter(asked.get, ("canceled", "new_packages")):
        message = f"{prefix}{name} is for an update of what has been bought: leave it out"
        raise AdcpError("INVALID_REQUEST", message, field=prefix + name)


def check_package(asked: Json, release: str, field: str) -> None:
    _check_common(asked, release, _GONE_FROM_PACKAGE, f"{field}.")
    refuse_unsupported(asked, _UNSUPPORTED_IN_PACKAGE, f"{field}.")
    refuse_unsupported(asked.get("bidding") or {}, ("cost_per", "roas"), f"{field}.bidding.")
    for number, goal in enumerate(asked.get("optimization_goals") or ()):
        if goal.get("kind", "metric") != "metric":
            message = "This seller tracks no events or vendors' metrics: send a goal of kind metric"
            at = f"{field}.optimization_goals[{number}]"
            raise AdcpError("UNSUPPORTED_FEATURE", message, field=at)


def _check_common(asked: Json, release: str, gone: dict[str, str], prefix: str) -> None:
    for name in sorted(asked.keys() & gone.keys()):
        message = f"{prefix}{name} is not a field of this request: send {gone[name]}"
        raise AdcpError("INVALID_REQUEST", message, field=prefix + name)
    if "cancellation_reason" in asked and not asked.get("canceled"):
        message = "cancellation_reason cancels nothing by itself: send canceled: true with it"
        raise AdcpError("INVALID_REQUEST", message, field=f"{prefix}cancellation_reason")
    for name in sorted(asked.keys() & _SHAPES.keys()) if release < "3.2" else ():
        try:
            msgspec.convert(asked[name], _SHAPES[name])
        except msgspec.ValidationError as error:
            raise AdcpError("INVALID_REQUEST", f"{name}: {error}", field=prefix + name) from None
