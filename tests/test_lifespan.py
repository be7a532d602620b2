"""The seller's lifespan, under each way of running an agent."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from adcp_http import AdcpError, AdcpServer, HttpTransportOptions, create_app
from tests.support import gateway
from tests.support.bookings import ALICE, Gate, ask, book, bookings, buy, code
from tests.support.operating import COMMAND
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import buy_reply, buy_request, products_reply, products_request
from tests.support.worker import Worker, environment, free_port, wait_for


def agent(lifespan, store="memory://"):
    server = AdcpServer("acme", "1", lifespan=lifespan, store=store)

    @server.tool
    def get_products(request, ctx):
        return products_reply(ext={"state": ctx.state})

    @server.tool
    async def create_media_buy(request, ctx):
        return await ctx.submit() if "po_number" in request else await book(request, ctx)

    return server


def noting(events, failures=()):
    failures = list(failures)

    @asynccontextmanager
    async def lifespan(server):
        await asyncio.sleep(0)
        if failures:
            raise failures.pop()
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            await server.shared.put("settings", "rate", 5)
            events.append("enter")
            yield "pool"
            events.append(f"leave {await server.shared.get('settings', 'rate')}")
            group.cancel_scope.cancel()

    return lifespan


async def state_of(server):
    return (await ask(server, "get_products", products_request()))["ext"]["state"]


async def test_calls_that_come_together_enter_it_once_even_if_the_first_gives_up():
    server = agent(noting(events := []))
    first, *others = (asyncio.create_task(state_of(server)) for _ in range(6))
    await asyncio.sleep(0)
    first.cancel()
    assert await asyncio.gather(*others) == ["pool"] * 5
    await server.close()
    assert events == ["enter", "leave 5"]
    with pytest.raises(RuntimeError, match="after it ends"):
        _ = server.state


def test_each_event_loop_enters_and_leaves_it():
    events = []

    @asynccontextmanager
    async def lifespan(server):
        yield len(events)
        events.append("leave")

    server = agent(lifespan)
    assert [asyncio.run(state_of(server)) for _ in range(2)] == [0, 1]
    assert events == ["leave"] * 2


async def test_without_one_the_state_is_none():
    server = agent(None)
    assert await state_of(server) is None
    await server.close()


@pytest.mark.parametrize("cause", [OSError("secret host"), AdcpError("POLICY_VIOLATION", "secret")])
async def test_a_failed_start_blocks_no_key_and_is_tried_again(cause, caplog):
    server = agent(noting([], [cause, cause]))
    with pytest.raises(type(cause)):
        await server.start()
    refusal = await buy(server, request := buy_request(context={"n": 1}))
    assert (code(refusal), refusal["context"]) == ("SERVICE_UNAVAILABLE", {"n": 1})
    assert "secret" in caplog.text and "secret" not in str(refusal)
    assert [(await buy(server, request))["media_buy_id"]] == await bookings(server)
    await server.close()


async def test_it_is_left_after_the_last_booking():
    server, gate = AdcpServer("acme", "1", lifespan=noting(events := []), store="memory://"), Gate()

    @server.tool
    async def create_media_buy(request, ctx):
        await gate.wait()
        events.append(ctx.state)
        return buy_reply()

    (await gate.behind(buy(server, buy_request()))).cancel()
    closing = asyncio.create_task(server.close())
    await asyncio.sleep(0.01)
    gate.opened.set()
    await closing
    assert events == ["enter", "pool", "leave 5"]


async def test_completing_a_task_in_another_process_enters_it():
    selling = agent(None, "sqlite:///store.db")
    task = await buy(selling, buy_request(po_number="7"))
    await selling.close()
    server = agent(noting([], [OSError("down")]), "sqlite:///store.db")

    async def place(request, ctx):
        return buy_reply(media_buy_id=ctx.state)

    with pytest.raises(OSError, match="down"):
        await server.tasks.complete(task["task_id"], place)
    assert (await server.tasks.complete(task["task_id"], place))["media_buy_id"] == "pool"
    await server.close()


async def test_one_whose_background_task_crashes_is_logged_and_entered_again(caplog):
    crash, left = asyncio.Event(), asyncio.Event()

    async def listener():
        await crash.wait()
        crash.clear()
        raise OSError("the listener died")

    @asynccontextmanager
    async def lifespan(server):
        async with anyio.create_task_group() as group:
            group.start_soon(listener)
            yield "again" if left.is_set() else "first"
            left.set()
            group.cancel_scope.cancel()

    server = agent(lifespan)
    assert await state_of(server) == "first"
    crash.set()
    await left.wait()
    assert await state_of(server) == "again" and "the listener died" in caplog.text
    await server.close()


async def test_it_may_call_its_own_agent():
    @asynccontextmanager
    async def lifespan(server):
        yield (await server.invoke("get_adcp_capabilities", {}, ALICE)).outcome

    server = agent(lifespan)
    assert await state_of(server) == "completed"
    await server.close()


async def test_with_no_asgi_lifespan_readiness_and_plain_mcp_tools_enter_it():
    server = agent(noting([], [OSError("down")]))

    @server.mcp.tool()
    def pool() -> str:
        return server.state

    app = create_app(server, HttpTransportOptions(auth="none"))
    async with Rpc(app=app) as rpc:
        assert (await rpc.http.get("http://localhost/ready")).status_code == 503
        assert await rpc.call("pool") == {"result": "pool"}
        assert (await rpc.http.get("http://localhost/ready")).status_code == 200
    await app.close()


def test_a_missing_decorator_is_named():
    async def lifespan(server):
        yield

    with pytest.raises(TypeError, match="asynccontextmanager"):
        agent(lifespan)


AGENT = """
import asyncio, os
from contextlib import asynccontextmanager
from starlette.applications import Starlette
from adcp_http import AdcpServer, create_app
from tests.support.samples import products_reply

