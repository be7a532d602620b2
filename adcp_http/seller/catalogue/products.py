"""The products in AdCP's shapes, and those that one call can see and buy."""

from collections.abc import Iterable, Mapping
from datetime import date
from functools import cached_property
from typing import Protocol, Self, get_args

from adcp_http import Context, Json, nearest
from adcp_http.seller import clock, terms
from adcp_http.seller.catalogue import formats
from adcp_http.seller.catalogue.file import CatalogueFile, Channel, Price, Product
from adcp_http.seller.catalogue.index import Index
from adcp_http.seller.catalogue.inventory import Inventory
from adcp_http.seller.catalogue.matching import terms_of
from adcp_http.seller.fingerprints import fingerprint
from adcp_http.seller.refusals import size_of

CHANNELS = get_args(Channel)
_TIME_PARAMETERS = ("time_unit", "min_duration", "max_duration")

Rates = Mapping[str, Mapping[str, str]]
"""Those agreed with one buyer, by product and pricing option."""


class Catalogue:
    def __init__(self, file: CatalogueFile) -> None:
        self.file = file
        self.publisher = file.publisher
        self.entries = {each.product_id: each for each in file.products}
        self.agent_url = str(file.publisher.agent_url)
        self.formats = [formats.listing(each, self.agent_url) for each in file.formats]
        self.format_options = {
            each.id: formats.option(each, self.agent_url) for each in file.formats
        }
        self.inventory = Inventory(file)
        self.properties = [{"publisher_domain": file.publisher.domain, "selection_type": "all"}]
        self.products = {each.product_id: self._product(each) for each in file.products}
        self.countries = {each.product_id: each.countries for each in file.products}
        searched = [(each.keywords, each.countries) for each in file.products]
        self.version = fingerprint([list(self.products.values()), self.formats, searched])
        self.largest_product = max(map(size_of, self.products.values()), default=0)
        """In bytes of JSON."""
        self.index = Index(
            (product, terms_of(product, entry.keywords, entry.countries))
            for product, entry in zip(self.products.values(), file.products, strict=True)
        )
        self.has_limits = any(each.exclusive or each.daily_impressions for each in file.products)
        self.delivery_types = sorted({each.delivery_type for each in file.products})
        self.pricing_models = sorted(
            {price.pricing_model for each in file.products for price in each.pricing_options}
        )

    @property
    def today(self) -> date:
        """In the publisher's time zone."""
        return clock.today(self.publisher.zone)

    @cached_property
    def portfolio(self) -> Json:
        """Buyers send no brief for a channel or country that this leaves out."""
        products = self.file.products
        portfolio = {
            "publisher_domains": [self.publisher.domain],
            "primary_channels": sorted({name for each in products for name in each.channels}),
        }
        if all(each.countries for each in products):
            countries = {code for each in products for code in each.countries}
            portfolio["primary_countries"] = sorted(countries)
        return portfolio

    def entry(self, product_id: str) -> Product:
        if product_id not in self.entries:
            meant = nearest(product_id, self.entries)
            hint = f". Did you mean {meant}?" if meant else ""
            raise LookupError(f"There is no product {product_id}{hint}")
        return self.entries[product_id]

    def _product(self, entry: Product) -> Json:
        options = [self.format_options[id] for id in entry.formats]
        product: Json = {
            "product_id": entry.product_id,
            "name": entry.name,
            "description": entry.description,
            "publisher_properties": self.properties,
            "channels": list(dict.fromkeys(entry.channels)),
            "format_ids": [option["v1_format_ref"][0] for option in options],
            "format_options": options,
            "delivery_type": entry.delivery_type,
            "pricing_options": [self._price(each) for each in entry.pricing_options],
            "reporting_capabilities": self.reporting_for(options),
        }
        domain = {"publisher_domain": self.publisher.domain}
        if entry.properties:
            selector = {"selection_type": "by_id", "property_ids": entry.properties}
            product["publisher_properties"] = [domain | selector]
        if entry.collections:
            product["collections"] = [domain | {"collection_ids": entry.collections}]
        for name in ("property_targeting_allowed", "collection_targeting_allowed"):
            if getattr(entry, name):
                product[name] = True
        if entry.exclusive:
            product["exclusivity"] = "exclusive"
        if entry.creative_policy:
            product["creative_policy"] = entry.creative_policy.model_dump(exclude_none=True)
        if entry.allowed_actions:
            names = dict.fromkeys(entry.allowed_actions)
            product["allowed_actions"] = [{"action": n, "modes": ["self_serve"]} for n in names]
        return product

    def reporting_for(self, format_options: list[Json]) -> Json:
        kinds = (option["format_kind"] for option in format_options)
        played = ["completed_views"] * any(kind.startswith(("video", "audio")) for kind in kinds)
        return {
            "available_reporting_frequencies": ["daily", "monthly"],
            "windowed_pull_granularities": ["daily", "monthly"],
            "expected_delay_minutes": 24 * 60,
            "timezone": self.publisher.timezone,
            "supports_webhooks": True,
            "available_metrics": ["impressions", "spend", "clicks", *played],
            "date_range_support": "date_range",
        }

    def _price(self, entry: Price) -> Json:
        price = entry.model_dump(exclude_none=True)
        if parameters := {name: price.pop(name) for name in _TIME_PARAMETERS if name in price}:
            price["parameters"] = parameters
        return price | {"currency": entry.currency or self.publisher.currency}


