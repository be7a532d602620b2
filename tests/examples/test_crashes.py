"""The example is killed again and again while it books, and nobody comes to its aid."""

import asyncio
import itertools
import json
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx2
import pytest

from adcp_http.testing import build_request
from tests.support.ad_server import is_an_order
from tests.support.programs import ROOT
from tests.support.rpc import Rpc
from tests.support.worker import Worker

BOOKINGS, KILLS = 100, 10
PACKAGE = {"product_id": "display_medrec_run_of_site", "pricing_option_id": "cpm"}

pytestmark = pytest.mark.slow


@pytest.fixture
def worker(tmp_path, proxy):
    with Worker(
        tmp_path,
        PYTHONPATH=f"{ROOT}:{ROOT / 'examples'}:{Path(__file__).parent}",
        MCP_SERVER="approving:server",
        MCP_AUTH_TOKENS="ann:ann-token",
        MCP_RATE_LIMIT_MAX=0,
        MCP_LEASE_SECONDS=2,
        MCP_CALL_TIMEOUT_SECONDS=5,
        **proxy.settings,
    ) as running:
        yield running


async def until(is_done, rpc, tool, request):
    while True:
        try:
            if is_done(reply := await rpc.call(tool, request)):
                return reply
            recovery = reply.get("adcp_error", {}).get("recovery", "transient")
            assert recovery == "transient", reply
        except httpx2.TransportError:
            pass
        await asyncio.sleep(0.5)


async def buy(rpc, budget):
    """As a buyer does: the same request until it is taken, and then polls."""
    request = build_request("create_media_buy", packages=[PACKAGE | {"budget": budget}] * 2)
    task = await until(lambda reply: "task_id" in reply, rpc, "create_media_buy", request)
    poll = {"task_id": task["task_id"], "include_result": True}
    return (await until(lambda reply: "result" in reply, rpc, "get_task_status", poll))["result"]


def left_over(worker, kind):
    command = [sys.executable, "-m", "adcp_http", kind, "list", "--json"]
    return json.loads(subprocess.check_output(command, env=worker.environment))


async def test_a_hundred_bookings_make_a_hundred_orders(ad_server, proxy, worker):
    # A booking makes at least 4 requests of the ad server, so every kill falls inside the work.
    chance, count = random.Random(7), itertools.count()
    delays = {n: chance.uniform(0, 0.02) for n in chance.sample(range(BOOKINGS * 4), KILLS)}
    restarts, one_at_a_time = [], threading.Lock()

    def restart():
        with one_at_a_time:
            worker.kill()
            worker.start()
            restarts.append(worker.process.pid)

    def kill_now_and_then(received, forward):
        answer = forward()
        if (delay := delays.get(next(count))) is not None:
            time.sleep(delay)
            restart()
        return answer

    proxy.meddle = kill_now_and_then
    budgets = range(1000, 1000 + BOOKINGS)
    async with Rpc(worker.url, token="ann-token") as rpc, asyncio.timeout(300):
        buys = await asyncio.gather(*(buy(rpc, budget) for budget in budgets))
    with one_at_a_time:
        assert len(restarts) == KILLS

    orders = {order["order_id"]: order for order in ad_server.get("/orders")["orders"]}
    assert len(orders) == len(proxy.orders_sent) == BOOKINGS
    for budget, bought in zip(budgets, buys, strict=True):
        assert orders[bought["media_buy_id"]]["budget"] == 2 * budget
        lines = ad_server.get(f"/orders/{bought['media_buy_id']}/lineitems")["line_items"]
        assert [line["line_item_id"] for line in lines] == [
            package["package_id"] for package in bought["packages"]
        ]
    assert left_over(worker, "tasks") == left_over(worker, "unsettled") == []
    assert any(r.method == "GET" and r.url.endswith("/orders") for r in proxy.requests)


@pytest.mark.parametrize(("arrives", "sent"), [(True, 1), (False, 2)], ids=["answer", "order"])
async def test_an_approval_survives_a_lost_message(ad_server, proxy, worker, arrives, sent):
    def lose_the_first(received, forward):
        if not is_an_order(received) or len(proxy.orders_sent) > 1:
            return forward()
        if arrives:
            forward()
        return 504

    proxy.meddle = lose_the_first
    async with Rpc(worker.url, token="ann-token") as rpc, asyncio.timeout(60):
        bought = await buy(rpc, 1000)
    (order,) = ad_server.get("/orders")["orders"]
    assert (order["order_id"], len(proxy.orders_sent)) == (bought["media_buy_id"], sent)
