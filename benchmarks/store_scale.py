"""Times calls on an empty store and on one with a million records, and watches records expire.

python -m benchmarks.store_scale [--store sqlite] [--records 1000000]
"""

import argparse
import asyncio
import os
import sqlite3
import statistics
import tempfile
import time
from contextlib import ExitStack, closing

from adcp_http import AdcpServer, AuthInfo
from adcp_http.store import Put
from benchmarks.crashes import STORES
from tests.support.samples import buy_reply, buy_request
from tests.support.services import PostgresServer, RedisServer

BUYER = AuthInfo("buyer")
CALLERS = 16
BATCH = 150
"""Keys in one commit of the filling, which stays below PostgreSQL's limit for per-key locks."""


def seller(url):
    server = AdcpServer("scale", "1", store=url)

    @server.tool(rerunnable=True)
    async def create_media_buy(request, ctx):
        reply = buy_reply()
        await ctx.store.put("buys", reply["media_buy_id"], reply, index={"status": "active"})
        return reply

    return server


async def fill(store, records, ttl=None):
    """Records of the kinds and sizes that bookings leave, among which new ones will fall."""
    document = b'{"id":"mb","value":"%s"}' % (b"x" * 200)
    kinds = [("reply/", b"x" * 300), ("spent/", b""), ("doc/caller:buyer/buys/mb_", document)]
    for start in range(0, records, BATCH * CALLERS):
        puts = [
            Put(kinds[n % 3][0] + os.urandom(20).hex(), kinds[n % 3][1], ttl)
            for n in range(start, min(start + BATCH * CALLERS, records))
        ]
        for first in range(0, len(puts), BATCH):
            await store.commit(puts[first : first + BATCH], durable=False)


async def rates(server, calls):
    """Calls a second of each kind."""
    requests = [buy_request() for _ in range(calls)]

    async def book(request):
        response = await server.invoke("create_media_buy", request, BUYER)
        if response.is_error:
            raise RuntimeError(response.body)

    async def page(_):
        await server.store_for("buyer").list("buys", where={"status": "active"}, limit=10)

    async def rate(work):
        async def caller(number):
            for request in requests[number::CALLERS]:
                await work(request)

        started = time.perf_counter()
        await asyncio.gather(*map(caller, range(CALLERS)))
        return calls / (time.perf_counter() - started)

    return {"booking": await rate(book), "replay": await rate(book), "page": await rate(page)}


def records_held(service, folder):
    """What the back end itself holds, expired or not."""
    if isinstance(service, RedisServer):
        with service.client() as redis:
            return redis.zcard("adcp:index")
    if isinstance(service, PostgresServer):
        return int(service.sql("SELECT count(*) FROM adcp.store_records"))
    with closing(sqlite3.connect(f"{folder}/store.db")) as database:
        return database.execute("SELECT count(*) FROM records").fetchone()[0]


async def measure(store, records, calls, rounds):
    """The two stores are timed in turn, so that other load on the machine falls on both."""
    with ExitStack() as stack:
        servers = []
        for _ in "empty", "full":
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="adcp-scale-"))
            service = STORES[store] and stack.enter_context(STORES[store]())
            servers.append(seller(service.url if service else f"sqlite:///{folder}/store.db"))
        try:
            full = servers[1].store
            await fill(full, records)
            for server in servers:
                await rates(server, CALLERS)
            timed = [[await rates(server, calls) for server in servers] for _ in range(rounds)]

            kept, expiring = records_held(service, folder), records // 20
            await fill(full, expiring, ttl=0.001)
            async with asyncio.timeout(600):
                while records_held(service, folder) > kept:
                    await asyncio.sleep(0.5)
        finally:
            for server in servers:
                await server.close()
    medians = {
        kind: [statistics.median(round_[side][kind] for round_ in timed) for side in (0, 1)]
        for kind in timed[0][0]
    }
    return medians, kept, expiring


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--calls", type=int, default=1000, help="of each kind, in each round")
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_args()
    for store in asked.store or STORES:
        sizes = asked.records, asked.calls, asked.rounds
        medians, kept, expired = asyncio.run(measure(store, *sizes))
        print(f"{store}: {kept:,} records kept, {expired:,} expired ones removed")
        for kind, (empty, full) in medians.items():
            print(f"  {kind:8} empty {empty:7,.0f}/s  full {full:7,.0f}/s  {full / empty:.2f}x")


if __name__ == "__main__":
    main()
