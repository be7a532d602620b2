"""Mixed traffic to a small agent and to the reference seller, to show that neither leaks."""

import argparse
import asyncio
import random
import re
import signal
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack

import httpx2
import psutil

from benchmarks.contenders import OURS, Setup
from benchmarks.features import connect
from benchmarks.shop import PAGES, Office, Shop, lines
from benchmarks.stage import Server, Stage
from benchmarks.wire import TOKEN
from tests.operations import agent
from tests.support.a2a import A2a, state_of
from tests.support.console import Desk
from tests.support.operating import scrape
from tests.support.rpc import Rpc, events, messages_in, tool_call
from tests.support.samples import buy_reply, buy_request, products_request

STRETCHES, BASELINE, MOST_AT_ONCE = 10, 3, 30
SHARES = 3, 1  # Of the visits: the small agent's, and the seller's, which are longer.
SLACK = {"MiB": 2, "descriptors": 5, "thousand blocks": 10}
# Short lives, so that what is kept on purpose also expires within the run.
LIVES = {"MCP_SESSION_IDLE_SECONDS": 30, "MCP_EVENT_SECONDS": 30, "MCP_A2A_TASK_SECONDS": 30}


def methods_of(visits):
    return {name: getattr(visits, name) for name in vars(type(visits)) if name[0] != "_"}


class AgentVisits:
    """What one client does, from connecting to hanging up. Each checks its answers."""

    def __init__(self, worker, approver, receiver):
        self.worker, self.approver, self.receiver = worker, approver, receiver
        self.token, self.kinds = TOKEN, methods_of(self)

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
        await scrape(rpc.http, self.worker.url, agent.METRICS_TOKEN)
        assert (await rpc.call("get_media_buys"))["media_buys"] == []


class SellerVisits:
    """Every tool, from a stored buyer with a limit, and an operator who is signed in."""

    def __init__(self, shop, browser):
        self.shop, self.browser, self.token = shop, browser, shop.token
        self.worker, self._office, self._job = shop.worker(), Office(shop), asyncio.Lock()
        self.kinds = methods_of(self)

    async def tools(self, rpc):
        tools = self.shop.tools(rpc, random.choice(["MCP", "A2A"]))
        for name in random.sample(list(tools), 4):
            await tools[name]()

    async def searches(self, rpc):
        buyer = self.shop.shopper(rpc)
        assert await buyer.found(f"video for {random.getrandbits(40)}")
        assert await buyer.refusal("get_products", buying_mode="auction")

    async def approved_order_with_webhook(self, rpc):
        """Each takes stock, and gives it back."""
        hook = {"url": self.shop.stage.service("receiver").url, "operation_id": "soak"}
        buyer, desk = self.shop.shopper(rpc), Desk(self.browser, "")
        task_id = await self.shop.waiting_order(buyer, push_notification_config=hook)
        await desk.go(f"/tasks/{task_id}")
        await desk.press("Approve")
        assert (await desk.press("Yes, approve")).status == 200
        done = await buyer.call("get_task_status", task_id=task_id, include_result=True)
        assert "adcp_error" not in await buyer.update(done["result"], canceled=True)

    async def console_page(self, rpc):
        await self._office.visit(self.browser, random.choice(lines(PAGES)))

    async def job(self, rpc):
        async with self._job:
            page = await (desk := Desk(self.browser, "")).go("/jobs")
            [form] = [each for each in page.forms if "keep_orders_current" in each.action]
            assert (await desk.send(form)).status < 500  # Its own schedule may have come first.


async def thousand_blocks(worker):
    def reported(_=None):
        return re.findall(r"BLOCKS (\d+)\n", worker.log)

    before = len(reported())
    worker.process.send_signal(signal.SIGUSR1)
    while len(reported()) == before and worker.process.poll() is None:
        await asyncio.sleep(0.1)
    return int(reported()[-1]) / 1000


async def soak(everyone, seconds, rate):
    """Returns the visits made, those that failed, and for each worker what `SLACK` names."""
    processes = [psutil.Process(each.worker.process.pid) for each in everyone]
    made, failed, room, held = Counter(), Counter(), asyncio.Semaphore(MOST_AT_ONCE), []

    async def visit(visits):
        kind = random.choice(list(visits.kinds))
        try:
            async with Rpc(visits.worker.url, token=visits.token) as rpc:
                rpc.http.base_url = visits.worker.url
                await visits.kinds[kind](rpc)
            made[kind] += 1
        except (AssertionError, KeyError, OSError, httpx2.HTTPError) as error:
            failed[f"{kind}: {error!r:.200}"] += 1
        room.release()

    for number in range(1, STRETCHES + 1):
        end = time.monotonic() + seconds / STRETCHES
        async with asyncio.TaskGroup() as running:
            while time.monotonic() < end:
                await room.acquire()
                running.create_task(visit(*random.choices(everyone, SHARES)))
                await asyncio.sleep(1 / rate)
        await asyncio.sleep(seconds / 600)  # For the workers to see that all have hung up.
        sizes = [[each.memory_info().rss / 2**20, each.num_fds()] for each in processes]
        if number in (BASELINE, STRETCHES):
            for each, visits in zip(sizes, everyone, strict=True):
                each.append(await thousand_blocks(visits.worker))
            held.append(sizes)
        print(f"{number * seconds / STRETCHES:4.0f} s, {made.total():6} visits.", worded(sizes))
    growth = [[b - a for a, b in zip(*x, strict=True)] for x in zip(*held, strict=True)]
    return made, failed, growth


def worded(sizes):
    each = (", ".join(map("{:.4g} {}".format, figures, SLACK)) for figures in sizes)
    return "Agent: {}. Seller: {}".format(*each)


async def run(stage, stack, seconds, rate):
    setup = Setup("legacy", server=agent.NAME, prepare="report_blocks")
    settings = LIVES | {"MCP_METRICS_TOKEN": agent.METRICS_TOKEN, "MCP_OUTBOUND_LOOPBACK_ONLY": 1}
    small = stage.enter_context(Server(stage, OURS, setup, **settings)).wait()
    approver, receiver = (
        agent.build(f"sqlite:///{small.folder}/.adcp/store.db"),
        stage.service("receiver"),
    )
    stack.push_async_callback(approver.close)
    shop = Shop(stage, 20)
    shop.settings |= LIVES
    await connect(stack, shop.seller)
    how = {"follow_redirects": True, "timeout": 60, "headers": {"connection": "close"}}
    browser = await stack.enter_async_context(httpx2.AsyncClient(trust_env=False, **how))
    everyone = [AgentVisits(small, approver, receiver), SellerVisits(await shop.fill(), browser)]
    browser.base_url = everyone[1].worker.url
    await Desk(browser, "").sign_in()
    made, failed, growth = await soak(everyone, seconds, rate)
    await asyncio.to_thread(receiver.wait, sum(n for x, n in made.items() if x.endswith("webhook")))
    log = "".join(each.worker.log for each in everyone)
    calls, tracebacks = log.count('{"time"'), log.count("Traceback")
    print(f"{made.total()} visits, {calls} AdCP calls, {len(receiver.accepted)} webhooks")
    print(f"{failed.total()} failures {dict(failed.most_common(5))}, {tracebacks} tracebacks")
    print(f"Growth from stretch {BASELINE} to the last.", worded(growth))
    leaks = any(x > most for each in growth for x, most in zip(each, SLACK.values(), strict=True))
    return leaks or bool(failed or tracebacks)


async def main():
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=60, help="visits a second")
    random.seed(0)
    with Stage() as stage:
        async with AsyncExitStack() as stack:
            return await run(stage, stack, **vars(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
