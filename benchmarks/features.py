"""The CPU time and heap of every feature, at one size and at ten times that."""

import argparse
import asyncio
import gc
import re
import sys
import time
import tracemalloc
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple

import pydantic

from adcp_http import HttpTransportOptions, create_app
from adcp_http.loading import COLLECT_AFTER_OBJECTS
from benchmarks import agent, handlers, report, wire, work
from benchmarks.shop import PAGES, PAGES_OF_EVERY_ORDER, Office, Shop, lines
from benchmarks.stage import Stage
from tests.support.console import Desk
from tests.support.rpc import Rpc

MOST_GROWTH, MOST_FIRST_SECONDS, SLOWEST_SHOWN = 12, 0.25, 8
STORES, PROTOCOLS = ("SQLite", "Redis", "PostgreSQL"), ("MCP", "A2A")
WEBHOOKS = "Sending 200 webhooks"


class Meter:
    """What the last block cost. A feature prepares what it needs, and ends with what is timed."""

    def __enter__(self):
        tracemalloc.reset_peak()
        self.heap, self.seconds = tracemalloc.get_traced_memory()[0], time.process_time()

    def __exit__(self, *_):
        self.seconds = time.process_time() - self.seconds
        self.heap = tracemalloc.get_traced_memory()[1] - self.heap


meter = Meter()


class Cost(NamedTuple):
    small_ms: float
    large_ms: float
    time: float
    heap: float
    """These two are the larger's over the smaller's."""

    @property
    def grows_too_much(self):
        return max(self.time, self.heap) > MOST_GROWTH

    def cells(self):
        return [*map(report.figure, self[:2]), *(f"{x:.1f}x" if x else "-" for x in self[2:])]


async def compare(small, large, *, with_heap=True):
    """The least of 3 to 30 calls of each, in turns, so that a busy moment weighs on both alike."""
    costs, heaps, end = ([], []), [], time.process_time() + 0.2
    while len(costs[0]) < 3 or (len(costs[0]) < 30 and time.process_time() < end):
        for feature, taken in zip((small, large), costs, strict=True):
            await feature()
            taken.append(meter.seconds * 1000)
    for feature in (small, large) * with_heap:
        gc.collect()
        tracemalloc.start()
        await feature()
        tracemalloc.stop()
        heaps.append(meter.heap)
    small_ms, large_ms = map(min, costs)
    return Cost(small_ms, large_ms, large_ms / small_ms, heaps[1] / heaps[0] if heaps else 0)


async def connect(stack, server, **changes):
    """A client of the whole app, in this process. The meter leaves the client's own work out."""
    options = {"auth_tokens": f"ann:{wire.TOKEN}", "rate_limit_max": 10**9, "stateless": True}
    options |= {"outbound_loopback_only": True, "call_log": False}
    app = create_app(server, HttpTransportOptions(**options | changes))
    stack.push_async_callback(app.close)

    async def metered(*request):
        with meter:
            await app(*request)

    rpc = await stack.enter_async_context(Rpc(app=metered, token=wire.TOKEN))
    rpc.http.base_url, rpc.http.follow_redirects = "http://localhost", True
    return rpc


class Creatives(pydantic.BaseModel):
    creatives: list[pydantic.create_model("Creative", creative_id=str, name=str, assets=dict)]


async def sync_creatives(request: Creatives):
    return handlers.sync_creatives({"creatives": map(vars, request.creatives)})


async def pass_on(call, call_next):
    return await call_next(call)


async def agent_features(stack, stage, tenths):
    """Calls to the benchmark's own agent, at so many tenths of their full size."""

    async def caller(*tool, middleware=(), is_stored=False, **options):
        server = agent.build(f"sqlite:///{stage.folder()}/store.db", *tool)
        for each in middleware:
            server.middleware(each)
        rpc, token = await connect(stack, server, **options), wire.TOKEN
        if is_stored:
            token = (await server.buyers.add("bob", limit="99999/hour")).token

        async def call(asked):
            body, headers = wire.request_for(asked, "mcp")
            headers["authorization"] = f"Bearer {token}"
            reply = await rpc.http.post("/mcp", content=wire.numbered(body), headers=headers)
            wire.check(asked, reply.text)

        return call

    plain, sync = await caller(), work.creatives(10 * tenths)
    found = {
        "1,000 products": partial(plain, work.products(100 * tenths)),
        "A context of 10,000 entries": partial(plain, work.large_context(1000 * tenths)),
        "Syncing 100 creatives": partial(plain, sync),
        "… into a pydantic model": partial(await caller(sync_creatives), sync),
        "… through three middlewares": partial(await caller(middleware=[pass_on] * 3), sync),
        "… from a stored buyer with a limit": partial(await caller(is_stored=True), sync),
        "… with no history": partial(await caller(history_days=0), sync),
    }
    return {"Agent": found}


