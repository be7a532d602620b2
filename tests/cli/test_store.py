"""`adcp-http store`."""

import asyncio
import json
import sys
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import httpx2
import pytest

from adcp_http.store import Put, open_store
from adcp_http.store.cipher import new_key
from tests.seller.buyer import DISPLAY, GUARANTEED
from tests.support.operating import adcp_http, run_here
from tests.support.receiver import Receiver
from tests.support.rpc import Rpc
from tests.support.samples import ACCOUNT, buy_request
from tests.support.stores import until
from tests.support.worker import Worker

OLD, NEW = "sqlite:///old.db", "sqlite:///new.db"


def run(capsys, *words):
    """With a server that reads the settings afresh, as a new process would."""
    try:
        return run_here(capsys, *words)
    finally:
        sys.modules.pop("fresh", None)


@pytest.fixture
def old_store(monkeypatch):
    Path("fresh.py").write_text("from adcp_http import AdcpServer\nserver = AdcpServer('a', '1')")
    monkeypatch.setenv("MCP_SERVER", "fresh:server")
    monkeypatch.setenv("MCP_STORE_URL", OLD)

    async def fill():
        store = open_store(OLD)
        await store.commit([Put("webhooks/keys", b"private"), Put("expired", b"", 0.001)])
        await store.close()

    asyncio.run(fill())


def test_a_copy_shows_progress_and_gives_json(old_store, capsys):
    status, out, err = run(capsys, "store", "copy", OLD, NEW, "--json")
    copy = json.loads(out)
    assert (status, copy["backup"], copy["target"]) == (0, False, f"sqlite:///{Path.cwd()}/new.db")
    assert copy["records"] >= 1 and "Copying: 100%" in err and "Checking: 100%" in err
    assert "has moved to" in run(capsys, "store", "copy", OLD, NEW)[1]


def test_a_move_to_a_server_says_how_to_keep_the_generated_token(old_store, redis_url, capsys):
    Path(".adcp").mkdir()
    Path(".adcp/token").write_text("generated")
    assert "MCP_AUTH_TOKENS" not in run(capsys, "store", "copy", OLD, NEW)[1]
    said = run(capsys, "store", "copy", NEW, redis_url)[1]
    assert "MCP_AUTH_TOKENS=default:$(cat .adcp/token)" in said


