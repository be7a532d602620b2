import asyncio
import gc
import threading
from collections import Counter
from ipaddress import IPv4Address
from pathlib import Path

import pytest

from adcp_http.middleware import rate_limit
from adcp_http.middleware import rate_limit as shared_counts
from adcp_http.middleware.rate_limit import Window
from adcp_http.store import StoreUnavailable, open_store
from tests.support.stack import call, http_scope, make_stack

HOUR = 3_600_000


class WatchedStore:
    """A real store that counts its commits, and can fail or hang."""

    shared_between_hosts = False

    def __init__(self):
        self.real = open_store("memory://")
        self.get = self.real.get
        self.commits = 0
        self.fault = None

    async def commit(self, operations, *, durable):
        self.commits += 1
        if self.fault == "raises":
            raise StoreUnavailable("down")
        if self.fault == "hangs":
            await asyncio.Event().wait()
        return await self.real.commit(operations, durable=durable)


@pytest.fixture
async def store(monkeypatch):
    monkeypatch.setattr(shared_counts, "PATIENCE_SECONDS", 30)  # a busy machine is no outage
    watched = WatchedStore()
    yield watched
    await watched.real.close()


async def admitted(stacks, requests, *, at_once=1):
    statuses = Counter()
    for first in range(0, requests, at_once):
        calls = [call(stacks[(first + n) % len(stacks)]) for n in range(at_once)]
        statuses.update(reply.status for reply in await asyncio.gather(*calls))
    assert set(statuses) <= {200, 429}
    return statuses[200]


def workers(count, store, limit=200):
    return [
        make_stack(store=store, rate_limit_max=limit, rate_limit_window_ms=HOUR)
        for _ in range(count)
    ]


async def test_headers_count_down_and_the_window_reopens(store, monkeypatch):
    now = 4e9
    monkeypatch.setattr(rate_limit, "time", lambda: now)
    stack = make_stack(store=store, rate_limit_max=2, rate_limit_window_ms=1500, serverless=True)
    first = await call(stack)
    assert [first.headers[f"ratelimit-{n}"] for n in ("policy", "limit", "remaining", "reset")] == [
        "2;w=2", "2", "1", "2",
    ]  # fmt: skip
    assert "retry-after" not in first.headers
    now += 1.4
    assert (await call(stack)).headers["ratelimit-remaining"] == "0"
    refused = await call(stack)
    assert (refused.status, refused["reason"]) == (429, "rate_limited")
    assert (refused.headers["retry-after"], refused.headers["ratelimit-remaining"]) == ("1", "0")
    now += 0.11
    assert (await call(stack)).headers["ratelimit-remaining"] == "1"


async def test_the_limit_is_on_by_default_and_zero_turns_it_off():
    assert (await call(make_stack())).headers["ratelimit-policy"] == "6000;w=60"
    assert "ratelimit-policy" not in (await call(make_stack(rate_limit_max=0))).headers


async def test_failed_logins_count_and_a_refusal_reads_no_body(store):
    (stack,) = workers(1, store, limit=2)
    for _ in range(2):
        assert (await call(stack, headers={"authorization": "Bearer guess"})).status == 401
    assert (await call(stack, chunks=[], complete=False)).status == 429


@pytest.mark.parametrize(
    ("settings", "first", "second", "status"),
    [
        ({}, "127.0.0.2", "127.0.0.3", 200),
        ({}, "127.0.0.2", "192.0.2.66, 127.0.0.2", 429),
        ({}, "127.0.0.2:1", "127.0.0.2:2", 429),
        ({}, "192.0.2.1", "::ffff:192.0.2.1", 429),
        ({}, "junk", "other junk", 429),
        ({}, "2001:db8:0:100::1", "2001:db8:0:1ff::2", 429),
        ({}, "2001:db8:0:100::1", "2001:db8:0:200::1", 200),
        ({"rate_limit_ipv6_prefix": 64}, "2001:db8:0:100::1", "2001:db8:0:1ff::2", 200),
        ({"trust_proxy": None}, "127.0.0.2", "127.0.0.3", 429),
    ],
)
async def test_who_shares_a_count(settings, first, second, status):
    stack = make_stack(**{"trust_proxy": "127.0.0.1", "rate_limit_max": 1} | settings)
    assert (await call(stack, headers={"x-forwarded-for": first})).status == 200
    assert (await call(stack, headers={"x-forwarded-for": second})).status == status


