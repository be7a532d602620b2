"""The rules for one package of a media buy: its product, price, budget, dates and targeting."""

from collections.abc import Iterable

from adcp_http import AdcpError, Json
from adcp_http.seller import clock
from adcp_http.seller.catalogue import formats
from adcp_http.seller.catalogue.products import CatalogueView, options_of
from adcp_http.seller.media_buys import bids, requests, targeting
from adcp_http.seller.media_buys.buys import Buy, Package, Terms
from adcp_http.seller.refusals import require_few

LARGEST_BUDGET = 1e12
MOST_PER_BUY = 200
_MOST_FORMATS = 200

_SELECTORS = ("format_option_refs", "format_ids", "format_kind")
_AS_GIVEN = ("pacing", "optimization_goals", "context", "buyer_ref")
_FIXED_AT_PURCHASE = (
    "format_ids", "format_option_refs", "format_kind", "params", "measurement_terms",
    "agency_estimate_number",
)  # fmt: skip


def new_package(asked: Json, buy: Buy, on_sale: CatalogueView, field: str, release: str) -> Package:
    product = on_sale.get(asked["product_id"])
    if product is None:
        message = "There is no such product: use a product_id from get_products"
        raise AdcpError("PRODUCT_NOT_FOUND", message, field=f"{field}.product_id")
    price = _price(asked, product, field)
    buy.currency = buy.currency or price["currency"]
    if price["currency"] != buy.currency:
        message = f"Every package of this media buy must be priced in {buy.currency}"
        raise AdcpError("INVALID_REQUEST", message, field=f"{field}.pricing_option_id")
    _check_measurement(asked, on_sale.catalogue.publisher.min_variance_percent, field)
    _require_own_formats(asked, product, on_sale.catalogue.publisher.domain, field)
    timezone = on_sale.catalogue.publisher.timezone
    if price["pricing_model"] == "time" and not buy.sandbox:
        # Its fee depends on the zone, so an order that waited keeps the one that it was quoted in.
        timezone = product["reporting_capabilities"]["timezone"]
    package = Package(
        given={name: asked[name] for name in _FIXED_AT_PURCHASE if name in asked},
        package_id=f"{buy.media_buy_id}.{len(buy.packages) + 1}",
        product_id=asked["product_id"],
        pricing_option_id=asked["pricing_option_id"],
        budget=0,
        bid_price=price.get("floor_price"),
        approvals={},
        runs=[],
        terms=Terms(
            price=price,
            format_options=_chosen_formats(asked, options_of(product), field, release),
            guaranteed=product["delivery_type"] == "guaranteed",
            allowed_actions=product.get("allowed_actions"),
            countries=on_sale.catalogue.countries.get(product["product_id"], []),
            timezone=timezone,
            creative_policy=product.get("creative_policy"),
        ),
    )
    apply(package, {"budget": None} | asked, field, release)
    return package


def apply(package: Package, asked: Json, field: str, release: str) -> None:
    """Takes on the fields that can be set both at purchase and later."""
    requests.check_package(asked, release, field)
    package.given = package.given | {name: asked[name] for name in _AS_GIVEN if name in asked}
    package.impressions = asked.get("impressions", package.impressions)
    package.paused = asked.get("paused", package.paused)
    for name in ("start_time", "end_time"):
        if name in asked:
            setattr(package, name, clock.in_utc(asked[name], f"{field}.{name}"))
    if "targeting_overlay" in asked:
        targeting.apply(package, asked["targeting_overlay"], field, release)
    if "budget" in asked:
        take_budget(package, asked["budget"], f"{field}.budget")
    take_daily_cap(package, asked)
    bids.take(package, asked, field, release)


def take_daily_cap(capped: Buy | Package, asked: Json) -> None:
    if (cap := asked.get("daily_budget_cap")) is not None:
        capped.given["daily_budget_cap"] = cap
    elif "daily_budget_cap" in asked:
        capped.given.pop("daily_budget_cap", None)


def check_purchase_is_kept(package: Package, asked: Json, field: str) -> None:
    bought = {"product_id": package.product_id, "pricing_option_id": package.pricing_option_id}
    check_is_kept(package.given | bought, asked, (*bought, *_FIXED_AT_PURCHASE), f"{field}.")


def check_is_kept(bought: Json, asked: Json, names: Iterable[str], prefix: str) -> None:
    """Schemas let an update name these, though they cannot change."""
    for name in names:
        if name in asked and asked[name] != bought.get(name):
            message = f"{name} cannot be changed: cancel, and buy again"
            raise AdcpError("INVALID_REQUEST", message, field=prefix + name)


