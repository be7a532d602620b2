"""An order's fields in plain words."""

from collections.abc import Iterator
from datetime import time
from typing import Any, Self

import pycountry
from babel import Locale

from adcp_http import Json
from adcp_http.console import Formats, Visit
from adcp_http.seller import clock
from adcp_http.seller.agent import Seller
from adcp_http.seller.catalogue.inventory import LISTS
from adcp_http.seller.catalogue.products import Catalogue
from adcp_http.seller.price_units import price_unit

_ENGLISH = Locale("en")
_LONGEST_TITLE = 120
_LABELS = {
    "agency_estimate_number": "Estimate number",
    "advertiser_industry": "Industry",
    "bid_price": "Bid",
    "collections": "Only in",
    "daily_budget_cap": "Most in a day",
    "daypart_targets": "Hours",
    "device_platform": "Platforms",
    "device_type": "Devices",
    "device_type_exclude": "Not on devices",
    "end_time": "Ends",
    "geo_countries": "Countries",
    "geo_countries_exclude": "Not in countries",
    "geo_regions": "Regions",
    "geo_regions_exclude": "Not in regions",
    "language": "Languages",
    "optimization_goals": "Optimise for",
    "po_number": "PO number",
    "product_id": "Product",
    "properties": "Only on",
    "start_time": "Starts",
    "total_budget": "Value",
}
_OF_ORDER = (
    "start_time", "end_time", "billed_to", "payment_terms", "po_number", "agency_estimate_number",
    "advertiser_industry", "daily_budget_cap", "pacing",
)  # fmt: skip
_OF_PACKAGE = (
    "fee", "budget", "impressions", "daily_budget_cap", "pacing", "agency_estimate_number",
    "optimization_goals", "measurement_terms", "properties", "collections",
)  # fmt: skip
_MONEY = ("budget", "total_budget", "fee", "daily_budget_cap")
_DEVICES = {
    "ctv": "Connected TV", "dooh": "Out of home", "ios": "iOS", "macos": "macOS", "tvos": "tvOS",
    "chromeos": "ChromeOS", "webos": "webOS", "fire_os": "Fire OS", "roku_os": "Roku OS",
}  # fmt: skip


