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

import psutil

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


def clocks(service):
    """Seconds passed, and CPU seconds used here and by the store's server."""
    family = [psutil.Process(service.process.pid)] if service else []
    family += family[0].children() if family else []
    served = sum(sum(member.cpu_times()[:2]) for member in family)
    return time.perf_counter(), time.process_time() + served


async def costs(server, service, calls):
    """Microseconds a call, of each kind by each clock."""
    requests = [buy_request() for _ in range(calls)]

    async def book(request):
        response = await server.invoke("create_media_buy", request, BUYER)
        if response.is_error:
            raise RuntimeError(response.body)

    async def page(_):
        await server.store_for("buyer").list("buys", where={"status": "active"}, limit=10)

    async def caller(work, number):
        for request in requests[number::CALLERS]:
            await work(request)

    found = {}
    for kind, work in {"booking": book, "replay": book, "page": page}.items():
        before = clocks(service)
        await asyncio.gather(*(caller(work, number) for number in range(CALLERS)))
        for clock, start, end in zip(("time", "CPU"), before, clocks(service), strict=True):
            found[f"{kind} {clock}"] = (end - start) / calls * 1e6
    return found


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
        sides = []
        for _ in "empty", "full":
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="adcp-scale-"))
            service = STORES[store] and stack.enter_context(STORES[store]())
            url = service.url if service else f"sqlite:///{folder}/store.db"
            sides.append((seller(url), service))
        try:
            full = sides[1][0].store
            await fill(full, records)
            for side in sides:
                await costs(*side, CALLERS)
            timed = [[await costs(*side, calls) for side in sides] for _ in range(rounds)]

            kept, expiring = records_held(service, folder), records // 20
            await fill(full, expiring, ttl=0.001)
            async with asyncio.timeout(600):
                while records_held(service, folder) > kept:
                    await asyncio.sleep(0.5)
        finally:
            for server, _ in sides:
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
    parser.add_argument("--calls", type=int, default=2000, help="of each kind, in each round")
    parser.add_argument("--rounds", type=int, default=7)
    asked = parser.parse_args()
    for store in asked.store or STORES:
        sizes = asked.records, asked.calls, asked.rounds
        medians, kept, expired = asyncio.run(measure(store, *sizes))
        print(f"{store}: {kept:,} records kept, {expired:,} expired ones removed")
        for kind, (empty, full) in medians.items():
            print(f"  {kind:12} empty {empty:5,.0f} µs a call, full {full:5,.0f}")


if __name__ == "__main__":
    main()
