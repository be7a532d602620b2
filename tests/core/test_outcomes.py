"""What becomes of a key and of a call's writes, for each way in which a handler can end."""

import asyncio

import pytest

from adcp_http import AdcpError
from adcp_http.core.execution import MAX_RUNS
from adcp_http.store import Conflict, Put, StoreUnavailable
from tests.support.bookings import ask, book, bookings, buy, code
from tests.support.samples import buy_request, products_reply, products_request
from tests.support.stores import until

UNAVAILABLE = "SERVICE_UNAVAILABLE"


def raising(error):
    async def ending():
        raise error

    return ending


def returning(value):
    async def ending():
        return value

    return ending


async def awaiting_what_was_cancelled():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def hanging():
    await asyncio.Event().wait()


def errors(*codes):
    return returning({"errors": [{"code": each, "message": "No"} for each in codes]})


# How the handler ends, the code that the buyer gets, and whether an outside effect is ruled out.
ENDINGS = {
    "refusal": (raising(AdcpError("BUDGET_TOO_LOW", "No")), "BUDGET_TOO_LOW", True),
    "errors": (errors("BUDGET_TOO_LOW"), "BUDGET_TOO_LOW", True),
    "no effect": (raising(AdcpError(UNAVAILABLE, "No", no_effect=True)), UNAVAILABLE, True),
    "unavailable": (raising(AdcpError(UNAVAILABLE, "No")), UNAVAILABLE, False),
    "unavailable among errors": (errors("BUDGET_TOO_LOW", UNAVAILABLE), "BUDGET_TOO_LOW", False),
    "exception": (raising(KeyError("secret")), UNAVAILABLE, False),
    "another's conflict": (raising(Conflict("secret")), UNAVAILABLE, False),
    "cancellation": (awaiting_what_was_cancelled, UNAVAILABLE, False),
    "time-out": (hanging, UNAVAILABLE, False),
    "invalid reply": (returning({"media_buy_id": 7}), UNAVAILABLE, False),
    "no reply": (returning(None), UNAVAILABLE, False),
}


def ending_with(ending):
    async def handler(request, ctx):
        await book(request, ctx)
        return await ending()

    return handler


def time_limit(ending):
    return {"call_timeout_seconds": 0.02 if ending is hanging else 60}


async def test_a_rerunnable_tool_that_fails_drops_its_writes_and_frees_its_key(on_each_store):
    sound = on_each_store(book, rerunnable=True)
    booked = []
    for name, (ending, expected, _) in ENDINGS.items():
        failing = on_each_store(ending_with(ending), rerunnable=True, options=time_limit(ending))
        request = buy_request()
        reply = await buy(failing, request)
        assert code(reply) == expected and "secret" not in str(reply), name
        retry = await buy(sound, request)
        assert not retry.get("replayed"), name
        booked.append(retry["media_buy_id"])
        await failing.close()
    assert await bookings(sound) == sorted(booked)
    assert await sound.unsettled.list() == []


async def test_any_other_tool_frees_its_key_only_if_nothing_can_have_happened(on_each_store):
    sound = on_each_store(book)
    booked, unknown = [], 0
    for name, (ending, expected, harmless) in ENDINGS.items():
        failing = on_each_store(ending_with(ending), options=time_limit(ending))
        request = buy_request()
        reply, retry = await buy(failing, request), await buy(sound, request)
        if harmless:
            assert code(reply) == expected, name
            booked.append(retry["media_buy_id"])
        else:
            assert (code(reply), reply["adcp_error"]["recovery"]) == (UNAVAILABLE, "transient")
            assert code(retry) == "IDEMPOTENCY_IN_FLIGHT", name
            changed = buy_request(request["idempotency_key"], budget=5)
            assert code(await buy(sound, changed)) == "IDEMPOTENCY_CONFLICT", name
            unknown += 1
        await failing.close()
    assert await bookings(sound) == sorted(booked)
    assert [len(outcome.writes) for outcome in await sound.unsettled.list()] == [1] * unknown


@pytest.mark.parametrize("name", ENDINGS)
async def test_a_read_with_a_key_that_fails_frees_it(on_sqlite, name):
    async def get_products(request, ctx):
        return products_reply()

    ending, expected, _ = ENDINGS[name]
    failing = on_sqlite(ending_with(ending), tool="get_products", options=time_limit(ending))
    sound = on_sqlite(get_products, tool="get_products")
    request = products_request(idempotency_key="a-key-of-some-length")
    assert code(await ask(failing, "get_products", request)) == expected
    assert (await ask(sound, "get_products", request))["products"]
    assert await bookings(sound) == []


