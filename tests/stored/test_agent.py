"""What each release stored for an agent opens, whole, on every store."""

import hashlib
import hmac
from importlib import import_module

import pytest

from adcp_http import NO_EFFECT, account_id_of
from tests.stored.agent import book, build
from tests.stored.conftest import FIRST
from tests.support.a2a import A2a
from tests.support.programs import require_official_sdk
from tests.support.rpc import EventParser, Rpc, tool_call
from tests.support.samples import ACCOUNT, buy_reply, products_request
from tests.support.signing import verify_webhook
from tests.support.stores import until


@pytest.fixture
async def agent(upgrade):
    return await upgrade("agent", build())


@pytest.fixture
def verify():
    """Asked for before `agent`, since the package keeps the clock that it is imported with."""
    require_official_sdk()
    import_module("adcp.signing.webhook_verifier")
    return verify_webhook


def code(reply):
    return reply["adcp_error"]["code"]


async def received(agent, receiver, path):
    def found():
        return [each for each in receiver.accepted if each.url.endswith(f"/{path}")]

    await agent.server.webhooks.drain()
    await until(found)
    return found()[0]


async def test_keys_replay_conflict_and_expire(agent):
    for name in ("booked", "booked in sandbox", "booked with countries", "read", "task open"):
        assert await agent.repeat(name) == agent.reply(name) | {"replayed": True}
    changed = agent.then["booked"]["request"] | {"end_time": "2098-01-01T00:00:00Z"}
    assert code(await agent.call("create_media_buy", changed)) == "IDEMPOTENCY_CONFLICT"
    assert code(await agent.repeat("expired")) == "IDEMPOTENCY_EXPIRED"


@pytest.mark.parametrize("name", ["raised", "raised with countries"])
async def test_an_unknown_outcome_fences_its_key_and_keeps_its_writes(agent, name):
    assert code(await agent.repeat(name)) == "IDEMPOTENCY_IN_FLIGHT"
    outcome = {each.request["po_number"]: each for each in await agent.server.unsettled.list()}[
        name
    ]
    assert (outcome.principal, outcome.reason) == ("ann", "it raised ConnectionError")
    await agent.server.unsettled.accept(outcome.id, buy_reply(media_buy_id="mb_2"))
    assert (await agent.repeat(name))["media_buy_id"] == "mb_2"
    written = await agent.server.store_for("ann").get("buys", name)
    assert written == {"name": name, "downstream_key": outcome.downstream_key}


async def test_a_retry_that_is_reconciled_has_its_old_downstream_key(upgrade):
    asked = []

    async def look_up(request, ctx):
        asked.append(ctx.downstream_key)
        return await book(request, ctx) if ctx.downstream_key in orders else NO_EFFECT

    async def all_are_unknown():
        return len(await agent.server.unsettled.list()) == 3

    agent = await upgrade("agent", build(reconcile=look_up))
    await until(all_are_unknown)  # The lease of the worker that died has to lapse.
    orders = {each.downstream_key: each.request for each in await agent.server.unsettled.list()}
    for key, order in orders.items():
        request = agent.then[order["po_number"]]["request"]
        assert (await agent.call("create_media_buy", request))["media_buy_id"] == key
    assert asked == list(orders)
    assert await agent.server.unsettled.list() == []


async def test_documents_are_found_by_id_and_index(agent, release):
    shared, stock = agent.server.shared, "stock/é"
    assert await shared.get(stock, "x" * 400) == [1.5, None, "ü"]
    assert (await shared.list(stock, where={"open": True, "tier": 1})).items == [{"left": 3}]
    await shared.put(stock, "pre roll", {"left": 2}, index={"tier": 2})
    assert (await shared.list(stock, where={"tier": 1})).items == []
    assert len(await shared.list(stock, where={"tier": 2})) == 2
    buys = agent.server.store_for("ann").each("buys", where={"account": account_id_of(ACCOUNT)})
    names = ["booked", "booked over A2A", "booked with countries", "expired", "task queued"]
    if release != FIRST:  # Countries have since become part of an account's id.
        names.remove("booked with countries")
    assert [buy["name"] async for buy in buys] == names


async def test_tasks_are_polled_and_listed(agent, release):
    polls = [name for name in agent.then if name.startswith("poll of ")]
    assert len(polls) == 8
    for name in polls:
        await agent.read_as_before(name)
    listed = await agent.call("list_tasks", {"account": ACCOUNT})
    count = 9 if release == FIRST else 8
    assert len(listed["tasks"]) == listed["query_summary"]["total_matching"] == count
    for status, name in [("working", "task working"), ("rejected", "task retrying")]:
        [task] = (await agent.call("list_tasks", {"filters": {"status": status}}))["tasks"]
        assert task["task_id"] == agent.reply(name)["task_id"]
    waiting = {task.request["po_number"]: task.begun for task in await agent.server.tasks.list()}
    names = ["open", "hmac", "countries", "working", "begun", "over A2A"]
    assert waiting == {f"task {name}": name == "begun" for name in names}


