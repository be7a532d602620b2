"""Finding products and creative formats."""

from adcp_http import AdcpError, Context, Json, paginate, paging
from adcp_http.seller.catalogue import formats
from adcp_http.seller.catalogue.index import Results
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.matching import check_targeting, with_passing_prices
from adcp_http.seller.catalogue.products import (
    SEEDED_FORMATS,
    CatalogueView,
)
from adcp_http.seller.refusals import refuse_unsupported, require_short_query

_PRODUCT_FIELDS = (
    "product_id", "name", "description", "publisher_properties", "channels", "delivery_type",
    "pricing_options", "reporting_capabilities",
)  # fmt: skip
_UNSUPPORTED_CRITERIA = (
    "catalog", "media_buy_frequency_cap", "outcome_target", "policy_ids",
    "required_media_buy_support", "required_overlay_support",
)  # fmt: skip


class Discovery:
    def __init__(self, catalogue: LiveCatalogue) -> None:
        self._catalogue = catalogue

    async def get_products(self, request: Json, ctx: Context) -> Json:
        require_short_query(request, "brief", "refine", "filters", "targeting_overlay")
        on_sale, wanted = (
            await CatalogueView.to_search(self._catalogue, ctx),
            request.get("filters", {}),
        )
        overlay = request.get("targeting_overlay", {}) if ctx.adcp_version >= "3.2" else {}
        check_targeting(overlay, "")
        reply: Json = {"cache_scope": _cache_scope(on_sale, ctx)}
        if request.get("buying_mode") == "wholesale":
            reply["wholesale_feed_version"] = on_sale.version
            if request.get("if_wholesale_feed_version") == on_sale.version:
                return reply | {"unchanged": True}
        if changes := request.get("refine"):
            found = _refine(on_sale, wanted, overlay, changes)
            reply["refinement_applied"] = [_outcome(on_sale, change) for change in changes]
        else:
            found = on_sale.search(wanted, request.get("brief", ""), overlay=overlay)

        page = paginate(found, **paging(request))
        products = [on_sale.priced(each) for each in page] if on_sale.rates else page.items
        if wanted:
            products = [with_passing_prices(each, wanted) for each in products]
        if on_sale.extra and (warnings := [w for each in products if (w := _divergence(each))]):
            reply["errors"] = warnings
        return reply | {"products": products, "pagination": page.pagination}

    async def list_products(self, request: Json, ctx: Context) -> Json:
        require_short_query(request, "criteria")
        on_sale, criteria = (
            await CatalogueView.to_search(self._catalogue, ctx),
            request.get("criteria", {}),
        )
        refuse_unsupported(criteria, _UNSUPPORTED_CRITERIA, "criteria.")
        check_targeting(overlay := criteria.get("targeting_overlay", {}), "criteria.")
        feed = {"feed_version": on_sale.version, "cache_scope": _cache_scope(on_sale, ctx)}
        if request.get("if_feed_version") == on_sale.version:
            return feed | {"outcome": "unchanged"}
        wanted = criteria.get("offer_filters", {})
        found = on_sale.search(wanted, overlay=overlay, only=criteria.get("product_ids"))
        page = paginate(
            found, limit=int(request.get("max_results", 25)), cursor=request.get("cursor")
        )
        products = [_offer(with_passing_prices(on_sale.priced(each), wanted)) for each in page]
        more = {"next_cursor": page.cursor} if page.cursor else {}
        return feed | {"outcome": "listed", "products": products, **more}

    async def list_creative_formats(self, request: Json, ctx: Context) -> Json:
        require_short_query(request, "format_ids", "name_search", "asset_types")
        seeded = [each async for each in ctx.store.each(SEEDED_FORMATS)] if ctx.sandbox else []
        on_sale = (await CatalogueView.to_search(self._catalogue, ctx)).formats
        if ctx.adcp_version == "3.0":
            on_sale = [formats.without_zip(each) for each in on_sale]
        # A test's own formats stand in for the others wherever one of them answers.
        found = [each for each in seeded if formats.passes(each, request)] or [
            each for each in on_sale if formats.passes(each, request)
        ]
        page = paginate(found, **paging(request))
        return {"formats": page.items, "pagination": page.pagination}


def _cache_scope(on_sale: CatalogueView, ctx: Context) -> str:
    """Seeded products must not reach a cache that the caller's live accounts also use."""
    return "account" if on_sale.rates or (on_sale.extra and not ctx.sandbox_caller) else "public"


def _refine(on_sale: CatalogueView, wanted: Json, overlay: Json, changes: list[Json]) -> Results:
    chosen: dict[str, list[str]] = {"include": [], "omit": [], "more_like_this": []}
    asks = [change["ask"] for change in changes if change["scope"] == "request"]
    for change in changes:
        if change["scope"] == "proposal":
            raise AdcpError("PROPOSAL_NOT_FOUND", "This seller makes no proposals", field="refine")
        if change["scope"] == "product" and (product := on_sale.get(change["product_id"])):
            action = change.get("action", "include")
            chosen[action].append(product["product_id"])
            if action != "omit":
                asks.append(product["name"])
            if action == "more_like_this":
                asks += product.get("channels", ())
    widens = chosen["more_like_this"] or any(change["scope"] == "request" for change in changes)
    only = None if widens else chosen["include"] or None
    return on_sale.search(wanted, " ".join(asks), overlay=overlay, only=only, omit=chosen["omit"])


def _outcome(on_sale: CatalogueView, change: Json) -> Json:
    if change["scope"] == "request":
        return {"scope": "request", "status": "partial", "notes": "Matched by its words only"}
    about = {"scope": "product", "product_id": change["product_id"]}
    if on_sale.get(change["product_id"]) is None:
        return about | {"status": "unable", "notes": "There is no such product"}
    if "ask" in change:
        return about | {"status": "partial", "notes": "Products are sold as they are listed"}
    return about | {"status": "applied"}


def _divergence(product: Json) -> Json | None:
    """Warns of a product whose two lists of formats disagree. Only a seeded one can."""
    refs = (ref for o in product.get("format_options", ()) for ref in o.get("v1_format_ref", ()))
    if "format_ids" not in product or all(ref in product["format_ids"] for ref in refs):
        return None
    return {
        "code": "FORMAT_DECLARATION_DIVERGENT",
        "message": f"The format_ids and format_options of {product['product_id']} disagree",
        "source": "producer",
        "details": {"product_id": product["product_id"]},
    }


def _offer(product: Json) -> Json:
    offer = {name: product[name] for name in _PRODUCT_FIELDS if name in product}
    if "format_options" in product:
        offer["format_options"] = [
            {name: value for name, value in option.items() if name != "v1_format_ref"}
            for option in product["format_options"]
        ]
    return offer
