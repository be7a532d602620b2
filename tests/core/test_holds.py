import asyncio

import pytest

from adcp_http import AdcpError, DocumentChanged
from adcp_http.core.documents import holds
from tests.support.bookings import Gate, book, bookings, buy, code, lapse
from tests.support.samples import buy_reply, buy_request
from tests.support.stores import until


async def count_by_reading(request, ctx):
    await ctx.shared.put("totals", "sold", (await ctx.shared.get("totals", "sold") or 0) + 1)
    return await book(request, ctx)


async def count_by_holding(request, ctx):
    await ctx.shared.put("totals", "sold", (await ctx.shared.hold("totals", "sold") or 0) + 1)
    return await book(request, ctx)


async def all_land(workers, requests):
    replies = await asyncio.gather(*(buy(workers[n % 2], r) for n, r in enumerate(requests)))
    assert [code(reply) for reply in replies] == [None] * len(requests)
    assert await bookings(workers[0]) == sorted(reply["media_buy_id"] for reply in replies)
    assert await workers[0].store.scan("hold/", limit=1) == []


@pytest.mark.parametrize(
    ("handler", "rerunnable"), [(count_by_reading, True), (count_by_holding, False)]
)
@pytest.mark.slow
async def test_a_hundred_concurrent_updates_of_one_document_all_land(
    on_each_store, handler, rerunnable
):
    workers = [on_each_store(handler, rerunnable=rerunnable) for _ in range(2)]
    await all_land(workers, [buy_request() for _ in range(100)])
    assert await workers[0].shared.get("totals", "sold") == 100


async def test_a_plain_function_uses_documents_and_holds_without_await(on_sqlite):
    def handler(request, ctx):
        reply = buy_reply()
        ctx.shared.put("totals", "sold", (ctx.shared.hold("totals", "sold") or 0) + 1)
        ctx.store.put("buys", reply["media_buy_id"], reply, index={"kind": "video"})
        ctx.store.put("drafts", "one", 1)
        ctx.store.delete("drafts", "one")
        assert ctx.store.get("drafts", "one") is None
        assert reply in ctx.store.each("buys", where={"kind": "video"})
        assert len(ctx.store.list("buys", limit=1)) == 1
        return reply

    workers = [on_sqlite(handler) for _ in range(2)]
    await all_land(workers, [buy_request() for _ in range(60)])
    assert await workers[0].shared.get("totals", "sold") == 60


async def test_plain_functions_that_wait_for_a_hold_leave_threads_for_others(on_sqlite):
    arrived = []

    def handler(request, ctx):
        arrived.append(1)
        ctx.shared.hold("totals", "sold")
        return buy_reply()

    server = on_sqlite(handler)
    more_than_threads = server.options.handler_threads + 5
    async with server.transaction() as work:
        await work.shared.hold("totals", "sold")
        calls = asyncio.gather(*(buy(server, buy_request()) for _ in range(more_than_threads)))
        await until(lambda: len(arrived) == more_than_threads)
    assert {code(reply) for reply in await calls} == {None}


def opposed(count):
    return [buy_request(ext={"order": "ab" if n % 4 < 2 else "ba"}) for n in range(count)]


async def test_holds_taken_in_opposite_orders_do_not_deadlock(on_each_store):
    async def handler(request, ctx):
        for name in request["ext"]["order"]:
            await ctx.shared.put("totals", name, (await ctx.shared.hold("totals", name) or 0) + 1)
            await asyncio.sleep(0.005)
        return await book(request, ctx)

    workers = [on_each_store(handler, rerunnable=True) for _ in range(2)]
    await all_land(workers, opposed(12))
    assert [await workers[0].shared.get("totals", name) for name in "ab"] == [12, 12]


async def test_a_deadlock_costs_an_acting_tool_nothing_if_what_it_held_is_unchanged(on_sqlite):
    both_hold = asyncio.Barrier(2)

    async def handler(request, ctx):
        first, second = request["ext"]["order"]
        await ctx.shared.hold("totals", first)
        await both_hold.wait()
        await ctx.shared.hold("totals", second)
        return await book(request, ctx)

    await all_land([on_sqlite(handler), on_sqlite(handler)], opposed(3)[1:])


