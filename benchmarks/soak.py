"""Mixed traffic for ten minutes, to show that a worker's memory and descriptors stay flat.

python -m benchmarks.soak [--seconds 600] [--rate 150]
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections import Counter
from statistics import median

import httpx2
import psutil

from tests.operations import agent
from tests.operations.agent import METRICS_TOKEN, SETTINGS, TOKEN
from tests.support.a2a import A2a, state_of
from tests.support.operating import Served, scrape
from tests.support.receiver import Receiver
from tests.support.rpc import Rpc, events, messages_in, tool_call
from tests.support.samples import buy_reply, buy_request, products_request

STRETCHES = 10
SLACK_MIB, SLACK_DESCRIPTORS = 2, 5
# Short lives, so that what is kept on purpose also expires within the run.
LIVES = {"MCP_SESSION_IDLE_SECONDS": 30, "MCP_EVENT_SECONDS": 30, "MCP_A2A_TASK_SECONDS": 30}


class Visits:
    """What one client does, from connecting to hanging up. Each checks its answers."""

    def __init__(self, worker, approver, receiver):
        self.worker, self.approver, self.receiver = worker, approver, receiver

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
        rpc.http.base_url = self.worker.url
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


KINDS = [name for name in vars(Visits) if not name.startswith("_")]


async def soak(worker, receiver, seconds, rate):
    """Returns the visits made, those that failed, and (MiB, descriptors) for each stretch."""
    approver = agent.build(f"sqlite:///{worker.folder}/.adcp/store.db")
    visits, process = Visits(worker, approver, receiver), psutil.Process(worker.process.pid)
    made, failed, stretches = Counter(), Counter(), []

    async def visit(kind):
        try:
            async with Rpc(worker.url, token=TOKEN) as rpc:
                await getattr(visits, kind)(rpc)
            made[kind] += 1
        except (AssertionError, KeyError, OSError, httpx2.HTTPError) as error:
            failed[f"{kind}: {error!r:.100}"] += 1

    async with asyncio.TaskGroup() as running:
        for number in range(1, STRETCHES + 1):
            samples, end = [], time.monotonic() + seconds / STRETCHES
            while time.monotonic() < end:
                running.create_task(visit(random.choice(KINDS)))
                samples.append((process.memory_info().rss / 2**20, process.num_fds()))
                await asyncio.sleep(1 / rate)
            stretches.append([median(column) for column in zip(*samples, strict=True)])
            memory, descriptors = stretches[-1]
            at = number * seconds / STRETCHES
            print(f"{at:5.0f} s  {memory:6.1f} MiB  {descriptors:4.0f} descriptors", flush=True)
    await asyncio.to_thread(receiver.wait, made["task_with_webhook"])
    await approver.close()
    return made, failed, stretches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=150, help="visits a second")
    chosen = parser.parse_args()
    random.seed(0)
    settings = SETTINGS | LIVES | {"MCP_METRICS_TOKEN": METRICS_TOKEN, "MCP_RATE_LIMIT_MAX": 10**7}
    settings |= {"MCP_LEGACY_SSE_ENABLED": True, "MCP_OUTBOUND_LOOPBACK_ONLY": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        Receiver() as receiver,
        Served(folder, **settings) as worker,
    ):
        made, failed, stretches = asyncio.run(soak(worker, receiver, chosen.seconds, chosen.rate))
        calls, tracebacks = worker.log.count('{"time"'), worker.log.count("Traceback")
    # Memory settles over the first 10,000 visits or so, which must fit in the stretches left out.
    memory, descriptors = (b - a for a, b in zip(stretches[2], stretches[-1], strict=True))
    print(f"{made.total()} visits, {calls} AdCP calls, {len(receiver.accepted)} webhooks")
    print(f"{failed.total()} failures {dict(failed.most_common(5))}, {tracebacks} tracebacks")
    print(f"From the third stretch to the last: {memory:+.1f} MiB, {descriptors:+.0f} descriptors")
    flat = memory <= SLACK_MIB and descriptors <= SLACK_DESCRIPTORS
    return 0 if flat and not failed and not tracebacks else 1


if __name__ == "__main__":
    raise SystemExit(main())
