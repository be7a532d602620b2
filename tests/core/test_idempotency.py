import asyncio
import datetime
import uuid

import pytest

from adcp_http import AdcpError
from tests.support.bookings import BOB, Gate, ask, book, bookings, buy, code, lapse
from tests.support.samples import ACCOUNT, buy_request, products_reply, products_request
from tests.support.stores import until

KEY = "a-key-of-some-length"
PATIENT, HASTY = {"in_flight_wait_seconds": 60}, {"in_flight_wait_seconds": 0}
both_kinds = pytest.mark.parametrize("rerunnable", [True, False], ids=["rerunnable", "acting"])


def gated(gate, runs):
    async def handler(request, ctx):
        runs.append(ctx.downstream_key)
        await gate.wait()
        return await book(request, ctx)

    return handler


@both_kinds
async def test_fifty_concurrent_calls_make_one_buy_that_a_restart_replays(
    on_each_store, rerunnable
):
    runs = []

    async def counted(request, ctx):
        runs.append(1)
        return await book(request, ctx)

    workers = [on_each_store(counted, rerunnable=rerunnable, options=PATIENT) for _ in range(2)]
    replies = await asyncio.gather(*(buy(workers[n % 2], buy_request(KEY)) for n in range(50)))
    (first,) = [reply for reply in replies if not reply.get("replayed")]
    assert all(reply | {"replayed": True} == first | {"replayed": True} for reply in replies)
    assert len(runs) == 1
    for worker in workers:
        await worker.close()

    restarted = on_each_store(counted, rerunnable=rerunnable)
    assert await buy(restarted, buy_request(KEY)) == first | {"replayed": True}
    other = await buy(restarted, buy_request(KEY), BOB)
    assert await bookings(restarted) == [first["media_buy_id"]]
    assert await bookings(restarted, BOB) == [other["media_buy_id"]] != [first["media_buy_id"]]


async def test_a_key_is_scoped_to_its_account(on_sqlite):
    server = on_sqlite(book)
    await buy(server, buy_request(KEY))
    await buy(server, buy_request(KEY, account=ACCOUNT | {"operator": "other.example"}))
    assert len(await bookings(server)) == 2


async def test_test_credentials_have_one_key_space_across_their_accounts(on_sqlite):
    server = on_sqlite(book, options={"sandbox": True, "sandbox_callers": ["alice"]})
    assert code(await buy(server, buy_request(KEY))) is None
    elsewhere = buy_request(KEY, account=ACCOUNT | {"operator": "other.example"})
    assert code(await buy(server, elsewhere)) == "IDEMPOTENCY_CONFLICT"


async def test_a_replay_echoes_the_context_of_the_retry(on_sqlite):
    server = on_sqlite(book)
    first = await buy(server, buy_request(KEY, context={"try": 1}))
    second = await buy(server, buy_request(KEY, context={"try": 2}))
    assert second == first | {"replayed": True, "context": {"try": 2}}
    assert "context" not in await buy(server, buy_request(KEY))


@both_kinds
async def test_overlaps_are_in_flight_and_a_changed_request_conflicts(on_each_store, rerunnable):
    gate, runs = Gate(), []
    a, b = (on_each_store(gated(gate, runs), rerunnable=rerunnable, options=HASTY) for _ in "ab")
    running = await gate.behind(buy(a, buy_request(KEY)))
    overlaps = await asyncio.gather(*(buy((a, b)[n % 2], buy_request(KEY)) for n in range(9)))
    assert {code(reply) for reply in overlaps} == {"IDEMPOTENCY_IN_FLIGHT"}
    assert overlaps[0]["adcp_error"]["retry_after"] >= 1
    during = await buy(b, buy_request(KEY, budget=2000))

    gate.opened.set()
    first = await running
    assert await buy(b, buy_request(KEY)) == first | {"replayed": True}
    assert await buy(b, buy_request(KEY, budget=2000)) == during
    assert code(during) == "IDEMPOTENCY_CONFLICT"
    assert during["adcp_error"].keys() == {"code", "message", "recovery"}
    assert len(runs) == 1


async def test_one_key_for_two_tools_conflicts(on_sqlite):
    server = on_sqlite(book)

    @server.tool
    async def get_products(request):
        return products_reply()

    await buy(server, buy_request(KEY))
    request = products_request(idempotency_key=KEY, account=ACCOUNT)
    assert code(await ask(server, "get_products", request)) == "IDEMPOTENCY_CONFLICT"


