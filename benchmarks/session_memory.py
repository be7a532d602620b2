"""Measures what an idle session and an open stream cost a worker, and what comes back.

    python -m benchmarks.session_memory [--sessions 10000] [--streams 2000]

Cost is growth in resident memory. The allocator keeps freed pages for reuse, so what comes back
shows in Python's count of live blocks, and in how little a second round adds.
"""

import argparse
import gc
import json
import resource
import socket
import sys
import tempfile
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from typing import NamedTuple

import psutil
from starlette.responses import JSONResponse

from adcp_http import AdcpServer, create_app
from tests.support.rpc import BOTH, initialize, request
from tests.support.worker import Worker, wait_for

TOKEN = "session-memory-0123456789abcdef"
HEADERS = {"authorization": f"Bearer {TOKEN}", "accept": BOTH, "content-type": "application/json"}
WARM_UP = 50


class Usage(NamedTuple):
    resident: int
    blocks: int


class Cost(NamedTuple):
    kib_each: float
    blocks_left: float
    """The share of the new Python blocks that is still there after they have ended."""
    kib_left_each: float
    kib_each_again: float
    """What a second round adds to the peak of the first."""


def measured_app():
    async def usage(_):
        gc.collect()
        return JSONResponse([psutil.Process().memory_info().rss, sys.getallocatedblocks()])

    app = create_app(AdcpServer(name="session-memory", version="1"))
    app.add_route("/usage", usage)
    return app


class Client:
    def __init__(self, worker):
        self.port, self.worker = worker.port, psutil.Process(worker.process.pid)
        self.connection = HTTPConnection("127.0.0.1", worker.port, timeout=60)

    def close(self):
        self.connection.close()

    def send(self, method, message=None, session=None, path="/mcp"):
        headers = HEADERS | ({"mcp-session-id": session} if session else {})
        self.connection.request(method, path, message and json.dumps(message), headers)
        response = self.connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise RuntimeError(f"{method} {path} got {response.status}: {body!r}")
        return response.headers, body

    def usage(self):
        return Usage(*json.loads(self.send("GET", path="/usage")[1]))

    def connections(self):
        return len(self.worker.net_connections("tcp"))

    def open_session(self):
        session = self.send("POST", initialize())[0]["mcp-session-id"]
        self.send("POST", request("ping"), session)
        return session

    def open_stream(self, session):
        stream = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        fields = HEADERS | {"host": "localhost", "mcp-session-id": session}
        lines = ["GET /mcp HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
        stream.sendall("\r\n".join([*lines, "", ""]).encode())
        if not (head := stream.recv(4096)).startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"The stream was refused: {head!r}")
        return stream

    def hold(self, count, *, streams):
        """The usage before, with, and after `count` sessions, each with or without a stream."""
        before, connections = self.usage(), self.connections()
        with ExitStack() as held:
            for _ in range(count):
                session = self.open_session()
                held.callback(self.send, "DELETE", session=session)
                if streams:
                    held.enter_context(self.open_stream(session))
            during = self.usage()
        wait_for(lambda: self.connections() <= connections, "the streams to end")
        return before, during, self.usage()


def measure(count, *, streams):
    """On a new worker, so that nothing freed earlier hides the cost."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    settings = {
        "MCP_AUTH_TOKENS": f"buyer:{TOKEN}",
        "MCP_RATE_LIMIT_MAX": 10**9,
        "MCP_MAX_STREAMS_PER_CALLER": 10_000,
    }
    app, flags = "benchmarks.session_memory:measured_app", ["--factory", "--no-access-log"]
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(folder, app, flags=[*flags, "--timeout-keep-alive", "60"], **settings) as worker,
        closing(Client(worker)) as client,
        client.open_stream(client.open_session()),
    ):
        client.hold(WARM_UP, streams=streams)
        before, during, after = client.hold(count, streams=streams)
        _, again, _ = client.hold(count, streams=streams)
    return Cost(
        kib_each=(during.resident - before.resident) / count / 1024,
        blocks_left=(after.blocks - before.blocks) / (during.blocks - before.blocks),
        kib_left_each=(after.resident - before.resident) / count / 1024,
        kib_each_again=(again.resident - during.resident) / count / 1024,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--streams", type=int, default=2_000)
    counts = parser.parse_args()
    print("| Held | Count | KiB each | Blocks left | KiB each left resident | Second round adds |")
    print("|---|---|---|---|---|---|")
    for name, count, streams in (
        ("Idle session", counts.sessions, False),
        ("Session with an open stream", counts.streams, True),
    ):
        each, blocks, left, again = measure(count, streams=streams)
        print(f"| {name} | {count:,} | {each:.2f} | {blocks:.1%} | {left:.2f} | {again:.2f} |")


if __name__ == "__main__":
    main()
