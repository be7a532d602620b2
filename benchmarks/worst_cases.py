"""Searches the schemas for the costliest requests, then sends them to a real worker."""

import argparse
import asyncio
import http.client
import multiprocessing
import resource
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager, suppress
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import NamedTuple

from adcp_http import AuthInfo, HttpTransportOptions
from adcp_http import json as jsontext
from adcp_http.signing import generate_key, sign_request
from adcp_http.signing.keys import Key
from benchmarks import report, wire, work
from benchmarks.contenders import OURS, Setup
from benchmarks.stage import Server, Stage
from benchmarks.targets import Cell
from benchmarks.wrk import Wrk
from tests.support.governance import CREDENTIALS
from tests.support.samples import ACCOUNT, products_request
from tests.support.shapes import HOLE, all_shapes

AGENT, SELLER = "benchmarks.worst_agent:server", "adcp_http.seller:server"
MEMORY_CAP = 4 * 2**30
REQUEST_SECONDS = 30
DEFAULTS = {name: field.default for name, field in HttpTransportOptions.model_fields.items()}
STRANGER = DEFAULTS["max_anonymous_values"] - 30, DEFAULTS["anonymous_body_size_limit"] - 400
CALLER = DEFAULTS["max_values"] - 30, DEFAULTS["body_size_limit"] - 400
WITHOUT_TOKEN = {name: value for name, value in wire.HEADERS.items() if name != "authorization"}


def _cap_memory(pid=0):
    resource.prlimit(pid, resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))


