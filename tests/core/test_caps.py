"""What one caller can leave in the store is capped, and a cap never touches a key."""

import pytest

from tests.support.bookings import BOB, ask, book, buy, code
from tests.support.clock import Clock
from tests.support.receiver import Receiver
from tests.support.samples import ACCOUNT, buy_reply, buy_request

KEY = "a-key-of-some-length"


@pytest.fixture
def runs():
    return []


@pytest.fixture
def hand_off(runs):
    async def hand_off(request, ctx):
        runs.append(request)
        return await ctx.submit()

    return hand_off


def refused_by(reply, setting):
    return code(reply) == "RATE_LIMITED" and setting in reply["adcp_error"]["message"]


@pytest.fixture
def three_tasks(monkeypatch):
    monkeypatch.setenv("MCP_MAX_TASKS_PER_CALLER", "3")


@pytest.mark.usefixtures("three_tasks")
async def test_tasks_are_capped_over_all_workers(on_each_store, hand_off, runs):
    a, b, fresh = (on_each_store(hand_off) for _ in range(3))
    first = await buy(a, buy_request(KEY))
    assert [(await buy(each, buy_request()))["status"] for each in (b, a)] == ["submitted"] * 2
    for server in (a, b, fresh):
        assert refused_by(await buy(server, buy_request()), "MCP_MAX_TASKS_PER_CALLER")
        assert await buy(server, buy_request(KEY)) == first | {"replayed": True}
    assert len(runs) == 3
    assert await a.unsettled.list() == []
    assert (await buy(b, buy_request(), BOB))["status"] == "submitted"


@pytest.mark.usefixtures("three_tasks")
async def test_a_refused_key_works_once_tasks_have_expired(on_sqlite, hand_off, monkeypatch):
    server, clock = on_sqlite(hand_off), Clock(monkeypatch)
    for _ in range(3):
        await server.tasks.complete((await buy(server, buy_request()))["task_id"], buy_reply())
    clock.advance(29 * 86_400)
    assert code(await buy(server, buy_request(KEY))) == "RATE_LIMITED"
    clock.advance(2 * 86_400)
    assert (await buy(server, buy_request(KEY)))["status"] == "submitted"


@pytest.mark.usefixtures("three_tasks")
async def test_a_large_task_counts_as_several(on_sqlite, hand_off):
    server = on_sqlite(hand_off)
    assert code(await buy(server, buy_request(ext={"notes": "x" * 40_000}))) is None
    assert code(await buy(server, buy_request())) == "RATE_LIMITED"


@pytest.mark.usefixtures("three_tasks")
async def test_a_caller_at_the_cap_can_still_stop_a_buy(on_sqlite, hand_off):
    server = on_sqlite(hand_off, tool="update_media_buy")

    async def update(number, **changes):
        request = {"idempotency_key": f"{KEY}{number}", "account": ACCOUNT, "media_buy_id": "mb"}
        return code(await ask(server, "update_media_buy", request | changes))

    assert [await update(n, paused=False) for n in range(4)] == [None] * 3 + ["RATE_LIMITED"]
    assert await update(4, paused=True, end_time="2099-01-01T00:00:00Z") == "RATE_LIMITED"
    assert [await update(5, paused=True), await update(6, canceled=True)] == [None, None]


@pytest.mark.usefixtures("three_tasks")
async def test_a_plain_booking_makes_no_trip_for_a_cap(on_sqlite):
    server = on_sqlite(book)
    for _ in range(3):
        server.store.trips = 0
        assert code(await buy(server, buy_request())) is None
        assert server.store.trips == 2


async def test_queued_and_dead_webhooks_are_capped(on_each_store, hand_off, monkeypatch):
    monkeypatch.setenv("MCP_MAX_WEBHOOKS_PER_CALLER", "2")
    options = {"outbound_loopback_only": True, "webhook_first_retry_seconds": 3600}
    a, b = (on_each_store(hand_off, options=options) for _ in range(2))
    with Receiver() as receiver:

        def request():
            config = {"url": f"{receiver.origin}/hook", "operation_id": "op"}
            return buy_request(push_notification_config=config)

        async def is_full():
            return refused_by(await buy(b, request()), "MCP_MAX_WEBHOOKS_PER_CALLER")

        tasks = [await buy(a, request()) for _ in range(2)]
        assert await is_full()
        for task, answer in zip(tasks, (409, 503), strict=True):
            receiver.answer = lambda _, answer=answer: answer
            await a.tasks.complete(task["task_id"], buy_reply())
            await a.webhooks.drain()
        [dead] = await a.webhooks.dead_letters()
        assert await is_full()
        assert (await buy(b, buy_request()))["status"] == "submitted"

        receiver.answer = lambda _: 200
        await a.webhooks.retry(dead["id"])
        await a.webhooks.drain()
        assert len(receiver.accepted) == 1
        assert [await is_full(), await is_full()] == [False, True]


@pytest.mark.parametrize("piece", ["xx", 'x"'])
async def test_a_long_text_is_refused_in_a_new_request_and_not_in_a_retry(
    on_sqlite, hand_off, runs, piece
):
    server, long = on_sqlite(hand_off), piece * 35_000
    error = (await buy(server, buy_request(KEY, po_number=long)))["adcp_error"]
    assert (error["code"], error["field"], runs) == ("INVALID_REQUEST", "po_number", [])
    assert "MCP_MAX_TEXT_LENGTH" in error["message"]

    lenient = on_sqlite(hand_off, options={"max_text_length": 100_000})
    first = await buy(lenient, buy_request(KEY, po_number=long))
    assert await buy(server, buy_request(KEY, po_number=long)) == first | {"replayed": True}
