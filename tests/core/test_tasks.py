import asyncio

import pytest

from adcp_http import AdcpError
from adcp_http.core.replies import InvalidReply
from tests.support.bookings import ALICE, BOB, ask, book, bookings, buy, code
from tests.support.samples import ACCOUNT, buy_reply, buy_request
from tests.support.stores import until

KEY = "a-key-of-some-length"
POLLS = [
    ("tasks/get", {"adcp_major_version": 3}),
    ("tasks_get", {"adcp_major_version": 3}),
    ("tasks_get", {"adcp_version": "3.2"}),
    ("tasks/get", {"adcp_version": "3.1"}),
    ("get_task_status", {"adcp_version": "3.1"}),
    ("get_task_status", {}),
]
LISTS = [
    ("tasks/list", {"adcp_major_version": 3}),
    ("list_tasks", {"adcp_version": "3.1"}),
    ("list_tasks", {}),
]


async def hand_off(request, ctx):
    return await ctx.submit("Waiting for approval", task_id=request.get("po_number"))


async def submit(server, **changes):
    return (await buy(server, buy_request(**changes)))["task_id"]


async def poll(server, task_id, **fields):
    return await ask(server, "get_task_status", {"task_id": task_id, **fields})


async def listed(server, **request):
    return [task["task_id"] for task in (await ask(server, "list_tasks", request))["tasks"]]


async def test_a_task_outlives_its_worker_and_ends_in_another(on_each_store):
    a = on_each_store(hand_off)
    submitted = await buy(a, buy_request(KEY))
    assert (submitted["status"], submitted["message"]) == ("submitted", "Waiting for approval")
    await a.close()

    b, script, task_id = on_each_store(hand_off), on_each_store(hand_off), submitted["task_id"]
    assert (await poll(b, task_id))["status"] == "submitted"
    (task,) = await script.tasks.list()
    assert (task.id, task.principal, task.request) == (task_id, "alice", buy_request(KEY))
    result = await script.tasks.complete(task_id, book)

    polled = await poll(b, task_id, include_result=True)
    assert (polled["status"], polled["result"]) == ("completed", result)
    assert "result" not in await poll(b, task_id)
    assert await bookings(b) == [result["media_buy_id"]]
    assert await buy(b, buy_request(KEY)) == submitted | {"replayed": True}
    assert await script.tasks.list() == []
    assert (await script.tasks.get(task_id)).result == result


async def test_a_task_commits_with_its_reply_or_not_at_all(on_sqlite):
    server = on_sqlite(hand_off, rerunnable=True)
    server.store.fail_once("reply/", lands=False)
    assert code(await buy(server, buy_request(KEY))) == "SERVICE_UNAVAILABLE"
    assert await server.tasks.list() == []


async def test_plain_functions_hand_off_and_complete(on_sqlite):
    def approve(request, ctx):
        ctx.store.put("buys", "mb_1", reply := buy_reply(media_buy_id="mb_1"))
        return reply

    server = on_sqlite(lambda request, ctx: ctx.submit())
    await server.tasks.complete(await submit(server), approve)
    assert await bookings(server) == ["mb_1"]


@pytest.mark.parametrize(("tool", "version"), POLLS)
async def test_each_release_polls_and_only_the_owner_can(on_sqlite, tool, version):
    server = on_sqlite(hand_off)
    task_id = await submit(server, **version)
    request = {"task_id": task_id, "include_result": True, **version}
    await server.tasks.report_progress(task_id, 40, "Checking credit")
    working = await ask(server, tool, request)
    assert (working["status"], working["progress"]["percentage"]) == ("working", 40)
    assert not working.keys() & {"result", "owner", "account_id", "completed_at"}

    result = await server.tasks.complete(task_id, buy_reply())
    done = await ask(server, tool, request)
    assert (done["status"], done["task_type"]) == ("completed", "create_media_buy")
    assert (done["protocol"], done["result"]) == ("media-buy", result)

    foreign = await ask(server, tool, request, BOB)
    assert foreign == await ask(server, tool, request | {"task_id": "task_0"}, BOB)
    assert code(foreign) == "REFERENCE_NOT_FOUND"


async def test_another_account_of_the_same_caller_does_not_see_it(on_sqlite):
    server = on_sqlite(hand_off)
    task_id, other = await submit(server), ACCOUNT | {"operator": "other.example"}
    assert code(await poll(server, task_id, account=other)) == "REFERENCE_NOT_FOUND"
    assert code(await poll(server, task_id, account=ACCOUNT)) is None
    assert await listed(server, account=other) == []
    assert await listed(server, account=other, filters={"task_ids": [task_id]}) == []
    assert await listed(server, account=ACCOUNT) == [task_id]


