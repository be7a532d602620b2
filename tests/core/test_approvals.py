import asyncio
import json
from dataclasses import dataclass

import pytest

from adcp_http import NO_EFFECT, AdcpError, AdcpServer, AuthInfo, rerunnable
from adcp_http.core.options import CoreOptions
from adcp_http.core.reconciliation import JOB_NAME, RECHECKS
from adcp_http.core.tasks.records import BEGUN
from adcp_http.store import Delete
from tests.support.bookings import ALICE, Gate, ask, book, bookings, buy, code, lapse
from tests.support.samples import ACCOUNT, buy_reply, buy_request
from tests.support.stores import until

KEY = "a-key-of-some-length"
BRIEF = {"call_timeout_seconds": 0.5, "lease_seconds": 0.3, "in_flight_wait_seconds": 0}


async def hand_off(request, ctx):
    return await ctx.submit("Waiting", state={"price": "not-for-the-buyer"})


async def submit(server):
    return (await buy(server, buy_request()))["task_id"]


async def status(server, task_id):
    task = await server.tasks.get(task_id)
    return task.status, task.begun


async def reconcile_until(server, condition):
    async def after_a_run():
        await server.jobs.run(JOB_NAME)
        return await condition()

    await until(after_a_run)


async def reconcile_until_ended(server):
    async def none_is_open():
        return not await server.tasks.list()

    await reconcile_until(server, none_is_open)


class AdServer:
    """Takes every order that it is sent, repeats too. `faults` are for the coming orders."""

    def __init__(self, *faults):
        self.orders, self.asked, self.faults = [], [], list(faults)

    async def order(self, request, ctx):
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, Exception):
            raise fault
        self.orders.append(ctx.downstream_key)
        if fault == "answer lost":
            raise ConnectionError
        if fault:
            await fault.wait()
        return await self._record(ctx)

    async def look_up(self, request, ctx):
        self.asked.append((ctx.task_id, ctx.task_state, ctx.account))
        return await self._record(ctx) if ctx.downstream_key in self.orders else NO_EFFECT

    async def _record(self, ctx):
        await ctx.store.put("buys", "mb_1", reply := buy_reply(media_buy_id="mb_1"))
        return reply

    def agent(self, server_with, options=BRIEF, **traits):
        traits |= {"approve": self.order, "reconcile": self.look_up}
        return server_with(hand_off, options=options, **traits)


async def test_an_approval_has_its_state_and_account_and_the_buyer_sees_no_state(on_each_store):
    seen = []

    def approve(request, ctx):
        seen.append((ctx.task_id, ctx.task_state, ctx.account))
        return buy_reply()

    worker, office = (on_each_store(hand_off, approve=approve) for _ in range(2))
    task_id = await submit(worker)
    whole = {"task_id": task_id, "include_result": True, "include_history": True}
    shown = [await ask(worker, "get_task_status", whole)]
    search = {"filters": {"context_contains": "not-for-the-buyer"}}
    assert (await ask(worker, "list_tasks", search))["tasks"] == []
    await office.tasks.approve(task_id)
    assert seen == [(task_id, {"price": "not-for-the-buyer"}, ACCOUNT)]
    shown.append(await ask(worker, "get_task_status", whole))
    shown.append(await ask(worker, "list_tasks", {"include_history": True}))
    assert shown[1]["status"] == "completed" and "not-for-the-buyer" not in json.dumps(shown)


@dataclass
class Advertiser:
    account_id: str


@pytest.mark.parametrize(
    ("at_first", "later", "given"),
    [
        ({"account_id": "a", "rate": 1}, None, {"account_id": "a", "rate": 1}),
        (Advertiser("a"), Advertiser("a"), Advertiser("a")),
    ],
)
async def test_a_plain_account_is_kept_and_any_other_is_resolved_again(at_first, later, given):
    answers, seen = [at_first, later], []
    server = AdcpServer("a", "1", store="memory://", resolve_account=lambda _: answers.pop(0))

    @server.tool(approve=lambda request, ctx: seen.append(ctx.account) or buy_reply())
    async def create_media_buy(request, ctx):
        return await ctx.submit()

    await server.tasks.approve(await submit(server))
    await server.close()
    assert seen == [given]


@pytest.mark.parametrize("later", [None, Advertiser("another")])
async def test_the_task_of_an_account_that_has_gone_is_not_approved(later):
    answers, ads = [Advertiser("a"), later, later], AdServer()
    server = AdcpServer("a", "1", store="memory://", resolve_account=lambda _: answers.pop(0))

    @server.tool(approve=ads.order)
    async def create_media_buy(request, ctx):
        return await ctx.submit()

    with pytest.raises(AdcpError, match="no longer gives account a "):
        await server.tasks.approve(task_id := await submit(server))
    assert (await status(server, task_id), ads.orders) == (("submitted", False), [])
    await server.tasks.complete(task_id, lambda _, ctx: buy_reply(media_buy_id=str(ctx.account)))
    assert (await server.tasks.get(task_id)).result["media_buy_id"] == "None"
    await server.close()


