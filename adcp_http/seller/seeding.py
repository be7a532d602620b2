"""The test controller's scenarios that load fixtures. A fixture may leave most fields out."""

from collections.abc import Iterator
from contextlib import contextmanager

from adcp_http import AdcpError, Context, Json
from adcp_http.seller import buys, clock, library
from adcp_http.seller.buying import new_buy
from adcp_http.seller.catalogue import CHANNELS, Catalogue, reporting_for
from adcp_http.seller.shelf import SEEDED_FORMATS, SEEDED_PRODUCTS

# A product with one of these would promise something that this seller does not do.
_BEYOND_THIS_SELLER = ("creative_policy", "signal_targeting_options")
_FAR_AHEAD = "2999-01-01T00:00:00Z"


class Seeding:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._currency = catalogue.publisher.currency

    async def seed_product(self, params: Json, ctx: Context) -> Json:
        id, fixture = params["product_id"], params.get("fixture", {})
        for name in _BEYOND_THIS_SELLER:
            if name in fixture:
                raise AdcpError("UNSUPPORTED_FEATURE", f"This seller has no products with {name}")
        seeded = await ctx.store.get(SEEDED_PRODUCTS, id)
        known = seeded or self._catalogue.products.get(id) or {"pricing_options": []}
        with _reading_fixture():
            product = self._product(id, {"pricing_options": known["pricing_options"]} | fixture)
        await self._save_product(product, ctx)
        return {}

    async def seed_pricing_option(self, params: Json, ctx: Context) -> Json:
        product = await ctx.store.get(SEEDED_PRODUCTS, params["product_id"])
        if product is None:
            raise AdcpError("INVALID_REQUEST", "Seed the product first")
        id = params["pricing_option_id"]
        prices = {each["pricing_option_id"]: each for each in product["pricing_options"]}
        prices[id] = self._price(params.get("fixture", {}) | {"pricing_option_id": id})
        await self._save_product(product | {"pricing_options": list(prices.values())}, ctx)
        return {}

    async def seed_creative_format(self, params: Json, ctx: Context) -> Json:
        id = params["format_id"]
        listed = {"name": id, **params.get("fixture", {}), "format_id": self._format_id({"id": id})}
        ctx.require_valid(listed, "core/format.json")
        await ctx.store.put(SEEDED_FORMATS, id, listed)
        return {}

    async def seed_creative(self, params: Json, ctx: Context) -> Json:
        id, fixture = params["creative_id"], params.get("fixture", {})
        with _reading_fixture():
            format_id = fixture.get("format_id", self._catalogue.formats[0]["format_id"])
            content = {"name": id, "assets": {}, **fixture, "creative_id": id}
            content["format_id"] = self._format_id(format_id)
        as_synced = {name: value for name, value in content.items() if name != "format_kind"}
        ctx.require_valid(as_synced, "core/creative-asset.json")
        # Seeded with test credentials, it belongs to no account and is listed in all.
        creative = library.new_creative(ctx, content) | {"account_id": buys.scope_of(ctx)}
        await library.save(ctx.store, creative)
        return {}

    async def seed_media_buy(self, params: Json, ctx: Context) -> Json:
        id, fixture = params["media_buy_id"], params.get("fixture", {})
        with _reading_fixture():
            buy = new_buy({"start_time": "asap", "end_time": _FAR_AHEAD} | fixture, ctx) | {
                "media_buy_id": id,
                "status": fixture.get("status", "active"),
                "paused": fixture.get("status") == "paused",
                "currency": fixture.get("currency", self._currency),
            }
            price = self._price({"currency": buy["currency"]})
            terms = {"price": price, "format_options": [], "guaranteed": False, "countries": []}
            for package in fixture.get("packages", ()):
                ctx.require_valid(package, "core/package.json")
                ours = {"approvals": {}, "terms": terms | {"allowed_actions": None}}
                buy["packages"].append({"budget": 0, **package, **ours})
        ctx.require_valid(buy["status"], "enums/media-buy-status.json")
        if seeded := await buys.find(ctx, id):
            buy["due"] = seeded["due"]
        buys.record(buy, "created", clock.now())
        await buys.save(ctx.store, buy)
        return {}

    async def _save_product(self, product: Json, ctx: Context) -> None:
        # Prices may follow in calls of their own, and the product is not on sale until they do.
        prices = product["pricing_options"] or [self._price({"pricing_option_id": "none"})]
        ctx.require_valid(product | {"pricing_options": prices}, "core/product.json")
        await ctx.store.put(SEEDED_PRODUCTS, product["product_id"], product)

    def _product(self, id: str, fixture: Json) -> Json:
        catalogue = self._catalogue
        product = {"name": id, "description": id, "delivery_type": "non_guaranteed", **fixture}
        if "format_options" not in fixture:
            ids = fixture.get("format_ids", [catalogue.formats[0]["format_id"]])
            product["format_ids"] = [self._format_id(each) for each in ids]
            ours = [f["id"] for f in product["format_ids"] if f["agent_url"] == catalogue.agent_url]
            if options := [o for id in ours if (o := catalogue.format_options.get(id))]:
                product["format_options"] = options
        reporting = reporting_for(product.get("format_options", []))
        properties = fixture.get("publisher_properties", catalogue.properties)
        return product | {
            "product_id": id,
            "channels": [each for each in fixture.get("channels", ()) if each in CHANNELS],
            "publisher_properties": [{"selection_type": "all", **each} for each in properties],
            "pricing_options": [self._price(each) for each in fixture["pricing_options"]],
            "reporting_capabilities": reporting | fixture.get("reporting_capabilities", {}),
        }

    def _price(self, fixture: Json) -> Json:
        return {"pricing_model": "cpm", "currency": self._currency, **fixture}

    def _format_id(self, fixture: Json) -> Json:
        return {"agent_url": self._catalogue.agent_url, **fixture}


@contextmanager
def _reading_fixture() -> Iterator[None]:
    """The schema lets a fixture hold anything at all."""
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise AdcpError("INVALID_REQUEST", f"The fixture has the wrong shape: {error}") from None
