import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from adcp_http import AuthInfo
from adcp_http.seller.agent import Seller
from tests.seller.buyer import GUARANTEED
from tests.support.operating import run_here
from tests.support.samples import buy_reply, buy_request

AGENT = """
from contextlib import asynccontextmanager
from pathlib import Path

from adcp_http import AdcpError, AdcpServer
from tests.support.samples import buy_reply

@asynccontextmanager
async def lifespan(server):
    yield "mb"

server = AdcpServer("acme", "1", lifespan=lifespan)

async def book(request, ctx):
    if Path("sold out").exists():
        raise AdcpError("PRODUCT_UNAVAILABLE", "Sold out")
    if Path("down").exists():
        raise AdcpError("SERVICE_UNAVAILABLE", "No answer")
    return buy_reply(media_buy_id=f"{ctx.state}-{ctx.task_state['price']}")

@server.tool(approve=book)
async def create_media_buy(request, ctx):
    return await ctx.submit("\\x1b[2J", state={"price": 7})
"""
SECRET = "s3cret" * 8
LOGIN = {"schemes": ["Bearer"], "credentials": SECRET}


def call(server, tool, request):
    async def run():
        try:
            return (await server.invoke(tool, request, AuthInfo("buyer"))).structured_content
        finally:
            await server.close()

    return asyncio.run(run())


@pytest.fixture
def task_id():
    Path("acme.py").write_text(AGENT)
    exec(AGENT, module := {})
    webhook = {"url": "https://buyer.example/", "reporting_frequency": "daily"}
    request = buy_request(reporting_webhook=webhook | {"authentication": LOGIN})
    return call(module["server"], "create_media_buy", request)["task_id"]


@pytest.fixture
def tasks(capsys):
    def tasks(*arguments):
        try:
            return run_here(capsys, "tasks", *arguments, "--server", "acme:server")
        finally:
            sys.modules.pop("acme", None)

    return tasks


def test_a_task_is_listed_and_approved_once(tasks, task_id):
    listed = tasks("list")[1]
    assert task_id in listed and "\x1b" not in listed and SECRET not in listed
    assert [task["state"] for task in json.loads(tasks("list", "--json")[1])] == [{"price": 7}]
    task = json.loads(tasks("approve", task_id, "--json")[1])
    assert (task["status"], task["result"]["media_buy_id"]) == ("completed", "mb-7")
    status, _, error = tasks("approve", task_id)
    assert status == 1 and "has already ended as completed" in error
    assert json.loads(tasks("list", "--json")[1]) == []


def test_an_approval_that_is_refused_leaves_the_task_to_be_rejected(tasks, task_id):
    Path("sold out").touch()
    status, _, error = tasks("approve", task_id)
    assert status == 1 and "stays open: PRODUCT_UNAVAILABLE: Sold out" in error
    task = json.loads(tasks("reject", task_id, reason := "Épuisé\x1b[2J", "--json")[1])
    assert (task["status"], task["result"]["adcp_error"]["message"]) == ("rejected", reason)
    assert tasks("approve", task_id)[2].endswith("ended as rejected: Épuisé\\x1b[2J\n")


@pytest.mark.parametrize(
    ("action", "flags", "ended"),
    [
        ("approve", ["--again"], "completed"),
        ("approve", ["--reply", "reply.json"], "completed"),
        ("reject", ["--no-effect"], "rejected"),
    ],
)
def test_a_task_that_may_have_an_order_needs_a_flag(tasks, task_id, action, flags, ended):
    Path("reply.json").write_text(json.dumps(buy_reply()))
    Path("down").touch()
    assert tasks("approve", task_id)[0] == 1
    Path("down").unlink()
    status, _, error = tasks(action, task_id)
    assert status == 1 and flags[0] in error
    assert tasks(action, task_id, *flags)[1] == f"{task_id} is {ended}\n"


def with_no_agent_named(*arguments):
    command = [sys.executable, "-m", "adcp_http", "tasks", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_the_reference_seller_never_approves_another_agents_task(task_id):
    assert task_id in with_no_agent_named("list").stdout
    refused = with_no_agent_named("approve", task_id)
    assert refused.returncode == 1 and "data of the agent 'acme'" in refused.stderr


@pytest.mark.slow
def test_the_reference_sellers_own_task_is_approved():
    task_id = call(Seller(), "create_media_buy", buy_request(packages=[GUARANTEED]))["task_id"]
    task = json.loads(with_no_agent_named("approve", task_id, "--json").stdout)
    found = call(Seller(), "get_media_buys", {"media_buy_ids": [task["result"]["media_buy_id"]]})
    assert [buy["total_budget"] for buy in found["media_buys"]] == [GUARANTEED["budget"]]


def test_the_jobs_command_settles_an_approval_that_was_cut_short(capsys, tasks, task_id):
    found = "approve=book, reconcile=lambda request: buy_reply(media_buy_id='found')"
    Path("acme.py").write_text(AGENT.replace("approve=book", found))
    Path("down").touch()
    assert tasks("approve", task_id)[0] == 1
    ran = run_here(capsys, "jobs", "run", "--server", "acme:server")[1]
    del sys.modules["acme"]
    assert "adcp.reconcile: completed" in ran
    assert "has already ended as completed" in tasks("approve", task_id)[2]
