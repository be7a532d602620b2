"""The test controller's scenarios: forcing statuses, simulating delivery and loading fixtures."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from zoneinfo import ZoneInfo

from msgspec import ValidationError

from adcp_http import AccountBook, AdcpError, Context, Json
from adcp_http.seller import clock
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import (
    CHANNELS,
    SEEDED_FORMATS,
    SEEDED_PRODUCTS,
    Catalogue,
    CatalogueView,
)
from adcp_http.seller.creatives import library, review
from adcp_http.seller.creatives.assignments import Batch
from adcp_http.seller.creatives.library import (
    Creative,
)
from adcp_http.seller.creatives.policy import SEEDED_POLICY
from adcp_http.seller.delivery import figures
from adcp_http.seller.delivery.figures import Figures
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.buys import Buy, Terms
from adcp_http.seller.visibility import scope_of

_LATEST_STANDS = ("viewability", "vendor_metric_values", "measurement_window")


async def force_media_buy_status(params: Json, ctx: Context) -> Json:
    buy, status = await buys.require(ctx, params["media_buy_id"]), params["status"]
    states = buy.move_to(status)
    if states["previous_state"] != status:
        buy.paused = status == "paused"
        if status == "canceled":
            buy.cancellation = buys.cancellation("seller", None)
        if "rejection_reason" in params:
            buy.rejection_reason = params["rejection_reason"]
        buy.add_revision(status, clock.now())
        await buys.save(ctx.store, buy)
    return states


async def force_creative_status(params: Json, ctx: Context) -> Json:
    batch = Batch.of_request(ctx, "params")
    if (creative := await batch.creative(library.key_of(ctx, params["creative_id"]))) is None:
        raise AdcpError("CREATIVE_NOT_FOUND", "There is no such creative")
    states = await review.decide(batch, creative, params["status"], params.get("rejection_reason"))
    if creative.account_id and (event := review.status_changed(creative, states["previous_state"])):
        await AccountBook.notify(ctx, creative.account_id, event)
    return states


async def query_provenance_audit_observations(params: Json, ctx: Context) -> Json:
    id = params["creative_id"]
    if (creative := await library.read(ctx.store, library.key_of(ctx, id))) is None:
        raise AdcpError("CREATIVE_NOT_FOUND", "There is no such creative")
    return {"creative_id": id, "audit_observations": creative.audit_observations or []}


async def simulate_delivery(params: Json, ctx: Context) -> Json:
    """Adds to the figures of the buy's first package, for today unless a day is given."""
    buy = await _with_packages(ctx, params)
    added = {name: params[name] for name in (*figures.COUNTS, *_LATEST_STANDS) if name in params}
    if "reported_spend" in params:
        added["spend"] = params["reported_spend"]["amount"]
    ctx.require_valid(added, "core/delivery-metrics.json")
    with _reading_fixture():
        day = date.fromisoformat(params.get("delivery_date") or _today(buy))
    row = added | {"package_id": buy.open_packages[0].package_id, "date": day.isoformat()}
    if params.get("is_final"):
        row["finalized_at"] = clock.in_utc(str(params.get("finalized_at", "asap")), "finalized_at")
    with _reading_fixture():
        latest = Figures.from_json(row)
    rows = [*await figures.recorded(ctx.store, buy), latest]
    await figures.replace(ctx.store, buy, rows)
    return {"simulated": added, "cumulative": figures.total(rows)}


async def simulate_budget_spend(params: Json, ctx: Context) -> Json:
    """Sets what each package has spent, as a share of its budget."""
    buy, share = await _with_packages(ctx, params), params["spend_percentage"] / 100
    rows = await figures.recorded(ctx.store, buy)
    for row in rows:
        row.given["spend"] = 0
    rows += [
        Figures(package_id=each.package_id, date=_today(buy), given={"spend": each.budget * share})
        for each in buy.open_packages
    ]
    await figures.replace(ctx.store, buy, rows)
    spend, budget = figures.total(rows)["spend"], buy.total_budget
    return {
        "simulated": {
            "spend_percentage": params["spend_percentage"],
            "computed_spend": {"amount": spend, "currency": buy.currency},
            "budget": {"amount": budget, "currency": buy.currency},
        }
    }


