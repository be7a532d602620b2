"""The seller that the crash tests kill. Its ad server is a file, with one line for each order."""

import asyncio
import os
import random
from pathlib import Path

from adcp_http import NO_EFFECT, AdcpServer
from tests.support.samples import buy_reply

COUNTERS = 16


def orders(folder):
    """The order number, downstream key and buy of each line that the ad server took."""
    ledger = Path(folder) / "ledger"
    return [line.split() for line in ledger.read_text().splitlines()] if ledger.exists() else []


def seller(kind, store=None):
    """`kind` is "rerunnable", "acting" (on the ad server), or "reconciling" (which acts too)."""
    server = AdcpServer("crash-test", "1", store=store)
    traits = {"rerunnable": {"rerunnable": True}, "reconciling": {"reconcile": look_up}}

    @server.tool(**traits.get(kind, {}))
    async def create_media_buy(request, ctx):
        asked, reply = request.get("ext", {}), buy_reply()
        if asked.get("hand_off"):
            return await ctx.submit()
        await record(request, ctx, reply, exclusively=kind != "rerunnable")
        await asyncio.sleep(random.uniform(0, 0.01))
        if kind != "rerunnable":
            with Path("ledger").open("a") as ledger:
                ledger.write(
                    f"{request['po_number']} {ctx.downstream_key} {reply['media_buy_id']}\n"
                )
        if gate := asked.get("gate"):
            Path(f"{gate}.reached").touch()
            while not Path(f"{gate}.open").exists():
                await ctx.progress(0, 1)
                await asyncio.sleep(0.01)
            await ctx.progress(1, 1)
        await asyncio.sleep(random.uniform(0, 0.01))
        return reply

    return server


async def record(request, ctx, reply, *, exclusively):
    counter = str(int(request["po_number"]) % COUNTERS)
    sold = await (ctx.shared.hold if exclusively else ctx.shared.get)("sold", counter)
    await ctx.shared.put("sold", counter, (sold or 0) + 1)
    buy = reply | {"po_number": request["po_number"]}
    await ctx.store.put("buys", buy["media_buy_id"], buy, index={"account": ctx.account_id})


async def look_up(request, ctx):
    for _, key, media_buy_id in orders("."):
        if key == ctx.downstream_key:
            reply = buy_reply(media_buy_id=media_buy_id)
            await record(request, ctx, reply, exclusively=True)
            return reply
    return NO_EFFECT


server = seller(os.environ.get("SELLER_KIND", "rerunnable"))
