"""The reply of each tool that books or changes a buy, given the packages that it touched."""

from adcp_http import Context, Json, terms_digest
from adcp_http.seller.media_buys import actions, views
from adcp_http.seller.media_buys.buys import Buy, Package
from adcp_http.seller.visibility import sandbox_mark

_PURCHASE_FIELDS = (
    "product_id", "pricing_option_id", "budget", "start_time", "end_time", "impressions", "pacing",
    "targeting_overlay", "format_option_refs", "measurement_terms", "optimization_goals",
    "daily_budget_cap", "agency_estimate_number", "bidding",
)  # fmt: skip
_TERMS_FIELDS = (
    "advertiser_industry", "agency_estimate_number", "daily_budget_cap", "invoice_recipient",
    "pacing",
)  # fmt: skip
_BESIDE_A_CANCELLATION = {
    "canceled", "cancellation_reason", "media_buy_id", "package_id", "revision", "account",
    "adcp_version", "adcp_major_version", "idempotency_key", "context", "context_id", "ext",
    "governance_context", "push_notification_config",
}  # fmt: skip


def create_media_buy(ctx: Context, buy: Buy, added: list[Package]) -> Json:
    shown = [views.package_view(package, buy) for package in added]
    confirmed = {"confirmed_at": buy.confirmed_at, "packages": shown}
    return _outcome(buy, ctx) | confirmed | views.creative_deadline(buy)


def update_media_buy(request: Json, ctx: Context, buy: Buy, touched: list[Package]) -> Json:
    return _outcome(buy, ctx) | {
        "implementation_date": buy.updated_at,
        "affected_packages": [views.package_view(package, buy) for package in touched],
        **_set_aside(request, buy),
    }


def direct_proposal(order: Json, buy: Buy) -> Json:
    """The terms of a buy that `buy_products` makes, as the proposal that it stands for."""
    terms = {"source_feed_version": order["feed_version"]} | commercial_terms(buy, order["brand"])
    if "pricing_version" in order:
        terms["source_pricing_version"] = order["pricing_version"]
    terms |= {name: order[name] for name in ["purchase_order_ref"] if name in order}
    return {
        "proposal_id": f"terms_{buy.media_buy_id}",
        "proposal_kind": "new_media_buy",
        "proposal_status": "accepted",
        "media_buy_id": buy.media_buy_id,
        "name": buy.given.get("name", buy.media_buy_id),
        "accepted_at": buy.confirmed_at,
        "commercial_terms": terms,
        "terms_digest": terms_digest(terms),
    }


def accept_proposal(buy: Buy, touched: list[Package]) -> Json:
    """Also the reply of `buy_products`."""
    return _commitment(buy) | {"accepted_proposal": buy.proposal}


def commercial_terms(buy: Buy, brand: Json) -> Json:
    shown = buy.given | views.shown_as_given(buy)
    return {
        "brand": brand,
        "purchases": [_purchase(package, buy) for package in buy.open_packages],
        "start_time": buy.start_time,
        "end_time": buy.end_time,
        "total_budget": {"amount": buy.total_budget, "currency": buy.currency},
        **{name: shown[name] for name in _TERMS_FIELDS if name in shown},
    }


def _commitment(buy: Buy) -> Json:
    return _state(buy) | {
        **({"name": buy.given["name"]} if "name" in buy.given else {}),
        "confirmed_at": buy.confirmed_at,
        "purchase_bindings": [
            {"purchase_index": n, "product_id": each.product_id, "package_id": each.package_id}
            for n, each in enumerate(buy.open_packages)
        ],
    }


def control_media_buy(request: Json, buy: Buy, touched: list[Package]) -> Json:
    ids = list(dict.fromkeys(package.package_id for package in touched))
    return _state(buy) | {"affected_package_ids": ids} | _set_aside(request, buy)


def _set_aside(request: Json, buy: Buy) -> Json:
    """A warning for what was sent beside a cancellation, which takes precedence."""
    of_buy = {"resource_type": "media_buy", "media_buy_id": buy.media_buy_id}
    asked = [(request, of_buy)] if request.get("canceled") else [
        (each, of_buy | {"resource_type": "package", "package_id": each["package_id"]})
        for each in request.get("packages", ())
        if each.get("canceled")
    ]  # fmt: skip
    warnings = [
        {
            "code": "fields_ignored_due_to_precedence",
            "message": f"Only the cancellation was applied, and not: {', '.join(names)}"[:2000],
            "affected_resource": resource,
        }
        for fields, resource in asked
        if (names := sorted(fields.keys() - _BESIDE_A_CANCELLATION))
    ]
    return {"warnings": warnings} if warnings else {}


def _outcome(buy: Buy, ctx: Context) -> Json:
    """What the reply to every create and update says."""
    return {
        "media_buy_id": buy.media_buy_id,
        "media_buy_status": buy.status,
        "revision": buy.revision,
        "currency": buy.currency,
        "total_budget": buy.total_budget,
        **views.shown_as_given(buy),
        **{name: buy.given[name] for name in ["governance_context"] if name in buy.given},
        **actions.offered(buy),
        **sandbox_mark(ctx),
    }


def _state(buy: Buy) -> Json:
    return {
        "media_buy_id": buy.media_buy_id,
        "media_buy_status": buy.status,
        "revision": buy.revision,
        "available_actions": actions.with_tasks(buy),
    }


def _purchase(package: Package, buy: Buy) -> Json:
    view = views.package_view(package, buy)
    agreed = {name: view[name] for name in _PURCHASE_FIELDS if name in view}
    return agreed | {"pricing": package.terms.price}
