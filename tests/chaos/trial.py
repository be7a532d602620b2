"""Books through two workers while they and their store are killed, then counts the bookings.

python -m tests.chaos.trial [--store redis] [--kind reconciling] [--keys 1000] [--seed 1]
"""

import argparse
import asyncio
import random
import signal
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

import httpx2

from tests.chaos.seller import orders, seller
from tests.support.rpc import Rpc, messages_in, tool_call
from tests.support.samples import buy_request
from tests.support.services import PostgresServer, RedisServer
from tests.support.worker import Worker

STORES = {"sqlite": None, "redis": RedisServer, "postgresql": PostgresServer}
KINDS = ("rerunnable", "reconciling")
LEASE_SECONDS = 1
RETRIERS = 3
TOKEN = "a-token-for-the-crash-trial-only"
RETRYABLE = {"IDEMPOTENCY_IN_FLIGHT", "SERVICE_UNAVAILABLE", "CONFLICT"}


@dataclass
class Tally:
    keys: int
    bookings: int
    counted: int
    """The sum of the shared counters that every booking adds one to."""
    orders: int | None
    """What reached the ad server, for a tool that has one."""
    doubled: int
    missing: int
    """Bookings that a buyer was told of, and that are not in the store."""
    disagreeing: int
    """Keys whose replies were not all equal."""
    unsettled: int
    faults: dict[str, int]
    setbacks: dict[str, int]
    """Why requests had to be sent again."""

    @property
    def holds(self):
        exact = self.bookings == self.counted == self.keys and self.orders in (None, self.keys)
        return exact and not (self.doubled or self.missing or self.disagreeing or self.unsettled)


class Buyers:
    def __init__(self, rpc, urls, chance):
        self.replies = defaultdict(list)
        self.setbacks = Counter()
        self._rpc, self._urls, self._chance = rpc, urls, chance

    async def insist(self, number):
        request = buy_request(f"crash-trial-{number:08}", po_number=str(number))
        while (reply := await self._try(request)) is None:
            await asyncio.sleep(self._chance.uniform(0.1, 0.6))
        reply.pop("replayed", None)
        self.replies[number].append(reply)

    async def _try(self, request):
        message = tool_call("create_media_buy", request)
        try:
            response = await self._rpc.post(message, url=self._chance.choice(self._urls))
        except httpx2.TransportError as error:
            self.setbacks["refused" if isinstance(error, httpx2.ConnectError) else "cut off"] += 1
            return None
        response.raise_for_status()
        reply = messages_in(response)[-1]["result"]["structuredContent"]
        if error := reply.get("adcp_error"):
            if error["code"] not in RETRYABLE:
                raise RuntimeError(f"A retry must never get this: {error}")
            self.setbacks[error["code"]] += 1
            return None
        return reply


class Faults:
    def __init__(self, rpc, workers, service, chance):
        self._rpc, self._workers, self._service, self._chance = rpc, workers, service, chance

    async def kill(self):
        await self._restart(self._chance.choice(self._workers))

    async def pause(self):
        process = self._chance.choice(self._workers).process
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(2.5 * LEASE_SECONDS)
        process.send_signal(signal.SIGCONT)

    async def restart_store(self):
        if self._service is None:  # SQLite runs inside the workers.
            await self._restart(*self._workers)
        else:
            self._service.kill()
            await asyncio.to_thread(self._service.start)

    async def warm(self, worker):
        """Has it compile its schemas, so that the next fault finds it booking."""
        await self._rpc.call("create_media_buy", {}, url=worker.url)

    async def _restart(self, *workers):
        for worker in workers:
            worker.kill()
        for worker in workers:
            await asyncio.to_thread(worker.start)
            await self.warm(worker)


async def _book_through(plan, keys, workers, service, chance):
    """Each fault strikes in the middle of a wave of new keys."""
    async with Rpc(token=TOKEN) as rpc, Rpc(token=TOKEN) as probe:
        buyers = Buyers(rpc, [worker.url for worker in workers], random.Random(chance.random()))
        faults = Faults(probe, workers, service, chance)
        await asyncio.gather(*map(faults.warm, workers))
        async with asyncio.TaskGroup() as group:
            for place, fault in enumerate(plan):
                wave = range(place, keys, len(plan))
                calls = [group.create_task(buyers.insist(n)) for n in [*wave] * RETRIERS]
                for _ in range(chance.randint(1, max(len(wave) // 4, 1))):
                    _, calls = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
                    if len(calls) <= len(wave) * (RETRIERS - 1):
                        break
                await getattr(faults, fault)()
        for start in range(0, keys, 20):
            await asyncio.gather(*map(buyers.insist, range(start, min(start + 20, keys))))
    return buyers


async def _count(url, kind, folder, buyers, plan):
    server = seller(kind, url)
    try:
        buys = [buy async for buy in server.store_for("buyer").each("buys")]
        counted = sum([sold async for sold in server.shared.each("sold")])
        unsettled = await server.unsettled.list()
    finally:
        await server.close()
    placed = [number for number, _, _ in orders(folder)]
    repeats = Counter(buy["po_number"] for buy in buys) | Counter(placed)
    told = {reply["media_buy_id"] for replies in buyers.replies.values() for reply in replies}
    return Tally(
        keys=len(buyers.replies),
        bookings=len(buys),
        counted=counted,
        orders=None if kind == "rerunnable" else len(placed),
        doubled=sum(times > 1 for times in repeats.values()),
        missing=len(told - {buy["media_buy_id"] for buy in buys}),
        disagreeing=sum(any(r != all_[0] for r in all_) for all_ in buyers.replies.values()),
        unsettled=len(unsettled),
        faults=dict(Counter(plan)),
        setbacks=dict(buyers.setbacks),
    )


async def trial(store, kind, *, keys, kills, seed, module="tests.chaos.seller"):
    """The seed fixes the order of the faults. Where each one lands is up to the scheduler."""
    chance = random.Random(seed)
    plan = ["kill"] * kills + ["pause", "restart_store"]
    chance.shuffle(plan)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="adcp-crashes-"))
        service = STORES[store] and stack.enter_context(STORES[store]())
        url = service.url if service else f"sqlite:///{folder}/store.db"
        settings = {
            "SELLER_KIND": kind,
            "MCP_SERVER": f"{module}:server",
            "MCP_STORE_URL": url,
            "MCP_AUTH_TOKENS": f"buyer:{TOKEN}",
            "MCP_LEASE_SECONDS": LEASE_SECONDS,
            "MCP_CALL_TIMEOUT_SECONDS": 6 * LEASE_SECONDS,
            "MCP_IN_FLIGHT_WAIT_SECONDS": 0.3,
            "MCP_RATE_LIMIT_MAX": 10**7,
        }
        workers = [stack.enter_context(Worker(folder, **settings)) for _ in range(2)]
        buyers = await _book_through(plan, keys, workers, service, chance)
        for worker in workers:
            worker.kill()
        return await _count(url, kind, folder, buyers, plan)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--kind", choices=KINDS, action="append")
    parser.add_argument("--keys", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    asked = parser.parse_args()
    if asked.keys < asked.kills + 2:
        parser.error("--keys must be at least --kills plus 2: each fault needs a booking to hit")
    failed = False
    for store in asked.store or STORES:
        for kind in asked.kind or KINDS:
            sizes = {"keys": asked.keys, "kills": asked.kills, "seed": asked.seed}
            tally = asyncio.run(trial(store, kind, **sizes))
            print(store, kind, "holds" if tally.holds else "FAILS", tally, flush=True)
            failed |= not tally.holds
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
