"""A publisher in New York, on the morning of 1 March 2027, with one buyer who has an address."""

import time
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

from adcp_http import HttpTransportOptions
from adcp_http.seller import Seller, SellerOptions, agreements
from adcp_http.seller.delivery import recording
from adcp_http.seller.delivery.orders import live_order, unsettled_orders
from adcp_http.seller.invoices import drafts, issuing
from adcp_http.seller.media_buys import buys
from tests.seller.buyer import Buyer, banner
from tests.support.clock import Clock

ZONE = ZoneInfo("America/New_York")
CATALOGUE = """
[publisher]
name = "Example News"
domain = "news.example"
currency = "USD"
agent_url = "https://sales.news.example/mcp"
timezone = "America/New_York"
address = "1 Press Street\\nNew York, NY 10001"
tax_name = "Sales tax"
tax_percent = 8.875
payment_instructions = "By transfer to account 12345"
accepted_payment_terms = ["net_60"]

[[formats]]
id = "display_300x250"
name = "Medium rectangle"
kind = "image"
width = 300
height = 250

[[products]]
product_id = "display"
name = "Run-of-site display"
description = "Banners"
channels = ["display"]
formats = ["display_300x250"]
pricing_options = [
    { pricing_option_id = "cpm", fixed_price = 4.5 },
    { pricing_option_id = "cpc", pricing_model = "cpc", fixed_price = 0.35 },
    { pricing_option_id = "auction", floor_price = 2 },
    { pricing_option_id = "yen", fixed_price = 700, currency = "JPY" },
    { pricing_option_id = "flat", pricing_model = "flat_rate", fixed_price = 1000 },
    { pricing_option_id = "daily", pricing_model = "time", time_unit = "day", fixed_price = 20 },
]
"""


def at(moment):
    return datetime.fromisoformat(f"2027-{moment}").replace(tzinfo=ZONE)


def package(option="cpm", budget=1000, **more):
    chosen = {"product_id": "display", "pricing_option_id": option, "budget": budget}
    return chosen | {"creatives": [banner()]} | more


async def check_against_every_buy(seller, *months):
    """Drafts are just as if no buy were settled, before the job and after. Gives those that are."""
    every = [await live_order(seller, id) async for id, _ in seller.shared.items(buys.OWNERS)]
    full = {}
    for month in months:
        drafting = drafts.Drafting(await seller.catalogue.current(), seller.shared, month)
        for order in every:
            await drafting.add(order, seller.store_for(order.principal))
        full[month] = await drafting.drafts()
    assert {month: await drafts.drafts(seller, month) for month in months} == full
    await seller.jobs.run("settle_buys")
    assert {month: await drafts.drafts(seller, month) for month in months} == full
    if not seller.delivery.ad_server:
        rows = (row for order in every for each in order.packages for row in each.rows)
        open_ones = {row.package_id for row in rows if not row.finalized_at}
        assert set(await recording.provisional(seller, "9999-12-31")) == open_ones
    unsettled = {order.buy.media_buy_id async for order in unsettled_orders(seller)}
    return {order.buy.media_buy_id for order in every} - unsettled


class Publisher:
    def __init__(self, monkeypatch, store="memory://", **more):
        self.clock = Clock(monkeypatch, stopped_at=at("03-01 09:00").timestamp())
        Path("catalogue.toml").write_text(CATALOGUE)
        self.options = SellerOptions(catalogue="catalogue.toml", trusted_buyers=["*"])
        self.seller = Seller(self.options, store=store, **more)
        self.seller.bind(HttpTransportOptions(outbound_loopback_only=True))
        self.buyer = Buyer(self.seller)

    def go_to(self, moment):
        self.clock.advance(at(moment).timestamp() - time.time())

    async def sell(self, *packages, end="05-01", buyer=None, **more):
        """Gives the buy and its first package's id."""
        buyer = buyer or self.buyer
        await agreements.agree(self.seller, buyer.principal, billing_address="2 Agency Road")
        more = {"start_time": "asap", "end_time": at(end).isoformat()} | more
        buy = await buyer.buy(*packages or [package()], **more)
        return buy, buy["packages"][0]["package_id"]

    async def record(self, id, day, impressions, *, final=False, correction=None, **more):
        metrics = {"impressions": impressions, **more}
        return await recording.record_delivery(
            self.seller, id, day and f"2027-{day}", metrics, final=final, correction=correction
        )

    async def drafts(self, month="03"):
        return await drafts.drafts(self.seller, f"2027-{month}")

    async def issue(self, month="03", ids=None):
        return await issuing.issue(self.seller, f"2027-{month}", ids)

    async def credit_used(self, buyer="ann"):
        return (await self.seller.credit.owed(buyer)).get("USD", Decimal(0))