async def test_a_hold_that_is_only_waiting_keeps_what_it_has(on_sqlite):
    gate = Gate()

    async def handler(request, ctx):
        await ctx.shared.hold("totals", "z")
        await gate.wait()
        await ctx.shared.put("totals", "a", await ctx.shared.hold("totals", "a") + 1)
        return await book(request, ctx)

    server, other = on_sqlite(handler), on_sqlite()
    async with other.transaction() as work:
        await work.shared.hold("totals", "a")
        await work.shared.put("totals", "a", 1)
        waiting = await gate.behind(buy(server, buy_request()))
        rival = asyncio.create_task(other.shared.put("totals", "z", 1))
        gate.opened.set()
        assert not (await asyncio.wait([waiting, rival], timeout=0.3))[0]
    assert code(await waiting) is None
    await rival
    assert await server.shared.get("totals", "a") == 2


async def test_one_call_can_ask_for_holds_concurrently(on_sqlite):
    async def handler(request, ctx):
        await asyncio.gather(*(ctx.shared.hold("totals", name) for name in "abab"))
        return await book(request, ctx)

    await all_land([on_sqlite(handler), on_sqlite(handler)], [buy_request() for _ in range(4)])


async def test_no_part_of_one_run_writes_into_the_next(on_sqlite):
    runs = []

    async def reserve(ctx, name):
        sold = await ctx.shared.hold("totals", name) or 0
        await ctx.shared.put("totals", name, sold + 1)

    async def handler(request, ctx):
        runs.append(await ctx.shared.get("totals", "a"))
        if len(runs) == 1:
            await server.shared.put("totals", "a", 10)
        await asyncio.gather(*(reserve(ctx, name) for name in "abc"))
        return buy_reply()

    server = on_sqlite(handler, rerunnable=True)
    assert code(await buy(server, buy_request())) is None
    assert [total async for total in server.shared.each("totals")] == [11, 1, 1]


async def test_an_acting_tool_is_stopped_at_its_hold_if_what_it_read_has_changed(on_sqlite):
    acted = []

    async def handler(request, ctx):
        await ctx.shared.get("totals", "sold")
        await server.shared.put("totals", "sold", 10)
        acted.append(await ctx.shared.hold("totals", "sold"))

    server = on_sqlite(handler)
    assert (code(await buy(server, buy_request())), acted) == ("SERVICE_UNAVAILABLE", [])


async def test_a_hold_that_comes_after_its_call_has_ended_is_let_go(on_sqlite):
    strays = []

    async def handler(request, ctx):
        strays.append(asyncio.create_task(ctx.shared.hold("totals", "sold")))
        await asyncio.sleep(0)
        raise AdcpError("BUDGET_TOO_LOW", "No")

    server = on_sqlite(handler)
    async with server.transaction() as work:
        await work.shared.hold("totals", "sold")
        await buy(server, buy_request())
    with pytest.raises(RuntimeError, match="has ended"):
        await strays[0]
    assert await server.store.scan("hold/", limit=1) == []


async def test_a_failed_call_lets_go(on_sqlite):
    async def handler(request, ctx):
        await ctx.shared.hold("totals", "sold")
        raise ConnectionError

    server = on_sqlite(handler)
    await buy(server, buy_request())
    assert await server.store.scan("hold/", limit=1) == []


async def test_a_lapsed_hold_passes_on_and_loses_no_update(on_each_store):
    paused, other = on_each_store(options={"lease_seconds": 0.1}), on_each_store()
    with pytest.raises(DocumentChanged):
        async with paused.transaction() as work:
            await work.shared.hold("totals", "sold")
            await work.shared.put("totals", "sold", "late")
            await lapse(paused, "hold/")
            await other.shared.put("totals", "sold", "prompt")
            paused.store.down = False
    assert await other.shared.get("totals", "sold") == "prompt"


async def test_a_wait_for_a_hold_is_bounded(on_sqlite, monkeypatch):
    holder, server = on_sqlite(), on_sqlite(count_by_holding, rerunnable=True)
    request = buy_request()
    async with holder.transaction() as work:
        await work.shared.hold("totals", "sold")
        with monkeypatch.context() as patch:
            patch.setattr(holds, "_PATIENCE_SECONDS", 0.05)
            assert code(await buy(server, request)) == "SERVICE_UNAVAILABLE"
    assert code(await buy(server, request)) is None
