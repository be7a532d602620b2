"""A sales agent in front of an HTTP ad server. docs/tutorial.md builds it step by step."""

import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any

import httpx2

from adcp_http import NO_EFFECT, AdcpError, AdcpServer, Context, JobContext, Json, types

PUBLISHER, NETWORK, CURRENCY = "premium-sports.example", "net_premium_us", "USD"
FORMATS = "https://creative.adcontextprotocol.org"
log = logging.getLogger("agent")


@asynccontextmanager
async def lifespan(server: AdcpServer) -> AsyncIterator[dict[str, httpx2.AsyncClient]]:
    url, key = os.environ["AD_SERVER_URL"], os.environ["AD_SERVER_KEY"]
    headers = {"Authorization": f"Bearer {key}", "X-Network-Code": NETWORK}
    async with httpx2.AsyncClient(base_url=f"{url}/v1", headers=headers, timeout=30) as ads:
        yield {"ads": ads}


server = AdcpServer("premium-sports", "1.0.0", lifespan=lifespan)


async def ask(ctx: Context | JobContext, path: str, body: Json | None = None) -> Any:
    """Calls the ad server: a POST if there is a body."""
    response = await ctx.state["ads"].request("POST" if body else "GET", path, json=body)
    return response.raise_for_status().json()


def accept_only(given: Mapping[str, object], names: str, place: str = "") -> None:
    """Refuses what the ad server cannot do, so that no buyer believes that it was done."""
    always = "adcp_version adcp_major_version idempotency_key push_notification_config context ext"
    for name in given.keys() - f"{names} {always}".split():
        if given[name] is not False:
            raise AdcpError("UNSUPPORTED_FEATURE", f"{name} is not offered", field=place + name)


def as_product(item: Json) -> types.Product:
    price: types.CPMPricingOption = {
        "pricing_option_id": "cpm",
        "pricing_model": "cpm",
        "fixed_price": item["pricing"]["cpm"],
        "currency": CURRENCY,
        "min_spend_per_package": item["pricing"].get("min_spend", 1),
    }
    return {
        "product_id": item["product_id"],
        "name": item["name"],
        "description": f"{item['name']}, on {PUBLISHER}",
        "publisher_properties": [{"publisher_domain": PUBLISHER, "selection_type": "all"}],
        "format_ids": [{"agent_url": FORMATS, "id": id} for id in item["format_ids"]],
        "delivery_type": item["delivery_type"],
        "pricing_options": [price],
        "reporting_capabilities": {
            "available_reporting_frequencies": ["hourly"],
            "expected_delay_minutes": 60,
            "timezone": "UTC",
            "supports_webhooks": True,
            "available_metrics": ["impressions", "spend"],
            "date_range_support": "lifetime_only",
        },
    }


@server.tool
async def get_products(
    request: types.GetProductsRequest, ctx: Context
) -> types.GetProductsResponse:
    accept_only(request, "account brand brief buying_mode")
    items = (await ask(ctx, "/products"))["products"]
    return {"products": [as_product(item) for item in items], "cache_scope": "public"}


def advertiser(ctx: Context) -> str:
    """The ad server's name for the account. Two buyers may use the same account id."""
    if ctx.sandbox or ctx.auth_info is None:
        raise AdcpError("ACCOUNT_NOT_FOUND", "There are no test accounts", field="account")
    return f"{ctx.auth_info.principal}/{ctx.account_id}"


def has_passed(time: str) -> bool:
    return datetime.fromisoformat(time.upper()) <= datetime.now(UTC)


def quote(package: types.PackageRequest, items: list[Json], place: str) -> Json:
    accept_only(package, "product_id pricing_option_id budget", place)
    item = next((item for item in items if item["product_id"] == package["product_id"]), None)
    if item is None:
        raise AdcpError("PRODUCT_NOT_FOUND", "No such product", field=f"{place}product_id")
    if package["pricing_option_id"] != "cpm":
        raise AdcpError("INVALID_REQUEST", "Choose cpm", field=f"{place}pricing_option_id")
    if package.get("budget", 0) < (least := item["pricing"].get("min_spend", 1)):
        raise AdcpError("BUDGET_TOO_LOW", f"The minimum is {least}", field=f"{place}budget")
    return {
        "product_id": item["product_id"],
        "ad_unit_targeting": item["ad_unit_ids"],
        "budget": package["budget"],
        "cpm": item["pricing"]["cpm"],
    }