@pytest.mark.parametrize("at_once", [1, 50, 400])
@pytest.mark.parametrize(("count", "most"), [(1, 200), (2, 210), (4, 230)])
async def test_workers_share_the_limit_without_a_trip_per_request(store, count, most, at_once):
    assert 200 <= await admitted(workers(count, store), 400, at_once=at_once) <= most
    assert store.commits <= 20 + 3 * count


async def test_a_blocked_client_gains_little_from_another_worker(store):
    first, second = workers(2, store)
    assert await admitted([first], 250) == 200
    assert await admitted([second], 250) == 10


async def test_workers_agree_on_when_the_window_ends(store, monkeypatch):
    first, second = workers(2, store)
    await admitted([first], 11)
    real_time = rate_limit.time
    monkeypatch.setattr(rate_limit, "time", lambda: real_time() + 1800)
    await admitted([second], 11)
    assert int((await call(second)).headers["ratelimit-reset"]) <= 1800


@pytest.mark.parametrize("fault", ["raises", "hangs"])
async def test_without_the_store_a_worker_limits_alone(store, fault, monkeypatch, caplog):
    monkeypatch.setattr(shared_counts, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(shared_counts, "RETRY_SECONDS", 60)
    store.fault = fault
    (stack,) = workers(1, store)
    assert await admitted([stack], 300, at_once=5) == 200
    assert (await call(stack, "/health")).status == 200
    assert store.commits == caplog.text.count("counts the rate limit alone") == 1
    tasks = len(asyncio.all_tasks())
    await stack.close()
    assert len(asyncio.all_tasks()) == tasks - (fault == "hangs")


async def test_sharing_resumes_when_the_store_is_back(store, monkeypatch, caplog):
    monkeypatch.setattr(shared_counts, "RETRY_SECONDS", 0)
    caplog.set_level("INFO", "adcp_http")
    first, second = workers(2, store)
    store.fault = "raises"
    assert await admitted([first], 100) == 100
    store.fault = None
    assert await admitted([first], 1) == 1
    while "answers again" not in caplog.text:
        await asyncio.sleep(0.01)
    assert 99 <= await admitted([second], 200) <= 110


async def test_serverless_needs_no_store_task_or_thread(store):
    stack = make_stack(store=store, rate_limit_max=50, serverless=True)
    threads, tasks = set(threading.enumerate()), asyncio.all_tasks()
    assert await admitted([stack], 60) == 50
    assert store.commits == 0
    assert set(threading.enumerate()) <= threads
    assert asyncio.all_tasks() <= tasks


def test_the_count_survives_a_change_of_event_loop():
    store = open_store("memory://")
    stacks = workers(1, store, limit=40)
    assert [asyncio.run(admitted(stacks, 15)) for _ in range(3)] == [15, 15, 10]
    asyncio.run(store.close())


async def test_the_settings_of_slowapi_itself_change_nothing(monkeypatch):
    Path(".env").write_text("RATELIMIT_ENABLED=false", encoding="utf-16")
    monkeypatch.setenv("RATELIMIT_ENABLED", "false")
    assert await admitted([make_stack(rate_limit_max=1)], 2) == 1


@pytest.mark.parametrize(
    ("addresses", "settings", "most"),
    [
        (5000, {"rate_limit_max_clients": 100}, 100),
        pytest.param(200_000, {}, 50_000, marks=pytest.mark.slow),
    ],
)
async def test_a_flood_of_addresses_is_bounded_and_frees_nobody(addresses, settings, most):
    async def nothing(*_):
        return {"type": "http.request"}

    def windows():
        gc.collect()
        return sum(type(item) is Window for item in gc.get_objects())

    before = windows()
    # With no store to fall back on, only the worker's own table remembers the client.
    limit = {"rate_limit_max": 3, "rate_limit_window_ms": HOUR, "anonymous_share": 1}
    stack = make_stack(nothing, serverless=True, **limit, **settings)
    for _ in range(3):
        await stack(http_scope(), nothing, nothing)
    scope = http_scope()
    for number in range(addresses):
        await stack(scope | {"client": (str(IPv4Address(number)), 1)}, nothing, nothing)
    assert most // 2 <= windows() - before <= most
    assert (await call(stack)).status == 429
