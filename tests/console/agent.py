"""An agent that can be brought into each state that the console shows."""

from pathlib import Path

from adcp_http import AdcpError, AdcpServer, rerunnable
from tests.support import samples

REFUSING = 401, {"WWW-Authenticate": 'Signature error="webhook_signature_invalid"'}, b""
"""An answer after which a webhook is given up at once."""


@rerunnable
async def book(request, ctx):
    ext = request.get("ext", {})
    if "refuse" in ext:
        raise AdcpError("PRODUCT_UNAVAILABLE", ext["refuse"])
    buy = samples.buy_reply()
    await ctx.shared.put("booked", buy["media_buy_id"], request.get("po_number"))
    return buy


async def create_media_buy(request, ctx):
    ext = request.get("ext", {})
    if "error" in ext:
        raise AdcpError("INVALID_REQUEST", ext["error"])
    if "crash" in ext:
        raise RuntimeError("The ad server hung up")
    return await ctx.submit("Sales will review this")


async def get_products(request, ctx):
    return samples.products_reply()


async def sync_ad_server(ctx):
    if Path("ad-server-is-down").exists():
        raise ConnectionError("secret-in-the-message")


def build(store=None):
    server = AdcpServer("Harbour Gazette", "1", store=store)
    server.tool(get_products)
    server.tool(approve=book, scopes=["buy"])(create_media_buy)
    server.every(seconds=3600)(sync_ad_server)
    server.add_pages("tests.console.notes:pages")
    return server


server = build()
