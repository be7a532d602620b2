"""What a product is found by, and which products a request's filters and targeting pick."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product as combinations

from adcp_http import Json, to_decimal
from adcp_http.seller.catalogue import formats
from adcp_http.seller.catalogue.briefs import words_in
from adcp_http.seller.catalogue.index import Index, Term
from adcp_http.seller.catalogue.inventory import LISTS, Reach
from adcp_http.seller.refusals import refuse_unsupported

# What buyers call a channel, besides its name in AdCP.
ALSO_CALLED = {
    "ctv": "connected streaming tv television ott",
    "linear_tv": "broadcast television",
    "display": "banner",
    "dooh": "billboard",
    "ooh": "billboard",
    "email": "newsletter",
}

EMPTY_WORDS = {
    "ad", "ads", "advertising", "creative", "format", "inventory", "placement", "product", "spot",
    "unit",
}  # fmt: skip
"""What may follow a thing that a brief turns down, as in "no video ads"."""

EVERYWHERE = "*"
_TARGETING = (
    "geo_countries", "geo_countries_exclude", "geo_regions", "geo_regions_exclude", "device_type",
    "device_type_exclude", "device_platform", "language", "daypart_targets", "frequency_cap",
    *LISTS,
)  # fmt: skip


def check_targeting(overlay: Json, prefix: str) -> None:
    refuse_unsupported(overlay, overlay.keys() - {*_TARGETING}, f"{prefix}targeting_overlay.")


def declared_targeting(index: Index, release: str) -> Json:
    lists = {name for reach in index.values("reach") for name in reach.divisible}
    return dict.fromkeys(
        ["geo_countries", "geo_regions", *sorted(lists if release >= "3.2" else ())], True
    )


def reached(overlay: Json, countries: Iterable[str]) -> set[str]:
    """Those that the targeting leaves. Its countries and regions must both hold."""
    lists = [overlay[name] for name in ("geo_countries", "geo_regions") if overlay.get(name)]
    excluded = set(overlay.get("geo_countries_exclude") or ())
    if not lists:
        return set(countries) - excluded
    allowed = set.intersection(*({place[:2] for place in places} for places in lists)) - excluded
    return (allowed | {EVERYWHERE}).intersection(countries) if allowed else set()


FEATURES = {"inline_creative_management": True, "property_list_filtering": True}

_ANY_OF = ("channels", "format_kinds")
_ON_PRICES = ("is_fixed_price", "pricing_structures", "pricing_currencies", "budget_range")
_BY_VALUE = ("delivery_type", "exclusivity")
# A catalogue cannot promise these, so no product passes a filter that asks for one.
_NEVER_MET = (
    "audience_activation_methods", "audio_distribution_types",
    "geo_proximity", "keywords", "metros", "min_exposures", "postal_areas",
    "required_axe_integrations", "required_performance_standards", "signal_targeting",
    "social_placement_surfaces", "sponsored_placement_types", "trusted_match",
    "video_placement_types",
)  # fmt: skip


def terms_of(
    product: Json, keywords: Sequence[str] = (), countries: Sequence[str] = ()
) -> Iterator[Term]:
    options, channels = product.get("format_options", ()), product.get("channels", ())
    kinds = [option["format_kind"] for option in options]
    topics = [product["name"], *keywords, *channels, *(kind.partition("_")[0] for kind in kinds)]
    topics += [ALSO_CALLED.get(channel, "") for channel in channels]
    yield from (("topic", word) for word in words_in(" ".join(topics)))
    yield from (("word", word) for word in words_in(" ".join([*topics, product["description"]])))
    yield "product_id", product["product_id"]
    yield "reach", Reach.of(product)
    yield "delivery_type", product["delivery_type"]
    yield "exclusivity", product.get("exclusivity", "none")
    yield from (("channels", channel) for channel in channels)
    yield from (("format_kinds", kind) for kind in kinds)
    yield from (("policy", id) for id in product.get("enforced_policies", ()))
    domain = product["publisher_properties"][0].get("publisher_domain")
    for ref in product.get("format_ids", ()):
        yield "format_id", formats.identity(ref)
    for option in options:
        yield "standard", formats.is_standard(option)
        for owner in (None, option.get("publisher_domain", domain)):
            yield "format_option", option.get("format_option_id"), owner
        for ref in option.get("v1_format_ref", ()):
            yield "format_id", formats.identity(ref | formats.size_of(option))
    yield from (("countries", country) for country in countries or [EVERYWHERE])
    for price in product["pricing_options"]:
        yield "price", _kind_of(price)
        yield "least", _kind_of(price), _least_spend(price)
    reporting = product["reporting_capabilities"]
    yield from (("metric", name) for name in reporting["available_metrics"])
    for metric in reporting.get("vendor_metrics", ()):
        vendors, ids = (metric["vendor"]["domain"], None), (metric["metric_id"], None)
        yield from (("vendor_metric", pair) for pair in combinations(vendors, ids))


def passing(index: Index, filters: Json, criteria: Json) -> int:
    """Leaves the filters on prices to `with_a_passing_price`."""
    # No product shares a frequency cap with the rest of a buy.
    shared = (asked := criteria.get("required_media_buy_support")) and _without_ext(asked)
    if shared or "media_buy_frequency_cap" in criteria or overlay_support(criteria) is None:
        return 0
    members = index.everything
    if overlay := criteria.get("targeting_overlay"):
        countries = reached(overlay, index.values("countries"))
        members = index.having_any(("countries", each) for each in countries)
    if lists := LISTS.keys() & criteria.get("required_overlay_support", ()):
        able = (reach for reach in index.values("reach") if lists <= reach.divisible)
        members &= index.having_any(("reach", reach) for reach in able)
    for id in (*criteria.get("required_policies", ()), *criteria.get("policy_ids", ())):
        members &= index.having_any([("policy", id)])
    for alternatives in _conditions(filters):
        members &= index.having_any(alternatives)
    return members


def overlay_support(criteria: Json) -> Json | None:
    """What the products found declare of the required targeting, or None if it falls short."""
    if "required_overlay_support" not in criteria:
        return {}
    required = _without_ext(criteria["required_overlay_support"])
    if "frequency_cap_support" in required:
        required["frequency_cap"] = required.pop("frequency_cap_support")
    dayparts = required.get("daypart_targets")
    in_a_named_zone = isinstance(dayparts, dict) and "iana" in dayparts["timezone_modes"]
    if in_a_named_zone or required.keys() - {*_TARGETING}:
        return None
    return dict.fromkeys(required, True)


def _without_ext(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name != "ext"}


def narrows_prices(filters: Json) -> bool:
    return not filters.keys().isdisjoint(_ON_PRICES)


def with_a_passing_price(index: Index, filters: Json) -> int:
    if not narrows_prices(filters):
        return index.everything
    kinds = [kind for kind in index.values("price") if _kind_passes(kind, filters)]
    if (most := _most_spend(filters)) == math.inf:
        return index.having_any(("price", kind) for kind in kinds)
    members = 0
    for kind in kinds:
        members |= index.having_at_most(("least", kind), most)
    return members


def passing_prices(product: Json, filters: Json) -> list[Json]:
    return [
        price
        for price in product["pricing_options"]
        if _kind_passes(_kind_of(price), filters) and _least_spend(price) <= _most_spend(filters)
    ]


def _conditions(filters: Json) -> Iterator[Sequence[Term]]:
    """A product passes if it has one term out of each list."""
    for name, wanted in filters.items():
        if name in _BY_VALUE:
            yield [(name, wanted)]
        elif name in _ANY_OF:
            yield [(name, value) for value in wanted]
        elif name in ("countries", "regions"):
            yield [("countries", place[:2]) for place in (*wanted, EVERYWHERE)]
        elif name == "format_ids":
            yield [("format_id", formats.identity(each)) for each in wanted]
        elif name == "format_option_refs":
            yield [
                ("format_option", r["format_option_id"], r.get("publisher_domain")) for r in wanted
            ]
        elif name == "standard_formats_only" and wanted:
            yield [("standard", True)]
        elif name == "required_metrics":
            yield from ([("metric", metric)] for metric in wanted)
        elif name == "required_vendor_metrics":
            pairs = ((m.get("vendor", {}).get("domain"), m.get("metric_id")) for m in wanted)
            yield from ([("vendor_metric", pair)] for pair in pairs)
        elif _cannot_be_met(name, wanted):
            yield []


def _cannot_be_met(name: str, wanted: Json | list[Json]) -> bool:
    if name == "required_features" and isinstance(wanted, dict):
        return any(needed and feature not in FEATURES for feature, needed in wanted.items())
    if name == "required_geo_targeting" and isinstance(wanted, list):
        return any(each["level"] not in ("country", "region") for each in wanted)
    if name == "audience_evidence_requirements" and isinstance(wanted, dict):
        return wanted.get("requirement_mode") != "preferred"
    return name in _NEVER_MET


def _kind_of(price: Json) -> tuple[bool, str]:
    return "fixed_price" in price, price["currency"]


def _least_spend(price: Json) -> float:
    least: float = price.get("min_spend_per_package", 0)
    if price["pricing_model"] not in ("flat_rate", "time"):
        return least
    units = price.get("parameters", {}).get("min_duration", 1)
    return max(least, float(to_decimal(price.get("fixed_price", 0)) * units))


def _most_spend(filters: Json) -> float:
    most: float = filters.get("budget_range", {}).get("max", math.inf)
    return most


def _kind_passes(kind: tuple[bool, str], filters: Json) -> bool:
    is_fixed, currency = kind
    structure = "fixed" if is_fixed else "auction"
    return bool(
        filters.get("is_fixed_price", is_fixed) == is_fixed
        and structure in filters.get("pricing_structures", [structure])
        and currency in filters.get("pricing_currencies", [currency])
        and currency == filters.get("budget_range", {}).get("currency", currency)
    )
