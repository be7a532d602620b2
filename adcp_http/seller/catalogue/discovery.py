"""Finding products and creative formats."""

from adcp_http import Context, InventoryLists, Json, paginate, paging
from adcp_http.seller.catalogue import formats, matching
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import SEEDED_FORMATS, CatalogueView
from adcp_http.seller.catalogue.search import Search
from adcp_http.seller.refusals import refuse_unsupported, require_short_query
from adcp_http.seller.stock.availability import has_dates, with_what_is_left
from adcp_http.seller.stock.reservations import Stock

_PRODUCT_FIELDS = (
    "product_id", "name", "description", "publisher_properties", "channels", "delivery_type",
    "exclusivity", "pricing_options", "reporting_capabilities", "overlay_support",
    "allowed_actions", "forecast", "collections", "collection_targeting_allowed",
    "list_applications",
)  # fmt: skip

_NO_SUCH_THING = "this seller does not support it"
_NOT_APPLIED = {
    "catalog": _NO_SUCH_THING,
    "account_id": "AdCP 3 has account in its place",
    "brand_manifest": "AdCP 3 has brand in its place",
    "promoted_offering": "AdCP 3 has brand and brief in its place",
    "product_selectors": "AdCP 3 has catalog in its place",
    "proposal_id": "AdCP 3 has refine in its place",
    "product_ids": "use refine, or list_products",
    "limit": "use pagination.max_results",
    "max_results": "use pagination.max_results",
    "offset": "use pagination.cursor",
    "cursor": "use pagination.cursor",
}
_FILTERS_NOT_APPLIED = {
    "format_types": "use channels or format_kinds",
    "formats": "use format_ids",
    "min_budget": "use budget_range",
    "max_budget": "use budget_range",
    "property_list": "send it beside filters",
}
_FORMAT_FILTERS_NOT_APPLIED = {
    "type": "use asset_types",
    "category": _NO_SUCH_THING,
    "standard_only": _NO_SUCH_THING,
    "dimensions": "use min_width, max_width, min_height and max_height",
}
# An earlier release's schema has not checked their shapes.
_SINCE_3_2 = dict.fromkeys(
    (
        "targeting_overlay", "required_overlay_support", "required_media_buy_support",
        "media_buy_frequency_cap",
    ),
    "it needs adcp_version 3.2",
)  # fmt: skip


class Discovery:
    def __init__(self, catalogue: LiveCatalogue, lists: InventoryLists, stock: Stock) -> None:
        self._catalogue = catalogue
        self._lists = lists
        self._stock = stock

    async def get_products(self, request: Json, ctx: Context) -> Json:
        require_short_query(
            request, "brief", "refine", "filters", "targeting_overlay", "required_policies"
        )
        on_sale = await CatalogueView.to_search(self._catalogue, ctx)
        search = Search(request.get("filters", {}), request, request.get("brief", ""))
        search.preferred_delivery_types = request.get("preferred_delivery_types", ())
        warnings = _warnings(request, _NOT_APPLIED)
        warnings += _warnings(search.filters, _FILTERS_NOT_APPLIED, "filters.")
        if ctx.adcp_version < "3.2" and (too_new := _warnings(request, _SINCE_3_2)):
            search.criteria = {k: v for k, v in request.items() if k not in _SINCE_3_2}
            warnings += too_new
        if overlay := search.criteria.get("targeting_overlay"):
            matching.check_targeting(overlay, "")

        reply: Json = {"cache_scope": _cache_scope(on_sale, ctx)}
        inventory = on_sale.catalogue.inventory
        search.lists = await inventory.filter_for(self._lists, ctx, request, search.criteria)
        for name, is_applied in ("catalog", False), ("property_list", True):
            if name in request:
                reply[f"{name}_applied"] = is_applied
        if request.get("buying_mode") == "wholesale":
            reply["wholesale_feed_version"] = on_sale.version
            if _is_unchanged(request.get("if_wholesale_feed_version"), on_sale, search):
                return reply | {"unchanged": True}
        if changes := request.get("refine"):
            _refine(search, on_sale, changes)
            reply["refinement_applied"] = [_outcome(on_sale, change) for change in changes]

        page = paginate(search.run(on_sale), largest=on_sale.largest_product, **paging(request))
        products, pagination = await self._shown(page.items, on_sale, search, ctx), page.pagination
        if has_dates(search.filters) and on_sale.catalogue.has_limits:
            pagination.pop("total_count", None)  # Any page may lose products that are sold out.
        if on_sale.extra:
            warnings += filter(None, map(_divergence, products))
        if warnings:
            reply["errors"] = warnings
        return reply | {"products": products, "pagination": pagination}

    async def list_products(self, request: Json, ctx: Context) -> Json:
        require_short_query(request, "criteria")
        on_sale = await CatalogueView.to_search(self._catalogue, ctx)
        criteria = request.get("criteria", {})
        search = Search(
            criteria.get("offer_filters", {}), criteria, only=criteria.get("product_ids")
        )
        refuse_unsupported(criteria, ["catalog"], "criteria.")
        matching.check_targeting(criteria.get("targeting_overlay", {}), "criteria.")
        search.lists = await on_sale.catalogue.inventory.filter_for(
            self._lists, ctx, search.filters, criteria, "criteria.offer_filters.", "criteria."
        )
        # One version covers the products and their prices.
        feed = dict.fromkeys(("feed_version", "pricing_version"), on_sale.version)
        feed["cache_scope"] = _cache_scope(on_sale, ctx)
        has_prices = request.get("if_pricing_version", on_sale.version) == on_sale.version
        if has_prices and _is_unchanged(request.get("if_feed_version"), on_sale, search):
            return feed | {"outcome": "unchanged"}
        limit = int(request.get("max_results", 25))
        found, cursor = search.run(on_sale), request.get("cursor")
        page = paginate(found, limit=limit, cursor=cursor, largest=on_sale.largest_product)
        products = [as_offer(each) for each in await self._shown(page.items, on_sale, search, ctx)]
        more = {"next_cursor": page.cursor} if page.cursor else {}
        return feed | {"outcome": "listed", "products": products, **more}

    async def list_creative_formats(self, request: Json, ctx: Context) -> Json:
        require_short_query(request, "format_ids", "name_search", "asset_types")
        seeded = [each async for each in ctx.store.each(SEEDED_FORMATS)] if ctx.sandbox else []
        on_sale = await CatalogueView.to_search(self._catalogue, ctx)
        listed, domain = on_sale.formats, on_sale.catalogue.publisher.domain
        properties = on_sale.catalogue.inventory.properties
        is_elsewhere = "property_id" in request and request["property_id"] not in properties
        if is_elsewhere or request.get("publisher_domain", domain) != domain:
            listed = []
        elif ctx.adcp_version == "3.0":
            listed = [formats.without_zip(each) for each in listed]
        # A test's own formats stand in for the others wherever one of them answers.
        found = formats.passing(seeded, {}, request) or formats.passing(
            listed, on_sale.catalogue.format_options, request
        )
        page = paginate(found, **paging(request))
        warnings = _warnings(request, _FORMAT_FILTERS_NOT_APPLIED)
        reply = {"formats": page.items, "pagination": page.pagination}
        return reply | {"errors": warnings} if warnings else reply

    async def _shown(
        self, found: list[Json], on_sale: CatalogueView, search: Search, ctx: Context
    ) -> list[Json]:
        products = _as_asked(found, on_sale, search)
        if search.lists and ctx.adcp_version >= "3.2":
            products = [
                each | {"list_applications": search.lists.receipts(each)} for each in products
            ]
        if not has_dates(search.filters):
            return products
        return await with_what_is_left(
            self._stock, on_sale.catalogue, products, search.filters, ctx.adcp_version
        )