def require_price_stands(package: Package, buy: Buy, on_sale: CatalogueView) -> None:
    """A price covers what was booked at it. More can be had only while it is still on offer."""
    product, old = on_sale.get(package.product_id or ""), package.terms.price
    if product is None and buy.sandbox:  # A test has seeded the buy.
        return
    for price in product["pricing_options"] if product else ():
        is_same = price["pricing_option_id"] == package.pricing_option_id
        if is_same and _basis(price) == _basis(old):
            paid = old.get("fixed_price", package.bid_price or 0)
            if price.get("fixed_price", price.get("floor_price", 0)) <= paid:
                return
    raise AdcpError(
        "REQUOTE_REQUIRED",
        f"The price of {package.package_id} is no longer on offer, and covers only what is booked",
        field="packages",
        suggestion="Find today's price with get_products, and add a package at it",
        details={"envelope_field": "packages[].budget"},
    )


def _basis(price: Json) -> tuple[object, ...]:
    unit = price.get("parameters", {}).get("time_unit")
    return price["pricing_model"], price["currency"], unit


def check_dates(package: Package, buy: Buy) -> None:
    start, end = buy.flight_of(package)
    if not buy.start_time <= start < end <= buy.end_time:
        message = (
            f"The package for {package.product_id} must start before it ends, "
            f"and run between {buy.start_time} and {buy.end_time}"
        )
        raise AdcpError("INVALID_REQUEST", message, field="packages")


def _price(asked: Json, product: Json, field: str) -> Json:
    prices: dict[str, Json] = {p["pricing_option_id"]: p for p in product["pricing_options"]}
    price = prices.get(asked["pricing_option_id"])
    if price is None:
        message = f"The pricing options of this product are: {', '.join(prices)}"
        raise AdcpError("INVALID_REQUEST", message, field=f"{field}.pricing_option_id")
    if asked.get("pricing", price) != price:
        message = "That is not this pricing option's price: list the products again"
        raise AdcpError("TERMS_REJECTED", message, field=f"{field}.pricing")
    return price


def take_budget(package: Package, budget: float | None, field: str) -> None:
    price = package.terms.price
    if budget is None or budget > LARGEST_BUDGET:
        message = f"Each package needs a budget, of {LARGEST_BUDGET:,.0f} at most"
        raise AdcpError("INVALID_REQUEST", message, field=field)
    least = price.get("min_spend_per_package") or 0.01
    if budget < least:
        raise AdcpError(
            "BUDGET_TOO_LOW",
            f"The least budget for this product is {least:,.2f} {price['currency']}",
            field=field,
            details={"minimum_budget": least, "currency": price["currency"]},
        )
    package.budget = budget


def _require_own_formats(asked: Json, product: Json, domain: str, field: str) -> None:
    for format_id in asked.get("format_ids", [])[:_MOST_FORMATS]:
        if not formats.is_named(format_id, options_of(product)):
            message = "The product has no format of that id, size and agent_url: see its format_ids"
            raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"{field}.format_ids")
    if not all(formats.is_of_publisher(ref, domain) for ref in asked.get("format_option_refs", ())):
        message = f"That format is another publisher's: the product has those of {domain}"
        raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"{field}.format_option_refs")


def _chosen_formats(asked: Json, options: list[Json], field: str, release: str) -> list[Json]:
    """The product's formats, or those of them that the package narrows itself to.

    Of several selectors the first decides. From AdCP 3.2 the others must agree with it.
    """
    names = [name for name in _SELECTORS if asked.get(name)]
    if not names:
        return options
    chosen = _selected(names[0], asked, options, field)
    if not chosen:
        raise _no_such_format(field)
    for name in names[1:] if release >= "3.2" else ():
        if _selected(name, asked, options, field) != chosen:
            message = f"{names[0]} and {name} choose different formats: send only one of them"
            raise AdcpError("CONFLICTING_SELECTORS", message, field=field)
    return chosen


def _selected(name: str, asked: Json, options: list[Json], field: str) -> list[Json]:
    if name == "format_kind":
        of_kind = formats.named_by({name: asked[name]}, options)
        return [each for each in of_kind if _has_size(asked.get("params", {}), each)]
    require_few(_MOST_FORMATS, len(asked[name]), "formats", field=field, of="A package")
    selectors = ({name.removesuffix("s"): each} for each in asked[name])
    matches = [list(formats.named_by(selector, options)) for selector in selectors]
    if not all(matches):
        raise _no_such_format(field)
    return [option for option in options if any(option in match for match in matches)]


def _no_such_format(field: str) -> AdcpError:
    message = "The product does not have that format, in that size: see its format_options"
    return AdcpError("UNSUPPORTED_FEATURE", message, field=field)


def _has_size(params: Json, option: Json) -> bool:
    fixed = option["params"].keys() & {"width", "height", "duration_ms_exact"}
    return all(params.get(name) == option["params"][name] for name in fixed)


def _check_measurement(asked: Json, least_variance: float | None, field: str) -> None:
    billing = asked.get("measurement_terms", {}).get("billing_measurement")
    if billing is None:
        return
    if least_variance is None:
        message = "This seller bills on its own figures: leave billing_measurement out"
    elif billing.get("max_variance_percent", least_variance) < least_variance:
        message = f"max_variance_percent must be at least {least_variance:g}"
    else:
        return
    raise AdcpError("TERMS_REJECTED", message, field=f"{field}.measurement_terms")
