"""What sessions, streams and unfinished bodies cost a real worker.

Cost is growth in resident memory. The allocator keeps freed pages for reuse, so what comes back
shows in Python's count of live blocks, and in how little a second round adds.
"""

import gc
import json
import resource
import socket
import sys
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from typing import NamedTuple

import psutil
import pytest
from starlette.responses import JSONResponse

from adcp_http import AdcpServer, HttpTransportOptions, create_app
from tests.support.rpc import BOTH, initialize, request
from tests.support.worker import Worker, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

TOKEN, MIB = "session-memory-0123456789abcdef", 2**20
STRANGER = {"accept": BOTH, "content-type": "application/json"}
CALLER = STRANGER | {"authorization": f"Bearer {TOKEN}"}


class Usage(NamedTuple):
    resident: int
    blocks: int


def measured_app():
    async def usage(_):
        gc.collect()
        return JSONResponse([psutil.Process().memory_info().rss, sys.getallocatedblocks()])

    app = create_app(AdcpServer(name="session-memory", version="1"))
    app.add_route("/usage", usage)
    return app


class Client(HTTPConnection):
    def __init__(self, worker):
        super().__init__("127.0.0.1", worker.port, timeout=60)
        self.worker = worker

    def ask(self, method, message=None, session=None, path="/mcp"):
        headers = CALLER | ({"mcp-session-id": session} if session else {})
        self.request(method, path, message and json.dumps(message), headers)
        response = self.getresponse()
        body = response.read()
        assert response.status == 200, body
        return response.headers, body

    def usage(self):
        return Usage(*json.loads(self.ask("GET", path="/usage")[1]))

    def open_session(self):
        session = self.ask("POST", initialize())[0]["mcp-session-id"]
        self.ask("POST", request("ping"), session)
        return session

    def begin(self, method, fields, body=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        head = f"{method} /mcp HTTP/1.1\r\nhost: localhost\r\n{lines}\r\n"
        with suppress(ConnectionError):  # The worker has refused it.
            connection.sendall(head.encode() + body)
        return connection

    def open_stream(self, session):
        stream = self.begin("GET", CALLER | {"mcp-session-id": session})
        assert stream.recv(4096).startswith(b"HTTP/1.1 200")
        return stream

    def hold(self, count, streams):
        """The usage before, with, and after `count` sessions, each with or without a stream."""
        connections = psutil.Process(self.worker.process.pid).net_connections
        before, were_open = self.usage(), len(connections())
        with ExitStack() as held:
            for _ in range(count):
                session = self.open_session()
                held.callback(self.ask, "DELETE", session=session)
                if streams:
                    held.enter_context(self.open_stream(session))
            during = self.usage()
        wait_for(lambda: len(connections()) <= were_open, "the streams to end")
        return before, during, self.usage()


@pytest.fixture
def client(tmp_path):
    """Of a new worker, so that nothing freed earlier hides the cost."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    settings = {"MCP_RATE_LIMIT_MAX": 10**9, "MCP_MAX_STREAMS_PER_CALLER": 10_000}
    app = "tests.transports.mcp.test_memory:measured_app"
    flags = ["--factory", "--no-access-log", "--timeout-keep-alive", "60"]
    with (
        Worker(tmp_path, app, flags=flags, MCP_AUTH_TOKENS=f"buyer:{TOKEN}", **settings) as worker,
        closing(Client(worker)) as client,
    ):
        yield client


@pytest.mark.parametrize(("count", "streams", "most_kib"), [(10_000, False, 2), (2_000, True, 60)])
def test_sessions_are_small_and_their_memory_is_freed(client, count, streams, most_kib):
    with client.open_stream(client.open_session()):
        client.hold(50, streams)
        before, during, after = client.hold(count, streams)
        _, again, _ = client.hold(count, streams)
    print(f"{(during.resident - before.resident) / count / 1024:.2f} KiB each")
    assert 0 < during.resident - before.resident < count * most_kib * 1024
    assert after.blocks - before.blocks < 0.02 * (during.blocks - before.blocks)
    assert again.resident - during.resident < count * most_kib * 1024 / 4


@pytest.mark.skipif(sys.platform != "linux", reason="It reads a worker's peak memory from /proc")
@pytest.mark.parametrize("fields", [STRANGER, CALLER], ids=["stranger", "caller"])
def test_bodies_that_never_end_cost_little_and_leave_room_for_a_buyer(client, fields):
    size = MIB if fields is CALLER else HttpTransportOptions().anonymous_body_size_limit
    session, before = client.open_session(), client.usage().resident
    with ExitStack() as held:
        for _ in range(500):
            begun = client.begin("POST", fields | {"content-length": size}, b" " * (size - 1))
            held.enter_context(begun)
        for _ in range(20):  # Each lets the worker read more of what the kernel still holds.
            client.ask("POST", request("ping", {"_meta": {"padding": "x" * MIB}}), session)
        growth = client.worker.peak_mebibytes() - before / MIB
    print(f"{growth:.0f} MiB")
    assert growth < 150
