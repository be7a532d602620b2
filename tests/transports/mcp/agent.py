"""An agent whose handlers do what the test asks for in `ext`."""

import asyncio
import os
from pathlib import Path

from adcp_http import AdcpServer
from tests.support.samples import buy_reply, products_reply
from tests.support.stores import until

TOKENS = {"alice": "alice-token-0123456789abcdef", "bob": "bob-token-0123456789abcdefgh"}
ALICE, BOB = TOKENS.values()
AUTH_TOKENS = ",".join(f"{name}:{token}" for name, token in TOKENS.items())


class Gate:
    """Holds a handler, in any process, until the test opens it. Files tell what became of it."""

    def __init__(self, path):
        self.path = Path(path)

    def __str__(self):
        return str(self.path)

    def open(self):
        self.path.touch()

    def has(self, stage):
        return self.path.with_suffix(f".{stage}").exists()

    async def reached(self, stage):
        await until(lambda: self.has(stage))

    async def hold(self):
        self.path.with_suffix(".waiting").touch()
        try:
            await until(self.path.exists)
        except asyncio.CancelledError:
            self.path.with_suffix(".cancelled").touch()
            raise
        self.path.with_suffix(".passed").touch()


async def perform(script, ctx):
    """`before` reports of progress, then the `gate` or a `sleep`, then `after` more."""
    before, after = script.get("before", 0), script.get("after", 0)
    padding = "x" * script["padding"] if "padding" in script else None
    for step in range(before):
        await ctx.progress(step, before + after, padding)
        await asyncio.sleep(script.get("pause", 0))
    if "gate" in script:
        await Gate(script["gate"]).hold()
    await asyncio.sleep(script.get("sleep", 0))
    for step in range(before, before + after):
        await ctx.progress(step, before + after, padding)
        await asyncio.sleep(script.get("pause", 0))


def adcp_agent(store=None):
    server = AdcpServer(name="test-agent", version="1.2.3", store=store)

    @server.tool
    async def get_products(request, ctx):
        await perform(request.get("ext", {}), ctx)
        return products_reply(ext={"caller": ctx.auth_info.principal, "pid": os.getpid()})

    @server.tool(rerunnable=True)
    async def create_media_buy(request, ctx):
        await perform(request.get("ext", {}), ctx)
        buy = buy_reply()
        await ctx.store.put("buys", buy["media_buy_id"], buy)
        return buy

    @server.tool
    async def get_media_buys(request, ctx):
        buys = [await ctx.store.get("buys", id) for id in request["media_buy_ids"]]
        terms = {"status": "pending_creatives", "currency": "USD", "total_budget": 1000}
        return {"media_buys": [buy | terms for buy in buys]}

    return server


server = adcp_agent()
