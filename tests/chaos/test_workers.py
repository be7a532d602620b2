"""Faults in the middle of a call, with real processes."""

import asyncio
import resource

import pytest

from adcp_http import AuthInfo
from tests.chaos.seller import orders, seller
from tests.support.bookings import bookings, buy, code
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import buy_reply, buy_request
from tests.support.services import RedisServer
from tests.support.stores import until
from tests.support.worker import Worker

TOKEN = "a" * 32
BUYER = AuthInfo("buyer")
SERVED = [pytest.param(name, marks=pytest.mark.slow) for name in ("redis", "postgresql")]


def worker(folder, url, kind, **settings):
    return Worker(
        folder,
        SELLER_KIND=kind,
        MCP_SERVER="tests.chaos.seller:server",
        MCP_STORE_URL=url,
        MCP_AUTH_TOKENS=f"buyer:{TOKEN}",
        **settings,
    )


def order(number=1, **ext):
    return buy_request(f"a-key-for-order-{number}", po_number=str(number), ext=ext)


@pytest.fixture(params=["sqlite", *SERVED])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def opened():
    """Makes the seller in this process: another worker, or an operator's script."""
    servers = []

    def open_seller(kind, url):
        servers.append(seller(kind, url))
        return servers[-1]

    yield open_seller
    for server in servers:
        await server.close()


async def killed_midway(folder, url, kind):
    with worker(folder, url, kind, MCP_LEASE_SECONDS=0.5) as doomed:
        async with Rpc(doomed.url, token=TOKEN) as rpc:
            call = asyncio.create_task(rpc.call("create_media_buy", order(gate="gate")))
            await until((folder / "gate.reached").exists)
            doomed.kill()
            await asyncio.gather(call, return_exceptions=True)
    (folder / "gate.open").touch()


async def test_a_killed_handler_that_acted_is_not_run_again_until_settled(tmp_path, url, opened):
    await killed_midway(tmp_path, url, "acting")
    other = opened("acting", url)
    await until(other.unsettled.list)
    for _ in range(3):
        assert code(await buy(other, order(gate="gate"), BUYER)) == "IDEMPOTENCY_IN_FLIGHT"
    ((_, downstream_key, media_buy_id),) = orders(tmp_path)
    (outcome,) = await other.unsettled.list()
    assert (outcome.reason, outcome.downstream_key) == ("its worker stopped", downstream_key)

    await other.unsettled.accept(outcome.id, buy_reply(media_buy_id=media_buy_id))
    assert (await buy(other, order(gate="gate"), BUYER))["media_buy_id"] == media_buy_id
    assert len(orders(tmp_path)) == 1


async def test_the_key_of_a_killed_rerunnable_handler_is_freed(tmp_path, url, opened):
    await killed_midway(tmp_path, url, "rerunnable")
    other = opened("rerunnable", url)

    async def lapsed():
        return not await other.store.scan("lease/", limit=1)

    await until(lapsed)
    reply = await buy(other, order(gate="gate"), BUYER)
    assert await bookings(other, BUYER) == [reply["media_buy_id"]]
    assert "replayed" not in reply


async def test_a_buyer_who_hangs_up_or_retries_on_two_workers_books_once(
    tmp_path, sqlite_url, opened
):
    hasty = {"MCP_IN_FLIGHT_WAIT_SECONDS": 0}
    a, b = (worker(tmp_path, sqlite_url, "acting", **hasty) for _ in "ab")
    request, here = order(gate="gate"), opened("acting", sqlite_url)
    with a, b:
        async with Rpc(a.url, b.url, token=TOKEN) as rpc:
            message = tool_call("create_media_buy", request, progressToken=1)
            async with rpc.stream(message) as response:
                assert response.headers["content-type"] == "text/event-stream"
            overlaps = (rpc.call("create_media_buy", request) for _ in range(9))
            assert set(map(code, await asyncio.gather(*overlaps))) == {"IDEMPOTENCY_IN_FLIGHT"}

            (tmp_path / "gate.open").touch()
            await until(lambda: bookings(here, BUYER))
            ((_, _, media_buy_id),) = orders(tmp_path)
            for _ in a, b:
                retry = await rpc.call("create_media_buy", request)
                assert (retry["media_buy_id"], retry["replayed"]) == (media_buy_id, True)
            changed = request | {"packages": buy_request(budget=5)["packages"]}
            assert code(await rpc.call("create_media_buy", changed)) == "IDEMPOTENCY_CONFLICT"
    assert "Traceback" not in a.log + b.log


async def test_a_task_is_found_after_its_worker_is_killed(tmp_path, url):
    with worker(tmp_path, url, "rerunnable") as doomed:
        async with Rpc(doomed.url, token=TOKEN) as rpc:
            task_id = (await rpc.call("create_media_buy", order(hand_off=True)))["task_id"]
    with worker(tmp_path, url, "rerunnable") as other:
        async with Rpc(other.url, token=TOKEN) as rpc:
            for tool in "get_task_status", "tasks/get", "tasks_get":
                assert (await rpc.call(tool, {"task_id": task_id}))["status"] == "submitted"


def limit_files(pid, size):
    """Makes a process's writes past `size` fail, as on a full disk."""
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


async def book_until_refused(rpc):
    acknowledged = []
    for number in range(1, 1000):
        reply = await rpc.call("create_media_buy", order(number))
        if error := reply.get("adcp_error"):
            assert (error["code"], error["recovery"]) == ("SERVICE_UNAVAILABLE", "transient")
            return acknowledged, order(number)
        acknowledged.append(reply["media_buy_id"])
    pytest.fail("the disk never filled")


async def assert_whole_after_retrying(rpc, server, acknowledged, refused):
    async def answered():
        return not code(await rpc.call("create_media_buy", refused))

    await until(answered)
    acknowledged.append((await rpc.call("create_media_buy", refused))["media_buy_id"])
    assert await bookings(server, BUYER) == sorted(acknowledged)
    assert sum([sold async for sold in server.shared.each("sold")]) == len(acknowledged)


async def test_a_full_disk_gives_a_retryable_error_and_no_half_booking(
    tmp_path, sqlite_url, opened
):
    with worker(tmp_path, sqlite_url, "rerunnable", MCP_LEASE_SECONDS=1) as only:
        async with Rpc(only.url, token=TOKEN) as rpc:
            limit_files(only.process.pid, 300_000)
            acknowledged, refused = await book_until_refused(rpc)
            server = opened("rerunnable", sqlite_url)
            assert await bookings(server, BUYER) == sorted(acknowledged) != []
            assert len(await server.store.scan("reply/", limit=1000)) == len(acknowledged)

            limit_files(only.process.pid, resource.RLIM_INFINITY)
            await assert_whole_after_retrying(rpc, server, acknowledged, refused)


@pytest.mark.slow
async def test_redis_with_a_full_disk_loses_nothing(tmp_path, opened):
    with (
        RedisServer() as service,
        worker(tmp_path, service.url, "rerunnable", MCP_LEASE_SECONDS=1) as only,
    ):
        async with Rpc(only.url, token=TOKEN) as rpc:
            await rpc.call("create_media_buy", order(0))
            server = opened("rerunnable", service.url)
            earlier = await bookings(server, BUYER)
            limit_files(service.process.pid, 20_000)
            acknowledged, refused = await book_until_refused(rpc)

            service.kill()
            service.start()
            await assert_whole_after_retrying(rpc, server, earlier + acknowledged, refused)
