"""Builds the seller."""

import tomllib
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from adcp_http import AdcpError, AdcpServer, Context, Json, paging
from adcp_http.seller.options import SellerOptions


def _product(entry: Json, publisher: Json) -> Json:
    return {
        **{name: entry[name] for name in ("product_id", "name", "description", "channels")},
        "publisher_properties": [
            {"publisher_domain": publisher["domain"], "selection_type": "all"}
        ],
        "format_ids": [{"agent_url": publisher["agent_url"], "id": id} for id in entry["formats"]],
        "delivery_type": entry.get("delivery_type", "non_guaranteed"),
        "pricing_options": [
            {"pricing_model": "cpm", "currency": publisher["currency"], **price}
            for price in entry["pricing_options"]
        ],
        "reporting_capabilities": {
            "available_reporting_frequencies": ["daily"],
            "expected_delay_minutes": 1440,
            "timezone": "UTC",
            "supports_webhooks": False,
            "available_metrics": ["impressions", "spend", "clicks"],
            "date_range_support": "date_range",
        },
    }


def create_seller(options: SellerOptions | None = None) -> AdcpServer:
    path = (options or SellerOptions()).catalogue or Path(__file__).with_name("catalogue.toml")
    file = tomllib.loads(path.read_text())
    products = {p["product_id"]: _product(p, file["publisher"]) for p in file["products"]}
    server = AdcpServer(name="adcp-http-seller", version="1.0.0")

    @server.tool
    async def get_products(request: Json, ctx: Context) -> Json:
        words = request.get("brief", "").lower().split()
        found = [p for p in products.values() if any(w in p["name"].lower() for w in words)]
        return {"products": found or list(products.values()), "cache_scope": "public"}

    @server.tool(rerunnable=True)
    async def create_media_buy(request: Json, ctx: Context) -> Json:
        packages = []
        for number, asked in enumerate(request.get("packages", ()), 1):
            if asked["product_id"] not in products:
                raise AdcpError("PRODUCT_NOT_FOUND", "There is no such product")
            kept = {name: asked[name] for name in ("product_id", "pricing_option_id", "budget")}
            packages.append({"package_id": f"pkg_{number}", **kept})
        buy: dict[str, Any] = {
            "media_buy_id": f"mb_{uuid.uuid4().hex}",
            "status": "pending_creatives",
            "confirmed_at": datetime.now(UTC).isoformat(),
            "revision": 1,
            "currency": file["publisher"]["currency"],
            "total_budget": sum(package["budget"] for package in packages),
            "packages": packages,
        }
        await ctx.store.put("media_buys", buy["media_buy_id"], buy, index={"status": buy["status"]})
        return buy

    @server.tool
    async def get_media_buys(request: Json, ctx: Context) -> Json:
        if ids := request.get("media_buy_ids"):
            return {"media_buys": [b for id in ids if (b := await ctx.store.get("media_buys", id))]}
        where = {"status": request.get("status_filter", "active")}
        page = await ctx.store.list("media_buys", where=where, **paging(request))
        return {"media_buys": page.items, "pagination": page.pagination}

    return server