def overtaken_by(rival, runs):
    async def handler(request, ctx):
        stock = await ctx.shared.get("stock", "video")
        runs.append(stock)
        await rival(len(runs))
        await ctx.shared.put("stock", "video", stock - 1)
        return await book(request, ctx)

    return handler


async def test_a_rerunnable_tool_runs_again_if_what_it_read_has_changed(on_each_store):
    async def rival(run):
        if run == 1:
            await server.shared.put("stock", "video", 5)

    runs = []
    server = on_each_store(overtaken_by(rival, runs), rerunnable=True)
    await server.shared.put("stock", "video", 10)
    reply = await buy(server, buy_request())
    assert (runs, await server.shared.get("stock", "video")) == ([10, 5], 4)
    assert await bookings(server) == [reply["media_buy_id"]]


async def test_reruns_are_bounded(on_sqlite):
    async def rival(run):
        """Writes past the hold, as only a worker that finds it lapsed could."""
        record = b'{"id":"video","value":%d}' % run
        await server.store.commit([Put("doc/shared/stock/video", record)])

    runs = []
    server = on_sqlite(overtaken_by(rival, runs), rerunnable=True)
    await server.shared.put("stock", "video", 100)
    request = buy_request()
    assert code(await buy(server, request)) == "CONFLICT"
    assert (len(runs), await bookings(server)) == (MAX_RUNS, [])
    assert code(await buy(on_sqlite(book), request)) is None


async def test_a_rerun_holds_everything_that_overtook_it(on_sqlite):
    names, runs, rivals = [str(number) for number in range(2 * MAX_RUNS)], [], []

    async def handler(request, ctx):
        runs.append([await ctx.shared.get("stock", name) for name in names])
        rivals.extend(
            asyncio.create_task(server.shared.put("stock", name, len(runs))) for name in names
        )
        if len(runs) == 1:
            await asyncio.gather(*rivals)
        else:
            await asyncio.sleep(0.05)
        return await book(request, ctx)

    server = on_sqlite(handler, rerunnable=True)
    assert code(await buy(server, buy_request())) is None
    await asyncio.gather(*rivals)
    assert len(runs) == 2


async def test_any_other_tool_is_unknown_if_what_it_read_has_changed(on_each_store):
    runs = []
    server = on_each_store(overtaken_by(lambda _: server.shared.put("stock", "video", 5), runs))
    await server.shared.put("stock", "video", 10)
    request = buy_request()
    assert code(await buy(server, request)) == UNAVAILABLE
    assert code(await buy(server, request)) == "IDEMPOTENCY_IN_FLIGHT"
    assert (runs, await server.shared.get("stock", "video")) == ([10], 5)
    (outcome,) = await server.unsettled.list()
    assert "hold()" in outcome.reason and outcome.reply["media_buy_id"]
    assert await bookings(server) == []


async def test_a_reply_is_committed_after_an_outage_longer_than_a_lease(on_sqlite):
    async def handler(request, ctx):
        server.store.down = True
        return await book(request, ctx)

    server, request = on_sqlite(handler, options={"lease_seconds": 0.1}), buy_request()
    assert code(await buy(server, request)) == UNAVAILABLE
    server.store.down = False
    await until(lambda: bookings(server))
    assert [(await buy(server, request))["media_buy_id"]] == await bookings(server)


async def test_a_claim_whose_answer_was_lost_is_freed_after_a_long_outage(on_sqlite):
    server, request = on_sqlite(book, options={"lease_seconds": 0.1}), buy_request()
    commit = server.store.commit

    async def land_and_go_down(operations, **how):
        server.store.commit = commit
        await commit(operations, **how)
        server.store.down = True
        raise StoreUnavailable("the line dropped")

    server.store.commit = land_and_go_down
    assert code(await buy(server, request)) == UNAVAILABLE
    await asyncio.sleep(0.5)
    server.store.down = False

    async def is_booked():
        return code(await buy(server, request)) is None

    await until(is_booked)
    assert len(await bookings(server)) == 1