async def test_a_waiting_retry_runs_the_call_if_the_first_fails(on_sqlite):
    gate = Gate()

    async def refuse(request, ctx):
        await gate.wait()
        raise AdcpError("PRODUCT_UNAVAILABLE", "Not just now")

    a, b = on_sqlite(refuse), on_sqlite(book, options=PATIENT)
    first = await gate.behind(buy(a, buy_request(KEY)))
    retry = asyncio.create_task(buy(b, buy_request(KEY)))
    await until(lambda: b.store.trips > 2)
    gate.opened.set()
    assert code(await first) == "PRODUCT_UNAVAILABLE"
    assert [(await retry)["media_buy_id"]] == await bookings(b)


async def test_a_handler_that_changes_its_request_is_still_replayed(on_sqlite):
    async def untidy(request, ctx):
        request["packages"].clear()
        return await book(request, ctx)

    server = on_sqlite(untidy)
    first = await buy(server, buy_request(KEY, ext={"day": datetime.date(2030, 1, 1)}))
    retry = await buy(server, buy_request(KEY, ext={"day": "2030-01-01"}))
    assert retry == first | {"replayed": True}


async def test_a_cancelled_caller_does_not_cancel_the_booking(on_sqlite):
    gate, runs = Gate(), []
    server = on_sqlite(gated(gate, runs), options=PATIENT)
    (await gate.behind(buy(server, buy_request(KEY)))).cancel()
    gate.opened.set()
    assert (await buy(server, buy_request(KEY)))["replayed"]
    assert len(runs) == len(await bookings(server)) == 1


async def test_the_lease_is_renewed_while_the_handler_runs(on_each_store):
    gate = Gate()
    server = on_each_store(gated(gate, []), rerunnable=True, options={"lease_seconds": 0.1})
    store = server.store
    store.scale["lease"] = 6000
    running = await gate.behind(buy(server, buy_request(KEY)))
    for _ in range(3):
        store.ttls.clear()
        await until(lambda: store.ttls.get("lease") == 0.1)

    # The lease now has ten minutes, so only a renewal that lands can make it lapse.
    store.scale["lease"] = 0.01
    await until(lambda: is_empty(store, "lease/"))
    store.scale["lease"] = 6000
    gate.opened.set()
    assert [(await running)["media_buy_id"]] == await bookings(server)


async def is_empty(store, prefix):
    return not await store.scan(prefix, limit=1)


async def test_a_paused_worker_cannot_commit_after_its_key_passed_on(on_each_store):
    gate, runs = Gate(), []
    paused = on_each_store(gated(gate, runs), rerunnable=True, options={"lease_seconds": 0.1})
    other = on_each_store(book, rerunnable=True)
    late = await gate.behind(buy(paused, buy_request(KEY)))
    await lapse(paused)
    winner = await buy(other, buy_request(KEY))

    paused.store.down = False
    gate.opened.set()
    assert await late == winner | {"replayed": True}
    assert await bookings(other) == [winner["media_buy_id"]]


@both_kinds
async def test_a_paused_worker_commits_if_nobody_took_its_key(on_sqlite, rerunnable):
    gate, runs = Gate(), []
    server = on_sqlite(gated(gate, runs), rerunnable=rerunnable, options={"lease_seconds": 0.1})
    late = await gate.behind(buy(server, buy_request(KEY)))
    await lapse(server)
    server.store.down, server.store.scale["lease"] = False, 600
    gate.opened.set()
    assert [(await late)["media_buy_id"]] == await bookings(server)
    assert len(runs) == 1


@both_kinds
@pytest.mark.parametrize("lands", [True, False], ids=["landed", "lost"])
@pytest.mark.parametrize("step", ["lease/", "reply/"])
async def test_a_commit_without_an_answer_still_books_once(on_sqlite, rerunnable, lands, step):
    gate, runs = Gate(), []
    gate.opened.set()
    server = on_sqlite(gated(gate, runs), rerunnable=rerunnable, options=PATIENT)
    server.store.fail_once(step, lands=lands)
    assert code(await buy(server, buy_request(KEY))) in (None, "SERVICE_UNAVAILABLE")
    assert [(await buy(server, buy_request(KEY)))["media_buy_id"]] == await bookings(server)
    assert rerunnable or len(runs) == 1