@pytest.mark.parametrize(("verb", "status"), [("fail", "failed"), ("reject", "rejected")])
async def test_a_task_that_ends_badly_says_why(on_sqlite, verb, status):
    server = on_sqlite(hand_off)
    task_id = await submit(server)
    error = AdcpError("POLICY_VIOLATION", "No gambling", details={"protocol": "our own"})
    await getattr(server.tasks, verb)(task_id, error)
    assert not (await server.invoke("get_task_status", {"task_id": task_id}, ALICE)).is_error
    polled = await poll(server, task_id, include_result=True)
    assert (polled["status"], polled["error"]["message"]) == (status, "No gambling")
    assert polled["result"]["errors"] == [error.to_json()]
    with pytest.raises(LookupError, match=f"already ended as {status}"):
        await server.tasks.complete(task_id, buy_reply())


@pytest.mark.parametrize(
    "result", [{"media_buy_id": 7}, {"status": "submitted", "task_id": "t"}, {"status": "working"}]
)
async def test_an_invalid_result_leaves_the_task_open(on_sqlite, result):
    server = on_sqlite(hand_off)
    task_id = await submit(server)
    with pytest.raises(InvalidReply):
        await server.tasks.complete(task_id, result)
    assert (await poll(server, task_id))["status"] == "submitted"


@pytest.mark.parametrize("rerunnable", [True, False])
async def test_of_many_approvers_only_one_books(on_each_store, rerunnable):
    runs = []

    async def approve(request, ctx):
        runs.append(1)
        return await book(request, ctx)

    workers = [on_each_store(hand_off, rerunnable=rerunnable) for _ in range(2)]
    task_id = await submit(workers[0])
    tries = (workers[n % 2].tasks.complete(task_id, approve) for n in range(8))
    results = await asyncio.gather(*tries, return_exceptions=True)
    assert sum(isinstance(result, LookupError) for result in results) == 7
    assert len(runs) == len(await bookings(workers[0])) == 1


async def test_a_completion_that_may_have_acted_is_not_repeated_unasked(on_sqlite):
    async def refuse(request):
        raise AdcpError("PRODUCT_UNAVAILABLE", "Not just now")

    async def crash(request):
        raise ConnectionError

    server = on_sqlite(hand_off)
    first, second = await submit(server), await submit(server)
    for task_id in first, second:
        with pytest.raises(AdcpError):
            await server.tasks.complete(task_id, refuse)
        with pytest.raises(ConnectionError):
            await server.tasks.complete(task_id, crash)
        with pytest.raises(ValueError, match="may have taken effect"):
            await server.tasks.complete(task_id, book)
    assert [task.begun for task in await server.tasks.list()] == [True, True]
    await server.tasks.complete(first, buy_reply())
    await server.tasks.complete(second, book, again=True)
    assert [task.begun for task in await server.tasks.list(status="completed")] == [False, False]


async def test_a_task_id_is_used_once_except_by_a_sandbox(on_sqlite):
    server = on_sqlite(hand_off, rerunnable=True)
    await submit(server, po_number="live")
    assert code(await buy(server, buy_request(po_number="live", budget=5)))
    assert (await server.tasks.get("live")).request["packages"][0]["budget"] == 1000

    test = {"po_number": "test", "account": ACCOUNT | {"sandbox": True}}
    await server.tasks.complete(await submit(server, **test), buy_reply())
    assert code(await buy(server, buy_request(**test), BOB))
    task = await server.tasks.get(await submit(server, **test))
    assert (task.status, task.result) == ("submitted", None)


async def test_an_ended_task_expires_whole_and_an_open_one_never(on_sqlite):
    server = on_sqlite(hand_off)
    server.store.scale = {"doc": 1e-8, "idx": 1e-8}
    task_id = await submit(server)
    assert "doc" not in server.store.ttls
    await server.tasks.complete(task_id, buy_reply())

    async def gone():
        return not any([await server.store.scan(prefix, limit=1) for prefix in ("doc/", "idx/")])

    await until(gone)
    assert code(await poll(server, task_id)) == "REFERENCE_NOT_FOUND"


@pytest.mark.parametrize(("tool", "version"), LISTS)
async def test_each_release_lists_the_callers_own_tasks(on_sqlite, tool, version):
    server = on_sqlite(hand_off)
    ids = [await submit(server) for _ in range(2)]
    await buy(server, buy_request(), BOB)
    reply = await ask(server, tool, version)
    assert [task["task_id"] for task in reply["tasks"]] == ids[::-1]
    assert reply["query_summary"]["total_matching"] == 2
    assert (await ask(server, tool, version | {"filters": {"task_ids": ids}}, BOB))["tasks"] == []


