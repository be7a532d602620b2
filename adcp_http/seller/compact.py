"""AdCP 3.2's compact tools, which word the same discovery and buying differently."""

from functools import partial

from adcp_http import AdcpError, Context, Json, paginate, terms_digest
from adcp_http.seller.booking import Buying
from adcp_http.seller.catalogue.discovery import cache_scope
from adcp_http.seller.catalogue.matching import with_passing_prices
from adcp_http.seller.media_buys import actions, buys, views
from adcp_http.seller.media_buys.packages import check_targeting, refuse_unsupported

_PRODUCT_FIELDS = (
    "product_id", "name", "description", "publisher_properties", "channels", "delivery_type",
    "pricing_options", "reporting_capabilities",
)  # fmt: skip
_UNSUPPORTED_CRITERIA = (
    "catalog", "media_buy_frequency_cap", "outcome_target", "policy_ids",
    "required_media_buy_support", "required_overlay_support",
)  # fmt: skip
_PURCHASE_FIELDS = (
    "product_id", "pricing_option_id", "budget", "start_time", "end_time", "impressions", "pacing",
    "targeting_overlay", "format_option_refs", "measurement_terms", "optimization_goals",
)  # fmt: skip
_TASK_FOR_ACTION = dict.fromkeys(
    ("pause", "resume", "cancel", "increase_budget", "decrease_budget", "update_targeting",
     "update_pacing", "remove_packages"),
    "control_media_buy",
) | {"update_creative_assignments": "sync_creatives"}  # fmt: skip


class Compact:
    def __init__(self, buying: Buying) -> None:
        self._buying = buying

    async def list_products(self, request: Json, ctx: Context) -> Json:
        shelf, criteria = await self._buying.shelf(ctx), request.get("criteria", {})
        refuse_unsupported(criteria, _UNSUPPORTED_CRITERIA, "criteria.")
        check_targeting(overlay := criteria.get("targeting_overlay", {}), "criteria.")
        feed = {"feed_version": shelf.version, "cache_scope": cache_scope(shelf, ctx)}
        if request.get("if_feed_version") == shelf.version:
            return feed | {"outcome": "unchanged"}
        wanted = criteria.get("offer_filters", {})
        found = shelf.search(wanted, overlay=overlay, only=criteria.get("product_ids"))
        page = paginate(
            found, limit=int(request.get("max_results", 25)), cursor=request.get("cursor")
        )
        products = [_offer(with_passing_prices(product, wanted)) for product in page]
        more = {"next_cursor": page.cursor} if page.cursor else {}
        return feed | {"outcome": "listed", "products": products, **more}

    async def buy_products(self, request: Json, ctx: Context) -> Json:
        is_new = self._buying.approved is None
        if is_new and request["feed_version"] != (await self._buying.shelf(ctx)).version:
            message = "The catalogue has changed: call list_products for its feed_version"
            raise AdcpError("PRODUCT_EXPIRED", message, field="feed_version")
        order = {"brand": request["account"].get("brand")} | request
        if "purchase_order_ref" in request:
            order["po_number"] = request["purchase_order_ref"]
        return await self._buying.create(order, ctx, partial(_commitment, order), "purchases")

    async def control_media_buy(self, request: Json, ctx: Context) -> Json:
        def reply(buy: Json, touched: list[Json]) -> Json:
            ids = list(dict.fromkeys(package["package_id"] for package in touched))
            return _state(buy) | {"affected_package_ids": ids}

        return await self._buying.update(request, ctx, reply)


def _offer(product: Json) -> Json:
    offer = {name: product[name] for name in _PRODUCT_FIELDS if name in product}
    if "format_options" in product:
        offer["format_options"] = [
            {name: value for name, value in option.items() if name != "v1_format_ref"}
            for option in product["format_options"]
        ]
    return offer


def _state(buy: Json) -> Json:
    return {
        "media_buy_id": buy["media_buy_id"],
        "media_buy_status": buy["status"],
        "revision": buy["revision"],
        "available_actions": [
            each | {"task": _TASK_FOR_ACTION[each["action"]]}
            for each in actions.available(buy)
            if each["action"] in _TASK_FOR_ACTION
        ],
    }


def _commitment(order: Json, buy: Json, packages: list[Json]) -> Json:
    terms = {
        "source_feed_version": order["feed_version"],
        "brand": order["brand"],
        "purchases": [_purchase(package, buy) for package in packages],
        "start_time": buy["start_time"],
        "end_time": buy["end_time"],
        "total_budget": {"amount": buys.total_budget(buy), "currency": buy["currency"]},
    }
    return _state(buy) | {
        "confirmed_at": buy["confirmed_at"],
        "accepted_proposal": {
            "proposal_id": f"terms_{buy['media_buy_id']}",
            "proposal_kind": "new_media_buy",
            "proposal_status": "accepted",
            "media_buy_id": buy["media_buy_id"],
            "name": buy.get("name", buy["media_buy_id"]),
            "accepted_at": buy["confirmed_at"],
            "commercial_terms": terms,
            "terms_digest": terms_digest(terms),
        },
        "purchase_bindings": [
            {
                "purchase_index": n,
                "product_id": each["product_id"],
                "package_id": each["package_id"],
            }
            for n, each in enumerate(packages)
        ],
    }


def _purchase(package: Json, buy: Json) -> Json:
    view = views.package_view(package, buy)
    agreed = {name: view[name] for name in _PURCHASE_FIELDS if name in view}
    return agreed | {"pricing": package["terms"]["price"]}