async def test_the_declared_expiry_is_enforced_and_then_the_key_is_forgotten(on_each_store):
    server = on_each_store(book, options={"replay_ttl_seconds": 7200})
    declared = (await ask(server, "get_adcp_capabilities", {}))["adcp"]["idempotency"]
    server.store.scale["reply"] = 1e-6
    await buy(server, buy_request(KEY))
    assert server.store.ttls["reply"] == declared["replay_ttl_seconds"] + 60 == 7260
    assert server.store.ttls["spent"] == 7260 + 7 * 86_400
    await until(lambda: has_expired(server.store, "reply"))
    assert code(await buy(server, buy_request(KEY))) == "IDEMPOTENCY_EXPIRED"
    assert len(await bookings(server)) == 1

    server.store.scale["spent"] = 1e-8
    await buy(server, forgotten := buy_request())
    for kind in "reply", "spent":
        await until(lambda kind=kind: has_expired(server.store, kind))
    for prefix in "lease/", "claim/", "hold/":
        assert await is_empty(server.store, prefix)
    assert not (await buy(server, forgotten)).get("replayed")
    assert len(await bookings(server)) == 3


async def has_expired(store, kind):
    return await store.get(store.expiring[kind]) == [None]


async def test_the_downstream_key_is_stable_and_hides_the_buyers(on_sqlite):
    seen = []

    async def refuse(request, ctx):
        seen.append(ctx.downstream_key)
        raise AdcpError("PRODUCT_UNAVAILABLE", "Not just now")

    a, b = on_sqlite(refuse), on_sqlite(refuse)
    await buy(a, buy_request(KEY))
    await buy(b, buy_request(KEY, context={"try": 2}))
    await buy(a, buy_request(KEY), BOB)
    await buy(a, buy_request(KEY, budget=5))
    assert seen[0] == seen[1] and len(set(seen)) == 3
    assert KEY not in seen[0]


async def find_products(request, ctx):
    return products_reply(ext={"run": str(uuid.uuid4())})


async def test_a_read_with_a_key_replays_and_outlives_the_store(on_sqlite):
    server = on_sqlite(find_products, tool="get_products")
    request = products_request(idempotency_key=KEY)
    first = await ask(server, "get_products", request)
    assert await ask(server, "get_products", request) == first | {"replayed": True}

    server.store.fail_once("reply/", lands=False)
    assert (await ask(server, "get_products", request | {"idempotency_key": KEY * 2}))["products"]
    server.store.down = True
    assert (await ask(server, "get_products", request | {"idempotency_key": KEY * 3}))["products"]


async def test_no_mutation_runs_while_the_store_is_down(on_sqlite):
    runs = []
    server = on_sqlite(gated(Gate(), runs))
    server.store.down = True
    error = (await buy(server, buy_request()))["adcp_error"]
    assert (error["code"], error["recovery"], runs) == ("SERVICE_UNAVAILABLE", "transient", [])


async def test_new_keys_are_limited_but_replays_and_other_callers_are_not(on_sqlite):
    server = on_sqlite(book, options={"new_keys_per_minute": 3})

    @server.tool
    async def get_products(request):
        return products_reply()

    for number in range(4):
        request = products_request(idempotency_key=f"{KEY}{number}", account=ACCOUNT)
        read = await ask(server, "get_products", request)
    assert code(read) == "RATE_LIMITED"

    first = await buy(server, buy_request(KEY))
    burst = await asyncio.gather(*(buy(server, buy_request()) for _ in range(10)))
    assert [code(reply) for reply in burst] == [None] * 2 + ["RATE_LIMITED"] * 8
    assert 1 <= burst[-1]["adcp_error"]["retry_after"] <= 60
    assert await buy(server, buy_request(KEY)) == first | {"replayed": True}
    assert code(await buy(server, buy_request(), BOB)) is None


@both_kinds
async def test_a_booking_takes_two_trips_to_the_store_and_a_replay_one(on_sqlite, rerunnable):
    server = on_sqlite(book, rerunnable=rerunnable, options={"lease_seconds": 600})
    await buy(server, buy_request(KEY))
    assert server.store.trips == 2
    await buy(server, buy_request(KEY))
    assert server.store.trips == 3
