"""Everything that is measured, with its target. A peer takes part only in what it offers."""

from dataclasses import replace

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


def stateless():
    p99 = Target(BEST_PEER, at_most=0.5, measure="p99")
    targets = [FOUR_TIMES, Target(LIMIT, 0.5), p99]
    yield case("stateless", "Stateless", EVERYONE, targets, length=2)
    others = {who: replace(STATELESS, contender=who) for who in (LIMIT, MCP)}
    for name, how, setup, share in (
        ("lean", "with no rate limit, CORS, log or metrics", Setup(lean=True), 0.55),
        ("uvicorn", "under plain uvicorn", Setup(plain_uvicorn=True), 0.5),
    ):
        cells, targets = (
            {OURS: replace(STATELESS, setup=setup)},
            [Target(MCP, 4), Target(LIMIT, share)],
        )
        yield Case(name, f"Stateless, {how}", cells | others, targets, length=2)
    guarded = replace(STATELESS, dialect="browser behind a proxy")
    bare = replace(guarded, setup=Setup(server="benchmarks.edgeless:app"))
    targets = [Target("no edge", at_most=1.2, as_time=True)]
    yield Case("edge", "The whole edge", {OURS: guarded, "no edge": bare}, targets)
    yield case("modern", "MCP 2026-07-28", PEERS, [FOUR_TIMES], dialect="modern")
    yield case("initialize", "`initialize`", PEERS, [FOUR_TIMES], work.INITIALIZE)
    yield case("tools-list", "`tools/list`", PEERS, [FOUR_TIMES], work.TOOLS_LIST)


def shapes():
    # `adcp` refuses to validate a reply of over 10,000 values, such as 1,000 products.
    for count, others in (100, EVERYONE), (1000, (LIMIT, *ALL_BUT_PYTHON)):
        targets, reply = [TWICE, Target(LIMIT, 0.85)], work.products(count)
        name, title = f"products-{count}", f"{count:,} products"
        yield case(name, title, others, targets, reply, connections=4)
    for name, title, asked in (
        ("rich", "20 deep, wide products with Unicode and nulls", work.products(20, "rich")),
        ("context", "A context of 45 KB", work.large_context(600)),
        ("media-buys", "A page of 50 media buys", work.media_buys(50)),
    ):
        yield case(name, title, EVERYONE, [TWICE, BESIDE_LIMIT], asked, connections=4)
    title, asked = "`sync_creatives`, 100 creatives", work.creatives(100)
    yield case("creatives", title, (LIMIT, *ADCP_SDKS), [TWICE, BESIDE_LIMIT], asked, connections=4)
    yield case("invalid", "An invalid request", ADCP_SDKS, [TWICE], work.invalid())


def bookings():
    for name, store, title, peers, target in (
        ("sqlite", "default", "SQLite (peers: in memory)", ADCP_SDKS, Target(BEST_PEER, 1)),
        ("postgresql", "postgresql", "PostgreSQL", ADCP_SDKS, TWICE),
        ("redis", "redis", "Redis", (TYPESCRIPT,), TWICE),
    ):
        saving = Cell(OURS, Setup(store=store), work.booking(po_number="PO-1"))
        yield case(
            f"booking-{name}",
            f"A new booking, {title}",
            peers,
            [target],
            work.booking(),
            store=store,
            beside={"with a document": saving},
        )
        replay = work.booking(replayed=True)
        yield case(f"replay-{name}", f"A replay, {title}", peers, [TWICE], replay, store=store)


def crowds():
    # `adcp` would take some 15 s to answer each connection once, and its `serve` has one worker.
    others, targets = (LIMIT, *ALL_BUT_PYTHON), [TWICE, BESIDE_LIMIT]
    yield case("connections", "1,000 connections", others, targets, connections=1000, length=3)
    yield case("workers", "Two workers, 64 connections", others, targets, connections=64, workers=2)
    yield case("nginx", "Through nginx, with TLS", EVERYONE, [FOUR_TIMES, BESIDE_LIMIT], nginx=True)


def other_interfaces():
    targets, beside = [FOUR_TIMES, Target("stateless", 0.9)], {"stateless": STATELESS}
    yield case("session", "In a session", WITH_SESSIONS, targets, mode="session", beside=beside)
    title = "`initialize`, opening a session"
    yield case("new-session", title, WITH_SESSIONS, [TWICE], work.INITIALIZE, mode="session")
    for mode in "stateless", "session":
        name, title = f"progress-{mode}", f"SSE with progress, {mode}"
        asked = work.products(3, progress=True)
        yield case(name, title, WITH_PROGRESS, [FOUR_TIMES], asked, mode=mode, streams=True)
    # `adcp` offers this transport, but redirects each POST to the address that it was sent to.
    yield case("legacy-sse", "Legacy SSE", (MCP, FASTMCP), [FOUR_TIMES], mode="legacy")
    for version, peers in ("0.3", ADCP_SDKS), ("1.0", (PYTHON,)):
        targets = [FOUR_TIMES, Target("MCP", 0.85)]
        how = {"mode": "a2a", "dialect": f"a2a {version}", "beside": {"MCP": STATELESS}}
        yield case(f"a2a-{version}", f"A2A {version}", peers, targets, **how)
    yield case("jwt", "With a JWT", ALL_BUT_PYTHON, [FOUR_TIMES], auth="jwt")
    yield case("signed", "Signed (peers: nonces in memory)", ADCP_SDKS, [TWICE], auth="signed")
    yield case("stdio", "stdio", PEERS, [TWICE], mode="stdio")
    others, targets = (LIMIT, *ADCP_SDKS), [TWICE, BESIDE_LIMIT]
    yield case("invoke", "`invoke`, in process", others, targets, mode="invoke")
    yield case("lambda", "Lambda, warm", (LIMIT,), targets, mode="lambda")


def footprints():
    targets = [Target(BEST_ADCP_SDK, at_most=0.25, measure="start")]
    targets += [Target(at_most=1.1, measure="start")]
    yield case("start", "Start to first answer", PEERS, targets, mode="session")
    targets = [Target(at_most=1, measure="start")]
    yield case("start-lambda", "Lambda: import to first answer", (), targets, mode="lambda")
    every_tool = (work.booking(), work.creatives(10), work.media_buys(50), work.products(100))
    targets, title = [Target(at_most=150, measure="resident")], "Memory under load, four tools"
    yield case("memory", title, PEERS, targets, first=every_tool, apart="memory")
    targets, title = [Target(at_most=300, measure="resident")], "Memory, the whole seller"
    seller = "benchmarks.whole_seller:server"
    yield case("memory-seller", title, (), targets, work.SELLERS_PRODUCTS, server=seller)


def growth():
    for name, make, size in (
        ("products", work.products, 1000),
        ("creatives", work.creatives, 100),
        ("context", work.large_context, 10_000),
        ("faults", work.invalid, 10_000),
    ):
        for kind, mode, target in (
            ("time", "stateless", Target("a tenth", at_most=12, as_time=True)),
            ("heap", "traced", Target("a tenth", at_most=12, measure="heap")),
        ):
            whole = Cell(OURS, Setup(mode), make(size), connections=1)
            cells = {OURS: whole, "a tenth": replace(whole, work=make(size // 10))}
            title = f"Ten times the {name} ({size:,}): {kind}"
            yield Case(f"tenfold-{kind}-{name}", title, cells, [target])


def all_cases():
    groups = stateless, shapes, bookings, crowds, other_interfaces, footprints, growth
    return [case for group in groups for case in group()]