def _is_unchanged(version: str | None, on_sale: CatalogueView, search: Search) -> bool:
    """The version covers neither stock nor the buyer's lists."""
    with_stock = has_dates(search.filters) and on_sale.catalogue.has_limits
    return version == on_sale.version and not (with_stock or search.lists)


def _warnings(asked: Json, not_applied: dict[str, str], prefix: str = "") -> list[Json]:
    """A search spends nothing, so it is answered, with a word on what it has left out."""
    return [
        {
            "code": "UNSUPPORTED_FEATURE",
            "message": f"{name} was not applied: {not_applied[name]}",
            "field": prefix + name,
        }
        for name in asked
        if name in not_applied
    ]


def _as_asked(products: list[Json], on_sale: CatalogueView, search: Search) -> list[Json]:
    """At the buyer's rates, with the prices that pass its filters and the support it requires."""
    if on_sale.rates:
        products = [on_sale.priced(each) for each in products]
    if matching.narrows_prices(search.filters):
        products = [
            each | {"pricing_options": matching.passing_prices(each, search.filters)}
            for each in products
        ]
    if support := matching.overlay_support(search.criteria):
        products = [each | {"overlay_support": support} for each in products]
    return products


def _cache_scope(on_sale: CatalogueView, ctx: Context) -> str:
    """Agreed rates and seeded products must not reach a cache that other accounts use."""
    return "account" if on_sale.rates or (on_sale.extra and not ctx.sandbox_caller) else "public"


def _refine(search: Search, on_sale: CatalogueView, changes: list[Json]) -> None:
    chosen: dict[str, list[str]] = {"include": [], "omit": [], "more_like_this": []}
    asks = [change["ask"] for change in changes if change["scope"] == "request"]
    for change in changes:
        if change["scope"] == "product" and (product := on_sale.get(change["product_id"])):
            action = change.get("action", "include")
            chosen[action].append(product["product_id"])
            if action != "omit":
                asks.append(product["name"])
            if action == "more_like_this":
                asks += product.get("channels", ())
    widens = chosen["more_like_this"] or any(change["scope"] == "request" for change in changes)
    search.only = None if widens else chosen["include"] or None
    search.brief, search.omit = ". ".join(asks), chosen["omit"]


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


def as_offer(product: Json) -> Json:
    offer = {name: product[name] for name in _PRODUCT_FIELDS if name in product}
    if "format_options" in product:
        offer["format_options"] = [
            {name: value for name, value in option.items() if name != "v1_format_ref"}
            for option in product["format_options"]
        ]
    return offer
