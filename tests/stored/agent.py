"""The agent whose records are pinned. A buy's `po_number` says how its call goes."""

import asyncio

from adcp_http import AdcpServer
from tests.support.samples import buy_reply, products_reply


async def book(request, ctx):
    name = request["po_number"]
    document = {"name": name, "downstream_key": ctx.downstream_key}
    await ctx.store.put("buys", name, document, index={"account": ctx.account_id})
    return buy_reply(media_buy_id=ctx.downstream_key)


def build(**traits):
    server = AdcpServer("acme-sales", "1.0.0")

    @server.tool
    async def get_products(request, ctx):
        for step in range(3):
            await ctx.progress(step, 3)
        return products_reply()

    @server.tool(**traits)
    async def create_media_buy(request, ctx):
        fate = request["po_number"].partition(" ")[0]
        if fate == "task":
            return await ctx.submit("Awaiting approval")
        reply = await book(request, ctx)
        if fate == "raised":
            raise ConnectionError
        if fate == "died":
            await asyncio.Event().wait()
        return reply

    return server