async def book(request: types.CreateMediaBuyRequest, ctx: Context) -> types.CreateMediaBuyResponse:
    lines = ctx.task_state["lines"]
    order = {
        "name": ctx.downstream_key,  # the only field that look_up can find it by
        "client_request_id": ctx.downstream_key,
        "advertiser_id": ctx.task_state["advertiser"],
        "currency": CURRENCY,
        "budget": sum(line["budget"] for line in lines),
    }
    return await fill(await ask(ctx, "/orders", order), request, ctx)


async def look_up(request: types.CreateMediaBuyRequest, ctx: Context) -> object:
    """Finds out whether a `book` that was cut short placed its order, and finishes it if so."""
    for order in (await ask(ctx, "/orders"))["orders"]:
        if order["name"] == ctx.downstream_key:
            return await fill(order, request, ctx)
    return NO_EFFECT


async def fill(
    order: Json, request: types.CreateMediaBuyRequest, ctx: Context
) -> types.CreateMediaBuyResponse:
    """Gives an order its line items. The ad server drops any that it already has."""
    id, rates = order["order_id"], {}
    packages: list[types.Package] = []
    for n, line in enumerate(ctx.task_state["lines"]):
        once = {"client_request_id": f"{ctx.downstream_key}-{n}"}
        package_id = (await ask(ctx, f"/orders/{id}/lineitems", line | once))["line_item_id"]
        await ctx.store.put("packages", f"{ctx.account_id}/{package_id}", id)
        rates[package_id] = line["cpm"], line["budget"]
        package: Any = request["packages"][n]
        packages.append(package | {"package_id": package_id})
    hook = request.get("reporting_webhook")
    buy = {"id": id, "account": ctx.account_id, "rates": rates, "webhook": hook}
    flight = {"start": order["created_at"], "end": request["end_time"]}
    await ctx.store.put("buys", id, buy | flight, index={"reporting": hook is not None})
    return {
        "media_buy_id": id,
        "media_buy_status": "pending_creatives",
        "confirmed_at": order["created_at"],
        "revision": 1,
        "packages": packages,
    }


@server.tool(scopes=["buy"], rerunnable=True, approve=book, reconcile=look_up)
async def create_media_buy(
    request: types.CreateMediaBuyRequest, ctx: Context
) -> types.CreateMediaBuyResponse:
    accept_only(request, "account brand start_time end_time packages reporting_webhook")
    if request["start_time"] != "asap":
        raise AdcpError("UNSUPPORTED_FEATURE", "Orders start asap", field="start_time")
    if has_passed(request["end_time"]):
        raise AdcpError("INVALID_REQUEST", "end_time has passed", field="end_time")
    if "packages" not in request:
        raise AdcpError("INVALID_REQUEST", "Send packages", field="packages")
    if (hook := request.get("reporting_webhook")) and hook["reporting_frequency"] != "hourly":
        raise AdcpError("UNSUPPORTED_FEATURE", "Reports are hourly", field="reporting_webhook")
    ctx.check_webhook(hook, field="reporting_webhook.url")
    items = (await ask(ctx, "/products"))["products"]
    lines = [quote(each, items, f"packages[{n}].") for n, each in enumerate(request["packages"])]
    state = {"advertiser": advertiser(ctx), "lines": lines}
    return await ctx.submit("Our sales team will review this order", state=state)


def as_upload(creative: types.SyncCreativesRequestCreative, ctx: Context, place: str) -> Json:
    accept_only(creative, "creative_id name assets format_id format_kind format_option_ref", place)
    assets: list[Any] = list(creative["assets"].values())
    if len(assets) != 1 or not {"content", "url"} & set(assets[0]):
        raise AdcpError("CREATIVE_REJECTED", "Send one asset: a tag or URL", field=f"{place}assets")
    named = creative.get("format_id")
    return {
        "client_request_id": f"{advertiser(ctx)}/{creative['creative_id']}",
        "advertiser_id": advertiser(ctx),
        "name": creative["name"],
        "format_id": named["id"] if named else creative["format_kind"],
        "snippet": assets[0].get("content") or assets[0]["url"],
    }