class Wording:
    """Every method gives text, never markup."""

    def __init__(self, formats: Formats, catalogue: Catalogue) -> None:
        self._formats, self._catalogue = formats, catalogue

    @classmethod
    async def of(cls, visit: Visit[Seller]) -> Self:
        return cls(visit.formats, await visit.server.catalogue.current())

    def title(self, order: Json) -> str:
        title = order.get("name") or self.advertiser(order) or order.get("media_buy_id", "Order")
        return title if len(title) <= _LONGEST_TITLE else title[:_LONGEST_TITLE] + "…"

    def advertiser(self, order: Json) -> str | None:
        domain: str | None = (order.get("brand") or {}).get("domain")
        return domain

    def product(self, product_id: str | None) -> str:
        entry = self._catalogue.entries.get(product_id or "")
        return entry.name if entry else product_id or "Package"

    def format(self, creative: Json) -> str:
        id = (creative.get("format_id") or {}).get("id")
        names = (each.name for each in self._catalogue.file.formats if each.id == id)
        return next(names, None) or id or _spaced(creative.get("format_kind", ""))

    def flight(self, order: Json) -> str:
        """One that ends at midnight ends on the day before."""
        start = order["start_time"]
        return self._formats.until(start, max(start, clock.later(order["end_time"], seconds=-1)))

    def price(self, package: Json) -> str:
        per = price_unit(package["pricing_model"], package.get("time_unit"))
        bid = "" if "fixed_price" in package["terms"]["price"] else ", as a bid"
        return f"{self._formats.price(package['price'], package['currency'])} {per}{bid}"

    def order_facts(self, order: Json) -> dict[str, str | None]:
        who = {"Advertiser": self.advertiser(order), "Agency": order.get("operator")}
        return who | self._facts(order, _OF_ORDER, order["currency"])

    def package_facts(self, package: Json, order: Json) -> dict[str, str]:
        own_dates = [name for name in ("start_time", "end_time") if package[name] != order[name]]
        targeting = package.get("targeting_overlay") or {}
        return {
            "Price": self.price(package),
            **self._facts(package, (*_OF_PACKAGE, *own_dates), package["currency"]),
            **(self._facts(targeting, tuple(targeting), "") or {"Targeting": "None"}),
        }

    def changes(self, request: Json) -> Iterator[tuple[str | None, str, str, str]]:
        """For each change: the package's product, the field, and its value before and after."""
        products = {each["package_id"]: each["product_id"] for each in request["packages"]}
        for change in request["changes"]:
            id, name, before, after = map(change.get, ("package_id", "field", "before", "after"))
            sides = {name: (before, after)}
            if name == "targeting_overlay":
                old, new = before or {}, after or {}
                sides = {key: (old.get(key), new.get(key)) for key in old | new}
            for field, values in sides.items():
                if values[0] != values[1] and field != "cancellation":
                    was, will_be = (self.value(field, v, request["currency"]) for v in values)
                    label = "New package" if field == "product_id" else self.label(field)
                    yield id and self.product(products[id]), label, was, will_be

    def label(self, name: str) -> str:
        return _LABELS.get(name) or _spaced(name)

    def value(self, name: str, value: Any, currency: str) -> str:
        formats = self._formats
        if isinstance(value, bool) or name in ("paused", "canceled"):
            return "Yes" if value else "No"
        if value is None:
            return "Not set"
        if isinstance(value, list):
            between = "; " if value and isinstance(value[0], dict) else ", "
            return between.join(self.value(name, each, currency) for each in value)
        if name in _MONEY:
            return formats.money(value, currency)
        match name:
            case "price" | "bid_price":
                return formats.price(value, currency)
            case "start_time" | "end_time":
                return self._moment(value, is_end=name == "end_time")
            case "product_id":
                return self.product(value)
            case "properties" | "collections":
                return str(
                    getattr(self._catalogue.inventory, name).get(value, {}).get("name", value)
                )
            case _ if name in LISTS:
                return f"{value['list_id']}, from {value['agent_url']}"
            case "geo_countries" | "geo_countries_exclude":
                return str(_ENGLISH.territories.get(value, value))
            case "geo_regions" | "geo_regions_exclude":
                region = pycountry.subdivisions.get(code=value)  # type: ignore[no-untyped-call]
                return f"{region.name} ({value})" if region else str(value)
            case "language":
                return str(_ENGLISH.languages.get(value, value))
            case "daypart_targets":
                return _daypart(value)
            case "device_type" | "device_type_exclude" | "device_platform":
                return _DEVICES.get(value) or _spaced(value)
            case "status" | "pacing" | "payment_terms":
                return _spaced(value)
        return self._plain(value)

    def _moment(self, moment: str, *, is_end: bool) -> str:
        if self._formats.local(moment).time() != time.min:
            return self._formats.time(moment)
        if is_end:
            return f"{self._formats.date(clock.later(moment, seconds=-1))}, end of day"
        return self._formats.date(moment)

    def _facts(self, fields: Json, names: tuple[str, ...], currency: str) -> dict[str, str]:
        given = (name for name in names if fields.get(name) not in (None, []))
        return {self.label(name): self.value(name, fields[name], currency) for name in given}

    def _plain(self, value: Any) -> str:
        """For what has no words of its own. A buyer may have put anything in it."""
        match value:
            case {"interval": int(count), "unit": str(unit)} if len(value) == 2:
                return f"{count} {unit.removesuffix('s') if count == 1 else unit}"
            case dict():
                return ", ".join(
                    f"{_spaced(k).lower()}: {self._plain(v)}" for k, v in value.items()
                )
            case list():
                return ", ".join(map(self._plain, value))
            case bool():
                return "yes" if value else "no"
            case int() | float():
                return self._formats.number(value, exact=True)
        return str(value)


def _daypart(part: Json) -> str:
    days = ", ".join(day[:3].capitalize() for day in part["days"])
    zone = part.get("timezone", "inventory_local")
    where = "local time" if zone == "inventory_local" else zone
    return f"{days} {part['start_hour']:02.0f}:00 to {part['end_hour']:02.0f}:00 {where}"


def _spaced(name: str) -> str:
    return name.replace("_", " ").capitalize()
