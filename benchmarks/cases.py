"""Everything that is measured, with its target. A peer takes part only in what it offers."""

from dataclasses import replace

from adcp_http.core.protocol.schemas import RELEASES
from benchmarks import work
from benchmarks.contenders import (
    ADCP_SDKS,
    FASTMCP,
    LIMIT,
    MCP,
    OURS,
    PEERS,
    PYTHON,
    TYPESCRIPT,
    Setup,
)
from benchmarks.targets import BEST_ADCP_SDK, BEST_PEER, Case, Cell, Target

SMALL = work.products(3)
EVERYONE = (LIMIT, *PEERS)
WITH_SESSIONS = (PYTHON, MCP, FASTMCP)  # The TypeScript SDK's `serve` is stateless only.
WITH_PROGRESS = (MCP, FASTMCP)  # The AdCP SDKs give a handler no way to report it.
ALL_BUT_PYTHON = (TYPESCRIPT, MCP, FASTMCP)

TWICE, FOUR_TIMES = Target(BEST_PEER, 2), Target(BEST_PEER, 4)
BESIDE_LIMIT = Target(LIMIT)
STATELESS = Cell(OURS, Setup(), SMALL)


def case(name, title, others, targets, work=SMALL, *, beside=None, length=1, **how):
    """`how` holds fields of `Cell` and of `Setup`. `beside` holds further cells, by label."""
    of_cell = {key: how.pop(key) for key in list(how) if not hasattr(Setup, key)}
    cells = {who: Cell(who, Setup(**how), work, **of_cell) for who in (OURS, *others)}
    return Case(name, title, cells | (beside or {}), targets, length)


def small_calls():
    p99 = Target(BEST_PEER, at_most=0.5, measure="p99")
    targets = [FOUR_TIMES, Target(LIMIT, 0.5), p99]
    beside = {"`adcp-http serve`": replace(STATELESS, setup=Setup(serve=True))}
    yield case("stateless", "A small call", EVERYONE, targets, length=2, beside=beside)
    yield case("modern", "MCP 2026-07-28", PEERS, [FOUR_TIMES], dialect="modern")
    yield case("invalid", "An invalid request", ADCP_SDKS, [TWICE], work.invalid())
    beside = {"none": replace(STATELESS, setup=Setup(prepare="remove_middleware"))}
    targets = [Target("none", at_most=1.2, as_time=True)]
    yield case("middleware", "All the middleware", (), targets, length=2, beside=beside)


def large_calls():
    for name, title, asked, share in (
        ("rich", "20 deep, wide products", work.products(20, "rich"), 0.8),
        ("products-100", "100 products", work.products(100), 0.85),
    ):
        yield case(name, title, EVERYONE, [TWICE, Target(LIMIT, share)], asked, connections=4)
    # Calls that sync the same creatives take turns.
    beside = {"other ids each time": Cell(OURS, Setup(), work.creatives(100, new=True), "mcp", 4)}
    others, targets, asked = (LIMIT, *ADCP_SDKS), [TWICE, Target(LIMIT, 0.4)], work.creatives(100)
    title = "Syncing 100 creatives"
    yield case("creatives", title, others, targets, asked, connections=4, beside=beside)


def bookings():
    for name, store, title, peers, target in (
        ("sqlite", "default", "SQLite (peers: in memory)", ADCP_SDKS, Target(BEST_PEER, 1)),
        ("postgresql", "postgresql", "PostgreSQL", ADCP_SDKS, TWICE),
        ("redis", "redis", "Redis", (TYPESCRIPT,), TWICE),
    ):
        title = f"A new booking, {title}"
        yield case(f"booking-{name}", title, peers, [target], work.booking(), store=store)
    title, replay = "A replay, SQLite (peers: in memory)", work.booking(replayed=True)
    yield case("replay", title, ADCP_SDKS, [TWICE], replay)


