import asyncio
import json

import pytest

from adcp_http import AdcpError, AdcpServer, HttpTransportOptions, account_id_of, create_app, new_id
from adcp_http.store import Delete, scan_all
from adcp_http.webhooks.outbox import count_webhooks
from tests.support import samples
from tests.support.a2a import A2a
from tests.support.receiver import Receiver
from tests.support.rpc import Rpc
from tests.support.stores import until

pytestmark = pytest.mark.usefixtures("at_once")

LOGIN = {"schemes": ["Bearer"], "credentials": "hook-secret-" * 4}


@pytest.fixture
def hook():
    with Receiver(answer=lambda _: 503) as receiver:
        yield {"url": receiver.url, "authentication": LOGIN}


class Agent:
    def __init__(self, store, hook=None, resolver=None):
        self.server = server = AdcpServer("acme", "1", store=store, resolve_account=resolver)
        self.buyers, self.booked, self.gate = server.buyers, [], None

        @server.tool
        async def create_media_buy(request, ctx):
            ext, buy = request.get("ext", {}), samples.buy_reply()
            if "wait" in ext:
                return await ctx.submit("Waiting", state="our margin")
            self.booked.append(ctx.auth_info.principal)
            if "crash" in ext:
                raise RuntimeError("The ad server hung up")
            listing = {"scopes": ["all"], "facets": {"kind": "a"}, "sort": {"id": "1"}}
            document = buy | {"hook": hook}
            await ctx.store.put(
                "buys", buy["media_buy_id"], document, index={"a": 1}, listing=listing
            )
            if "tell" in ext:
                await ctx.send_webhook(hook, {"news": "booked"})
            return buy

        @server.tool(rerunnable=True)
        async def sync_creatives(request, ctx):
            self.gate = asyncio.Event()
            await self.gate.wait()
            await ctx.store.put("creatives", "late", {})
            return {"creatives": []}

        options = {"auth_tokens": {"fixed": "secret"}, "outbound_loopback_only": True}
        self.app = create_app(server, HttpTransportOptions(**options))

    async def client(self, name):
        return Rpc(app=self.app, token=(await self.buyers.add(name)).token)

    async def rows(self):
        return {key: value async for key, value in scan_all(self.server.store, "")}


@pytest.fixture
async def agent():
    yield (agent := Agent("memory://"))
    await agent.app.close()


async def test_export_and_erase_take_all_of_one_buyer_and_nothing_of_another(store_url, hook):
    agent = Agent(store_url, hook)
    async with agent.app.lifespan():
        for name in "nike", "nike2":
            rpc = await agent.client(name)
            buy = await rpc.call("create_media_buy", samples.buy_request(ext={"tell": 1}))
            task = await rpc.call("create_media_buy", samples.buy_request(ext={"wait": 1}))
            await agent.server.tasks.reject(task["task_id"], AdcpError("TERMS_REJECTED", "No"))
            rpc.http.base_url = "http://localhost"
            a2a = A2a(rpc.http, caller=None)
            a2a.headers |= rpc.headers
            await a2a.send("create_media_buy", samples.buy_request())
            await rpc.initialize()

        other = await agent.buyers.export("nike2")
        assert other["documents"]["buys"][buy["media_buy_id"]]["hook"]["url"] == hook["url"]
        assert [(each["task_id"], each["status"]) for each in other["tasks"]] == [
            (task["task_id"], "rejected")
        ]
        assert [each["payload"]["news"] for each in other["webhooks"]] == ["booked"]
        assert len(other["a2a_tasks"]) == 1 and other["buyer"]["status"] == "active"
        assert "hook-secret" not in json.dumps(other) and "our margin" not in json.dumps(other)

        erasure = await agent.buyers.erase("nike")
        assert (
            erasure.erased.items()
            >= {"webhooks": 1, "tasks": 1, "a2a_tasks": 1, "sessions": 1}.items()
        )
        assert any("backups" in sentence for sentence in erasure.kept)
        left = {
            key.split("/")[0]
            for key, value in (await agent.rows()).items()
            if b"nike" in (key.encode() + value).replace(b"nike2", b"")
        }
        assert left - {"mcp"} == {"buyers", "actions"}  # The count of its sessions expires.
        assert await count_webhooks(agent.server.store, "nike") == 0
        assert (await agent.buyers.get("nike")).status == "erased"
        after = await agent.buyers.export("nike2")
        assert all(after[part] == other[part] for part in ("documents", "tasks", "a2a_tasks"))
        assert not any((await agent.buyers.erase("nike")).erased.values())


