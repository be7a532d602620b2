import asyncio
import contextvars
import uuid
from types import SimpleNamespace

import pytest

from adcp_http import AdcpError
from adcp_http.core.protocol import schemas
from tests.support.bookings import ALICE, BOB, Gate, ask, book, buy, code, lapse
from tests.support.samples import ACCOUNT, buy_request
from tests.support.stores import until

UPDATE, BUSY = "update_media_buy", "SERVICE_UNAVAILABLE"


def keyed(**fields):
    return {"idempotency_key": str(uuid.uuid4()), "account": ACCOUNT} | fields


def update(media_buy_id="mb-1", **fields):
    return keyed(media_buy_id=media_buy_id, paused=True, **fields)


async def next_revision(ctx, name):
    revision = (await ctx.store.get("revisions", name) or 1) + 1
    await asyncio.sleep(0.02)
    await ctx.store.put("revisions", name, revision)
    return revision


async def revise(request, ctx):
    id = request["media_buy_id"]
    return {"media_buy_id": id, "revision": await next_revision(ctx, id)}


def stopping_at(gate):
    async def handler(request, ctx):
        if "ext" in request:
            await gate.wait()
        return await revise(request, ctx)

    return handler


async def test_ten_updates_of_one_buy_all_succeed_across_workers(on_each_store):
    workers = [on_each_store(revise, tool=UPDATE) for _ in range(2)]
    replies = await asyncio.gather(*(ask(workers[n % 2], UPDATE, update()) for n in range(10)))
    assert sorted(reply.get("revision", 0) for reply in replies) == list(range(2, 12))
    assert await workers[0].unsettled.list() == []
    assert await workers[0].store.scan("turn/", limit=1) == []


def creative(id):
    format_id = {"agent_url": "https://creative.example", "id": "video_30s"}
    return {"creative_id": id, "name": id, "format_id": format_id, "assets": {}}


PERIOD = {"start": "2030-01-01T00:00:00Z", "end": "2030-01-02T00:00:00Z"}
BUDGET = {"amount": 10, "currency": "USD"}
USAGE = {"account": ACCOUNT, "media_buy_id": "mb-1", "vendor_cost": 1, "currency": "USD"}
ALIKE = {
    "a media buy": [
        (UPDATE, {"media_buy_id": "mb-1", "account": {"account_id": "another-spelling"}}),
        ("control_media_buy", {"media_buy_id": "mb-1", "revision": 1, "paused": True}),
        ("report_usage", {"reporting_period": PERIOD, "usage": [USAGE]}),
        (
            "provide_performance_feedback",
            {"media_buy_id": "mb-1", "measurement_period": PERIOD, "performance_index": 1},
        ),
    ],
    "creatives, in either order": [
        ("sync_creatives", {"creatives": [creative("a"), creative("b")]}),
        ("sync_creatives", {"creatives": [creative("b"), creative("a")]}),
    ],
    "an account": [
        ("sync_accounts", {"accounts": [ACCOUNT | {"billing": "operator"}]}),
        ("sync_accounts", {"accounts": [{"account": ACCOUNT, "payment_terms": "net_30"}]}),
    ],
    "a proposal": [
        (
            "create_media_buy",
            {name: buy_request()[name] for name in ("brand", "start_time", "end_time")}
            | {"proposal_id": "p1", "total_budget": BUDGET},
        )
    ],
}


@pytest.mark.parametrize("resource", ALIKE)
async def test_calls_that_name_the_same_thing_never_overlap(on_sqlite, resource):
    running, overlaps = [], []

    async def handler(request, ctx):
        overlaps.append(len(running))
        running.append(1)
        await asyncio.sleep(0.02)
        running.pop()
        raise AdcpError("INVALID_STATE", "It ran")

    calls = [
        ask(worker, tool, keyed(**fields))
        for tool, fields in ALIKE[resource]
        for worker in [on_sqlite(handler, tool=tool)] * 3
    ]
    assert {code(reply) for reply in await asyncio.gather(*calls)} == {"INVALID_STATE"}
    assert overlaps == [0] * len(calls)


