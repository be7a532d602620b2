import asyncio
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import httpx2
import psutil
import pytest
from mcp import Client, StdioServerParameters, stdio_client

from tests.operations.agent import NAME, SETTINGS, TOKEN, Gate
from tests.support.operating import COMMAND, Served, adcp_http, logged_calls, stop
from tests.support.rpc import Rpc
from tests.support.samples import products_request
from tests.support.stores import until
from tests.support.worker import environment, free_port, is_listening, wait_for


@pytest.mark.slow
def test_with_no_set_up_the_printed_call_works_and_no_secret_is_printed(tmp_path):
    with Served(tmp_path, "--workers", "2") as worker:
        wait_for(lambda: "--token-file" in worker.log, "the banner")
        assert "/console, add an operator: " in worker.log
        printed = worker.log.partition("Try it:\n")[2].splitlines()[0]
        ran = subprocess.run(printed, shell=True, cwd="/", capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        assert "product_id" in ran.stdout
        assert "server" not in httpx2.get(f"{worker.url}/health").headers
        stop(worker)
    assert (tmp_path / ".adcp/token").read_text().strip() not in worker.log
    assert worker.log.count("the bearer token is in") == 1
    assert "/health" not in worker.log
    assert [line["tool"] for line in logged_calls(worker.log)] == ["get_products"]


def test_it_takes_a_hosts_port_and_binds_only_the_host_given(tmp_path):
    port = free_port()
    worker = Served(tmp_path, port=port, PORT=port)
    worker.command = [*COMMAND, "serve"]
    with worker:
        listening = psutil.Process(worker.process.pid).net_connections()
    assert {each.laddr for each in listening} == {("127.0.0.1", port)}


@pytest.mark.parametrize(
    ("flags", "variables", "named"),
    [
        (["--workers", "2"], {"MCP_RATE_LIMIT_MAX": "many"}, "MCP_RATE_LIMIT_MAX"),
        (["--workers", "2"], {"MCP_STORE_URL": "memory://"}, "MCP_STORE_URL"),
        (["--workers", "2"], {"MCP_STORE_URL": "sqlite:///other.db"}, "other.db"),
        (["--reload", "nowhere:server"], {}, "no module nowhere"),
        ([], {}, "Address already in use"),
    ],
)
@pytest.mark.slow
def test_a_set_up_that_cannot_work_is_one_line(flags, variables, named):
    with closing(sqlite3.connect("other.db")) as other:
        other.executescript("PRAGMA application_id = 7; CREATE TABLE theirs (x)")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = adcp_http("serve", *flags, MCP_PORT=taken.getsockname()[1], **SETTINGS | variables)
    assert ran.returncode == 1
    [line] = ran.stderr.splitlines()
    assert line.startswith("adcp-http: ") and named in line


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), (["serve", "--workers", "0"], 2), (["webhooks", "retry"], 2), ([], 2)],
)
def test_help_and_usage_errors_load_nothing_slow(arguments, status):
    ran = adcp_http(*arguments, PYTHONPROFILEIMPORTTIME=1)
    assert ran.returncode == status
    assert "usage: adcp-http" in ran.stdout + ran.stderr
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "argparse" in loaded
    assert not loaded & {"pydantic", "uvicorn", "starlette", "httpx2", "mcp"}


@pytest.mark.slow
def test_sighup_replaces_the_workers_while_the_port_answers(tmp_path):
    def serving():
        assert httpx2.get(f"{worker.url}/health", timeout=60).status_code == 200
        children = psutil.Process(worker.process.pid).children()
        with suppress(psutil.Error):
            return {child.pid for child in children if "--multiprocessing-fork" in child.cmdline()}

    with Served(tmp_path, "--workers", "2") as worker:
        old = wait_for(lambda: len(now := serving() or ()) == 2 and now, "two workers")
        worker.process.send_signal(signal.SIGHUP)
        wait_for(lambda: old.isdisjoint(serving() or old), "new workers")


@pytest.mark.slow
def test_reload_serves_the_changed_file(tmp_path):
    def name_served():
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{worker.url}/.well-known/agent-card.json").json()["name"]

    def is_served(name):
        source = f"from adcp_http import AdcpServer\nserver = AdcpServer({name!r}, '1')\n"
        if "Reloading" not in worker.log:  # The watcher starts later than the worker.
            (tmp_path / "seller.py").write_text(source)
            time.sleep(0.5)
        return name_served() == name

    (tmp_path / "seller.py").write_text("import adcp_http\nserver = adcp_http.AdcpServer('a', '1')")
    with Served(tmp_path, "--reload", "seller:server") as worker:
        wait_for(lambda: name_served() == "a", "the first version")
        wait_for(lambda: is_served("changed"), "the second version")


