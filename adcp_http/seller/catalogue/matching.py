"""Which products a brief, a request's filters and its targeting pick."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import product as combinations

from adcp_http import Json
from adcp_http.seller.catalogue.index import Index, Term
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

_STOP_WORDS = {
    "a", "about", "all", "also", "am", "an", "and", "any", "are", "as", "at", "be", "but", "by",
    "can", "do", "for", "from", "has", "have", "i", "in", "is", "it", "its", "me", "my", "of", "on",
    "or", "our", "s", "so", "some", "that", "the", "their", "these", "they", "this", "to", "us",
    "we", "what", "which", "who", "will", "with", "would", "you", "your",
}  # fmt: skip
_WORD = re.compile(r"[^\W_]+(?:-[^\W_]+)*")
_UNWANTED = re.compile(r"\b(?:no|not|without|except|excluding) [\w-]+", re.IGNORECASE)


def words_in(text: str) -> list[str]:
    """Each once, in the singular. "Pre-roll" gives "pre", "roll" and "preroll"."""
    found = _WORD.findall(text.casefold())
    words = (word for each in found for word in (*each.split("-"), each.replace("-", "")))
    telling = (word for word in words if word not in _STOP_WORDS)
    return list(dict.fromkeys(w.removesuffix("s") if len(w) > 3 else w for w in telling))


def wanted_in(brief: str) -> list[str]:
    """The brief's words, but for one that it turns down, as in "no video"."""
    return words_in(_UNWANTED.sub(" ", brief))


EVERYWHERE = "*"
_TARGETING = (
    "geo_countries", "geo_countries_exclude", "geo_regions", "geo_regions_exclude", "device_type",
    "device_type_exclude", "device_platform", "language", "daypart_targets", "frequency_cap",
)  # fmt: skip


def check_targeting(overlay: Json, prefix: str) -> None:
    refuse_unsupported(overlay, overlay.keys() - {*_TARGETING}, f"{prefix}targeting_overlay.")


def reached(overlay: Json, countries: Iterable[str]) -> set[str]:
    """Those that the targeting leaves. Its countries and regions must both hold."""
    lists = [overlay[name] for name in ("geo_countries", "geo_regions") if overlay.get(name)]
    excluded = set(overlay.get("geo_countries_exclude") or ())
    if not lists:
        return set(countries) - excluded
    allowed = set.intersection(*({place[:2] for place in places} for places in lists)) - excluded
    return (allowed | {EVERYWHERE}).intersection(countries) if allowed else set()


FEATURES = {"inline_creative_management": True}

_ANY_OF = ("channels", "format_kinds")
_BY_VALUE = ("delivery_type", "exclusivity")
# A catalogue cannot promise these, so no product passes a filter that asks for one.
_NEVER_MET = (
    "audience_activation_methods", "audience_evidence_requirements", "audio_distribution_types",
    "geo_proximity", "keywords", "metros", "min_exposures", "postal_areas", "property_list",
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
    yield "delivery_type", product["delivery_type"]
    yield "exclusivity", product.get("exclusivity", "none")
    yield from (("channels", channel) for channel in channels)
    yield from (("format_kinds", kind) for kind in kinds)
    yield from (("format_id", each["id"]) for each in product.get("format_ids", ()))
    yield from (("format_option", option.get("format_option_id")) for option in options)
    yield from (("countries", country) for country in countries or [EVERYWHERE])
    for price in product["pricing_options"]:
        yield "price", _kind_of(price)
    reporting = product["reporting_capabilities"]
    yield from (("metric", name) for name in reporting["available_metrics"])
    for metric in reporting.get("vendor_metrics", ()):
        vendors, ids = (metric["vendor"]["domain"], None), (metric["metric_id"], None)
        yield from (("vendor_metric", pair) for pair in combinations(vendors, ids))


def terms_for(brief: str) -> Iterator[Term]:
    """A word scores once anywhere in a product, and again if it is one of its topics."""
    return ((field, word) for word in wanted_in(brief) for field in ("word", "topic"))


def passing(index: Index, filters: Json, overlay: Json) -> int:
    members = index.everything
    if overlay:
        countries = reached(overlay, index.values("countries"))
        members = index.having_any(("countries", each) for each in countries)
    for alternatives in _conditions(index, filters):
        members &= index.having_any(alternatives)
    return members


def with_passing_prices(product: Json, filters: Json) -> Json:
    prices = [p for p in product["pricing_options"] if _price_passes(_kind_of(p), filters)]
    return product | {"pricing_options": prices}


def _conditions(index: Index, filters: Json) -> Iterator[Sequence[Term]]:
    """A product passes if it has one term out of each list."""
    yield [("price", kind) for kind in index.values("price") if _price_passes(kind, filters)]
    for name, wanted in filters.items():
        if name in _BY_VALUE:
            yield [(name, wanted)]
        elif name in _ANY_OF:
            yield [(name, value) for value in wanted]
        elif name in ("countries", "regions"):
            yield [("countries", place[:2]) for place in (*wanted, EVERYWHERE)]
        elif name == "format_ids":
            yield [("format_id", each["id"]) for each in wanted]
        elif name == "format_option_refs":
            yield [("format_option", each["format_option_id"]) for each in wanted]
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
    return name in _NEVER_MET


def _kind_of(price: Json) -> tuple[bool, str, float]:
    return "fixed_price" in price, price["currency"], price.get("min_spend_per_package", 0)


def _price_passes(kind: tuple[bool, str, float], filters: Json) -> bool:
    is_fixed, currency, min_spend = kind
    structure, budget = "fixed" if is_fixed else "auction", filters.get("budget_range", {})
    return bool(
        filters.get("is_fixed_price", is_fixed) == is_fixed
        and structure in filters.get("pricing_structures", [structure])
        and currency in filters.get("pricing_currencies", [currency])
        and currency == budget.get("currency", currency)
        and min_spend <= budget.get("max", min_spend)
    )
