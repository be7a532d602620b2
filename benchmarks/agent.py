"""Our contender."""

from adcp_http import AdcpServer
from benchmarks import handlers


async def get_products(request, ctx):
    if handlers.reports_progress(request):
        await ctx.progress(1, 2, "Searching")
    return handlers.get_products(request)


async def create_media_buy(request):
    return handlers.create_media_buy(request)


async def sync_creatives(request):
    return handlers.sync_creatives(request)


def build(store=None, sync_creatives=sync_creatives):
    server = AdcpServer("bench", "1.0.0", store=store)
    server.tool(get_products)
    server.tool(rerunnable=True)(create_media_buy)
    server.tool(rerunnable=True)(sync_creatives)
    return server


server = build()
