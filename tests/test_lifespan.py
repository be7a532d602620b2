import asyncio
from contextlib import asynccontextmanager

from adcp_http import AdcpServer, AuthInfo

BUYER = AuthInfo("buyer")
BRIEF = {"buying_mode": "brief", "brief": "sport"}


def agent(events):
    @asynccontextmanager
    async def lifespan(server):
        events.append("enter")
        await server.shared.put("settings", "rate", 5)
        yield {"pool": "open"}
        events.append("leave")

    server = AdcpServer("acme", "1", lifespan=lifespan, store="memory://")

    @server.tool
    async def get_products(request, ctx):
        events.append(ctx.state["pool"])
        return {"products": [], "cache_scope": "public"}

    return server


def test_each_event_loop_enters_and_leaves_it():
    server = agent(events := [])
    for _ in range(2):
        assert not asyncio.run(server.invoke("get_products", BRIEF, BUYER)).is_error
    assert events == ["enter", "open", "leave"] * 2