def crowds():
    # `adcp` would take some 15 s to answer each connection once, and its `serve` has one worker.
    others, targets = (LIMIT, *ALL_BUT_PYTHON), [TWICE, BESIDE_LIMIT]
    yield case("connections", "1,000 connections", others, targets, connections=1000, length=3)
    yield case("workers", "Two workers, 64 connections", others, targets, connections=64, workers=2)
    yield case("nginx", "Through nginx, with TLS", EVERYONE, [FOUR_TIMES, BESIDE_LIMIT], nginx=True)


def interfaces():
    targets, beside = [FOUR_TIMES, Target("stateless", 0.9)], {"stateless": STATELESS}
    yield case("session", "In a session", WITH_SESSIONS, targets, mode="session", beside=beside)
    # `adcp` offers this transport, but redirects each POST to the address that it was sent to.
    yield case("legacy-sse", "Legacy SSE", (MCP, FASTMCP), [FOUR_TIMES], mode="legacy")
    title, asked = "SSE with progress", work.products(3, progress=True)
    yield case("progress", title, WITH_PROGRESS, [FOUR_TIMES], asked, streams=True)
    for version, peers in ("0.3", ADCP_SDKS), ("1.0", (PYTHON,)):
        targets = [FOUR_TIMES, Target("MCP", 0.85)]
        how = {"mode": "a2a", "dialect": f"a2a {version}", "beside": {"MCP": STATELESS}}
        yield case(f"a2a-{version}", f"A2A {version}", peers, targets, **how)
    yield case("jwt", "With a JWT", ALL_BUT_PYTHON, [FOUR_TIMES], auth="jwt")
    yield case("signed", "Signed (peers: nonces in memory)", ADCP_SDKS, [TWICE], auth="signed")


def footprints():
    targets = [Target(BEST_ADCP_SDK, at_most=0.25, measure="start")]
    targets += [Target(at_most=1.1, measure="start")]
    yield case("start", "Start to first answer", PEERS, targets, mode="session")
    targets = [Target(at_most=1, measure="start")]
    yield case("start-lambda", "Lambda: import to first answer", (), targets, mode="lambda")
    every_tool = (work.booking(), work.creatives(10), work.products(100))
    targets, title = [Target(at_most=150, measure="resident")], "Memory under load, three tools"
    yield case("memory", title, PEERS, targets, first=every_tool, apart="memory")


def seller():
    asked, setup = work.sellers_work(), Setup(server="adcp_http.seller:server")
    search = Cell(OURS, setup, asked["get_products"])
    first = (asked["sync_creatives"], *[asked["create_media_buy"]] * 50)
    for tool, title, most in (
        ("create_media_buy", "a booking", 4),
        ("get_media_buys", "50 media buys", 12),
        ("list_creatives", "50 creatives", 12),
    ):
        cell = replace(search, work=asked[tool], first=first)
        cells = {OURS: cell, "its search": search, "A2A": replace(cell, dialect="a2a 1.0")}
        for store in "Redis", "PostgreSQL":
            cells[store] = replace(cell, setup=replace(setup, store=store.lower()))
        targets = [Target("its search", at_most=most, as_time=True)]
        yield Case(f"seller-{tool}", f"The seller: {title}", cells, targets)

    first = tuple(each for release in RELEASES for each in work.sellers_work(release).values())
    cells = {OURS: replace(search, setup=replace(setup, apart="memory"), first=first)}
    targets = [Target(at_most=150, measure="resident"), Target(at_most=0.25, measure="first")]
    yield Case("seller-five-tools", "The seller: five tools, three releases", cells, targets)
    cells = {OURS: replace(search, setup=replace(setup, prepare="compile_every_tool"))}
    targets = [Target(at_most=190, measure="resident")]
    yield Case("seller-every-tool", "The seller: every tool, three releases", cells, targets)


def all_cases():
    groups = small_calls, large_calls, bookings, crowds, interfaces, footprints, seller
    return [case for group in groups for case in group()]