def test_serving_from_a_backup_must_be_asked_for(old_store, capsys):
    assert "is a backup" in run(capsys, "store", "copy", OLD, NEW, "--backup")[1]
    status, _, err = run(capsys, "store", "reopen", NEW)
    assert status == 1 and "would book it again" in err and "add --accept-loss" in err
    for was in "backup", None:
        out = run(capsys, "store", "reopen", NEW, "--accept-loss", "--json")[1]
        assert json.loads(out) == {"was": was}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["copy", "sqlite:///typo.db", NEW], "There is no store at"),
        (["copy", OLD, OLD], "already holds data"),
        (["copy", OLD, "mysql://user:hunter2@host/db"], "Bad store URL"),
        (["copy", OLD, "new.db"], "write sqlite:///path"),
        (["copy", OLD, "sqlite:///old.db/below"], "Cannot use the store"),
        (["reopen", "sqlite:///typo.db"], "There is no store at"),
        (["encrypt"], "Set MCP_ENCRYPTION_KEYS"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(words, said, old_store, capsys):
    status, out, err = run(capsys, "store", *words)
    assert (status, out, err.count("\n")) == (1, "", 1) and said in err and "hunter2" not in err
    assert "already in service" in run(capsys, "store", "reopen", OLD)[1]
    assert [file.name for file in Path().glob("*.db")] == ["old.db"]


def test_keys_are_made_used_and_never_shown(old_store, capsys, monkeypatch):
    first, second = (run(capsys, "store", "new-key")[1].strip() for _ in "12")
    for keys, records in (first, 1), (f"{second}, {first}", 1), (second, 0):
        monkeypatch.setenv("MCP_ENCRYPTION_KEYS", keys)
        status, out, err = run(capsys, "store", "encrypt", "--json")
        assert status == 0 and json.loads(out)["records"] == records, err
    status, out, _ = run(capsys, "check")
    assert status == 0 and second not in out
    monkeypatch.setenv("MCP_ENCRYPTION_KEYS", first)
    status, _, err = run(capsys, "webhooks", "list")
    assert status == 1 and "Add that key" in err and first not in err


class Buyers:
    """They order without pause, and retry each order at every worker that there has ever been."""

    def __init__(self):
        self.urls, self.booked, self.stopping = [], [], False

    async def keep_ordering(self):
        async with Rpc(token="ann-token") as rpc:
            while not self.stopping:
                request = buy_request(packages=[DISPLAY])
                while not (reply := await self._try_everywhere(rpc, request)):
                    await asyncio.sleep(0.05)
                self.booked.append((request, reply))
                await asyncio.sleep(0.03)

    async def _try_everywhere(self, rpc, request):
        for url in self.urls:
            with suppress(httpx2.TransportError):
                reply = await rpc.call("create_media_buy", request, url=url)
                if "adcp_error" not in reply:
                    return reply
                assert reply["adcp_error"]["recovery"] == "transient", reply
        return None

    async def order_more(self):
        enough = len(self.booked) + 8
        await until(lambda: len(self.booked) >= enough)


@pytest.mark.slow
async def test_a_seller_moves_through_every_store_while_buyers_retry(
    tmp_path, postgresql_url, redis_url
):
    settings = {"MCP_AUTH_TOKENS": "ann:ann-token", "MCP_OUTBOUND_LOOPBACK_ONLY": "true"}
    settings |= {"MCP_RATE_LIMIT_MAX": 10**6, "MCP_ENCRYPTION_KEYS": new_key()}
    buyers, workers = Buyers(), []

    async def command(url, *words):
        ran = await asyncio.to_thread(adcp_http, *words, "--json", MCP_STORE_URL=url, **settings)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    async def serve(url):
        worker = Worker(tmp_path, MCP_STORE_URL=url, **settings)
        workers.append(await asyncio.to_thread(running.enter_context, worker))
        buyers.urls.append(worker.url)
        return (await ann.http.get(f"{worker.url}/.well-known/jwks.json")).json()

    async def call(tool, request):
        return await ann.call(tool, request, url=workers[-1].url)

    with ExitStack() as running, Receiver(409) as receiver:
        async with Rpc(token="ann-token") as ann, asyncio.TaskGroup() as group:
            jwks = await serve(OLD)
            login = {"schemes": ["Bearer"], "credentials": "s" * 32}
            hook = {"url": receiver.url, "operation_id": "op-1", "authentication": login}
            order = buy_request(packages=[GUARANTEED], push_notification_config=hook)
            declined = await call("create_media_buy", order)
            await command(OLD, "tasks", "reject", declined["task_id"])
            order |= {"idempotency_key": buy_request()["idempotency_key"]}
            pending = await call("create_media_buy", order)
            await until(lambda: command(OLD, "webhooks", "list"))
            ordering = [group.create_task(buyers.keep_ordering()) for _ in range(3)]

            for source, target in pairwise([OLD, postgresql_url, redis_url, NEW]):
                await buyers.order_more()
                assert not (await command(source, "store", "copy", source, target))["cut_short"]
                assert await serve(target) == jwks
                assert (await ann.http.get(f"{workers[-2].url}/ready")).status_code == 503
                assert "it moved to" in workers[-2].log
            await buyers.order_more()
            buyers.stopping = True
            await asyncio.gather(*ordering)

            for request, reply in [*buyers.booked, (order, pending)]:
                assert await call("create_media_buy", request) == reply | {"replayed": True}
            await command(NEW, "tasks", "approve", pending["task_id"])
            [announced] = await asyncio.to_thread(receiver.wait)
            assert announced.headers["authorization"] == f"Bearer {login['credentials']}"
            [dead] = await command(NEW, "webhooks", "list")
            assert dead["task_id"] == declined["task_id"]

            listed, page = [], {"max_results": 100}
            while page:
                request = {"account": ACCOUNT, "status_filter": ["pending_creatives"]}
                reply = await call("get_media_buys", request | {"pagination": page})
                listed += [buy["media_buy_id"] for buy in reply["media_buys"]]
                page = (cursor := reply["pagination"].get("cursor")) and page | {"cursor": cursor}
            made = [reply for _, reply in buyers.booked] + [announced.json["result"]]
            assert sorted(listed) == sorted(reply["media_buy_id"] for reply in made)
