"""A seller's ordinary slips neither lose a booking nor make a second one."""

import asyncio

import pytest

from adcp_http import AdcpError
from tests.support.bookings import book, bookings, buy, code
from tests.support.samples import buy_reply, buy_request


@pytest.mark.parametrize("rerunnable", [True, False])
@pytest.mark.parametrize(
    "step", [("put", "x", 1), ("delete", "x"), ("get", "x"), ("hold", "x"), ("list",)]
)
async def test_a_forgotten_await_confirms_nothing(on_sqlite, caplog, rerunnable, step):
    async def handler(request, ctx):
        getattr(ctx.shared, step[0])("inventory", *step[1:])
        return await book(request, ctx)

    server = on_sqlite(handler, rerunnable=rerunnable)
    assert code(await buy(server, buy_request())) == "SERVICE_UNAVAILABLE"
    assert f"An await is missing before .{step[0]}()" in caplog.text
    assert await bookings(server) == []


async def test_a_forgotten_await_fails_a_transaction(on_sqlite):
    server = on_sqlite()
    with pytest.raises(RuntimeError, match="An await is missing"):
        async with server.transaction() as work:
            await work.shared.put("stock", "debited", 1)
            work.shared.put("stock", "credited", 1)
    assert await server.shared.get("stock", "debited") is None


async def test_writes_may_be_awaited_together(on_sqlite):
    async def handler(request, ctx):
        await asyncio.gather(*(ctx.store.put("buys", n, {"media_buy_id": n}) for n in "ab"))
        return buy_reply()

    server = on_sqlite(handler)
    assert code(await buy(server, buy_request())) is None
    assert await bookings(server) == ["a", "b"]


@pytest.mark.parametrize("then", [book, lambda request, ctx: ctx.submit()])
async def test_no_task_is_left_that_the_buyer_does_not_know_of(on_sqlite, caplog, then):
    async def handler(request, ctx):
        await ctx.submit()
        return await then(request, ctx)

    server = on_sqlite(handler, rerunnable=True)
    assert code(await buy(server, buy_request())) == "SERVICE_UNAVAILABLE"
    assert "ctx.submit()" in caplog.text
    assert await server.tasks.list() == await bookings(server) == []


@pytest.mark.parametrize("ending", ["fail", "reject"])
async def test_a_task_that_may_have_booked_is_not_failed_unawares(on_sqlite, ending):
    async def hand_off(request, ctx):
        return await ctx.submit()

    async def lose_the_answer(request, ctx):
        raise ConnectionError

    server = on_sqlite(hand_off)
    task_id, end = (await buy(server, buy_request()))["task_id"], getattr(server.tasks, ending)
    with pytest.raises(ConnectionError):
        await server.tasks.complete(task_id, lose_the_answer)
    with pytest.raises(ValueError, match="no_effect=True"):
        await end(task_id, AdcpError("TERMS_REJECTED", "No"))
    assert len(await server.tasks.list()) == 1
    await end(task_id, AdcpError("TERMS_REJECTED", "No", no_effect=True))
    assert await server.tasks.list() == []


@pytest.mark.parametrize("release", ["3.0", "3.1", "3.2"])
@pytest.mark.parametrize("reply", [{"media_buy_id": "1"}, {"id": "1"}])
async def test_a_thin_reply_is_not_explained_as_a_failure(on_sqlite, caplog, release, reply):
    await buy(on_sqlite(lambda *_: reply, rerunnable=True), buy_request(adcp_version=release))
    assert ("packages" if "media_buy_id" in reply else "media_buy_id") + " is req" in caplog.text
    assert "errors is required" not in caplog.text