async def send_webhooks(shop):
    receiver = shop.stage.service("receiver")
    receiver.requests.clear()
    with meter:
        async with shop.seller.transaction() as change:
            for _ in range(shop.size):
                await change.send_webhook({"url": receiver.url}, {"hello": "buyer"})
        while len(receiver.accepted) < shop.size:
            await shop.seller.webhooks.drain()


async def shop_features(store, stack, stage, tenths):
    """By group and name. The operator's are on SQLite only."""
    shop, found = Shop(stage, 20 * tenths, store), {}
    rpc = await connect(stack, shop.seller)
    rpc.headers["authorization"] = f"Bearer {(await shop.fill()).token}"
    if store == "SQLite":
        await (office := Office(shop, meter)).fill()
        await Desk(rpc.http, "").sign_in()
        paths = lines(PAGES) + lines(PAGES_OF_EVERY_ORDER)
        found["Agent"] = {WEBHOOKS: partial(send_webhooks, shop)}
        found["Page"] = {f"`{path}`": partial(office.visit, rpc.http, path) for path in paths}
        found["Command"] = office.commands()
    return found | {(store, each): shop.tools(rpc, each) for each in PROTOCOLS}


async def first_calls(stage):
    """By tool, the seconds that a new worker takes for its first call."""
    shop = Shop(stage, 20)
    async with AsyncExitStack() as stack:
        await connect(stack, shop.seller)
        await shop.fill()
    async with Rpc(shop.worker().url, token=shop.token) as rpc:
        for feature in shop.tools(rpc).values():
            await feature()
    return shop.first_calls


async def measure(stage, chosen):
    """Yields each group and name, with its cost."""
    for prepare in agent_features, *(partial(shop_features, each) for each in chosen.stores):
        async with AsyncExitStack() as stack:
            small, large = [await prepare(stack, stage, tenths) for tenths in (1, 10)]
            gc.freeze()
            for group, features in small.items():
                for name in filter(re.compile(chosen.only).search, features):
                    with_heap = isinstance(group, str) or group == ("SQLite", "MCP")
                    cost = await compare(features[name], large[group][name], with_heap=with_heap)
                    yield group, name, cost


def worst(costs):
    return Cost(*map(max, zip(*costs, strict=True)))


def markdown(costs, firsts):
    rows = []
    for name in costs["SQLite", "MCP"]:
        pairs = [[costs[store, protocol][name] for protocol in PROTOCOLS] for store in STORES]
        times = [" / ".join(report.figure(each.large_ms) for each in pair) for pair in pairs]
        first = f"{firsts[name] * 1000:.0f}" if name in firsts else "-"
        growth = worst(each for pair in pairs for each in pair).cells()[2:]
        rows.append([re.sub(r"^\w+", r"`\g<0>`", name), *times, first, *growth])
    parts = [report.table(["Tool, ms: MCP / A2A", *STORES, "First call", "Time", "Heap"], rows)]
    for group in "Agent", "Page", "Command":
        shown = list(costs[group].items())
        if len(shown) > SLOWEST_SHOWN:
            shown.sort(key=lambda pair: (not pair[1].grows_too_much, -pair[1].large_ms))
            rest = [cost for _, cost in shown[SLOWEST_SHOWN:]]
            shown[SLOWEST_SHOWN:] = [(f"The other {len(rest)}, at most", worst(rest))]
        rows = [[name, *cost.cells()] for name, cost in shown]
        parts.append(report.table([group, "A tenth, ms", "Full size, ms", "Time", "Heap"], rows))
    rate = 200_000 / costs["Agent"][WEBHOOKS].large_ms
    return "\n\n".join([*parts, f"Webhooks go at {rate:,.0f} a second. On {report.machine()}."])


async def main():
    parser = argparse.ArgumentParser("python -m benchmarks.features", description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--only", default="", metavar="REGEX", help="the features of such a name")
    parser.add_argument("--publish", action="store_true", help="write docs/performance.md's tables")
    chosen, costs, missed = parser.parse_args(), {}, []
    if chosen.publish and len(sys.argv) > 2:
        parser.error("--publish takes no other option")
    gc.set_threshold(COLLECT_AFTER_OBJECTS)  # As in a worker.
    with Stage() as stage:
        firsts = await first_calls(stage)
        missed += [f"first {tool}" for tool, took in firsts.items() if took > MOST_FIRST_SECONDS]
        print("First calls, ms:", {tool: round(took * 1000) for tool, took in firsts.items()})
        async for group, name, cost in measure(stage, chosen):
            costs.setdefault(group, {})[name] = cost
            missed += [f"{name} {group}"] * cost.grows_too_much
            print(f"{group!s:22} {name:40}", *(x.rjust(8) for x in cost.cells()), flush=True)
    if chosen.publish:
        report.publish("features", markdown(costs, firsts))
    print("Missed:", ", ".join(missed) or "nothing")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