def search(name, seed, seconds, tools):
    """The costliest shapes for a stranger and for a caller. It is run in a process of its own."""
    _cap_memory()
    options = {"store_url": "memory://", "new_keys_per_minute": 0, "outbound_loopback_only": True}
    server = resolve_name(name).bind(HttpTransportOptions(**options))
    shapes = all_shapes(seed, set(server.tools).intersection(tools or server.tools))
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
        first = await ranked(
            shapes, STRANGER, 0.7 * seconds, **stranger if name == AGENT else buyer
        )
        print(f"Tried {len(first):,} of {len(shapes):,} shapes on {name}", file=sys.stderr)
        public = [shape for shape in first if server.tools[shape.place.tool].public]
        public = await ranked(public[:200], STRANGER, 0.05 * seconds, **stranger)
        thirtieth = tuple(limit // 30 for limit in CALLER)
        second = await ranked(_varied(first, 12), thirtieth, 0.25 * seconds, **buyer)
        await server.close()
        return _varied(public, 1), _varied(second, 1)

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
    text, more = wire.request_for(work.Work(tool, HOLE, ""), dialect)
    body = text.encode().replace(jsontext.encode(HOLE), arguments)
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


class Agent(Server):
    def __init__(self, stage, name, auth="token"):
        setup = Setup(server=name, serve=True, auth=auth)
        super().__init__(stage, OURS, setup, MCP_OUTBOUND_LOOPBACK_ONLY=True)
        _cap_memory(self.wait().process.pid)

    def connect(self, address="127.0.0.1"):
        return http.client.HTTPConnection("127.0.0.1", self.port, REQUEST_SECONDS, (address, 0))

    def send(self, request, connection):
        with suppress(BrokenPipeError, ConnectionResetError):  # refused before it was all sent
            connection.request("POST", request.path, request.body, request.headers)
        return connection.getresponse().read()

    def cost(self, request, times=1):
        clock = ~self.process.pid << 3 | 2  # As clock_getcpuclockid gives it. psutil counts 10 ms.
        before = time.clock_gettime(clock)
        for _ in range(times):
            with closing(self.connect()) as connection:
                reply = self.send(request, connection)
        return (time.clock_gettime(clock) - before) / times, reply

    def worst_of(self, shapes, requests, times=1):
        """The most seconds, that request, and the MiB gained. `shapes` are compiled first."""
        for request in requests_for(shapes, (100, 2000), wire.HEADERS):
            self.cost(request)
        at_rest, costs = self.resident_megabytes(), []
        for request in requests:
            seconds, reply = self.cost(request, times)
            grown = self.peak_mebibytes() - at_rest
            print(f"{seconds * 1000:7.1f} ms {grown:4.0f} MiB  {request.name}", file=sys.stderr)
            if b"SERVICE_UNAVAILABLE" in reply[:2000]:
                raise work.Wrong(f"{request.name} broke the agent: {self.log[-1500:]}")
            costs = [max([*costs, (seconds, request)], key=lambda pair: pair[0])]
        return *costs[0], grown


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
    buyer = Wrk(worker, Cell(OURS, Setup(), work.booking()))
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


def large_but_real(stage, name):
    if name == SELLER:
        sites = [{"type": "domain", "value": f"site{n}.example"} for n in range(100_000)]
        (holder := stage.service("governor")).lists["all"] = sites, 3600
        named = {"agent_url": holder.url, "list_id": "all", "auth_token": CREDENTIALS}
        yield "get_products", "a list of 100,000 sites", products_request(property_list=named)
        return
    members = [{"external_id": str(n), "hashed_email": f"{n:064x}"} for n in range(100_000)]
    for member in members[::2]:  # With both hashes on each, the body would be over its limit.
        member["hashed_phone"] = member["hashed_email"]
    request = {"idempotency_key": f"audiences-{wire.new_serial()}", "account": ACCOUNT}
    request["audiences"] = [{"audience_id": "everyone", "add": members}]
    yield "sync_audiences", "100,000 hashed members", request
    yield "sync_creatives", "100 creatives", work.creatives(100).arguments


def from_strangers(stage, shapes, rate_seconds):
    with Agent(stage, AGENT, "signed") as worker:
        others = list(impostors(worker.url, shapes[0]))
        requests = [*requests_for(shapes, STRANGER, WITHOUT_TOKEN), *others]
        seconds, worst, grown = worker.worst_of(shapes, requests, times=3)
        result = f"{seconds * 1000:.0f} ms, {grown:.0f} MiB ({worst.name})"
        met = seconds <= 0.025 and grown <= 30
        yield "The worst request with no credentials", result, "25 ms, 30 MiB", met
        for flood in {each.name: each for each in (worst, requests[0], others[0])}.values():
            part, handshake = beside_strangers(worker, flood, rate_seconds)
            result = f"{part:.0%}; a handshake takes {handshake * 1000:.0f} ms ({flood.name})"
            yield "A buyer's rate beside four strangers", result, "70%", part >= 0.7


def from_a_caller(stage, name, shapes):
    stage.service("governor")  # Its certificate has to be trusted from the start.
    with Agent(stage, name) as worker:
        seconds, worst, grown = worker.worst_of(shapes, requests_for(shapes, CALLER, wire.HEADERS))
        case = "The worst request " + ("to the seller" if name == SELLER else "with credentials")
        result = f"{seconds:.2f} s, {grown:.0f} MiB ({worst.name})"
        yield case, result, "1 s, 300 MiB", seconds <= 1 and grown <= 300
        for tool, size, request in large_but_real(stage, name):
            seconds, reply = worker.cost(framed("", tool, jsontext.encode(request), wire.HEADERS))
            accepted = b'"isError":false' in reply
            result = f"Accepted, in {seconds:.2f} s" if accepted else reply[:300].decode()
            yield f"`{tool}` with {size}", result, "Accepted", accepted


def measure(seed=1, search_seconds=70, rate_seconds=3, finalists=100, tools=None):
    """Yields rows: the case, the result, the target, and whether it is met."""
    spawning = multiprocessing.get_context("spawn")
    with Stage() as stage, ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
        for name in AGENT, SELLER:
            public, private = pool.submit(search, name, seed, search_seconds, tools).result()
            if name == AGENT:
                yield from from_strangers(stage, public[:finalists], rate_seconds)
            yield from from_a_caller(stage, name, private[:finalists])


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.worst_cases", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--search-seconds", type=float, default=70, help="for each agent")
    parser.add_argument("--tools", nargs="+", help="search only these")
    rows = list(measure(**vars(parser.parse_args())))
    cells = [[*row, f"{target}: {'met' if met else 'MISSED'}"] for *row, target, met in rows]
    print(report.table(["Case", "Result", "Target"], cells))
    return not all(met for *_, met in rows)


if __name__ == "__main__":
    sys.exit(main())