@pytest.mark.parametrize("marked", [False, True])
async def test_only_its_own_mark_lets_a_completing_function_run_again(on_sqlite, marked):
    ads = AdServer("answer lost")
    approve = rerunnable(ads.order) if marked else ads.order
    server = on_sqlite(hand_off, rerunnable=not marked, approve=approve)
    task_id = await submit(server)
    with pytest.raises(ConnectionError):
        await server.tasks.approve(task_id)
    assert await status(server, task_id) == ("submitted", not marked)
    if marked:
        await server.tasks.approve(task_id)
    else:
        with pytest.raises(ValueError, match="may have taken effect"):
            await server.tasks.approve(task_id)
    assert len(ads.orders) == 1 + marked


async def test_mistakes_name_their_fix(on_sqlite):
    server = on_sqlite(hand_off)
    with pytest.raises(LookupError, match=r"@server.tool\(approve="):
        await server.tasks.approve(await submit(server))
    with pytest.raises(TypeError, match="must take"):
        on_sqlite(hand_off, approve=lambda: None)
    with pytest.raises(ValueError, match="drop approve"):
        on_sqlite(hand_off, tool="list_accounts", approve=book)
    with pytest.raises(ValueError, match="never needs reconciling"):
        on_sqlite(hand_off, tool="list_accounts", reconcile=book)


async def test_an_agent_without_reconcile_has_no_job(on_sqlite):
    assert await on_sqlite(hand_off, approve=book).jobs.list() == []


async def test_approving_again_finds_the_order_of_the_first_try(on_sqlite):
    ads = AdServer("answer lost")
    task_id = await submit(server := ads.agent(on_sqlite, {}, rerunnable=True))
    with pytest.raises(ConnectionError):
        await server.tasks.approve(task_id)
    assert (await server.tasks.approve(task_id))["media_buy_id"] == "mb_1"
    assert len(ads.orders) == 1 and ads.asked == [
        (task_id, {"price": "not-for-the-buyer"}, ACCOUNT)
    ]


async def test_nothing_is_ordered_again_while_the_first_try_may_still_act(on_sqlite):
    ads = AdServer(ConnectionError())
    task_id = await submit(server := ads.agent(on_sqlite, {}))
    with pytest.raises(ConnectionError):
        await server.tasks.approve(task_id)
    await server.jobs.run(JOB_NAME)
    with pytest.raises(ValueError, match="which can tell in"):
        await server.tasks.approve(task_id)
    assert (len(ads.asked), ads.orders) == (2, [])
    assert await status(server, task_id) == ("submitted", True)


AWAY = AdcpError("SERVICE_UNAVAILABLE", "Away", no_effect=True)


@pytest.mark.parametrize(
    "faults", [["answer lost"], [ConnectionError()], [ConnectionError(), AWAY, "answer lost"]]
)
async def test_an_approval_that_failed_settles_itself_with_one_order(on_sqlite, faults):
    ads = AdServer(*faults)
    task_id = await submit(server := ads.agent(on_sqlite))
    with pytest.raises(ConnectionError):
        await server.tasks.approve(task_id)
    await reconcile_until_ended(ads.agent(on_sqlite))
    assert await status(server, task_id) == ("completed", False)
    assert len(ads.orders) == 1 and await bookings(server) == ["mb_1"]


@pytest.mark.parametrize("by_approval", [True, False])
async def test_what_cannot_be_carried_out_again_goes_back_to_the_operator(on_sqlite, by_approval):
    ads = AdServer(ConnectionError(), AdcpError("PRODUCT_UNAVAILABLE", "Sold out"))
    task_id = await submit(server := ads.agent(on_sqlite))

    async def by_script(request, ctx):
        return await ads.order(request, ctx)

    async def is_open_again():
        return await status(server, task_id) == ("submitted", False)

    with pytest.raises(ConnectionError):
        await server.tasks.complete(task_id, ads.order if by_approval else by_script)
    await reconcile_until(server, is_open_again)
    assert ads.orders == [] and len(ads.faults) == (0 if by_approval else 1)


async def test_a_running_approval_is_left_alone_and_a_silent_one_is_taken_over(on_each_store):
    ads = AdServer(gate := Gate())
    silent, other = (ads.agent(on_each_store, {"lease_seconds": 1}) for _ in range(2))
    approving = await gate.behind(silent.tasks.approve(task_id := await submit(silent)))
    await other.jobs.run(JOB_NAME)
    assert ads.asked == []
    await lapse(silent, "hold/")
    await reconcile_until_ended(other)
    silent.store.down = False
    gate.opened.set()
    await asyncio.gather(approving, return_exceptions=True)
    assert await status(other, task_id) == ("completed", False) and len(ads.orders) == 1


async def test_a_mark_of_the_first_release_is_reconciled_but_not_carried_out(on_sqlite):
    ads = AdServer()
    task_id = await submit(server := ads.agent(on_sqlite))
    await server.tasks._stored.put(BEGUN, task_id, "2020-01-01T00:00:00.000Z")
    await server.jobs.run(JOB_NAME)
    assert (await status(server, task_id), ads.orders) == (("submitted", False), [])