@server.tool(scopes=["buy"], rerunnable=True)  # the ad server drops repeats of both requests
async def sync_creatives(
    request: types.SyncCreativesRequest, ctx: Context
) -> types.SyncCreativesResponse:
    accept_only(request, "account creatives assignments validation_mode")
    given = enumerate(request.get("creatives", []))
    uploads = {each["creative_id"]: as_upload(each, ctx, f"creatives[{n}].") for n, each in given}
    places: dict[str, list[str]] = {id: [] for id in uploads}
    for n, assignment in enumerate(request.get("assignments", [])):
        accept_only(assignment, "creative_id package_id", f"assignments[{n}].")
        id, package_id = assignment["creative_id"], assignment["package_id"]
        if id not in uploads:
            raise AdcpError("CREATIVE_NOT_FOUND", "Send the creative too", field="assignments")
        if not await ctx.store.get("packages", f"{ctx.account_id}/{package_id}"):
            raise AdcpError("PACKAGE_NOT_FOUND", "No such package", field="assignments")
        places[id].append(package_id)
    results: list[types.SyncCreativesResponseCreative] = []
    for id, upload in uploads.items():
        known = await ctx.store.get("creatives", f"{ctx.account_id}/{id}")
        if known and known != upload:
            error: types.Error = {"code": "INVALID_STATE", "message": "Give changes a new id"}
            results.append({"creative_id": id, "action": "failed", "errors": [error]})
            continue
        uploaded = {"creative_id": (await ask(ctx, "/creatives", upload))["creative_id"]}
        await ctx.store.put("creatives", f"{ctx.account_id}/{id}", upload)
        for package_id in places[id]:
            order = await ctx.store.get("packages", f"{ctx.account_id}/{package_id}")
            await ask(ctx, f"/orders/{order}/lineitems/{package_id}/creative-attach", uploaded)
        action: types.CreativeAction = "unchanged" if known else "created"
        results.append({"creative_id": id, "action": action, "assigned_to": places[id]})
    return {"creatives": results}


async def delivery_of(buy: Json, ctx: Context | JobContext) -> types.MediaBuyDelivery:
    path = f"/orders/{buy['id']}"
    order = await ask(ctx, path)
    if task := order.get("approval_task_id"):  # the ad server's own review moves when it is polled
        await ask(ctx, f"/tasks/{task}")
        order = await ask(ctx, path)
    packages: list[types.MediaBuyDeliveryByPackageItem] = []
    for row in (await ask(ctx, f"{path}/delivery"))["line_item_breakdown"]:
        cpm, budget = buy["rates"][row["line_item_id"]]
        packages.append(
            {
                "package_id": row["line_item_id"],
                "impressions": row["impressions"],
                "spend": min(round(row["impressions"] * cpm / 1000, 2), budget),
                "pricing_model": "cpm",
                "rate": cpm,
                "currency": CURRENCY,
            }
        )
    statuses: Json = {"pending_approval": "pending_start", "delivering": "active"}
    return {
        "media_buy_id": buy["id"],
        "status": statuses.get(order["status"], order["status"]),
        "totals": {
            "impressions": sum(package["impressions"] for package in packages),
            "spend": round(sum(package["spend"] for package in packages), 2),
        },
        "by_package": packages,
    }


async def report_on(
    buys: list[Json], ctx: Context | JobContext
) -> types.GetMediaBuyDeliveryResponse:
    now = datetime.now(UTC).isoformat()
    start = min((buy["start"] for buy in buys), default=now)
    return {
        "reporting_period": {"start": start, "end": now},
        "currency": CURRENCY,
        "media_buy_deliveries": [await delivery_of(buy, ctx) for buy in buys],
    }


@server.tool
async def get_media_buy_delivery(
    request: types.GetMediaBuyDeliveryRequest, ctx: Context
) -> types.GetMediaBuyDeliveryResponse:
    accept_only(request, "account media_buy_ids")
    if "media_buy_ids" not in request:
        raise AdcpError("INVALID_REQUEST", "Name the buys", field="media_buy_ids")
    buys = [await ctx.store.get("buys", id) for id in dict.fromkeys(request["media_buy_ids"])]
    if not all(buy and ctx.account_id in (None, buy["account"]) for buy in buys):
        raise AdcpError("MEDIA_BUY_NOT_FOUND", "No such buy", field="media_buy_ids")
    return await report_on(buys, ctx)


@server.every(seconds=3600)
async def report_delivery(ctx: JobContext) -> None:
    async for buyer, id, buy in ctx.each("buys", where={"reporting": True}):
        try:
            report = await report_on([buy], ctx)
        except httpx2.HTTPError as error:
            log.warning("No report for %s this hour: %r", id, error)
            continue
        final, number = has_passed(buy["end"]), buy.get("reports", 0) + 1
        report["notification_type"] = "final" if final else "scheduled"
        report["sequence_number"] = number
        news = {"task_id": id, "task_type": "media_buy_delivery", "status": "completed"}
        async with ctx.transaction() as together:
            await together.send_webhook(buy["webhook"], news | {"result": report}, principal=buyer)
            await together.store_for(buyer).put(
                "buys", id, buy | {"reports": number}, index={"reporting": not final}
            )
