"""A small agent whose handlers do as a request's `context` says."""

import asyncio
import uuid
from pathlib import Path

from pydantic import BaseModel

from adcp_http import AdcpError, AdcpServer
from tests.support.samples import buy_reply, product, products_reply


class Products(BaseModel):
    products: list[dict]
    cache_scope: str = "public"
    ext: dict | None = None


class Gate:
    """Holds a handler, in any process, until the test opens it."""

    def __init__(self, path):
        self.path = Path(path)

    @classmethod
    def in_folder(cls, folder):
        return cls(folder / uuid.uuid4().hex)

    @property
    def context(self):
        return {"gate": str(self.path)}

    def open(self):
        self.path.touch()

    def saw(self, what):
        return self.path.with_suffix(f".{what}").exists()

    async def hold(self, ctx):
        self.path.with_suffix(".arrival").touch()
        await ctx.progress(1, 4, "Waiting")
        try:
            while not self.path.exists():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.path.with_suffix(".cancellation").touch()
            raise


async def obey(request, ctx):
    context = request.get("context", {})
    if "step" in context:
        await ctx.progress(1, 2, context["step"])
    if "gate" in context:
        await Gate(context["gate"]).hold(ctx)
    if "crash" in context:
        raise RuntimeError("marker-42")
    return context


def build(**settings):
    server = AdcpServer("acme-sales", "1.2.3", **settings)

    @server.tool(public=True)
    async def get_products(request, ctx):
        if "model" in await obey(request, ctx):
            return Products(products=[product()])
        return products_reply()

    @server.tool(rerunnable=True)
    async def create_media_buy(request, ctx):
        if "hand_off" in await obey(request, ctx):
            return await ctx.submit("Awaiting approval")
        return buy_reply()

    @server.tool(rerunnable=True)
    async def update_media_buy(request):
        raise AdcpError("MEDIA_BUY_NOT_FOUND", "There is no such media buy")

    return server


server = build()
