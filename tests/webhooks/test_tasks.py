"""From a finished task to its buyer's receiver, through real workers."""

import asyncio
import random
import threading
from collections import defaultdict
from contextlib import ExitStack

import pytest

from adcp_http import AdcpError, AdcpServer, AuthInfo, HttpTransportOptions, create_app
from adcp_http.core.protocol import schemas
from tests.support import samples
from tests.support.receiver import Receiver
from tests.support.rpc import Rpc
from tests.support.signing import verify_webhook
from tests.support.stores import until
from tests.support.worker import Worker
from tests.webhooks import agent

TOKEN = "token-of-acme"


def seller(store_url):
    server = AdcpServer(name="Acme Sales!", version="1", store=store_url)
    server.tool(rerunnable=True)(agent.create_media_buy)
    return server


def worker(folder, store_url):
    return Worker(
        folder,
        MCP_SERVER="tests.webhooks.agent:server",
        MCP_STORE_URL=store_url,
        MCP_AUTH_TOKENS=f"acme:{TOKEN}",
        MCP_OUTBOUND_LOOPBACK_ONLY="true",
        MCP_OUTBOUND_TIMEOUT_SECONDS=2,
        MCP_WEBHOOK_FIRST_RETRY_SECONDS=0.05,
    )


async def submit(rpc, url, operation_id="op", **fields):
    config = {"url": url, "operation_id": operation_id}
    request = samples.buy_request(push_notification_config=config, **fields)
    return await rpc.call("create_media_buy", request)


@pytest.mark.slow
async def test_a_task_ended_while_no_worker_runs_is_announced_by_the_next(tmp_path, sqlite_url):
    approver, context = seller(sqlite_url), {"name": "café", "n": 1.0}
    with Receiver(503, 503) as receiver, worker(tmp_path, sqlite_url) as running:
        async with Rpc(running.url, token=TOKEN) as rpc:
            task = await submit(rpc, receiver.url, context=context)
            jwks = (await rpc.http.get(f"{running.url}/.well-known/jwks.json")).json()
        running.kill()
        await approver.tasks.complete(task["task_id"], samples.buy_reply(media_buy_id="mb_1"))
        await approver.close()
        running.start()
        [received] = await asyncio.to_thread(receiver.wait)
    assert '{"name":"café","n":1.0}'.encode() in received.body
    assert received.json["task_id"] == task["task_id"]
    assert received.json["result"]["media_buy_id"] == "mb_1"
    assert [request.body for request in receiver.requests] == [received.body] * 3
    assert all(verify_webhook(request, jwks) for request in receiver.requests)


@pytest.mark.parametrize("ending", ["complete", "fail", "reject"])
def test_a_script_that_ends_a_task_tries_its_webhook_before_it_exits(monkeypatch, ending):
    async def script():
        hook = {"url": receiver.url, "operation_id": "op"}
        request = samples.buy_request(push_notification_config=hook)
        task = await server.invoke("create_media_buy", request, AuthInfo("acme"))
        result = samples.buy_reply() if ending == "complete" else AdcpError("TERMS_REJECTED", "No")
        await getattr(server.tasks, ending)(task.structured_content["task_id"], result)

    monkeypatch.setenv("MCP_OUTBOUND_LOOPBACK_ONLY", "true")
    server = seller("memory://")
    with Receiver() as receiver:
        asyncio.run(script())
        [received] = receiver.accepted
    assert received.json["status"].startswith(ending)
    asyncio.run(server.close())


async def test_a_worker_that_stops_first_tries_what_is_due(monkeypatch):
    monkeypatch.setattr("adcp_http.webhooks.service.LAST_ATTEMPT_SECONDS", 60)
    monkeypatch.setenv("MCP_OUTBOUND_LOOPBACK_ONLY", "true")
    server = seller("memory://")
    server.webhooks.start()
    with Receiver() as receiver:
        hook = {"url": receiver.url, "operation_id": "op"}
        request = samples.buy_request(push_notification_config=hook)
        task = await server.invoke("create_media_buy", request, AuthInfo("acme"))
        await server.tasks.complete(task.structured_content["task_id"], samples.buy_reply())
        await server.close()
        assert len(receiver.accepted) == 1