def paths_in(release, schema, depth, path=()):
    for form in schemas.variants(release, schema):
        if isinstance(form.get("items"), dict):
            yield from paths_in(release, form["items"], depth, path)
        for name, member in form.get("properties", {}).items() if depth else ():
            yield ".".join((*path, name))
            if isinstance(member, dict) and not member.get("$ref", "").startswith("#"):
                yield from paths_in(release, member, depth - 1, (*path, name))


@pytest.mark.slow
def test_every_place_where_a_mutation_names_a_media_buy_takes_a_turn():
    from adcp_http.core.turns import NAMED_AT

    found = {}
    for release in schemas.RELEASES:
        for tool, entry in schemas.manifest(release)["tools"].items():
            if schemas.contracts(tool)[release].mutating:
                paths = paths_in(release, {"$ref": entry["request_schema"]}, depth=4)
                found.setdefault(tool, set()).update(paths)
    for tool, paths in found.items():
        listed = set(NAMED_AT.get(tool, "").split())
        buys = {path for path in paths if path.split(".")[-1] in ("media_buy_id", "media_buy_ids")}
        assert {path for path in buys if not path.startswith("params.result.")} <= listed <= paths
    assert NAMED_AT.keys() <= found.keys()


async def test_only_a_new_call_for_the_same_buy_and_caller_waits(on_each_store):
    gate, done = Gate(), update()
    first, second = (on_each_store(stopping_at(gate), tool=UPDATE) for _ in range(2))
    await ask(first, UPDATE, done)
    running = await gate.behind(ask(first, UPDATE, update(ext={})))
    assert (await ask(second, UPDATE, done))["replayed"]
    assert (await ask(second, UPDATE, update("mb-2")))["revision"] == 2
    assert (await ask(second, UPDATE, update(), BOB))["revision"] == 2
    gate.opened.set()
    assert (await running)["revision"] == 3


async def test_a_wait_that_times_out_blocks_no_key(on_sqlite):
    gate, request = Gate(), update()
    server = on_sqlite(stopping_at(gate), tool=UPDATE, options={"turn_wait_seconds": 1})
    running = await gate.behind(ask(server, UPDATE, update(ext={})))
    error = (await ask(server, UPDATE, request))["adcp_error"]
    assert (error["code"], error["recovery"]) == (BUSY, "transient")
    gate.opened.set()
    await running
    assert (await ask(server, UPDATE, request))["revision"] == 3


async def test_a_retry_stops_waiting_once_its_key_has_been_answered(on_sqlite):
    gate, request = Gate(), update()
    server = on_sqlite(stopping_at(gate), tool=UPDATE, options={"in_flight_wait_seconds": 60})
    async with server.turn(ALICE.principal, media_buy_id="mb-1"):
        calls = []
        for each in request, update(ext={}), request:
            trips = server.store.trips
            calls.append(
                contextvars.Context().run(asyncio.ensure_future, ask(server, UPDATE, each))
            )
            await until(lambda: server.store.trips > trips)  # noqa: B023
    assert await calls[2] == await calls[0] | {"replayed": True}
    gate.opened.set()
    assert (await calls[1])["revision"] == 3


async def test_the_turn_of_a_silent_worker_passes_on(on_each_store):
    gate = Gate()
    silent = on_each_store(stopping_at(gate), tool=UPDATE, options={"lease_seconds": 0.3})
    running = await gate.behind(ask(silent, UPDATE, update(ext={})))
    await lapse(silent, "turn/")
    assert (await ask(on_each_store(revise, tool=UPDATE), UPDATE, update()))["revision"] == 2
    silent.store.down = False
    gate.opened.set()
    await running


async def test_approvals_and_the_sellers_own_changes_take_turns_with_the_buyers(on_each_store):
    async def handler(request, ctx):
        return await ctx.submit() if "ext" in request else await revise(request, ctx)

    async def own_change():
        async with office.turn(ALICE.principal, media_buy_id="mb-1"), office.transaction() as work:
            await next_revision(SimpleNamespace(store=work.store_for(ALICE.principal)), "mb-1")

    worker, office = (on_each_store(handler, tool=UPDATE) for _ in range(2))
    tasks = [(await ask(worker, UPDATE, update(ext={})))["task_id"] for _ in range(3)]
    await asyncio.gather(
        *(office.tasks.complete(task, revise) for task in tasks),
        *(ask(worker, UPDATE, update()) for _ in range(3)),
        *(own_change() for _ in range(3)),
    )
    assert await worker.store_for(ALICE.principal).get("revisions", "mb-1") == 10


