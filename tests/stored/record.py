"""Pins what this release stores, in a new folder: `python -m tests.stored.record FOLDER`.

For each of three agents it writes the records, and the calls that made and read them. It also
writes how each store lays records out. A folder is never written again.
"""

import asyncio
import json
import math
import os
import re
import shutil
import sqlite3
import string
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote_from_bytes

from adcp_http import AdcpError, AuthInfo
from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.creatives import verdicts
from adcp_http.seller.delivery.recording import record_delivery
from adcp_http.seller.media_buys import orders
from tests.seller.buyer import AUCTION, DISPLAY, GUARANTEED, banner
from tests.seller.test_notifications import echo
from tests.stored import office
from tests.stored.agent import book, build
from tests.support.a2a import A2a, serving
from tests.support.governance import GovernanceAgent
from tests.support.mail import Mailbox
from tests.support.receiver import Receiver
from tests.support.rpc import EventParser, Rpc, tool_call
from tests.support.samples import ACCOUNT, buy_request, products_request
from tests.support.services import PostgresServer, RedisServer
from tests.support.stores import until

IN_GERMANY = ACCOUNT | {"brand": {"domain": "buyer.example", "countries": ["DE", "AT"]}}
PLAIN = string.punctuation.replace("%", "") + " "


class Recording:
    def __init__(self, server, receiver):
        self.server = server
        self.facts = {"receiver": receiver.origin}

    async def call(self, name, tool, request):
        reply = (await self.server.invoke(tool, request, AuthInfo("ann"))).structured_content
        self.facts[name] = {"tool": tool, "request": request, "reply": reply}
        return reply

    def save(self, path, redis, namespace):
        """A line is a key, its seconds left, whether Redis lists it, and its value."""
        prefix, lines = f"{namespace}:record:", []
        for name in sorted(redis.keys(prefix + "*")):
            key, left = name.decode().removeprefix(prefix), redis.pttl(name)
            listed = "unlisted" if redis.zscore(f"{namespace}:index", key) is None else "listed"
            value = quote_from_bytes(redis.get(name), PLAIN)
            seconds = "-" if left < 0 else math.ceil(left / 1000)
            lines.append(f"{key}\t{seconds}\t{listed}\t{value}\n")
        path.with_suffix(".tsv").write_text("".join(lines))
        facts = {"time": time.time()} | self.facts
        rows = (f"{json.dumps(name)}: {json.dumps(fact)}" for name, fact in facts.items())
        path.with_suffix(".json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


def key_for(name):
    return f"a-key-of-some-length-{name.replace(' ', '-')}"


async def use_the_agent(recording, http, receiver, redis):
    server, facts = recording.server, recording.facts

    async def buy(name, **changes):
        request = buy_request(key_for(name), po_number=name, **changes)
        return await recording.call(name, "create_media_buy", request)

    async def task(name, authentication=None, **changes):
        hook = {"url": f"{receiver.origin}/{name.split()[1]}", "operation_id": "op-1"}
        hook |= {"authentication": authentication} if authentication else {}
        return (await buy(name, push_notification_config=hook, **changes))["task_id"]

    async def cut_short(request, ctx):
        raise ConnectionError

    await buy("expired")
    for name in redis.keys("agent:record:reply/*"):
        redis.delete(name)  # As Redis does after a day.
    await buy("booked")
    await buy("booked in sandbox", account=ACCOUNT | {"sandbox": True})
    await buy("booked with countries", account=IN_GERMANY)
    await buy("raised")
    await buy("raised with countries", account=IN_GERMANY)
    await recording.call("read", "get_products", products_request(idempotency_key=key_for("read")))

    await server.shared.put("stock/é", "pre roll", {"left": 3}, index={"open": True, "tier": 1})
    await server.shared.put("stock/é", "x" * 400, [1.5, None, "ü"], index={"tier": 2}, ttl=3600)

    await task("task open")
    await task("task hmac", {"schemes": ["HMAC-SHA256"], "credentials": "0123456789abcdef" * 2})
    await task("task countries", account=IN_GERMANY)
    await server.tasks.report_progress(await task("task working"), 40, "Checking")
    with suppress(Exception):
        await server.tasks.complete(await task("task begun"), cut_short)
    await server.tasks.fail(await task("task dead"), AdcpError("POLICY_VIOLATION", "No"))
    await server.webhooks.drain()
    await until(server.webhooks.dead_letters)
    await server.tasks.reject(await task("task retrying"), AdcpError("TERMS_REJECTED", "Too low"))
    await server.webhooks.drain()
    await until(lambda: [each.status for each in receiver.requests] == [409, 503])
    await server.webhooks.rotate_key()
    facts["jwks"] = await server.webhooks.jwks()
    facts["dead letters"] = await server.webhooks.dead_letters()
    facts["attempts"] = {each.url.rpartition("/")[2]: each.json for each in receiver.requests}

    a2a, hook = A2a(http), {"url": f"{receiver.origin}/a2a", "token": "mine"}
    order = buy_request(key_for("a2a"), po_number="task over A2A")
    facts["a2a open"] = await a2a.send("create_media_buy", order, hook=hook)
    order = buy_request(key_for("a2a ended"), po_number="booked over A2A")
    facts["a2a ended"] = await a2a.wait(await a2a.send("create_media_buy", order, at_once=True))

    async with Rpc(token="ann-token") as rpc:
        rpc.http = http
        await rpc.initialize()
        response = await rpc.post(tool_call("get_products", products_request(), progressToken=1))
        facts["session"] = rpc.headers
        facts["events"] = [[e.id, e.message] for e in EventParser().feed(response.content)]
        await asyncio.sleep(0.5)
        await server.webhooks.close()
        with patch.object(type(server.webhooks), "send_now"):  # As if it died after the commit.
            await server.tasks.complete(await task("task queued"), book)
        for name in [name for name in facts if name.startswith("task ")]:
            poll = {"task_id": facts[name]["reply"]["task_id"], "include_result": True}
            await recording.call(f"poll of {name}", "get_task_status", poll)

        facts["died"] = {"request": buy_request(key_for("died"), po_number="died")}
        dying = server.invoke("create_media_buy", facts["died"]["request"], AuthInfo("ann"))
        recording.running = asyncio.create_task(dying)
        await until(lambda: redis.keys("agent:record:lease/*"))


async def use_the_seller(recording, receiver):
    seller = recording.server

    async def change(name, tool, **request):
        reply = await recording.call(name, tool, {"idempotency_key": key_for(name)} | request)
        assert "adcp_error" not in reply, reply
        return reply

    async def buy(name, *packages, **changes):
        order = buy_request(key_for(name), packages=list(packages), **changes)
        return await change(name, "create_media_buy", **order)

    terms = {"billing": "operator", "payment_terms": "net_30"}
    await change("account", "sync_accounts", accounts=[ACCOUNT | terms])
    await change("creatives", "sync_creatives", account=ACCOUNT, creatives=[banner("spare")])
    targeting = {"targeting_overlay": {"geo_countries": ["US"]}}
    running = await buy("running", DISPLAY | targeting | {"creatives": [banner()]})
    id, package = running["media_buy_id"], running["packages"][0]["package_id"]
    figures = {"impressions": 2000, "clicks": 7}
    await record_delivery(seller, package, time.strftime("%F", time.gmtime()), figures)
    period = {"start": "2027-01-01T00:00:00Z", "end": "2027-01-02T00:00:00Z"}
    feedback = {"measurement_period": period, "performance_index": 1.2}
    await change("feedback", "provide_performance_feedback", media_buy_id=id, **feedback)
    later = await buy("later", DISPLAY | {"creatives": [banner("bad", name="Bad")]},
                      start_time="2098-01-01T00:00:00Z")  # fmt: skip
    await verdicts.review_creative(seller, later["media_buy_id"], "bad", "rejected", "Off brand")
    ended = (await buy("to cancel", AUCTION | {"bid_price": 9}))["media_buy_id"]
    await change("cancel", "update_media_buy", account=ACCOUNT, media_buy_id=ended, canceled=True)
    await buy("with countries", DISPLAY, account=IN_GERMANY | {"operator": "de.example"})
    approved = await orders.approve(seller, (await buy("approved", GUARANTEED))["task_id"])
    more = [{"package_id": approved["packages"][0]["package_id"], "budget": 20000}]
    held = {"account": ACCOUNT, "media_buy_id": approved["media_buy_id"], "packages": more}
    await change("waiting change", "update_media_buy", **held)
    hook = {"url": f"{receiver.origin}/order", "operation_id": "op-1"}
    await buy("waiting order", GUARANTEED | {"budget": 9000}, push_notification_config=hook)

    ids = [id, later["media_buy_id"], ended, approved["media_buy_id"]]
    for tool, request in {
        "get_media_buys": {"account": ACCOUNT, "media_buy_ids": ids, "include_history": 10},
        "get_media_buy_delivery": {"account": ACCOUNT, "media_buy_ids": [id]},
        "list_creatives": {"account": ACCOUNT, "include_assignments": True},
        "list_accounts": {},
    }.items():
        assert "adcp_error" not in await recording.call(tool, tool, request)


async def write_layouts(folder, postgresql):
    file = Path(tempfile.mkdtemp(), "adcp.db")
    for url in (f"sqlite:///{file}", postgresql.url):
        server = build()
        async with serving(server, store_url=url):
            await server.shared.get("any", "thing")
    with closing(sqlite3.connect(file)) as database:
        names = ("journal_mode", "application_id", "user_version")
        lines = [f"PRAGMA {n} = {database.execute(f'PRAGMA {n}').fetchone()[0]}" for n in names]
        lines += [sql for (sql,) in database.execute("SELECT sql FROM sqlite_master") if sql]
    (folder / "sqlite.sql").write_text("".join(f"{line};\n" for line in lines))
    command = [postgresql._program("pg_dump"), "-On", "adcp", "--inserts", postgresql.url]
    dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    noise = r"(?m)^(--.*|SET .*|SELECT pg_catalog.*|\\.*|)\n"
    (folder / "postgresql.sql").write_text(re.sub(noise, "", dump))


async def record_the_office(folder, store):
    """It is saved once it has shut down, and so has written all that it counts in batches."""
    with Receiver(answer=echo) as receiver, GovernanceAgent(Path.cwd()) as governor:
        os.environ["SSL_CERT_FILE"] = str(governor.certificate)
        recording = Recording(office.build(folder, Mailbox()), receiver)
        key, url = office.new_signer(recording.facts), f"{store.url}?namespace=office"
        settings = office.settings(recording.facts)
        with_ad_server = office.build(folder, Mailbox(), office.AdServer())
        async with serving(with_ad_server, store_url=url, **settings):
            await office.bill_from_an_ad_server(with_ad_server)
        async with serving(recording.server, store_url=url, **settings) as http:
            await office.use_the_office(recording, http, receiver, governor, key)
        recording.save(folder / "office", store.client(), "office")


async def main(folder):
    folder.mkdir()
    shutil.copy(EXAMPLE_CATALOGUE, folder)
    options = {"lease_seconds": 1, "call_timeout_seconds": 2, "webhook_first_retry_seconds": 60}
    with RedisServer() as store, PostgresServer() as postgresql, Receiver(409, 503) as receiver:
        redis = store.client()
        await write_layouts(folder, postgresql)
        await record_the_office(folder, store)
        recording = Recording(Seller(SellerOptions(trusted_buyers=["ann"])), receiver)
        async with serving(recording.server, store_url=f"{store.url}?namespace=seller"):
            await use_the_seller(recording, receiver)
            recording.save(folder / "seller", redis, "seller")
        recording = Recording(build(), receiver)
        url = f"{store.url}?namespace=agent"
        async with serving(recording.server, store_url=url, **options) as http:
            await use_the_agent(recording, http, receiver, redis)
            recording.save(folder / "agent", redis, "agent")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    os.chdir(tempfile.mkdtemp())
    asyncio.run(main(target))