@pytest.mark.parametrize("fault", ["answer lost", ConnectionError()])
async def test_a_key_settles_with_no_retry(on_each_store, fault):
    ads = AdServer(fault)
    server = on_each_store(ads.order, reconcile=ads.look_up, options=BRIEF)

    async def all_are_known():
        return not await server.unsettled.list()

    assert code(await buy(server, buy_request(KEY))) == "SERVICE_UNAVAILABLE"
    await reconcile_until(server, all_are_known)
    assert ads.asked[0] == (None, None, ACCOUNT)
    reply = await buy(server, buy_request(KEY))
    assert reply.get("replayed", False) == (fault == "answer lost")
    assert len(ads.orders) == 1 and await bookings(server) == ["mb_1"]


async def test_the_key_of_a_handler_that_only_submits_is_freed_and_approves_nothing(on_sqlite):
    ads, faults = AdServer(), [ConnectionError()]

    async def handler(request, ctx):
        submitted = await ctx.submit(state=1)
        if faults:
            raise faults.pop()
        return submitted

    async def all_are_known():
        return not await server.unsettled.list()

    server = on_sqlite(handler, approve=ads.order, reconcile=ads.look_up, options=BRIEF)
    assert code(await buy(server, buy_request(KEY))) == "SERVICE_UNAVAILABLE"
    await reconcile_until(server, all_are_known)
    assert ads.orders == await server.tasks.list() == []
    submitted = await buy(server, buy_request(KEY))
    await server.jobs.run(JOB_NAME)
    assert ads.orders == [] and {task_id for task_id, _, _ in ads.asked} == {None}
    await server.tasks.approve(submitted["task_id"])
    assert await buy(server, buy_request(KEY)) == submitted | {"replayed": True}


async def test_a_reconcile_that_fails_is_asked_ever_less_often(on_sqlite):
    asked, pauses = [], []

    async def unsure(request):
        asked.append(1)
        raise ConnectionError

    server = on_sqlite(AdServer("answer lost").order, reconcile=unsure)
    server.store.scale["recheck"] = 100_000
    await buy(server, buy_request(KEY))
    for count in 1, 2:
        await server.jobs.run(JOB_NAME)
        await server.jobs.run(JOB_NAME)
        assert len(asked) == count
        pauses.append(server.store.ttls[kind := RECHECKS.rstrip("/")])
        await server.store.commit([Delete(server.store.expiring[kind])])
    assert pauses[0] < pauses[1] and len(await server.unsettled.list()) == 1


async def test_reconcile_is_not_asked_about_an_account_that_cannot_be_found():
    accounts, ads = [Advertiser("a"), None], AdServer("answer lost")
    server = AdcpServer("a", "1", store="memory://", resolve_account=lambda _: accounts.pop(0))
    server.bind(CoreOptions())

    @server.tool(reconcile=ads.look_up)
    async def create_media_buy(request, ctx):
        return await ads.order(request, ctx)

    await buy(server, buy_request(), ALICE)
    await server.jobs.run(JOB_NAME)
    assert (accounts, ads.asked, len(await server.unsettled.list())) == ([], [], 1)
    await server.close()


@pytest.mark.parametrize("ending", ["reject", "fail"])
async def test_release_lands_with_the_end_of_a_task_or_not_at_all(on_each_store, ending):
    faults = [ConnectionError()]

    async def release(request, ctx):
        await ctx.shared.put("released", ctx.task_id, ctx.task_state)
        if faults:
            raise faults.pop()

    server = on_each_store(hand_off, release=release)
    task_id, end = await submit(server), getattr(server.tasks, ending)
    with pytest.raises(ConnectionError):
        await end(task_id, AdcpError("TERMS_REJECTED", "No"))
    assert await server.shared.get("released", task_id) is None
    await end(task_id, AdcpError("TERMS_REJECTED", "Sold out"))
    assert await server.shared.get("released", task_id) == {"price": "not-for-the-buyer"}
    with pytest.raises(LookupError, match=r"already ended as \w+: Sold out"):
        await end(task_id, AdcpError("TERMS_REJECTED", "Again"))


async def test_a_call_rejects_an_earlier_task_in_its_own_commit(on_each_store):
    found = []

    async def handler(request, ctx):
        if earlier := request.get("po_number"):
            found.append(await ctx.reject_task(earlier, AdcpError("CONFLICT", "Overtaken")))
        if request.get("ext") == {"then": "refuse"}:
            raise AdcpError("INVALID_REQUEST", "No")
        if request.get("ext") == {"then": "discard"}:
            ctx.discard_writes()
        return await ctx.submit()

    server = on_each_store(handler, rerunnable=True)
    task_id = await submit(server)
    for then in "refuse", "discard":
        await buy(server, buy_request(po_number=task_id, ext={"then": then}))
        assert await status(server, task_id) == ("submitted", False)
    await server.invoke("create_media_buy", buy_request(po_number=task_id), AuthInfo("another"))
    for _ in range(2):
        await buy(server, buy_request(po_number=task_id))
    task = await server.tasks.get(task_id)
    assert (task.status, task.result["adcp_error"]["message"]) == ("rejected", "Overtaken")
    assert found == [True, True, False, True, False]
