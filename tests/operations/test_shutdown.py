import asyncio
import signal
import socket

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from adcp_http import create_app
from tests.operations import agent
from tests.operations.agent import SETTINGS, TOKEN, Gate
from tests.support.operating import Served, logged_calls, stop
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import buy_request, products_request
from tests.support.stores import until
from tests.support.worker import Worker


def mounted():
    return Starlette(routes=[Mount("/", create_app(agent.server))])


WAYS = {
    "uvicorn": Worker,
    "mounted": lambda folder, **variables: Worker(
        folder, "tests.operations.test_shutdown:mounted", flags=["--factory"], **variables
    ),
    "serve": Served,
    "workers": lambda folder, **variables: Served(folder, "--workers", "2", **variables),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
async def test_sigterm_ends_streams_and_lets_a_mutation_finish(tmp_path, way):
    gate = Gate(tmp_path / "gate")
    with WAYS[way](tmp_path, **SETTINGS, MCP_SHUTDOWN_GRACE_SECONDS=1000) as worker:
        async with Rpc(worker.url, token=TOKEN) as rpc:
            await rpc.initialize()
            async with rpc.stream() as idle:
                assert idle.status_code == 200
                buy = asyncio.create_task(rpc.call("create_media_buy", buy_request(ext=gate.ext)))
                await until(gate.is_reached)
                worker.process.send_signal(signal.SIGTERM)
                await idle.aread()  # raises if the stream is broken off
            gate.open()
            assert (await buy)["media_buy_id"]
        await until(lambda: worker.process.poll() is not None)
    assert [line["outcome"] for line in logged_calls(worker.log)] == ["completed"]
    assert "Traceback" not in worker.log


@pytest.mark.slow
async def test_plain_uvicorn_stops_at_the_end_of_the_grace_period(tmp_path):
    gate = Gate(tmp_path / "never-opened")
    with (
        Worker(tmp_path, **SETTINGS, MCP_SHUTDOWN_GRACE_SECONDS=0.5) as worker,
        socket.create_connection(("127.0.0.1", worker.port)) as slow,
    ):
        slow.sendall(b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        async with Rpc(worker.url, token=TOKEN) as rpc:
            call = tool_call("create_media_buy", buy_request(ext=gate.ext))
            stuck = asyncio.create_task(rpc.post(call))
            await until(gate.is_reached)
            stop(worker)
            response = await stuck
        assert slow.recv(100).startswith(b"HTTP/1.1 503")
    assert response.status_code == 503
    assert response.json()["error"]["data"]["adcp_error"]["recovery"] == "transient"
    assert "adcp-http unsettled list" in worker.log
    assert "Traceback" not in worker.log


@pytest.mark.slow
def test_a_reply_that_is_never_read_does_not_hold_plain_uvicorn_open(tmp_path):
    app, settings = "tests.operations.agent:large_pages", {"MCP_SHUTDOWN_GRACE_SECONDS": 0.1}
    with (
        Worker(tmp_path, app, flags=["--factory"], **settings) as worker,
        socket.create_connection(("127.0.0.1", worker.port)) as reader,
    ):
        reader.sendall(b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert reader.recv(12) == b"HTTP/1.1 200"
        stop(worker)
    assert "Waiting for connections to close" in worker.log


async def test_during_the_delay_calls_are_served_but_it_is_not_ready(tmp_path):
    with Served(tmp_path, **SETTINGS, MCP_SHUTDOWN_DELAY_SECONDS=1000) as worker:
        async with Rpc(worker.url, token=TOKEN) as rpc, asyncio.timeout(60):
            assert (await rpc.http.get(f"{worker.url}/ready")).json() == {"status": "ready"}
            worker.process.send_signal(signal.SIGTERM)
            while (await rpc.http.get(f"{worker.url}/ready")).status_code != 503:
                await asyncio.sleep(0.05)
            assert (await rpc.http.get(f"{worker.url}/health")).status_code == 200
            assert (await rpc.call("get_products", products_request()))["products"]


async def test_signal_handlers_are_chained_and_put_back(serve):
    heard = []

    def theirs(number, frame):
        heard.append(number)

    original = signal.signal(signal.SIGTERM, theirs)
    try:
        app, rpc = serve()
        await rpc.call("get_products", products_request())
        signal.raise_signal(signal.SIGTERM)
        await until(lambda: app.lifecycle.stopping)
        await app.close()
        assert heard == [signal.SIGTERM]
        assert signal.getsignal(signal.SIGTERM) is theirs
    finally:
        signal.signal(signal.SIGTERM, original)
