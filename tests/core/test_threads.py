"""Plain `def` functions, when there are more calls than threads."""

import asyncio
import signal
import threading
import time
import uuid
from pathlib import Path

import pytest

from adcp_http import (
    NO_EFFECT,
    AdcpError,
    AdcpServer,
    AuthInfo,
    HttpTransportOptions,
    create_app,
    threads,
)
from tests.support.bookings import BOB, ask, buy, code
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import buy_reply, buy_request, products_reply, products_request
from tests.support.stores import until
from tests.support.worker import Worker

THREADS, BUSY = 40, "SERVICE_UNAVAILABLE"


class Stuck:
    """Keeps each thread that gets here until the test lets them all go."""

    def __init__(self):
        self.arrived, self.released = [], threading.Event()

    def wait(self):
        self.arrived.append(1)
        self.released.wait(120)

    def book(self, request, ctx):
        self.wait()
        return buy_reply()

    async def fill(self, call, count=THREADS):
        calls = asyncio.gather(*(call() for _ in range(count)))
        await until(lambda: len(self.arrived) == count)
        return calls


@pytest.fixture
def stuck(on_sqlite):
    yield (stuck := Stuck())
    stuck.released.set()


@pytest.fixture
def short_stall(monkeypatch):
    monkeypatch.setattr(threads, "STALLED_SECONDS", 0.1)


async def retried(call):
    async with asyncio.timeout(60):
        while code(reply := await call()) == BUSY:
            await asyncio.sleep(0.01)
    return reply


@pytest.mark.slow
async def test_threads_that_outlive_their_calls_get_a_new_call_refused_with_its_key_free(
    on_sqlite, stuck
):
    server = on_sqlite(stuck.book, options={"call_timeout_seconds": 2})
    await (await stuck.fill(lambda: buy(server, buy_request())))
    request = buy_request()
    error = (await buy(server, request))["adcp_error"]
    assert (error["code"], error["recovery"]) == (BUSY, "transient")
    assert len(await server.unsettled.list()) == len(stuck.arrived) == THREADS
    stuck.released.set()
    assert code(await retried(lambda: buy(server, request))) is None


async def test_a_full_pool_still_replays_and_gives_every_place_back(on_sqlite, stuck, short_stall):
    def handler(request, ctx):
        return stuck.book(request, ctx) if "ext" in request else buy_reply()

    server, done = on_sqlite(handler, options={"handler_threads": 2}), buy_request()
    await buy(on_sqlite(handler), done)
    for _ in range(3):
        assert (await buy(server, done))["replayed"]
    calls = await stuck.fill(lambda: buy(server, buy_request(ext={})), 2)
    assert code(await buy(server, buy_request())) == BUSY
    assert (await buy(server, done))["replayed"]
    stuck.released.set()
    assert [code(reply) for reply in await calls] == [None, None]


async def test_a_buyer_does_not_wait_behind_anothers_backlog(on_sqlite, stuck, monkeypatch):
    monkeypatch.setattr(threads, "STALLED_SECONDS", 60)
    monkeypatch.setattr(threads, "LONGEST_WAIT_SECONDS", 60)
    served, asked, reserve = [], [], threads.ThreadPool.reserve

    def counted(pool, caller):
        asked.append(caller)
        return reserve(pool, caller)

    def handler(request, ctx):
        served.append(ctx.auth_info.principal)
        return stuck.book(request, ctx)

    monkeypatch.setattr(threads.ThreadPool, "reserve", counted)
    server = on_sqlite(handler, options={"handler_threads": 1})
    backlog = asyncio.gather(*(buy(server, buy_request()) for _ in range(8)))
    await until(lambda: len(asked) == 8)
    other = asyncio.ensure_future(ask(server, "create_media_buy", buy_request(), BOB))
    await until(lambda: len(asked) == 9)
    stuck.released.set()
    assert {code(reply) for reply in (*await backlog, await other)} == {None}
    assert served.index(BOB.principal) == 2


async def test_slow_reads_leave_threads_for_bookings(on_sqlite, stuck):
    server = on_sqlite(lambda request, ctx: buy_reply())

    @server.tool
    def get_products(request):
        stuck.wait()
        return products_reply()

    reads = await stuck.fill(lambda: ask(server, "get_products", products_request()))
    try:
        assert code(await asyncio.wait_for(buy(server, buy_request()), 30)) is None
    finally:
        stuck.released.set()
    await reads


