"""deploy/nginx.conf, as shipped, in front of two workers."""

import asyncio
import re
import socket
import threading
from functools import partial

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from adcp_http import HttpTransportOptions
from tests.operations import agent
from tests.operations.agent import METRICS_TOKEN, SETTINGS, TOKEN, Gate
from tests.support.operating import Served, ShippedNginx, logged_calls, stop
from tests.support.programs import ROOT
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import buy_request, products_request
from tests.support.stores import until
from tests.support.worker import Worker

BEHIND_NGINX = SETTINGS | {
    "MCP_TRUST_PROXY": "loopback",
    "MCP_RATE_LIMIT_MAX": 0,
    "MCP_METRICS_TOKEN": METRICS_TOKEN,
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "plain.py").write_text(
        "from tests.operations.agent import server\n"
        "@server.mcp.tool()\n"
        "def send_invoice() -> str:\n"
        "    return 'sent'\n"
    )
    with (
        Served(folder, **BEHIND_NGINX) as one,
        Served(folder, "plain:server", **BEHIND_NGINX) as two,
        ShippedNginx(folder, one.port, two.port) as nginx,
    ):
        nginx.workers = one, two
        yield nginx


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.slow
async def test_the_official_client_buys_over_tls_and_sees_progress_at_once(site, tmp_path, mode):
    gate, headers = Gate(tmp_path / "gate"), {"authorization": f"Bearer {TOKEN}"}

    async def on_progress(done, total, message):
        assert message == "booking"
        gate.open()  # The handler does not go on until its progress has arrived.

    async with (
        httpx2.AsyncClient(verify=site.tls, headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(f"{site.url}/mcp", http_client=http), mode=mode) as client,
    ):
        request = buy_request(ext=gate.ext | {"progress": "booking"})
        bought = await client.call_tool("create_media_buy", request, progress_callback=on_progress)
        again = await client.call_tool("create_media_buy", request)
    assert again.structured_content == bought.structured_content | {"replayed": True}
    assert bought.structured_content["media_buy_id"]


async def test_a_client_cannot_choose_its_address_or_origin(site):
    forged = {f"x-forwarded-{n}": v for n, v in [("for", "10.0.0.1"), ("host", "x.invalid")]}
    async with Rpc(site.url, token=TOKEN, headers=forged | {"x-forwarded-proto": "http"}) as rpc:
        seen = (await rpc.call("get_products", products_request()))["ext"]["seen"]
    assert (seen["ip"], seen["base_url"]) == ("127.0.0.1", site.url)


async def test_bodies_up_to_the_agents_limit_pass_and_metrics_do_not(site):
    async with Rpc(site.url, token=TOKEN) as rpc:
        assert (await rpc.call("get_products", products_request(brief="x" * 2_000_000)))["products"]
        async with Rpc(token=METRICS_TOKEN) as scraper:
            for path in "/metrics", "/metrics/":
                response = await scraper.http.get(site.url + path, headers=scraper.headers)
                assert response.status_code == 404


def test_nginx_waits_longer_and_takes_more_than_the_agent():
    text, options = (ROOT / "deploy/nginx.conf").read_text(), HttpTransportOptions()
    assert int(re.search(r"proxy_read_timeout (\d+)s", text)[1]) > options.call_timeout_seconds
    assert int(re.search(r"client_max_body_size (\d+)m", text)[1]) << 20 > options.body_size_limit


async def test_a_dropped_post_is_sent_again_but_never_runs_a_plain_tool(site, tmp_path):
    def hang_up_on_everyone():
        with pytest.raises(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.recv(65536)

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=hang_up_on_everyone, daemon=True).start()
    with listener, ShippedNginx(tmp_path, listener.getsockname()[1], site.workers[1].port) as nginx:
        async with Rpc(nginx.url, token=TOKEN) as rpc:
            buys = [await rpc.call("create_media_buy", buy_request()) for _ in range(4)]
            invoices = [(await rpc.post(tool_call("send_invoice"))).text for _ in range(4)]
        listener.shutdown(socket.SHUT_RDWR)
    assert all(buy["media_buy_id"] for buy in buys)
    assert any("may already have run" in text for text in invoices)


@pytest.mark.parametrize("start", [Served, pytest.param(Worker, marks=pytest.mark.slow)])
@pytest.mark.slow
async def test_a_rolling_restart_under_load_loses_no_call(tmp_path, start):
    bought, finishing = [], asyncio.Event()

    async def buyer(url, with_session):
        async with Rpc(url, token=TOKEN) as rpc:
            if with_session:
                await rpc.initialize()
            while not finishing.is_set():
                assert (await rpc.call("get_products", products_request()))["products"]
                bought.append((await rpc.call("create_media_buy", buy_request()))["media_buy_id"])

    async def under_load(worker):
        before = len(logged_calls(worker.log))
        await until(lambda: len(logged_calls(worker.log)) > before + 50)

    start = partial(start, tmp_path, **BEHIND_NGINX)
    with start() as one, start() as two, ShippedNginx(tmp_path, one.port, two.port) as nginx:
        async with asyncio.TaskGroup() as load:
            for number in range(12):
                load.create_task(buyer(nginx.url, with_session=number % 2))
            for worker in one, two:
                await under_load(worker)
                await asyncio.to_thread(stop, worker)
                await asyncio.to_thread(worker.start)
                await under_load(worker)
            finishing.set()

    server = agent.build()
    stored = [buy["media_buy_id"] async for buy in server.store_for("acme").each("media_buys")]
    await server.close()
    assert sorted(stored) == sorted(bought)