@pytest.mark.slow
async def test_the_official_client_calls_over_stdio(tmp_path):
    (tmp_path / "noisy.py").write_text(f"print('hello')\nfrom {NAME.replace(':', ' import ')}")
    arguments = [*COMMAND[1:], "serve", "--stdio", "noisy:server"]
    launch = StdioServerParameters(command=sys.executable, args=arguments, env=environment())
    with (tmp_path / "log").open("w") as log:
        async with Client(stdio_client(launch, log)) as client:
            result = await client.call_tool("get_products", products_request())
    assert result.structured_content["products"]
    log = (tmp_path / "log").read_text()
    assert log.startswith("hello\n")
    assert [line["caller"] for line in logged_calls(log)] == ["local"]


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    folder = tmp_path_factory.mktemp("impatient")
    (folder / "large.py").write_text(
        "from tests.operations.agent import large_pages\napp = large_pages()"
    )
    limits = {"MCP_SLOW_CLIENT_SECONDS": 0.5, "MCP_BODY_TIMEOUT_SECONDS": 2}
    with Served(folder, "large:app", **SETTINGS, **limits) as worker:
        yield worker


def connect(worker):
    return socket.create_connection(("127.0.0.1", worker.port), timeout=60)


HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
LENGTH = b"Content-Length: 100\r\n\r\n"
POST = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize("start", [b"", POST, POST + LENGTH, POST + LENGTH + b"{"])
@pytest.mark.slow
def test_a_request_that_never_arrives_is_given_up(impatient, start):
    with connect(impatient) as connection:
        connection.sendall(start)
        assert connection.recv(12) == b"HTTP/1.1 408"
        connection.makefile("rb").read()  # returns once the connection is closed
    assert "Traceback" not in impatient.log


def test_a_trickle_of_headers_buys_no_time(impatient):
    with connect(impatient) as connection, pytest.raises(ConnectionError):
        connection.sendall(HEALTH)
        assert connection.recv(10_000).startswith(b"HTTP/1.1 200")
        connection.sendall(POST + b"X-Slow: ")
        wait_for(lambda: connection.sendall(b"x"), "the connection to be cut")


def test_a_request_that_has_begun_to_arrive_at_sigterm_is_answered(tmp_path):
    with Served(tmp_path, **SETTINGS) as worker, connect(worker) as connection:
        connection.sendall(HEALTH + HEALTH[:10])
        assert connection.recv(12) == b"HTTP/1.1 200"
        worker.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not is_listening(worker.port), "the port to close")
        connection.sendall(HEALTH[10:])
        assert connection.makefile("rb").read().count(b'{"status":"ok"}') == 2


def test_headers_have_a_size_limit(impatient):
    padding = {"x-padding": "x" * 60_000}
    assert httpx2.get(f"{impatient.url}/health", headers=padding).status_code == 200
    with connect(impatient) as connection:
        with suppress(ConnectionError):
            connection.sendall(POST + b"X-Padding: " + b"x" * 2_000_000)
        assert connection.recv(100).startswith(b"HTTP/1.1 431")


def test_a_client_that_stops_reading_is_dropped(impatient):
    def is_held():
        connections = psutil.Process(impatient.process.pid).net_connections()
        return any(each.raddr == connection.getsockname() for each in connections)

    with connect(impatient) as connection:
        connection.sendall(HEALTH.replace(b"health", b"large"))
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: not is_held(), "the connection to be dropped")


async def test_a_slow_handler_a_quiet_stream_and_an_idle_connection_are_left(impatient, tmp_path):
    gate = Gate(tmp_path / "gate")
    async with Rpc(impatient.url, token=TOKEN) as rpc:
        await rpc.initialize()
        async with rpc.stream() as stream:
            listening = asyncio.create_task(stream.aread())
            call = asyncio.create_task(rpc.call("get_products", products_request(ext=gate.ext)))
            await until(gate.is_reached)
            with connect(impatient) as idle:
                idle.sendall(HEALTH)
                await asyncio.sleep(1.5)
                assert b"408" not in idle.recv(10_000).partition(b'"ok"')[2]
            gate.open()
            assert (await call)["products"]
            assert not listening.done()
            listening.cancel()
