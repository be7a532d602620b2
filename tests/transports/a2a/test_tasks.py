import anyio
import pytest

from adcp_http.store import StoreUnavailable
from tests.support.a2a import A2a, data_of, serving, state_of
from tests.support.samples import buy_request, products_request
from tests.support.stores import until


async def stored(server):
    return await server.store.scan("a2a/", limit=100)


async def test_a_mutation_can_be_fetched_again(ann):
    task = await ann.send("create_media_buy", buy_request())
    assert await ann.get(task) == task


async def test_a_read_that_is_answered_at_once_is_not_stored(ann, server):
    task = await ann.send("get_products", products_request())
    assert (await ann.error("get", {"id": task["id"]}))["code"] == -32001
    assert await stored(server) == []


async def test_nothing_is_stored_for_a_stranger(http, version, server):
    stranger = A2a(http, version, caller=None)
    task = await stranger.send("get_products", products_request(), at_once=True)
    assert data_of(task)["products"]
    assert await stored(server) == []


async def test_a_call_in_the_background_shows_progress_then_its_result(ann, gate):
    task = await ann.send("get_products", products_request(context=gate.context), at_once=True)
    assert state_of(task) == "working"
    working = await ann.wait(task, lambda task: "message" in task["status"])
    gate.open()
    progress = working["status"]["message"]["parts"][0]["data"]
    assert (progress["percentage"], progress["current_step"]) == (25, "Waiting")
    assert data_of(await ann.wait(task))["products"]


async def test_progress_that_is_not_json_does_not_fail_the_task(http, server):
    @server.tool
    async def list_creative_formats(request, ctx):
        await ctx.progress(1, 2, ValueError("not text"))
        await anyio.sleep(0.3)
        return {"formats": []}

    ann = A2a(http)
    task = await ann.wait(await ann.send("list_creative_formats", {}, at_once=True))
    assert data_of(task)["formats"] == []


async def test_cancelling_stops_a_read(ann, gate):
    task = await ann.send("get_products", products_request(context=gate.context), at_once=True)
    await until(lambda: gate.saw("arrival"))
    first, second = [await ann.result("cancel", {"id": task["id"]}) for _ in range(2)]
    await until(lambda: gate.saw("cancellation"))
    assert state_of(first) == "canceled"
    assert first == second == await ann.get(task)


async def test_a_mutation_cannot_be_cancelled_while_it_runs_or_after(ann, gate):
    task = await ann.send("create_media_buy", buy_request(context=gate.context), at_once=True)
    during = await ann.error("cancel", {"id": task["id"]})
    gate.open()
    assert data_of(await ann.wait(task))["media_buy_id"]
    after = await ann.error("cancel", {"id": task["id"]})
    assert (during["code"], after["code"]) == (-32002, -32002)


@pytest.mark.parametrize(
    "action", ["get", "cancel", "subscribe", "set_hook", "get_hook", "list_hooks", "delete_hook"]
)
async def test_anothers_task_is_like_one_that_never_was(ann, http, version, gate, receiver, action):
    task = await ann.send("get_products", products_request(context=gate.context), at_once=True)
    hook = {"url": receiver.url}
    params = {"pushNotificationConfigId": "p", "pushNotificationConfig": hook, **hook}
    bob = A2a(http, version, "bob")
    hers, unknown = [
        await bob.error(action, params | {"id": id, "taskId": id}) for id in (task["id"], "0" * 32)
    ]
    assert (hers, hers["code"]) == (unknown, -32001)
    assert state_of(await ann.get(task)) == "working"
    gate.open()


async def test_a_task_takes_no_second_message(ann):
    task = await ann.send("create_media_buy", buy_request())
    for id, code in (task["id"], -32004), ("unknown", -32001):
        params = ann.message("create_media_buy", buy_request(), taskId=id)
        assert (await ann.error("send", params))["code"] == code


async def test_a_task_expires(server):
    async with serving(server, a2a_task_seconds=0.05) as http:
        ann = A2a(http)
        task = await ann.send("create_media_buy", buy_request())
        await anyio.sleep(0.1)
        assert (await ann.error("get", {"id": task["id"]}))["code"] == -32001


async def test_a_long_call_outlives_its_first_lease(server, gate):
    async with serving(server, lease_seconds=1) as http:
        ann = A2a(http)
        task = await ann.send("get_products", products_request(context=gate.context), at_once=True)
        await anyio.sleep(1.2)
        await ann.wait(task, lambda task: state_of(task) == "working")
        gate.open()


async def test_past_its_allowance_a_caller_is_answered_in_full_and_others_are_kept(server):
    async with serving(server, a2a_max_task_bytes=5000) as http:
        ann, bob = A2a(http), A2a(http, caller="bob")
        tasks = [await ann.send("create_media_buy", buy_request()) for _ in range(30)]
        assert 0 < sum(len(value) for _, value in await stored(server)) <= 5000
        hurried = await ann.send(
            "create_media_buy", buy_request(context={"x": "y" * 5000}), at_once=True
        )
        kept = await bob.get(await bob.send("create_media_buy", buy_request()))
    assert all(data_of(task)["media_buy_id"] for task in [*tasks, hurried, kept])


async def test_a_serverless_host_answers_in_full_and_leaves_nothing_running(server):
    async with serving(server, serverless=True) as http:
        task = await A2a(http).send("get_products", products_request(), at_once=True)
    assert data_of(task)["products"]


async def test_a_booking_is_reported_even_if_its_task_cannot_be_stored(ann, server, monkeypatch):
    commit = server.store.commit

    async def failing(operations, **how):
        if any(getattr(each, "key", "").startswith("a2a/") for each in operations):
            raise StoreUnavailable("full")
        return await commit(operations, **how)

    monkeypatch.setattr(server.store, "commit", failing)
    for at_once in False, True:
        task = await ann.send("create_media_buy", buy_request(), at_once=at_once)
        assert data_of(task)["media_buy_id"]


async def test_shutdown_waits_for_a_call_in_the_background(server, gate, tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    async with serving(server, store_url=url) as http:
        request = buy_request(context=gate.context)
        task = await A2a(http).send("create_media_buy", request, at_once=True)
        gate.open()
    async with serving(server, store_url=url) as http:
        assert data_of(await A2a(http).get(task))["media_buy_id"]