async def _with_packages(ctx: Context, params: Json) -> Buy:
    if "media_buy_id" not in params:
        raise AdcpError("INVALID_REQUEST", "Budgets here belong to buys: send media_buy_id")
    buy = await buys.require(ctx, params["media_buy_id"])
    if not buy.open_packages:
        raise AdcpError("INVALID_STATE", "The media buy has no package that could deliver")
    return buy


def _today(buy: Buy) -> str:
    return clock.today(ZoneInfo(buy.open_packages[0].terms.timezone)).isoformat()


def prepared(on_sale: CatalogueView, product_id: str) -> Json:
    """A life cycle's test needs no more than a product that is on sale."""
    if on_sale.get(product_id) is None:
        raise AdcpError("REFERENCE_NOT_FOUND", "Seed the product and its price first")
    return {"simulated": {"prepared": True, "product_id": product_id}}


# A product with one of these would promise something that this seller does not do.
_BEYOND_THIS_SELLER = ("signal_targeting_options",)
_FAR_AHEAD = "2999-01-01T00:00:00Z"


class Seeding:
    def __init__(self, catalogue: LiveCatalogue) -> None:
        self._live = catalogue

    @property
    def _catalogue(self) -> Catalogue:
        return self._live.latest

    @property
    def _currency(self) -> str:
        return self._catalogue.publisher.currency

    async def seed_product(self, params: Json, ctx: Context) -> Json:
        id, fixture = params["product_id"], params.get("fixture", {})
        for name in _BEYOND_THIS_SELLER:
            if name in fixture:
                raise AdcpError("UNSUPPORTED_FEATURE", f"This seller has no products with {name}")
        seeded = await ctx.store.get(SEEDED_PRODUCTS, id)
        known = seeded or (await self._live.current()).products.get(id) or {"pricing_options": []}
        with _reading_fixture():
            product = self._product(id, {"pricing_options": known["pricing_options"]} | fixture)
        await self._save_product(product, ctx)
        await ctx.store.put(*SEEDED_POLICY, product.get("creative_policy", {}))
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
        with _reading_fixture():
            creative = Creative.new(content, ctx, clock.now())
        # Seeded with test credentials, it belongs to no account and is listed in all.
        creative.account_id = scope_of(ctx)
        await Batch.of_request(ctx, "params").save(creative)
        return {}

    async def seed_media_buy(self, params: Json, ctx: Context) -> Json:
        id, fixture = params["media_buy_id"], params.get("fixture", {})
        with _reading_fixture():
            order = {"start_time": "asap", "end_time": _FAR_AHEAD} | fixture
            blank = Buy.new(order, ctx.account_id, sandbox=ctx.sandbox)
            status = fixture.get("status", "active")
            currency = fixture.get("currency", self._currency)
            terms = Terms(self._price({"currency": currency}), [], False, None, [])
            for package in (packages := list(map(_package, fixture.get("packages", ())))):
                ctx.require_valid(package, "core/package.json")
            ctx.require_valid(status, "enums/media-buy-status.json")
            seed = {
                "media_buy_id": id,
                "status": status,
                "paused": status == "paused",
                "currency": currency,
                "packages": [{"budget": 0, **p, "approvals": {}, "terms": terms} for p in packages],
            }
            buy = Buy.from_json(blank.to_json() | seed)
        if seeded := await buys.find(ctx, id):
            buy.due = seeded.due
        buy.add_revision("created", clock.now())
        await buys.save(ctx.store, buy)
        return {}

    async def compact_direct_buy_lifecycle_probe(self, params: Json, ctx: Context) -> Json:
        return prepared(await CatalogueView.of(self._live, ctx), params["product_id"])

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
        reporting = catalogue.reporting_for(product.get("format_options", []))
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


def _package(fixture: Json) -> Json:
    """A fixture may give an assignment as the creative's id alone."""
    if "creative_assignments" not in fixture:
        return fixture
    given = fixture["creative_assignments"]
    assignments = [{"creative_id": each} if type(each) is str else each for each in given]
    return fixture | {"creative_assignments": assignments}


@contextmanager
def _reading_fixture() -> Iterator[None]:
    """The schema lets a fixture hold anything at all."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError, ValidationError) as error:
        raise AdcpError("INVALID_REQUEST", f"The fixture has the wrong shape: {error}") from None