async def test_a_resolver_with_no_thread_is_refused(stuck, short_stall):
    def resolve(reference):
        stuck.wait()
        return reference

    server = AdcpServer("threads", "1", resolve_account=resolve, store="memory://")

    @server.tool
    async def create_media_buy(request):
        return buy_reply()

    calls, request = await stuck.fill(lambda: buy(server, buy_request())), buy_request()
    assert code(await buy(server, request)) == BUSY
    stuck.released.set()
    await calls
    assert code(await buy(server, request)) is None
    await server.close()


async def test_reconciling_and_completing_with_no_thread_leave_no_mark(
    on_sqlite, stuck, short_stall
):
    async def handler(request, ctx):
        if "ext" in request:
            return await ctx.submit()
        raise ConnectionError

    asked = []
    server = on_sqlite(
        handler,
        reconcile=lambda request: asked.append(1) or NO_EFFECT,
        options={"handler_threads": 1},
    )
    first, second = [(await buy(server, buy_request(ext={})))["task_id"] for _ in range(2)]
    await buy(server, unknown := buy_request())
    running = await stuck.fill(lambda: server.tasks.complete(first, stuck.book), 1)
    assert (code(await buy(server, unknown)), asked) == (BUSY, [])
    with pytest.raises(AdcpError, match="busy"):
        await server.tasks.complete(second, stuck.book)
    assert not (await server.tasks.get(second)).begun
    stuck.released.set()
    await running
    assert (await server.tasks.complete(second, stuck.book))["media_buy_id"]


async def test_a_stuck_authenticate_gets_the_next_request_a_503(stuck, short_stall):
    def authenticate(request):
        stuck.wait()
        return AuthInfo("buyer")

    server = AdcpServer("threads", "1", store="memory://")
    app = create_app(server, HttpTransportOptions(stateless=True), authenticate=authenticate)
    async with Rpc("http://localhost", app=app, token="any") as rpc:
        calls = await stuck.fill(lambda: rpc.post(tool_call("get_adcp_capabilities")))
        refusal = await rpc.post(tool_call("get_adcp_capabilities"))
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "2")
        stuck.released.set()
        assert {response.status_code for response in await calls} == {200}
    await server.close()


def slow_agent():
    async def note_arrival(reference):
        Path("arrived", uuid.uuid4().hex).touch()
        return reference

    threads.STALLED_SECONDS = threads.LONGEST_WAIT_SECONDS = 120
    server = AdcpServer("threads", "1", resolve_account=note_arrival)

    @server.tool
    def create_media_buy(request):
        Path("began", request["idempotency_key"]).touch()
        while not Path("go").exists():
            time.sleep(0.05)
        return buy_reply()

    return create_app(server)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
async def test_calls_that_never_began_block_no_key_when_the_worker_ends(tmp_path, ending):
    began, arrived = tmp_path / "began", tmp_path / "arrived"
    began.mkdir()
    arrived.mkdir()
    settings = {"MCP_AUTH": "none", "MCP_STATELESS": "true", "MCP_SHUTDOWN_GRACE_SECONDS": 1}
    worker = Worker(tmp_path, f"{__name__}:slow_agent", flags=["--factory"], **settings)
    requests = [buy_request() for _ in range(60)]
    with worker:
        async with Rpc(worker.url) as rpc:
            calls = [asyncio.ensure_future(rpc.call("create_media_buy", r)) for r in requests]
            await until(lambda: len(list(began.iterdir())) == THREADS)
            await until(lambda: len(list(arrived.iterdir())) == len(requests))
            # This conflict takes trips to the store, in which the others join the line.
            running = buy_request(next(began.iterdir()).name)
            await rpc.call("create_media_buy", running | {"end_time": "2098-01-01T00:00:00Z"})
            worker.process.send_signal(ending)
            answers = await asyncio.gather(*calls, return_exceptions=True)
    waited = [
        n for n, each in enumerate(requests) if not (began / each["idempotency_key"]).exists()
    ]
    assert len(waited) == 20
    if ending == signal.SIGTERM:
        assert {code(answers[n]) for n in waited} == {BUSY}
    (tmp_path / "go").touch()
    with worker:
        async with Rpc(worker.url) as rpc:
            retries = (rpc.call("create_media_buy", requests[n]) for n in waited)
            assert [code(reply) for reply in await asyncio.gather(*retries)] == [None] * 20
