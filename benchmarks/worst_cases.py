"""Searches the schemas for the costliest requests, then sends them to a real worker."""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import re
import resource
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from adcp_http import AuthInfo, HttpTransportOptions
from adcp_http import json as jsontext
from adcp_http.signing import generate_key, public_jwk, sign_request
from adcp_http.signing.keys import Key
from benchmarks import wire, work, worst_shapes
from benchmarks.contenders import OURS, Setup
from benchmarks.targets import Cell
from benchmarks.wrk import Wrk
from tests.support.samples import ACCOUNT
from tests.support.worker import Worker

MEMORY_CAP = 4 * 2**30
REQUEST_SECONDS = 30
DEFAULTS = {name: field.default for name, field in HttpTransportOptions.model_fields.items()}
STRANGER = DEFAULTS["max_anonymous_values"] - 30, DEFAULTS["anonymous_body_size_limit"] - 400
CALLER = DEFAULTS["max_values"] - 30, DEFAULTS["body_size_limit"] - 400
WITHOUT_TOKEN = {name: value for name, value in wire.HEADERS.items() if name != "authorization"}


def _cap_memory(pid=0):
    resource.prlimit(pid, resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))


def search(seed, seconds, tools):
    """The costliest shapes for a stranger and for a caller, and how many of how many were tried."""
    from benchmarks.worst_agent import server as declared

    _cap_memory()
    server = declared.bind(HttpTransportOptions(store_url="memory://", new_keys_per_minute=0))
    shapes = [each for each in worst_shapes.shapes(seed, tools) if each.place.tool in server.tools]
    stranger = {"http": SimpleNamespace(base_url="http://localhost", request_id=None)}

    async def cost(shape, scale, **caller):
        text, began = shape.arguments(*scale), time.process_time()
        await server.invoke(shape.place.tool, jsontext.decode(text), **caller)
        return time.process_time() - began

    async def ranked(shapes, scale, seconds, **caller):
        costs, compiled, deadline = [], set(), time.monotonic() + seconds
        for shape in shapes:
            if time.monotonic() > deadline:
                break
            if shape.place[:2] not in compiled:
                compiled.add(shape.place[:2])
                await cost(shape, (100, 2000), **caller)
            costs.append((await cost(shape, scale, **caller), shape))
        return [shape for _, shape in sorted(costs, key=lambda pair: -pair[0])]

    async def funnel():
        buyer = {"auth_info": AuthInfo("buyer")}
        first = await ranked(shapes, STRANGER, 0.7 * seconds, **stranger)
        public = [shape for shape in first if server.tools[shape.place.tool].public]
        public = await ranked(public[:200], STRANGER, 0.05 * seconds, **stranger)
        thirtieth = tuple(limit // 30 for limit in CALLER)
        second = await ranked(_varied(first, 12), thirtieth, 0.25 * seconds, **buyer)
        await server.close()
        return _varied(public, 1), _varied(second, 1), len(first), len(shapes)

    return asyncio.run(funnel())


def _varied(ranked, each):
    """The costliest of each filling, then the second costliest of each, and so on."""
    by_filling = {}
    for shape in ranked:
        by_filling.setdefault(shape.filling, []).append(shape)
    return [group[n] for n in range(each) for group in by_filling.values() if n < len(group)]


class Request(NamedTuple):
    name: str
    path: str
    body: bytes
    headers: dict


def framed(name, tool, arguments, headers, dialect="mcp"):
    text, more = wire.request_for(work.Work(tool, worst_shapes.HOLE, ""), dialect)
    body = text.encode().replace(jsontext.encode(worst_shapes.HOLE), arguments)
    more.pop("authorization")
    return Request(name, "/mcp" if dialect == "mcp" else "/a2a", body, more | headers)


def requests_for(shapes, scale, headers):
    for number, shape in enumerate(shapes):
        dialect = "a2a 1.0" if number % 3 == 2 else "mcp"
        name = f"{shape}, over {dialect[:3].upper()}"
        yield framed(name, shape.place.tool, shape.arguments(*scale), headers, dialect)


def impostors(url, shape):
    """What a stranger can send besides a call."""
    large = framed("", "get_products", b'{"brief":"%b"}' % (b"a" * (CALLER[1] - 20)), WITHOUT_TOKEN)
    forged = sign_request("POST", url + "/mcp", large.headers, large.body, Key(generate_key("k")))
    yield large._replace(name="16 MiB with a forged signature", headers=forged)
    yield large._replace(name="16 MiB with a wrong token", headers={"authorization": "Bearer x"})
    most = DEFAULTS["max_anonymous_batch"]
    small = tuple(limit // most for limit in STRANGER)
    one = framed("", shape.place.tool, shape.arguments(*small), WITHOUT_TOKEN)
    headers = one.headers | {"mcp-protocol-version": "2025-03-26"}
    yield Request(f"A batch of {shape}", "/mcp", b"[%b]" % b",".join([one.body] * most), headers)


class Agent(Worker):
    def __init__(self, folder, *, signing):
        buyers = [{"name": "signer", "keys": [public_jwk(generate_key("k"))]}]
        super().__init__(
            folder,
            MCP_SERVER="benchmarks.worst_agent:app",
            MCP_AUTH_TOKENS=f"buyer:{wire.TOKEN}",
            MCP_SIGNING_BUYERS=json.dumps(buyers) if signing else "",
            MCP_STATELESS="true",
            MCP_RATE_LIMIT_MAX=10**9,
        )
        self.command = [sys.executable, "-m", "adcp_http", "serve", "--port", str(self.port)]
        self.contender, self.setup = OURS, Setup()

    def start(self):
        super().start()
        _cap_memory(self.process.pid)
        return self

    def connect(self, address="127.0.0.1"):
        return http.client.HTTPConnection("127.0.0.1", self.port, REQUEST_SECONDS, (address, 0))

    def send(self, request, connection=None, method="POST"):
        used = connection or self.connect()
        try:
            with suppress(BrokenPipeError, ConnectionResetError):  # refused before it was all sent
                used.request(method, request.path, request.body, request.headers)
            return used.getresponse().read()
        finally:
            if connection is None:
                used.close()

    def cpu_seconds(self):
        return json.loads(self.send(Request("", "/cpu", b"", wire.HEADERS), method="GET"))

    def mebibytes(self, field):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024

    def warm(self, shapes):
        """Compiles their schemas, and returns the worker's size at rest."""
        for request in requests_for(shapes, (100, 2000), wire.HEADERS):
            self.send(request)
        return self.mebibytes("VmRSS")

    def cost(self, request, times=1):
        before = self.cpu_seconds()
        replies = [self.send(request) for _ in range(times)]
        return (self.cpu_seconds() - before) / times, replies[0]


@contextmanager
def agent(*, signing):
    with tempfile.TemporaryDirectory() as folder, Agent(Path(folder), signing=signing) as worker:
        yield worker


def worst_of(worker, requests, at_rest, times=1):
    costs = []
    for request in requests:
        seconds, reply = worker.cost(request, times)
        grown = worker.mebibytes("VmHWM") - at_rest
        print(f"{seconds * 1000:7.1f} ms {grown:4.0f} MiB  {request.name}", file=sys.stderr)
        if b"SERVICE_UNAVAILABLE" in reply[:2000]:
            raise work.Wrong(f"{request.name} broke the agent: {worker.log[-1500:]}")
        if not costs or seconds > costs[0]:
            costs = [seconds, request]
    return *costs, worker.mebibytes("VmHWM") - at_rest


@contextmanager
def strangers(worker, request):
    """Four of them, each at an address of its own, who send again as soon as they are answered."""
    done = threading.Event()

    def repeat(address):
        connection = worker.connect(address)
        while not done.is_set():
            try:
                worker.send(request, connection)
            except (OSError, http.client.HTTPException):
                connection.close()
        connection.close()

    threads = [threading.Thread(target=repeat, args=[f"127.0.0.{n}"]) for n in range(2, 6)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


def beside_strangers(worker, request, seconds):
    """The buyer's rate as a part of its rate alone, and the seconds that a handshake takes."""
    buyer = Wrk(worker, Cell(OURS, worker.setup, work.booking()))
    hello = framed("", "initialize", b"", WITHOUT_TOKEN)

    def rate():
        run = buyer.run(seconds)
        if run["wrong"]:
            raise work.Wrong(run["example"])
        return run["calls"] / run["seconds"]

    buyer.check()
    alone = [rate()]
    with strangers(worker, request), closing(worker.connect("127.0.0.6")) as fifth:
        beside, began = rate(), time.monotonic()
        if b"serverInfo" not in worker.send(hello, fifth):
            raise work.Wrong("a handshake was refused")
        handshake = time.monotonic() - began
    return beside / statistics.mean([*alone, rate()]), handshake


def large_but_real():
    members = [
        {"external_id": str(n), "hashed_email": f"{n:064x}", "hashed_phone": f"{n:064x}"}
        for n in range(100_000)
    ]
    for member in members[::2]:  # With both hashes on each, the body would be over its limit.
        del member["hashed_phone"]
    request = {"idempotency_key": f"audiences-{wire.new_serial()}", "account": ACCOUNT}
    request["audiences"] = [{"audience_id": "everyone", "add": members}]
    yield "sync_audiences", "100,000 hashed members", jsontext.encode(request)
    text = wire.numbered(wire.text_of(work.creatives(100).arguments))
    yield "sync_creatives", "100 creatives", text.encode()


def measure(seed=1, search_seconds=70, rate_seconds=3, finalists=100, tools=None):
    """Yields rows: the case, the result, the target, and whether it is met."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        public, private, tried, shapes = pool.submit(search, seed, search_seconds, tools).result()
    print(f"Tried {tried:,} of {shapes:,} shapes, with seed {seed}", file=sys.stderr)
    public, private = public[:finalists], private[:finalists]

    with agent(signing=True) as worker:
        at_rest = worker.warm(public)
        others = list(impostors(worker.url, public[0]))
        requests = [*requests_for(public, STRANGER, WITHOUT_TOKEN), *others]
        seconds, worst, grown = worst_of(worker, requests, at_rest, times=3)
        result = f"{seconds * 1000:.0f} ms, {grown:.0f} MiB ({worst.name})"
        met = seconds <= 0.025 and grown <= 30
        yield "The worst request with no credentials", result, "25 ms, 30 MiB", met

        for flood in {each.name: each for each in (worst, requests[0], others[0])}.values():
            part, handshake = beside_strangers(worker, flood, rate_seconds)
            result = f"{part:.0%}; a handshake takes {handshake * 1000:.0f} ms ({flood.name})"
            yield "A buyer's rate beside four strangers", result, "70%", part >= 0.7

    with agent(signing=False) as worker:
        at_rest = worker.warm(private)
        seconds, worst, grown = worst_of(
            worker, requests_for(private, CALLER, wire.HEADERS), at_rest
        )
        result = f"{seconds:.2f} s, {grown:.0f} MiB ({worst.name})"
        met = seconds <= 1 and grown <= 300
        yield "The worst request with credentials", result, "1 s, 300 MiB", met

        for tool, size, arguments in large_but_real():
            seconds, reply = worker.cost(framed("", tool, arguments, wire.HEADERS))
            accepted = b'"isError":false' in reply
            result = f"Accepted, in {seconds:.2f} s" if accepted else reply[:300].decode()
            yield f"`{tool}` with {size}", result, "Accepted", accepted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--search-seconds", type=float, default=70)
    parser.add_argument("--tools", nargs="+", help="search only these")
    rows = list(measure(**vars(parser.parse_args())))
    print("| Case | Result | Target |\n|---|---|---|")
    for case, result, target, met in rows:
        print(f"| {case} | {result} | {target}: {'met' if met else 'MISSED'} |")
    return 0 if all(met for *_, met in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
