"""Mixed traffic for ten minutes, to show that memory and descriptors stay flat.

One worker is a small agent, for the transports, and the other is the reference seller.

python -m benchmarks.soak [--seconds 600] [--rate 60]
"""

import argparse
import asyncio
import itertools
import random
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from statistics import median

import httpx2
import psutil

from adcp_http.seller import Seller
from benchmarks.shopping import PAGES, shopper
from tests.operations import agent
from tests.operations.agent import METRICS_TOKEN, SETTINGS, TOKEN
from tests.seller.buyer import DISPLAY, GUARANTEED, banner
from tests.support.a2a import A2a, state_of
from tests.support.console import Desk, add_operators
from tests.support.operating import Served, scrape
from tests.support.receiver import Receiver
from tests.support.rpc import Rpc, events, messages_in, tool_call
from tests.support.samples import buy_reply, buy_request, products_request

STRETCHES = 10
SLACK_MIB, SLACK_DESCRIPTORS = 2, 5
SHARES = 7, 1  # Of the visits: the small agent's, and the seller's, which are longer.
ROW = "agent {:6.1f} MiB {:4.0f} descriptors, seller {:6.1f} MiB {:4.0f} descriptors"
# Short lives, so that what is kept on purpose also expires within the run.
LIVES = {"MCP_SESSION_IDLE_SECONDS": 30, "MCP_EVENT_SECONDS": 30, "MCP_A2A_TASK_SECONDS": 30}


