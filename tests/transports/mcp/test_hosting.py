"""The transports inside other programs: mounted, wrapped, and under new event loops."""

import asyncio
import subprocess
import sys

import pytest
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount

from tests.support.rpc import Rpc, events, messages_in, request
from tests.support.stores import until
from tests.support.worker import environment
from tests.transports.mcp.agent import ALICE, adcp_agent
from tests.transports.mcp.serving import app_of, legacy_stream, listening, rest_of, search, steps

pytestmark = pytest.mark.usefixtures("no_errors_logged")


async def test_mounted_without_a_lifespan_it_serves_ten_first_requests_at_once(sqlite_url):
    server = adcp_agent(sqlite_url)
    host = Starlette(routes=[Mount("/agents/one", app_of(server, legacy_sse_enabled=True))])

    async def converse(url):
        async with Rpc(url, token=ALICE) as rpc:
            await rpc.initialize()
            return steps(messages_in(await rpc.post(search(token=0, before=1))))

    async with listening(host, lifespan="off") as root, Rpc(token=ALICE) as rpc:
        url = f"{root}/agents/one"
        assert await asyncio.gather(*map(converse, [url] * 10)) == [[0, "result"]] * 10
        async with legacy_stream(rpc, url) as stream:
            assert await stream.result(root, request("ping")) == {}
    await server.close()


@pytest.mark.parametrize("stateless", [True, False])
def test_streamed_replies_work_under_one_event_loop_after_another(sqlite_url, stateless):
    server = adcp_agent(sqlite_url)
    app, headers = app_of(server, stateless=stateless, keep_alive_seconds=0.02), {}

    async def call():
        async with Rpc(app=app, token=ALICE, headers=headers) as rpc:
            if not headers:
                await rpc.initialize()
                headers.update(rpc.headers)
            rpc.shook_hands = True
            return await rpc.post(search(token=0, before=2, sleep=0.3))

    for response in [asyncio.run(call()) for _ in range(3)]:
        assert steps(messages_in(response)) == [0, 1, "result"]
        assert b": keep-alive" in response.content
    asyncio.run(server.close())


async def test_inside_ordinary_middleware_a_stream_starts_once_and_closes_quietly(gate):
    wrapped = BaseHTTPMiddleware(app_of(), lambda request, call_next: call_next(request))
    starts, running = [], set()

    async def counting(scope, receive, send):
        async def count(message):
            if message["type"] == "http.response.start":
                starts.append(scope["method"])
            await send(message)

        running.add(count)
        await wrapped(scope, receive, count)
        running.remove(count)

    async with listening(counting) as url, Rpc(url, token=ALICE) as rpc:
        await rpc.initialize()
        async with rpc.stream() as response:
            await anext(events(response))
        async with rpc.stream(search(token=0, before=1, gate=gate)) as response:
            first = await anext(events(response))
        gate.open()
        async with rpc.stream(headers={"last-event-id": first.id}) as response:
            assert steps(await rest_of(response)) == [0, "result"]
        await until(lambda: len(running) == 1)  # the lifespan
    assert starts == ["POST", "GET", "POST", "GET"]


@pytest.mark.slow
def test_a_plain_adcp_agent_never_imports_the_mcp_sdk():
    script = """
import asyncio, sys
from tests.support.rpc import Rpc, request
from tests.transports.mcp.agent import ALICE
from tests.transports.mcp.serving import app_of, search

async def main():
    async with Rpc(app=app_of(legacy_sse_enabled=True), token=ALICE) as rpc:
        await rpc.result(request("server/discover"))
        await rpc.initialize()
        for call in (request("tools/list"), search(token=0, before=1)):
            await rpc.result(call)
        await rpc.post(request("prompts/list"))

asyncio.run(main())
print(sorted({"mcp", "mcp_types"} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert run.stdout.splitlines()[-1:] == ["[]"], run.stderr