@pytest.mark.slow
async def test_open_tasks_end_and_their_webhooks_are_sent_as_registered(verify, agent, receiver):
    for task in await agent.server.tasks.list():
        await agent.server.tasks.complete(task.id, book, again=task.begun)
    signed = await received(agent, receiver, "open")
    poll = await agent.repeat("poll of task open")
    assert (signed.json["operation_id"], signed.json["task_id"]) == ("op-1", poll["task_id"])
    assert signed.json["result"]["media_buy_id"] == poll["result"]["media_buy_id"]
    assert verify(signed, agent.then["jwks"])
    legacy = await received(agent, receiver, "hmac")
    text = legacy.headers["x-adcp-timestamp"].encode() + b"." + legacy.body
    digest = hmac.new(b"0123456789abcdef" * 2, text, hashlib.sha256).hexdigest()
    assert legacy.headers["x-adcp-signature"] == f"sha256={digest}"
    pushed = await received(agent, receiver, "a2a")
    assert pushed.headers["x-a2a-notification-token"] == "mine"
    assert pushed.json["task"]["id"] == agent.then["a2a open"]["id"]


@pytest.mark.slow
async def test_the_outbox_dead_letters_and_keys_go_on(verify, agent, receiver):
    webhooks, then = agent.server.webhooks, agent.then
    old_key, new_key = (key["kid"] for key in then["jwks"]["keys"])
    queued = await received(agent, receiver, "queued")
    assert queued.json["task_id"] == agent.reply("task queued")["task_id"]
    assert verify(queued, then["jwks"]) == old_key
    agent.clock.advance(61)
    retried = await received(agent, receiver, "retrying")
    assert retried.json == then["attempts"]["retrying"]
    assert verify(retried, then["jwks"]) == new_key

    [dead], [recorded] = await webhooks.dead_letters(), then["dead letters"]
    assert dead.items() >= (recorded | {"receiver": receiver.origin}).items()
    assert await webhooks.retry(dead["id"])
    assert (await received(agent, receiver, "dead")).json == then["attempts"]["dead"]
    assert (await agent.http.get("/.well-known/jwks.json")).json() == then["jwks"]


async def test_a2a_tasks_and_mcp_sessions_go_on(agent):
    a2a, tasks = A2a(agent.http), [agent.then["a2a ended"], agent.then["a2a open"]]
    assert [await a2a.get(task) for task in tasks] == tasks
    listed = await a2a.result("ListTasks", {})
    assert [task["id"] for task in listed["tasks"]] == [task["id"] for task in tasks]

    _, (last_seen, _), *missed = agent.then["events"]
    headers = agent.then["session"]
    resumed = await agent.http.get("/mcp", headers=headers | {"last-event-id": last_seen})
    assert [[e.id, e.message] for e in EventParser().feed(resumed.content) if e.data] == missed
    async with Rpc(headers=headers) as rpc:
        rpc.shook_hands = True
        call = rpc.build("POST", tool_call("get_products", products_request()))
        assert (await agent.http.send(call)).json()["result"]["structuredContent"]["products"]
    assert (await agent.http.delete("/mcp", headers=headers)).is_success
    assert (await agent.http.delete("/mcp", headers=headers)).status_code == 404


async def test_a_key_of_an_account_with_countries_is_still_that_request(agent):
    changed = agent.then["booked with countries"]["request"] | {"po_number": "booked again"}
    assert code(await agent.call("create_media_buy", changed)) == "IDEMPOTENCY_CONFLICT"
    poll = {"task_id": agent.reply("task countries")["task_id"], "account": changed["account"]}
    assert (await agent.call("get_task_status", poll))["status"] == "submitted"
    other = poll | {"task_id": agent.reply("task open")["task_id"]}
    assert code(await agent.call("get_task_status", other)) == "REFERENCE_NOT_FOUND"


async def test_a_call_that_runs_again_has_its_old_downstream_key(upgrade):
    async def look_up(request, ctx):
        await ctx.store.put("notes", "asked", True)
        return NO_EFFECT

    agent, name = await upgrade("agent", build(reconcile=look_up)), "raised with countries"
    agent.clock.advance(600)
    outcomes = await agent.server.unsettled.list()
    keys = {each.downstream_key for each in outcomes if each.request["po_number"] == name}
    assert code(await agent.repeat(name)) == "SERVICE_UNAVAILABLE"
    [again] = [
        each
        for each in await agent.server.unsettled.list()
        if each not in outcomes and each.request["po_number"] == name
    ]
    assert ({again.downstream_key}, len(again.writes)) == (keys, 1)
