"""Servers that share a store as workers do, and a store whose faults a test can arrange."""

import asyncio
from contextlib import asynccontextmanager

from adcp_http import AdcpServer, AuthInfo
from adcp_http.core.options import CoreOptions
from adcp_http.store import Put, Store, StoreUnavailable, open_store
from tests.support.samples import buy_reply

ALICE, BOB = AuthInfo("alice"), AuthInfo("bob")


class Faulty(Store):
    """A real store behind a line that a test can break, with a clock that it can hasten."""

    def __init__(self, url):
        self.real = open_store(url)
        self.shared_between_hosts = self.real.shared_between_hosts
        self.persistent = self.real.persistent
        self.down = False
        self.ttls = {}
        """Every ttl asked for, by the first step of its key."""
        self.scale = {}
        """What to multiply them by, likewise."""
        self.expiring = {}
        """The last key that was put with a ttl, likewise."""
        self.trips = self.keys_read = 0
        self._faults = []

    def fail_once(self, prefix, *, lands):
        """The next commit that puts such a key raises, before or after it is applied."""
        self._faults.append((prefix, lands))

    async def get(self, *keys):
        self._travel()
        self.keys_read += len(keys)
        return await self.real.get(*keys)

    async def scan(self, prefix, *, after=None, limit):
        self._travel()
        return await self.real.scan(prefix, after=after, limit=limit)

    async def commit(self, operations, *, durable=True):
        self._travel()
        operations = [self._hastened(operation) for operation in operations]
        for prefix, lands in self._faults:
            if any(type(each) is Put and each.key.startswith(prefix) for each in operations):
                self._faults.remove((prefix, lands))
                if lands:
                    await self.real.commit(operations, durable=durable)
                raise StoreUnavailable("the line dropped")
        return await self.real.commit(operations, durable=durable)

    async def listen(self, channel, listener):
        return await self.real.listen(channel, listener)

    async def close(self):
        await self.real.close()

    def _travel(self):
        self.trips += 1
        if self.down:
            raise StoreUnavailable("the line is down")

    def _hastened(self, operation):
        if type(operation) is not Put or operation.ttl is None:
            return operation
        kind = operation.key.partition("/")[0]
        self.ttls[kind], self.expiring[kind] = operation.ttl, operation.key
        return operation._replace(ttl=operation.ttl * self.scale.get(kind, 1))


@asynccontextmanager
async def servers_at(url):
    """Gives a function that makes one more server on this store."""
    made = []

    def server_with(handler=None, *, tool="create_media_buy", options=None, **traits):
        server = AdcpServer("bookings", "1", store=Faulty(url))
        server.bind(CoreOptions(**options or {}))
        if handler:
            server.tool(**traits)(_named(tool, handler))
        made.append(server)
        return server

    yield server_with
    for server in made:
        server.store.down = False
        await server.close()


def _named(name, handler):
    async def waiting(request, ctx):
        return await handler(request, ctx)

    def plain(request, ctx):
        return handler(request, ctx)

    function = waiting if asyncio.iscoroutinefunction(handler) else plain
    function.__name__ = name
    return function


async def book(request, ctx):
    """Every run makes a booking of its own, so a second run shows."""
    reply = buy_reply()
    await ctx.store.put("buys", reply["media_buy_id"], reply)
    return reply


async def buy(server, request, caller=ALICE):
    return await ask(server, "create_media_buy", request, caller)


async def ask(server, tool, request, caller=ALICE):
    return (await server.invoke(tool, request, caller)).structured_content


async def bookings(server, caller=ALICE):
    return [buy["media_buy_id"] async for buy in server.store_for(caller.principal).each("buys")]


def code(reply):
    return reply.get("adcp_error", {}).get("code")


class Gate:
    """Stops a handler half-way until the test lets it go on."""

    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()

    async def wait(self):
        self.reached.set()
        await self.opened.wait()

    async def behind(self, call):
        """Starts a call, and returns its task once it has got here."""
        task = asyncio.ensure_future(call)
        await asyncio.wait_for(self.reached.wait(), 60)
        return task


async def lapse(server, prefix="lease/"):
    """Cuts a server off from the store until its leases have lapsed."""
    server.store.down = True
    async with asyncio.timeout(60):
        while await server.store.real.scan(prefix, limit=1):
            await asyncio.sleep(0.02)