class Saboteur:
    """Fails each webhook twice, and sometimes kills every worker while an attempt is open."""

    def __init__(self, workers, kills):
        self.workers, self.kills = workers, kills
        self.tries, self.killed = defaultdict(int), threading.Event()
        self.chance, self.lock = random.Random(6), threading.Lock()

    def __call__(self, received):
        with self.lock:
            self.tries[received.json["task_id"]] += 1
            if self.kills and not self.killed.is_set() and self.chance.random() < 0.2:
                self.kills -= 1
                for victim in self.workers:
                    victim.kill()
                self.killed.set()
                return 500
            return 503 if self.tries[received.json["task_id"]] <= 2 else 200

    async def revive(self):
        while True:
            await until(self.killed.is_set)
            await asyncio.gather(*[asyncio.to_thread(victim.start) for victim in self.workers])
            self.killed.clear()


@pytest.mark.slow
async def test_every_finished_task_is_announced_despite_kills_and_failures(tmp_path, store_url):
    approver = seller(store_url)
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(tmp_path, store_url)) for _ in "12"]
        saboteur = Saboteur(workers, kills=5)
        receiver = stack.enter_context(Receiver(answer=saboteur))
        async with Rpc(*[each.url for each in workers], token=TOKEN) as rpc:
            tasks = [(await submit(rpc, receiver.url, f"op{n}"))["task_id"] for n in range(60)]
            jwks = (await rpc.http.get(f"{workers[0].url}/.well-known/jwks.json")).json()
        reviving = asyncio.create_task(saboteur.revive())
        try:
            for task in tasks[:50]:
                await approver.tasks.complete(task, samples.buy_reply())
            for task in tasks[50:]:
                await approver.tasks.fail(task, AdcpError("BUDGET_TOO_LOW", "Too low"))
            await until(lambda: len({sent.json["task_id"] for sent in receiver.accepted}) == 60)
            assert await approver.webhooks.dead_letters() == []
        finally:
            await until(lambda: not saboteur.killed.is_set())
            reviving.cancel()
            await approver.close()

    assert saboteur.kills == 0
    assert all(verify_webhook(request, jwks) for request in receiver.requests)
    assert len({request.body for request in receiver.requests}) == 60
    assert len({request.json["idempotency_key"] for request in receiver.requests}) == 60
    told = {request.json["task_id"]: request.json["status"] for request in receiver.accepted}
    assert [told[task] for task in tasks] == ["completed"] * 50 + ["failed"] * 10


@pytest.fixture
async def app():
    options = HttpTransportOptions(auth_tokens={"acme": TOKEN}, allowed_hosts="seller.test")
    app = create_app(seller("memory://"), options)
    yield app
    await app.server.close()


async def test_by_default_a_webhook_to_a_private_address_opens_no_task(app):
    async with Rpc(app=app, token=TOKEN) as rpc:
        error = (await submit(rpc, "https://10.0.0.1/hook"))["adcp_error"]
    assert error["field"].startswith("push_notification_config")
    assert "public internet" in error["message"]
    assert await app.server.tasks.list() == []


async def test_a_buyer_finds_the_key_from_the_capabilities(app):
    async with Rpc("https://seller.test", app=app) as rpc:
        declared = await rpc.call("get_adcp_capabilities")
        brand = (await rpc.http.get(declared["identity"]["brand_json_url"])).json()
        [entry] = [each for each in brand["agents"] if each["url"] == "https://seller.test/mcp"]
        jwks = (await rpc.http.get(entry["jwks_uri"])).json()
    for release in ("3.0", "3.1", "3.2"):
        schemas.validator(release, "brand.json").validate(brand)
    assert jwks == await app.server.webhooks.jwks()
    assert declared["webhook_signing"]["profile"] == "adcp/webhook-signing/v1"
    assert declared["webhook_signing"]["delivery_retry_horizon_seconds"] == 86_400