@pytest.mark.parametrize("ending", ["revoke", "erase"])
async def test_a_name_that_is_added_again_cannot_book_an_old_key_twice(agent, ending):
    request = samples.buy_request()
    first = await (await agent.client("nike")).call("create_media_buy", request)
    await getattr(agent.buyers, ending)("nike")
    rpc = await agent.client("nike")
    assert (await rpc.call("create_media_buy", request))["media_buy_id"] == first["media_buy_id"]
    [spent] = [key for key in await agent.rows() if key.startswith("spent/")]
    await agent.server.store.commit([Delete(spent.replace("spent/", "reply/"))])  # as it expires
    late = await rpc.call("create_media_buy", request)
    assert late["adcp_error"]["code"] == "IDEMPOTENCY_EXPIRED" and agent.booked == ["nike"]


async def open_account(reference, ctx):
    if not (account := await ctx.store.get("accounts", account_id_of(reference))):
        account = {"account_id": new_id("acct")}
        await ctx.store.put("accounts", account_id_of(reference), account)
    return account


@pytest.mark.parametrize("ext", [{}, {"crash": 1}])
async def test_nor_can_it_if_its_account_then_gets_a_new_id(ext):
    agent, request = Agent("memory://", resolver=open_account), samples.buy_request(ext=ext)
    async with agent.app.lifespan():
        rpc = await agent.client("nike")
        await rpc.call("create_media_buy", request)
        for unknown in await agent.server.unsettled.list():
            await agent.server.unsettled.accept(unknown.id, samples.buy_reply())
        assert (await rpc.call("create_media_buy", request))["replayed"]
        await agent.buyers.erase("nike")
        rpc = await agent.client("nike")
        late = await rpc.call("create_media_buy", request)
        assert late["adcp_error"]["code"] == "IDEMPOTENCY_EXPIRED" and agent.booked == ["nike"]

        elsewhere = samples.ACCOUNT | {"operator": "other.example"}
        request = samples.buy_request(request["idempotency_key"], account=elsewhere)
        assert "media_buy_id" in await rpc.call("create_media_buy", request)


async def test_what_is_in_the_way_is_named_and_nothing_changes(agent):
    rpc = await agent.client("nike")
    task = await rpc.call("create_media_buy", samples.buy_request(ext={"wait": 1}))
    await rpc.call("create_media_buy", samples.buy_request(ext={"crash": 1}))
    [unknown] = await agent.server.unsettled.list()

    @agent.buyers.before_erase
    async def owes(name):
        return f"{name} owes money"

    with pytest.raises(ValueError, match=f"{task['task_id']}.*{unknown.id}.*nike owes money"):
        await agent.buyers.erase("nike")
    assert (await agent.buyers.get("nike")).status == "active"
    assert [each["id"] for each in (await agent.buyers.export("nike"))["unknown_outcomes"]] == [
        unknown.id
    ]
    with pytest.raises(ValueError, match="MCP_AUTH_TOKENS"):
        await agent.buyers.erase("fixed")
    for work in agent.buyers.erase, agent.buyers.export:
        with pytest.raises(LookupError, match="Nothing is held for 'nkie'"):
            await work("nkie")


async def test_an_erasure_waits_for_a_call_that_is_running(agent):
    rpc = await agent.client("nike")
    request = samples.buy_request()
    creative = {"creative_id": "c", "name": "c", "format_kind": "image", "assets": {}}
    arguments = {name: request[name] for name in ("idempotency_key", "account")}
    call = asyncio.create_task(rpc.call("sync_creatives", arguments | {"creatives": [creative]}))
    await until(lambda: agent.gate or (call.done() and pytest.fail(str(call.result()))))
    erasing = asyncio.create_task(agent.buyers.erase("nike"))
    await asyncio.wait([erasing], timeout=0.1)
    agent.gate.set()
    assert (await erasing).erased["documents"] == 1 and "adcp_error" not in await call


async def test_a_hook_that_fails_leaves_the_documents_for_another_try(agent):
    await agent.server.store_for("jwt:x#1").put("notes", "a", 1)
    faults = [OSError("The ad server is down")]

    @agent.buyers.on_erase
    async def erase_ours(name):
        if faults:
            raise faults.pop()
        return [f"Invoice {await agent.server.store_for(name).get('notes', 'a')}"]

    with pytest.raises(OSError, match="is down"):
        await agent.buyers.erase("jwt:x#1")
    assert (await agent.buyers.get("jwt:x#1")).status == "revoked"
    erasure = await agent.buyers.erase("jwt:x#1")
    assert (erasure.kept[0], erasure.erased["documents"]) == ("Invoice 1", 1)
    with pytest.raises(TypeError, match="async def"):
        agent.buyers.on_export(lambda name: {})
