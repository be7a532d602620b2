"""What one caller's keys may leave in the store."""

import time

import pytest

from adcp_http.store import scan_all
from tests.support.bookings import BOB, ask, book, bookings, buy, code
from tests.support.clock import Clock
from tests.support.samples import buy_reply, buy_request, products_reply, products_request

SMALL = {"max_stored_per_caller": "100kb", "lease_seconds": 600}
FULL, PADDING = "RATE_LIMITED", {"padding": "x" * 10_000}


async def book_at_length(request, ctx):
    return await book(request, ctx) | {"ext": PADDING}


async def fail(request, ctx):
    raise ConnectionError


async def test_made_up_accounts_share_their_callers_total(on_sqlite):
    server = on_sqlite(book, options={"new_keys_per_minute": 2})
    replies = [await buy(server, buy_request(account={"account_id": f"a{n}"})) for n in range(6)]
    assert [code(reply) for reply in replies] == [None] * 4 + [FULL] * 2
    assert code(await buy(server, buy_request(), BOB)) is None


@pytest.mark.parametrize("ending", ["reply", "unknown"])
async def test_context_is_stored_neither_in_a_claim_nor_with_a_reply(on_sqlite, ending):
    stored = []

    async def look():
        stored.extend([value async for _, value in scan_all(server.store, "")])

    async def handler(request, ctx):
        await look()
        await ctx.shared.put("stock", "video", await ctx.shared.get("stock", "video"))
        if ending == "unknown":
            await server.shared.put("stock", "video", 1)
        return buy_reply(packages=[{"package_id": "p", "context": {"line": 1}}])

    server, request = on_sqlite(handler), buy_request(context={"trace": "first-try"})
    assert (await buy(server, request))["context"] == {"trace": "first-try"}
    await look()
    for outcome in await server.unsettled.list():
        await server.unsettled.accept(outcome.id)
    await look()
    assert stored and not [value for value in stored if b"first-try" in value]
    replay = await buy(server, request | {"context": {"trace": "retry"}})
    assert (replay["replayed"], replay["context"]) == (True, {"trace": "retry"})
    assert replay["packages"][0]["context"] == {"line": 1}


async def test_the_cap_counts_over_workers_and_refuses_only_new_keys(on_each_store):
    workers = [on_each_store(book_at_length, options=SMALL) for _ in range(3)]
    requests = [buy_request() for _ in range(12)]
    replies = [await buy(workers[n % 2], request) for n, request in enumerate(requests)]
    assert [code(reply) for reply in replies] == [None] * 10 + [FULL] * 2
    assert "MCP_MAX_STORED_PER_CALLER" in replies[-1]["adcp_error"]["message"]
    assert code(await buy(workers[2], buy_request())) == FULL
    assert len(await bookings(workers[0])) == 10
    for request, reply in zip(requests[:10], replies, strict=False):
        assert await buy(workers[2], request) == reply | {"replayed": True}
    assert code(await buy(workers[0], buy_request(), BOB)) is None


async def test_room_returns_once_replies_have_expired_and_not_before(on_sqlite, monkeypatch):
    server = on_sqlite(book_at_length, options=SMALL)
    clock = Clock(monkeypatch, stopped_at=time.time())
    for _ in range(10):
        await buy(server, buy_request())
    clock.advance(86_400)
    assert code(await buy(server, request := buy_request())) == FULL
    clock.advance(86_400 / 8 + 60)
    assert code(await buy(server, request)) is None


async def test_unknown_outcomes_count_until_they_are_settled(on_each_store):
    failing, sound = (on_each_store(handler, options=SMALL) for handler in (fail, book))
    codes = [code(await buy(failing, buy_request(ext=PADDING))) for _ in range(11)]
    assert codes == ["SERVICE_UNAVAILABLE"] * 10 + [FULL]
    assert code(await buy(sound, buy_request())) == FULL
    first, second, *_ = await sound.unsettled.list()
    await sound.unsettled.release(first.id)
    await sound.unsettled.accept(second.id, buy_reply())
    assert code(await buy(sound, buy_request())) is None


async def test_reads_with_keys_leave_room_for_bookings(on_sqlite):
    server = on_sqlite(book, options=SMALL)

    @server.tool
    async def get_products(request):
        return products_reply(ext=PADDING)

    requests = (products_request(idempotency_key=f"a-key-of-some-length-{n}") for n in range(12))
    codes = [code(await ask(server, "get_products", request)) for request in requests]
    assert codes == [None] * 5 + [FULL] * 7
    assert code(await buy(server, buy_request())) is None


async def test_counting_adds_no_trip_to_a_booking(on_sqlite):
    server = on_sqlite(book_at_length, options=SMALL)
    for _ in range(5):
        await buy(server, buy_request())
    assert server.store.trips == 10