async def test_code_inside_a_turn_does_not_wait_for_itself(on_sqlite):
    async def handler(request, ctx):
        if "ext" in request:
            return await ctx.submit()
        return await server.tasks.complete(task["task_id"], revise)

    server = on_sqlite(handler, tool=UPDATE)
    task = await ask(server, UPDATE, update(ext={}))
    assert (await ask(server, UPDATE, update()))["revision"] == 2


@pytest.mark.parametrize(("first", "further"), [("mb-1", "mb-2"), ("mb-2", "mb-1")])
async def test_a_turn_gets_a_further_name_before_one_that_waits_for_both(on_sqlite, first, further):
    server, order = on_sqlite(revise, tool=UPDATE, options={"turn_wait_seconds": 5}), []

    async def both():
        async with server.turn(ALICE.principal, media_buy_id=[first, further]):
            order.append("both")

    async with server.turn(ALICE.principal, media_buy_id=first):
        waiting = contextvars.Context().run(asyncio.ensure_future, both())
        await asyncio.sleep(0.01)
        async with server.turn(ALICE.principal, media_buy_id=further):
            order.append("further")
    await waiting
    assert order == ["further", "both"]


async def test_tasks_started_inside_a_turn_take_turns_with_each_other(on_sqlite):
    server = on_sqlite(revise, tool=UPDATE)
    async with server.turn(ALICE.principal, media_buy_id="mb-1"):
        replies = await asyncio.gather(*(ask(server, UPDATE, update()) for _ in range(3)))
    assert [reply.get("revision") for reply in replies] == [2, 3, 4]


async def test_a_task_that_outlives_the_handler_which_started_it_keeps_its_turn(on_sqlite):
    gate, started = Gate(), []

    async def follow_up():
        async with server.turn(ALICE.principal, media_buy_id="mb-1"):
            await gate.wait()

    async def handler(request, ctx):
        if not started:
            started.append(await gate.behind(follow_up()))
        return await revise(request, ctx)

    server, second = on_sqlite(handler, tool=UPDATE, options={"turn_wait_seconds": 0.5}), update()
    assert (await ask(server, UPDATE, update()))["revision"] == 2
    assert code(await ask(server, UPDATE, second)) == BUSY
    gate.opened.set()
    await started[0]
    assert (await ask(server, UPDATE, second))["revision"] == 3


@pytest.mark.parametrize("waits_in", ["turn", "complete"])
async def test_a_handler_that_acted_and_then_missed_a_turn_does_not_run_again(on_sqlite, waits_in):
    gate, orders = Gate(), []

    async def handler(request, ctx):
        if request["media_buy_id"] == "mb-1":
            return await (stopping_at(gate)(request, ctx) if "ext" in request else ctx.submit())
        orders.append(ctx.downstream_key)
        if waits_in == "complete":
            await server.tasks.complete(task["task_id"], revise)
        async with server.turn(ALICE.principal, media_buy_id="mb-1"):
            return await revise(request, ctx)

    server = on_sqlite(handler, tool=UPDATE, options={"turn_wait_seconds": 0.5})
    task, request = await ask(server, UPDATE, update()), update("mb-2")
    running = await gate.behind(ask(server, UPDATE, update(ext={})))
    assert code(await ask(server, UPDATE, request)) == BUSY
    gate.opened.set()
    await running
    assert code(await ask(server, UPDATE, request)) == "IDEMPOTENCY_IN_FLIGHT"
    assert len(orders) == 1


async def test_a_turn_for_an_unknown_kind_of_id_names_the_kinds(on_sqlite):
    with pytest.raises(TypeError, match="media_buy_id"):
        on_sqlite().turn("alice", buy="mb-1")


async def test_bookings_that_only_refer_to_one_creative_take_no_turn(on_sqlite):
    server = on_sqlite(book, options={"lease_seconds": 600})
    request = buy_request()
    request["packages"][0]["creative_assignments"] = [{"creative_id": "a"}]
    assert code(await buy(server, request)) is None
    assert server.store.trips == 2