class CatalogueSource(Protocol):
    async def current(self) -> Catalogue: ...

    async def recent_terms(self, principal: str) -> terms.BuyerTerms: ...


SEEDED_PRODUCTS = "seeded_products"
SEEDED_FORMATS = "seeded_formats"


class CatalogueView:
    def __init__(
        self, catalogue: Catalogue, extra: Iterable[Json] = (), rates: Rates | None = None
    ) -> None:
        self.catalogue = catalogue
        self.extra = {product["product_id"]: product for product in extra}
        self.rates = rates or {}

    @classmethod
    async def of(cls, source: CatalogueSource, ctx: Context) -> Self:
        """With the caller's rates, and for a sandbox account what its tests have seeded."""
        agreed = await terms.read(ctx.shared, ctx.auth_info.principal) if ctx.auth_info else None
        return cls(await source.current(), await _seeded(ctx), agreed.rates if agreed else None)

    @classmethod
    async def to_search(cls, source: CatalogueSource, ctx: Context) -> Self:
        """AdCP has the reply to a request that names no account be public, so at list prices."""
        catalogue, rates = await source.current(), None
        if ctx.account and ctx.auth_info:
            rates = (await source.recent_terms(ctx.auth_info.principal)).rates
        return cls(catalogue, await _seeded(ctx), rates)

    @property
    def largest_product(self) -> int:
        return max([self.catalogue.largest_product, *map(size_of, self.extra.values())])

    @property
    def version(self) -> str:
        if not self.extra and not self.rates:
            return self.catalogue.version
        return fingerprint([self.catalogue.version, self.extra, self.rates])

    @property
    def formats(self) -> list[Json]:
        """The catalogue's formats, and any others that the extra products name."""
        refs = {
            ref["id"]: ref for each in self.extra.values() for ref in each.get("format_ids", ())
        }
        others = (ref for id, ref in refs.items() if id not in self.catalogue.format_options)
        return self.catalogue.formats + [{"format_id": ref, "name": ref["id"]} for ref in others]

    @property
    def format_options(self) -> list[Json]:
        extra = (option for each in self.extra.values() for option in options_of(each))
        return [*self.catalogue.format_options.values(), *extra]

    def get(self, product_id: str) -> Json | None:
        product = self.extra.get(product_id) or self.catalogue.products.get(product_id)
        return product and self.priced(product)

    def priced(self, product: Json) -> Json:
        """At this buyer's rates. The catalogue's own objects are every buyer's, and stay."""
        if not (rates := self.rates.get(product["product_id"])):
            return product
        prices = [dict(price) for price in product["pricing_options"]]
        for price in prices:
            if (rate := rates.get(price["pricing_option_id"])) is not None:
                price["fixed_price" if "fixed_price" in price else "floor_price"] = float(rate)
        return product | {"pricing_options": prices}


async def _seeded(ctx: Context) -> list[Json]:
    if not ctx.sandbox:
        return []
    return [each async for each in ctx.store.each(SEEDED_PRODUCTS) if each["pricing_options"]]


def options_of(product: Json) -> list[Json]:
    """The product's format options, and one that takes anything for each bare format id."""
    options: list[Json] = product.get("format_options", [])
    covered = [ref for option in options for ref in option.get("v1_format_ref", ())]
    return options + [
        {
            "format_option_id": ref["id"],
            "format_kind": "custom",
            "params": {},
            "v1_format_ref": [ref],
        }
        for ref in product.get("format_ids", ())
        if ref not in covered
    ]
