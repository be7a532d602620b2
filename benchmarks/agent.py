"""Our contender."""

from adcp_http import AdcpServer
from benchmarks import handlers

server = AdcpServer("bench", "1.0.0")


@server.tool
async def get_products(request, ctx):
    if handlers.reports_progress(request):
        await ctx.progress(1, 2, "Searching")
    return handlers.get_products(request)


@server.tool(rerunnable=True)
async def create_media_buy(request):
    return handlers.create_media_buy(request)


@server.tool(rerunnable=True)
async def sync_creatives(request):
    return handlers.sync_creatives(request)


@server.tool
async def get_media_buys(request):
    return handlers.get_media_buys(request)
