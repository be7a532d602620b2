"""Time is made up here: the clock moves only when a request works or a waiter sleeps."""

import asyncio
from types import SimpleNamespace

import pytest

from adcp_http.exchange import EXCHANGE
from adcp_http.middleware import shares
from tests.support.stack import BEARER, call, describe, make_stack

HEAVY = [b"x" * 40_000]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, worked=0.0, served=[])

    async def sleep(seconds):
        clock.now += seconds + 1e-9
        await asyncio.sleep(0)

    monkeypatch.setattr(shares, "monotonic", lambda: clock.now)
    monkeypatch.setattr(shares, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    return clock


def working(clock, **settings):
    """An stack whose app takes 20 ms over a request with a body."""

    async def app(scope, receive, send):
        exchange = scope[EXCHANGE]
        clock.served.append(exchange.ip)
        if exchange.body:
            clock.now += 0.02
            clock.worked += 0.02
        await describe(scope, receive, send)

    return make_stack(app, **settings)


async def part_taken(clock, stack, *, beside_a_buyer=True, **request):
    for _ in range(200):
        if beside_a_buyer:
            await call(stack, headers=BEARER)
        assert (await call(stack, **request)).status == 200
    return clock.worked / clock.now


@pytest.mark.parametrize(
    ("sent", "settings", "least", "most"),
    [
        ({"chunks": [b"x"]}, {}, 0.09, 0.11),
        ({"chunks": HEAVY}, {}, 0.05, 0.11),
        ({"chunks": HEAVY}, {"anonymous_share": 1}, 1, 1),
        ({"chunks": [b"x"], "beside_a_buyer": False}, {}, 0.35, 0.45),
        ({"chunks": HEAVY, "headers": BEARER}, {}, 0.45, 0.55),
        ({"chunks": HEAVY, "headers": BEARER, "beside_a_buyer": False}, {}, 1, 1),
        ({"chunks": [b"x"], "headers": BEARER}, {}, 1, 1),
    ],
)
async def test_each_kind_of_request_gets_its_share(clock, sent, settings, least, most):
    assert least <= await part_taken(clock, working(clock, **settings), **sent) <= most


@pytest.mark.parametrize(
    ("headers", "status"),
    [({"authorization": "Bearer wrong"}, 401), ({"host": "other.example"}, 403)],
)
async def test_refusals_are_slowed_too(clock, headers, status):
    stack = working(clock)
    assert {(await call(stack, headers=headers)).status for _ in range(1500)} == {status}
    assert clock.now > 0.1


async def test_a_handshake_does_not_wait_for_heavier_strangers(clock):
    stack = working(clock)
    await part_taken(clock, stack, chunks=HEAVY)
    before = clock.now
    assert (await call(stack, peer="127.0.0.2")).status == 200
    assert clock.now == before


async def test_addresses_take_turns(clock):
    stack = working(clock)
    await part_taken(clock, stack, chunks=HEAVY)
    clock.served.clear()
    peers = ["127.0.0.2"] * 20 + ["127.0.0.3"]
    await asyncio.gather(*(call(stack, peer=peer, chunks=HEAVY) for peer in peers))
    assert clock.served.index("127.0.0.3") < 3


async def test_a_stranger_who_waits_too_long_is_told_the_limit(clock, monkeypatch):
    stack = working(clock)
    await part_taken(clock, stack, chunks=HEAVY)
    monkeypatch.setattr(shares, "LONGEST_WAIT_SECONDS", 0)
    reply = await call(stack, chunks=HEAVY)
    assert (reply.status, reply.headers["retry-after"]) == (429, "5")
    assert "MCP_ANONYMOUS_SHARE" in reply["message"]


@pytest.mark.parametrize(
    ("headers", "closes"),
    [({"content-length": "70000"}, False), ({"content-length": "9" * 12}, True)],
)
async def test_a_strangers_endless_body_is_not_read_after_the_refusal(headers, closes):
    reply = await call(make_stack(), headers=headers)
    assert (reply.headers.get("connection") == "close") == closes
