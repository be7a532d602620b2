"""Measures what bodies that are begun and never finished cost a worker.

python -m benchmarks.body_memory [--bodies 500]
"""

import argparse
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from adcp_http import HttpTransportOptions
from benchmarks.session_memory import HEADERS, TOKEN, Client
from tests.support.rpc import request
from tests.support.worker import Worker

MIB = 2**20
MOST_GROWTH = 150 * MIB


def begin_body(port, fields, size):
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    lines = [f"{name}: {value}" for name, value in (fields | {"content-length": size}).items()]
    head = "\r\n".join(["POST /mcp HTTP/1.1", "host: localhost", *lines, "", ""])
    with suppress(ConnectionError):  # The worker has refused it.
        connection.sendall(head.encode() + b" " * (size - 1))
    return connection


def peak_resident(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def measure(count, fields, size):
    """The growth of a new worker's peak memory. A buyer's large request must be served too."""
    app, settings = "benchmarks.session_memory:measured_app", {"MCP_AUTH_TOKENS": f"buyer:{TOKEN}"}
    flags = ["--factory", "--no-access-log", "--timeout-keep-alive", "60"]
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(folder, app, flags=flags, **settings) as worker,
        closing(Client(worker)) as buyer,
        ExitStack() as held,
    ):
        session, before = buyer.open_session(), buyer.usage().resident
        for _ in range(count):
            held.enter_context(begin_body(worker.port, fields, size))
        time.sleep(1)  # for the worker to read what the kernel still holds
        buyer.send("POST", request("ping", {"_meta": {"padding": "x" * MIB}}), session)
        return peak_resident(worker.process.pid) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bodies", type=int, default=500)
    count, defaults = parser.parse_args().bodies, HttpTransportOptions()
    stranger = {name: value for name, value in HEADERS.items() if name != "authorization"}
    print("| Sender | Bodies | KiB each | Peak growth, MiB |\n|---|---|---|---|")
    growths = []
    for sender, fields, size in (
        ("No credentials", stranger, defaults.anonymous_body_size_limit),
        ("A caller", HEADERS, MIB),
    ):
        growths.append(measure(count, fields, size))
        print(f"| {sender} | {count} | {size // 1024:,} | {growths[-1] / MIB:.0f} |", flush=True)
    return max(growths) > MOST_GROWTH


if __name__ == "__main__":
    sys.exit(main())
