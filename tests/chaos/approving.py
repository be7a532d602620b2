"""A seller that approves every task once, and orders from an ad server that takes repeats."""

import asyncio
import random
from pathlib import Path

from adcp_http import NO_EFFECT, AdcpServer
from tests.chaos.seller import orders
from tests.support.samples import buy_reply


async def book(request, ctx):
    reply = buy_reply()
    await asyncio.sleep(random.uniform(0, 0.3))
    with Path("ledger").open("a") as ledger:
        ledger.write(f"{ctx.task_state} {ctx.downstream_key} {reply['media_buy_id']}\n")
    await asyncio.sleep(random.uniform(0, 0.3))
    return reply


async def look_up(request, ctx):
    found = [id for _, key, id in orders(".") if key == ctx.downstream_key]
    if ctx.task_id:
        Path("found" if found else "not found").touch()
    return buy_reply(media_buy_id=found[0]) if found else NO_EFFECT


def seller(store=None):
    server = AdcpServer("crash-test", "1", store=store)

    @server.tool(approve=book, reconcile=look_up)
    async def create_media_buy(request, ctx):
        return await ctx.submit(state=request["po_number"])

    @server.every(seconds=0.1)
    async def approve_some(ctx):
        untried = [task.id for task in await server.tasks.list() if not task.begun]
        await asyncio.gather(*map(server.tasks.approve, untried[:12]), return_exceptions=True)

    return server


server = seller()
