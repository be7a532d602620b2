"""An agent whose handlers do what a request's `ext` asks, and the means to run it."""

import asyncio
import time
from pathlib import Path

from starlette.responses import Response

from adcp_http import AdcpError, AdcpServer, create_app, public
from tests.support import samples

NAME = "tests.operations.agent:server"
TOKEN = "token-of-acme"
METRICS_TOKEN = "token-for-metrics"
SETTINGS = {"MCP_SERVER": NAME, "MCP_AUTH_TOKENS": f"acme:{TOKEN}"}


class Gate:
    """Holds a handler, in any process, until the test opens it."""

    def __init__(self, path):
        self.path = Path(path)
        self.ext = {"gate": str(path)}

    def is_reached(self):
        return self.path.with_suffix(".reached").exists()

    def open(self):
        self.path.touch()

    def holds(self):
        self.path.with_suffix(".reached").touch()
        return not self.path.exists()


async def _obey(ext, ctx):
    if "progress" in ext:
        await ctx.progress(1, 2, ext["progress"])
    while "gate" in ext and Gate(ext["gate"]).holds():
        await asyncio.sleep(0.02)
    if "error" in ext:
        raise AdcpError(ext["error"], "As asked")


async def get_products(request, ctx):
    await _obey(request.get("ext", {}), ctx)
    seen = ctx.http and {n: getattr(ctx.http, n) for n in ("ip", "base_url", "request_id")}
    return samples.products_reply(ext={"seen": seen})


async def create_media_buy(request, ctx):
    ext = request.get("ext", {})
    await _obey(ext, ctx)
    if "hand_off" in ext:
        return await ctx.submit("Waiting for approval")
    buy = samples.buy_reply()
    await ctx.store.put("media_buys", buy["media_buy_id"], buy)
    if "crash_unless" in ext and not Path(ext["crash_unless"]).exists():
        raise RuntimeError("The ad server hung up")
    return buy


def get_media_buys(request, ctx):
    while "ext" in request and Gate(request["ext"]["gate"]).holds():
        time.sleep(0.02)
    return {"media_buys": []}


def build(store=None):
    server = AdcpServer(name="acme", version="1", store=store)
    for tool in get_products, create_media_buy, get_media_buys:
        server.tool(tool)
    return server


server = build()


def large_pages():
    """An app with a reply that no socket's buffers can hold."""
    app = create_app(server)
    app.add_route("/large", public(lambda request: Response(bytes(30_000_000))))
    return app