class Visits:
    """What one client does, from connecting to hanging up. Each checks its answers."""

    def __init__(self, worker, approver, receiver):
        self.worker, self.approver, self.receiver = worker, approver, receiver
        self.token = TOKEN

    async def reads(self, rpc):
        for _ in range(10):
            assert (await rpc.call("get_products", products_request()))["products"]

    async def booking_and_replay(self, rpc):
        request = buy_request()
        assert (await rpc.call("create_media_buy", request))["media_buy_id"]
        assert (await rpc.call("create_media_buy", request))["replayed"]

    async def session_with_progress(self, rpc):
        await rpc.initialize()
        call = tool_call("get_products", products_request(ext={"progress": "x"}), progressToken=1)
        assert len(messages_in(await rpc.post(call))) == 2
        assert (await rpc.delete()).status_code == 200

    async def abandoned_stream(self, rpc):
        await rpc.initialize()
        async with rpc.stream() as stream:
            assert stream.status_code == 200
            await asyncio.sleep(1)

    async def legacy_sse(self, rpc):
        async with rpc.http.stream("GET", f"{self.worker.url}/sse", headers=rpc.headers) as stream:
            assert (await anext(events(stream))).name == "endpoint"

    async def a2a(self, rpc):
        client = A2a(rpc.http)
        client.headers |= {"Authorization": f"Bearer {TOKEN}"}
        assert state_of(await client.send("create_media_buy", buy_request())) == "completed"

    async def task_with_webhook(self, rpc):
        hook = {"url": self.receiver.url, "operation_id": "soak"}
        request = buy_request(push_notification_config=hook, ext={"hand_off": True})
        task = await rpc.call("create_media_buy", request)
        await self.approver.tasks.complete(task["task_id"], buy_reply())

    async def mistakes(self, rpc):
        code = f"CODE_{random.getrandbits(40)}"
        assert (await rpc.call("get_products", products_request(ext={"error": code})))["errors"]
        assert (await rpc.call("create_media_buy", {"packages": 1}))["errors"]
        refused = await rpc.post(tool_call(code), headers={"authorization": f"Bearer {code}"})
        assert refused.status_code == 401

    async def half_a_request(self, rpc):
        _, writer = await asyncio.open_connection("127.0.0.1", self.worker.port)
        writer.write(b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        writer.close()

    async def monitoring(self, rpc):
        assert (await rpc.http.get(f"{self.worker.url}/ready")).status_code == 200
        await scrape(rpc.http, self.worker.url, METRICS_TOKEN)
        assert (await rpc.call("get_media_buys"))["media_buys"] == []


class SellerVisits:
    """What a stored buyer with a limit does at the reference seller, and what its operator does."""

    def __init__(self, worker, seller, receiver, token, browser):
        self.worker, self.seller, self.receiver = worker, seller, receiver
        self.token, self._browser = token, browser
        self._serial, self._job = itertools.count(), asyncio.Lock()

    def _buyer(self, rpc):
        return shopper(self.seller, rpc, random.choice(["MCP", "A2A"]))

    async def searches(self, rpc):
        buyer = self._buyer(rpc)
        assert await buyer.found(f"video for {random.getrandbits(40)}")
        assert await buyer.refusal("get_products", buying_mode="auction")
        await buyer.listed()
        await buyer.call("list_creatives")

    async def order_with_a_creative(self, rpc):
        buyer, creative = self._buyer(rpc), banner(f"c{random.getrandbits(40)}")
        await buyer.call("sync_creatives", creatives=[creative])
        assigned = [{"creative_id": creative["creative_id"]}]
        buy = await buyer.buy(DISPLAY | {"creative_assignments": assigned})
        assert await buyer.delivery(buy)
        assert "adcp_error" not in await buyer.update(buy, canceled=True)

    async def approved_order_with_webhook(self, rpc):
        """Each takes the stock of a day, and gives it back."""
        day = datetime.now(UTC).date() + timedelta(2 + next(self._serial) % 300)
        flight = {"start_time": f"{day}T00:00:00Z", "end_time": f"{day}T23:59:59Z"}
        hook = {"url": self.receiver.url, "operation_id": "soak"}
        buyer, desk = shopper(self.seller, rpc), Desk(self._browser, "")
        task = await buyer.buy(GUARANTEED, push_notification_config=hook, **flight)
        await desk.go(f"/tasks/{task['task_id']}")
        await desk.press("Approve")
        assert (await desk.press("Yes, approve")).status == 200
        done = await rpc.call(
            "get_task_status", {"task_id": task["task_id"], "include_result": True}
        )
        assert "adcp_error" not in await buyer.update(done["result"], canceled=True)

    async def proposal(self, rpc):
        buyer = self._buyer(rpc)
        # A brief that is repeated gets the same proposal.
        held = await buyer.held(f"Video and podcasts, for ${12_000 + next(self._serial)}")
        if random.getrandbits(1):
            assert "media_buy_id" in (bought := await buyer.accept(held)), bought
        else:
            assert await buyer.decline(held)

    async def console_page(self, rpc):
        assert (await self._browser.get(f"/console{random.choice(PAGES)}")).status_code == 200

    async def job(self, rpc):
        async with self._job:
            page = await (desk := Desk(self._browser, "")).go("/jobs")
            [form] = [each for each in page.forms if "keep_orders_current" in each.action]
            assert (await desk.send(form)).status < 500  # Its own schedule may have come first.


async def soak(everyone, seconds, rate):
    """Returns the visits made, those that failed, and each stretch's MiB and descriptors."""
    processes = [psutil.Process(each.worker.process.pid) for each in everyone]
    made, failed, stretches = Counter(), Counter(), []

    async def visit(visits):
        kind = random.choice([name for name in vars(type(visits)) if name[0] != "_"])
        try:
            async with Rpc(visits.worker.url, token=visits.token) as rpc:
                rpc.http.base_url = visits.worker.url
                await getattr(visits, kind)(rpc)
            made[kind] += 1
        except (AssertionError, KeyError, OSError, httpx2.HTTPError) as error:
            failed[f"{kind}: {error!r:.200}"] += 1

    async with asyncio.TaskGroup() as running:
        for number in range(1, STRETCHES + 1):
            samples, end = [], time.monotonic() + seconds / STRETCHES
            while time.monotonic() < end:
                running.create_task(visit(*random.choices(everyone, SHARES)))
                sizes = [(each.memory_info().rss / 2**20, each.num_fds()) for each in processes]
                samples.append(sizes[0] + sizes[1])
                await asyncio.sleep(1 / rate)
            stretches.append([median(column) for column in zip(*samples, strict=True)])
            print(f"{number * seconds / STRETCHES:5.0f} s ", ROW.format(*stretches[-1]), flush=True)
    return made, failed, stretches


async def run(small, large, receiver, seconds, rate):
    approver = agent.build(f"sqlite:///{small.folder}/.adcp/store.db")
    seller = Seller(store=f"sqlite:///{large.folder}/.adcp/store.db")
    await add_operators(seller.operators)
    token = (await seller.buyers.add("nike", limit="100000/minute")).token
    how = {"follow_redirects": True, "timeout": 60, "limits": httpx2.Limits(keepalive_expiry=1)}
    async with httpx2.AsyncClient(base_url=large.url, trust_env=False, **how) as browser:
        await Desk(browser, "").sign_in()
        selling = SellerVisits(large, seller, receiver, token, browser)
        made, *rest = await soak([Visits(small, approver, receiver), selling], seconds, rate)
    hooks = sum(count for kind, count in made.items() if kind.endswith("webhook"))
    await asyncio.to_thread(receiver.wait, hooks)
    await approver.close()
    await seller.close()
    return made, *rest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=60, help="visits a second")
    chosen = parser.parse_args()
    random.seed(0)
    shared = LIVES | {"MCP_RATE_LIMIT_MAX": 10**7, "MCP_OUTBOUND_LOOPBACK_ONLY": True}
    own = {"MCP_METRICS_TOKEN": METRICS_TOKEN, "MCP_LEGACY_SSE_ENABLED": True}
    with (
        tempfile.TemporaryDirectory() as first,
        tempfile.TemporaryDirectory() as second,
        Receiver() as receiver,
        Served(first, **SETTINGS | shared | own) as small,
        Served(second, **shared, MCP_AUTH_TOKENS=f"unused:{TOKEN}") as large,
    ):
        made, failed, stretches = asyncio.run(run(small, large, receiver, **vars(chosen)))
        log = small.log + large.log
    calls, tracebacks = log.count('{"time"'), log.count("Traceback")
    # Memory settles over the first 10,000 visits or so, which must fit in the stretches left out.
    growth = [b - a for a, b in zip(stretches[4], stretches[-1], strict=True)]
    print(f"{made.total()} visits, {calls} AdCP calls, {len(receiver.accepted)} webhooks")
    print(f"{failed.total()} failures {dict(failed.most_common(5))}, {tracebacks} tracebacks")
    print("Growth from the fifth stretch to the last:", ROW.format(*growth))
    flat = max(growth[::2]) <= SLACK_MIB and max(growth[1::2]) <= SLACK_DESCRIPTORS
    return 0 if flat and not failed and not tracebacks else 1


if __name__ == "__main__":
    raise SystemExit(main())