def note(event):
    print(event)
    with open("events", "a") as events:
        print(event, file=events)

@asynccontextmanager
async def lifespan(server):
    if os.environ.get("DOWN"):
        raise OSError("the ad server is down")
    note("enter")
    yield "pool"
    await asyncio.sleep(0.4)  # longer than uvicorn lingers
    note("leave")

server = AdcpServer("acme", "1", lifespan=lifespan)

@server.tool
async def get_products(request, ctx):
    if request.get("brief") == "slow":
        note("called")
        while not os.path.exists("go"):
            await asyncio.sleep(0.01)
    return products_reply(ext={"state": ctx.state})

app = create_app(server)
told = Starlette(routes=app.mounted_at(""), lifespan=app.lifespan)
untold = Starlette(routes=app.mounted_at(""))
"""
CALL = tool_call("get_products", products_request())


@pytest.fixture
def events(clean_surroundings):
    Path("acme.py").write_text(AGENT)
    Path("events").touch()
    return lambda: Path("events").read_text().split()


def run(command, stdin=None, **variables):
    variables = environment(MCP_AUTH="none", MCP_SERVER="acme:server", **variables)
    return subprocess.run(
        command, input=stdin, env=variables, capture_output=True, text=True, timeout=60
    )


@pytest.mark.slow
@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("app", ["app", "told", "untold"])
async def test_under_uvicorn(tmp_path, events, app, busy):
    with Worker(tmp_path, f"acme:{app}", MCP_AUTH="none") as worker:
        assert events() == ([] if app == "untold" else ["enter"])
        async with Rpc(worker.url) as rpc:
            calling = asyncio.create_task(rpc.call("get_products", products_request(brief="slow")))
            await asyncio.to_thread(wait_for, lambda: "called" in events(), "the call")
            if busy:
                worker.process.terminate()
                await asyncio.to_thread(wait_for, lambda: "Shutting down" in worker.log, "it")
            Path("go").touch()
            assert (await calling)["ext"]["state"] == "pool"
        if not busy:
            worker.process.terminate()
        assert worker.process.wait(60) in (0, -signal.SIGTERM)
    assert events() == ["enter", "called", "leave"] and "Traceback" not in worker.log


@pytest.mark.slow
def test_over_stdio_what_it_prints_stays_off_the_wire(events):
    ran = run([*COMMAND, "serve", "--stdio"], json.dumps(CALL))
    assert json.loads(ran.stdout)["result"]["structuredContent"]["ext"]["state"] == "pool"
    assert events() == ["enter", "leave"]


@pytest.mark.slow
def test_on_lambda(events):
    script = (
        "import json, sys; from adcp_http.aws import handler\n"
        "for line in sys.stdin: print(json.dumps(handler(json.loads(line), None)), file=sys.stderr)"
    )
    event = json.dumps(gateway.http_api(CALL, token=None))
    ran = run([sys.executable, "-c", script], f"{event}\n{event}", MCP_CALL_LOG="false")
    replies = [gateway.content(json.loads(line)) for line in ran.stderr.splitlines()]
    assert [reply["ext"]["state"] for reply in replies] == ["pool", "pool"]
    assert events() == ["enter", "leave"]


@pytest.mark.slow
@pytest.mark.parametrize("words", ["serve", "serve --workers 2", "serve --stdio", "check"])
def test_a_failure_stops_start_up_with_its_cause(events, words):
    ran = run([*COMMAND, *words.split()], "", DOWN=1, MCP_PORT=free_port())
    assert ran.returncode and "OSError: the ad server is down" in ran.stderr
