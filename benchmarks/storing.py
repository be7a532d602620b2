"""An agent that keeps a buy if it has a `po_number`, which says what kind of id it gets."""

from adcp_http import AdcpServer, new_id
from benchmarks import handlers

server = AdcpServer("storing", "1.0.0")


@server.tool(rerunnable=True)
async def create_media_buy(request, ctx):
    buy = handlers.create_media_buy(request)
    if request.get("po_number") == "ordered":
        buy["media_buy_id"] = new_id("mb")
    if "po_number" in request:
        await ctx.store.put("buys", buy["media_buy_id"], buy, index={"status": "active"})
    return buy


@server.tool
async def get_media_buys(request, ctx):
    size = request["pagination"]["max_results"]
    page = await ctx.store.list("buys", where={"status": "active"}, limit=size)
    return handlers.get_media_buys({"pagination": {"max_results": len(page.items)}})