async def test_filters_select_and_read_no_more_than_they_must(on_sqlite):
    server = on_sqlite(hand_off)
    ids = [await submit(server, context={"note": f'say "{n}"'}) for n in range(6)]
    result = await server.tasks.complete(ids[0], buy_reply())
    await listed(server)
    for filters, expected, most_reads in [
        ({"status": "completed"}, ids[:1], 1),
        ({"task_ids": [ids[2], ids[2], "other"]}, ids[2:3], 2),
        ({"statuses": ["submitted", "failed"], "task_type": "create_media_buy"}, ids[1:], 5),
        ({"protocol": "signals"}, [], 6),
        ({"has_webhook": True}, [], 6),
        ({"created_after": "2001-01-01T00:00:00Z"}, ids, 6),
        ({"updated_before": "2001-01-01T00:00:00+02:00"}, [], 6),
        ({"context_contains": 'say "4"'}, ids[4:5], 13),
        ({"context_contains": result["media_buy_id"]}, ids[:1], 13),
    ]:
        server.store.keys_read = 0
        assert await listed(server, filters=filters, sort={"direction": "asc"}) == expected
        assert server.store.keys_read <= most_reads + 1, filters


async def test_pages_neither_skip_nor_repeat_as_tasks_come_and_go(on_sqlite):
    server = on_sqlite(hand_off)
    ids, seen, asked = [await submit(server) for _ in range(5)], [], {"max_results": 2}
    while True:
        request = {"filters": {"status": "submitted"}, "pagination": asked}
        reply = await ask(server, "list_tasks", request)
        seen += [task["task_id"] for task in reply["tasks"]]
        if not reply["pagination"]["has_more"]:
            break
        asked["cursor"] = reply["pagination"]["cursor"]
        await server.tasks.complete(seen[-1], buy_reply())
        await submit(server), await submit(server)
    assert seen == ids[::-1]


async def test_history_shows_the_exchange_without_secrets(on_sqlite):
    server = on_sqlite(hand_off)
    authentication = {"schemes": ["Bearer"], "credentials": "s" * 40}
    webhook = {"url": "https://buyer.example/", "authentication": authentication}
    payer = {"legal_name": "Payer Ltd"}
    task_id = await submit(
        server,
        reporting_webhook=webhook | {"reporting_frequency": "daily"},
        invoice_recipient=payer | {"bank": {"account_holder": "s" * 40}},
    )
    result = await server.tasks.complete(task_id, buy_reply())
    history = (await poll(server, task_id, include_history=True))["history"]
    assert history[0]["data"]["packages"] == buy_request()["packages"]
    assert history[0]["data"]["invoice_recipient"] == payer
    assert history[1]["data"] == result and "s" * 40 not in str(history)
    listing = await ask(server, "list_tasks", {"include_history": True})
    assert listing["tasks"][0]["history"] == history


async def test_discarding_writes_keeps_the_task_that_the_buyer_is_given(on_sqlite):
    async def handler(request, ctx):
        await book(request, ctx)
        reply = await ctx.submit()
        ctx.discard_writes()
        return reply

    server = on_sqlite(handler)
    task_id = await submit(server)
    assert (await poll(server, task_id))["status"] == "submitted"
    assert (await listed(server), await bookings(server)) == ([task_id], [])


@pytest.mark.parametrize("submits", [False, True])
async def test_a_buyer_is_never_given_a_made_up_task(on_sqlite, submits):
    async def handler(request, ctx):
        if submits:
            await ctx.submit()
        return {"status": "submitted", "task_id": "made-up"}

    server = on_sqlite(handler, rerunnable=True)
    assert code(await buy(server, buy_request())) == "SERVICE_UNAVAILABLE"
    assert await server.tasks.list() == []

    @server.tool
    async def get_task_status(request):
        raise AdcpError("REFERENCE_NOT_FOUND", "This seller keeps its own tasks")

    assert await submit(server) == "made-up"


@pytest.mark.parametrize("as_task", [False, True])
async def test_settling_a_call_keeps_its_task_just_when_the_reply_names_it(on_sqlite, as_task):
    async def handler(request, ctx):
        await ctx.submit(task_id="t1")
        raise ConnectionError

    server = on_sqlite(handler)
    await buy(server, buy_request(KEY))
    [outcome] = await server.unsettled.list()
    with pytest.raises(ValueError, match="no task 't2'"):
        await server.unsettled.accept(outcome.id, {"status": "submitted", "task_id": "t2"})
    reply = {"status": "submitted", "task_id": "t1"} if as_task else buy_reply()
    await server.unsettled.accept(outcome.id, reply, keep_writes=not as_task)
    assert [task.id for task in await server.tasks.list()] == (["t1"] if as_task else [])
