"""The catalogue in AdCP's shapes, ready to be searched."""

import hashlib
from typing import get_args

from adcp_http import Json
from adcp_http.seller import formats
from adcp_http.seller.catalogue_fields import CatalogueFile, Channel, Product
from adcp_http.seller.filters import terms_of
from adcp_http.seller.search import Index

CHANNELS = get_args(Channel)


class Catalogue:
    def __init__(self, file: CatalogueFile) -> None:
        self.publisher = file.publisher
        self.agent_url = str(file.publisher.agent_url)
        self.version = hashlib.sha256(file.model_dump_json().encode()).hexdigest()[:24]
        self.formats = [formats.listing(each, self.agent_url) for each in file.formats]
        self.format_options = {
            each.id: formats.option(each, self.agent_url) for each in file.formats
        }
        self.properties = [{"publisher_domain": file.publisher.domain, "selection_type": "all"}]
        self.products = {each.product_id: self._product(each) for each in file.products}
        self.countries = {each.product_id: each.countries for each in file.products}
        self.index = Index(
            (product, terms_of(product, entry.keywords, entry.countries))
            for product, entry in zip(self.products.values(), file.products, strict=True)
        )
        self.pricing_models = sorted(
            {price.pricing_model for each in file.products for price in each.pricing_options}
        )

    def _product(self, entry: Product) -> Json:
        options = [self.format_options[id] for id in entry.formats]
        product = {
            "product_id": entry.product_id,
            "name": entry.name,
            "description": entry.description,
            "publisher_properties": self.properties,
            "channels": list(dict.fromkeys(entry.channels)),
            "format_ids": [option["v1_format_ref"][0] for option in options],
            "format_options": options,
            "delivery_type": entry.delivery_type,
            "pricing_options": [
                price.model_dump(exclude_none=True) | {"currency": self.publisher.currency}
                for price in entry.pricing_options
            ],
            "reporting_capabilities": reporting_for(options),
        }
        if entry.allowed_actions:
            names = dict.fromkeys(entry.allowed_actions)
            product["allowed_actions"] = [{"action": n, "modes": ["self_serve"]} for n in names]
        return product


def reporting_for(format_options: list[Json]) -> Json:
    is_played = any(option["format_kind"] != "image" for option in format_options)
    return {
        "available_reporting_frequencies": ["daily"],
        "expected_delay_minutes": 24 * 60,
        "timezone": "UTC",
        "supports_webhooks": False,
        "available_metrics": ["impressions", "spend", "clicks"] + ["completed_views"] * is_played,
        "date_range_support": "date_range",
    }
