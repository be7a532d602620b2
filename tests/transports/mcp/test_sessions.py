"""Sessions, on workers that share nothing but the store."""

import asyncio

import pytest

from adcp_http.settings import ConfigError
from adcp_http.signing import sign_request
from adcp_http.store import open_store
from tests.support.rpc import Rpc, initialize, modern, notification, request
from tests.support.services import RedisServer
from tests.support.signing import new_buyer
from tests.transports.mcp.agent import ALICE, BOB, Gate, adcp_agent
from tests.transports.mcp.serving import app_of, rest_of, search, serving, steps, two_workers


async def status_of_ping(rpc, **where):
    return (await rpc.post(request("ping"), **where)).status_code


async def until_gone(rpc, **where):
    async with asyncio.timeout(30):
        while await status_of_ping(rpc, **where) != 404:
            await asyncio.sleep(0.02)


async def test_a_session_works_on_another_worker_before_the_handshake_is_confirmed(store_url):
    async with two_workers(store_url) as (a, b), Rpc(a, b, token=ALICE) as rpc:
        await rpc.initialize()
        assert steps([(await rpc.post(search(), url=b)).json()]) == ["result"]


async def test_its_end_reaches_every_worker_with_its_streams_and_calls(
    store_url, gate, no_errors_logged
):
    async with two_workers(store_url) as (a, b), Rpc(b, token=ALICE) as rpc:
        await rpc.initialize()
        call = asyncio.create_task(rpc.post(search(gate=gate)))
        async with rpc.stream() as listening:
            await gate.reached("waiting")
            assert (await rpc.delete(url=a)).status_code == 200
            assert await rest_of(listening) == []
        assert steps([(await call).json()]) == [-32800]
        assert [await status_of_ping(rpc, url=url) for url in (a, b)] == [404, 404]


async def test_a_missing_id_is_400_and_an_unknown_one_404():
    async with serving() as url, Rpc(url, token=ALICE) as rpc:
        await rpc.initialize()
        for unknown in ("0" * 32, "../x", "y" * 5000):
            headers = {"mcp-session-id": unknown}
            assert await status_of_ping(rpc, headers=headers) == 404
            assert (await rpc.delete(headers=headers)).status_code == 404
        del rpc.headers["mcp-session-id"]
        assert await status_of_ping(rpc) == 400
        async with rpc.stream() as response:
            assert response.status_code == 400
        del rpc.headers["authorization"]
        assert (await rpc.post(search())).status_code == 401


async def test_a_modern_request_needs_no_session_and_ignores_one():
    async with serving() as url, Rpc(url, token=ALICE) as rpc:
        response = await rpc.post(search(), headers={"mcp-session-id": "unknown"})
        assert steps([response.json()]) == ["result"]
        assert "mcp-session-id" not in response.headers
        assert (await rpc.delete(headers=modern(search())[1])).status_code == 405


@pytest.mark.parametrize("token", [BOB, None])
async def test_to_anyone_else_a_session_is_like_one_that_never_was(sqlite_url, token):
    async with two_workers(sqlite_url) as urls, Rpc(*urls, token=ALICE) as alice:
        await alice.initialize()
        async with Rpc(*urls, token=token) as other:
            await other.initialize()
            never = await other.post(request("ping"), headers={"mcp-session-id": "0" * 32})
            other.headers["mcp-session-id"] = alice.session_id
            for url in urls:
                refused = await other.post(request("ping"), url=url)
                assert (refused.status_code, refused.content) == (404, never.content)
                assert (await other.delete(url=url)).status_code == 404
                async with other.stream(url=url) as response:
                    assert response.status_code == 404
        assert [await status_of_ping(alice) for _ in urls] == [200, 200]


async def test_an_anonymous_session_goes_to_the_first_caller_who_uses_it(sqlite_url):
    async with two_workers(sqlite_url) as (a, b), Rpc(a) as rpc:
        await rpc.initialize()
        alice, bob = ({"authorization": f"Bearer {token}"} for token in (ALICE, BOB))
        async with rpc.stream() as anonymous_stream:
            assert await status_of_ping(rpc, url=b, headers=alice) == 200
            assert await status_of_ping(rpc, url=a, headers=bob) == 404
            assert await rest_of(anonymous_stream) == []
        assert await status_of_ping(rpc) == 404
        assert await status_of_ping(rpc, headers=alice) == 200


@pytest.mark.slow
async def test_an_idle_session_expires_but_not_under_a_running_call(sqlite_url):
    store = open_store(sqlite_url)
    async with (
        two_workers(sqlite_url, session_idle_seconds=2) as (a, b),
        Rpc(a, token=ALICE) as rpc,
    ):
        await rpc.initialize()
        assert steps([(await rpc.post(search(sleep=4))).json()]) == ["result"]
        assert await status_of_ping(rpc, url=b) == 200
        await asyncio.sleep(4)
        assert [await status_of_ping(rpc, url=url) for url in (a, b)] == [404, 404]
    assert await store.scan("mcp/session/", limit=1) == []
    await store.close()


async def test_an_ordinary_call_in_a_session_does_not_touch_the_store(monkeypatch):
    server = adcp_agent("memory://")
    async with Rpc(app=app_of(server), token=ALICE) as rpc:
        await rpc.initialize()
        with monkeypatch.context() as patch:
            for operation in ("get", "scan", "commit"):
                patch.setattr(server.store, operation, None)
            assert steps([(await rpc.post(search())).json() for _ in range(3)]) == ["result"] * 3
    await server.close()


async def test_a_call_is_cancelled_from_either_worker(store_url, tmp_path, no_errors_logged):
    async with two_workers(store_url) as (a, b), Rpc(a, token=ALICE) as rpc:
        await rpc.initialize()
        for number, url in enumerate((a, b)):
            held = Gate(tmp_path / f"gate{number}")
            call = search(gate=held)
            running = asyncio.create_task(rpc.post(call))
            await held.reached("waiting")
            cancel = notification("notifications/cancelled", {"requestId": call["id"]})
            assert (await rpc.post(cancel, url=url)).status_code == 202
            assert steps([(await running).json()]) == [-32800]
            assert held.has("cancelled")


async def test_another_session_cannot_cancel_a_call(gate):
    async with serving() as url, Rpc(url, token=ALICE) as alice, Rpc(url, token=BOB) as bob:
        await alice.initialize(), await bob.initialize()
        call = search(gate=gate)
        running = asyncio.create_task(alice.post(call))
        await gate.reached("waiting")
        await bob.post(notification("notifications/cancelled", {"requestId": call["id"]}))
        gate.open()
        assert steps([(await running).json()]) == ["result"]


async def open_sessions(rpc, count):
    rpc.shook_hands = True
    return await asyncio.gather(*(rpc.post(initialize()) for _ in range(count)))


def statuses(responses):
    return sorted(response.status_code for response in responses)


async def test_a_flood_of_sessions_stops_at_its_callers_cap_and_harms_nobody(store_url):
    async with (
        two_workers(store_url, max_sessions_per_caller=3, max_sessions=5) as urls,
        Rpc(*urls, token=ALICE) as alice,
        Rpc(*urls, token=BOB) as bob,
    ):
        await alice.initialize()
        flood = await open_sessions(bob, 10)
        assert statuses(flood) == [200] * 3 + [429] * 7
        assert "MCP_MAX_SESSIONS_PER_CALLER" in max(flood, key=lambda r: r.status_code).text
        assert await status_of_ping(alice) == 200
        assert statuses(await open_sessions(alice, 1)) == [200]
        assert statuses(await open_sessions(alice, 1)) == [503]
        await alice.delete()
        assert statuses(await open_sessions(alice, 1)) == [200]


@pytest.mark.parametrize(
    ("cap", "status"), [("max_sessions_per_address", 429), ("max_anonymous_sessions", 503)]
)
async def test_sessions_without_credentials_have_caps_of_their_own(cap, status):
    async with serving(**{cap: 2}) as url, Rpc(url) as anyone, Rpc(url, token=ALICE) as alice:
        assert statuses(await open_sessions(anyone, 4)) == [200, 200, status, status]
        assert statuses(await open_sessions(alice, 3)) == [200] * 3


async def test_one_ipv6_subnet_is_one_address():
    app = app_of(max_sessions_per_address=1, trust_proxy="loopback")
    found = []
    for address in ("2001:db8:0:100::1", "2001:db8:0:1ff::2", "2001:db8:0:200::1"):
        async with Rpc(app=app, headers={"x-forwarded-for": address}) as rpc:
            found += statuses(await open_sessions(rpc, 1))
    await app.close()
    assert found == [200, 429, 200]


@pytest.mark.parametrize("name", ["session_idle_seconds", "event_seconds"])
def test_a_lifetime_that_the_store_cannot_hold_is_refused_at_start(name):
    with pytest.raises(ConfigError, match=name):
        app_of(**{name: 1e12})


@pytest.mark.parametrize(("token", "status"), [(None, 200), (ALICE, 404)])
async def test_a_client_that_signs_only_its_calls_can_use_and_end_its_session(token, status, gate):
    key, buyer = new_buyer("alice", principal="alice")
    async with serving(signing_buyers=[buyer]) as url, Rpc(url) as rpc:
        await rpc.initialize()
        message = search(gate=gate)
        call = rpc.build("POST", message, headers=token and {"authorization": f"Bearer {token}"})
        call.headers.update(sign_request("POST", str(call.url), call.headers, call.content, key))
        running = asyncio.create_task(rpc.http.send(call))
        await gate.reached("waiting")
        await rpc.post(notification("notifications/cancelled", {"requestId": message["id"]}))
        gate.open()
        assert steps([(await running).json()]) == ["result"]

        assert await status_of_ping(rpc) == status
        assert (await rpc.post(search())).status_code == 401
        async with rpc.stream() as listening:
            assert listening.status_code == 404
        assert (await rpc.delete(headers={"authorization": f"Bearer {BOB}"})).status_code == 404
        assert (await rpc.delete()).status_code == status
        assert await status_of_ping(rpc) == 404


async def test_taking_over_anonymous_sessions_is_no_way_round_the_cap():
    async with serving(max_sessions_per_caller=1) as url, Rpc(url) as rpc:
        found = []
        for _ in range(2):
            await rpc.initialize()
            found.append(await status_of_ping(rpc, headers={"authorization": f"Bearer {ALICE}"}))
        assert found == [200, 429]


async def test_abandoned_sessions_stop_counting_against_the_cap():
    async with (
        serving(max_sessions_per_caller=1, session_idle_seconds=0.2) as url,
        Rpc(url, token=ALICE) as rpc,
    ):
        await rpc.initialize()
        await asyncio.sleep(0.6)
        assert statuses(await open_sessions(rpc, 1)) == [200]


@pytest.mark.slow
async def test_a_lost_store_is_a_retryable_503_and_sessions_come_back_with_it():
    with RedisServer() as redis:
        async with two_workers(redis.url) as (a, b), Rpc(a, token=ALICE) as rpc:
            await rpc.initialize()
            await asyncio.to_thread(redis.stop)
            for response in (await rpc.post(initialize()), await rpc.post(search(), url=b)):
                assert (response.status_code, response.headers["retry-after"]) == (503, "1")
                assert response.json()["error"]["data"]["adcp_error"]["recovery"] == "transient"
            await asyncio.to_thread(redis.start)
            async with asyncio.timeout(30):
                while await status_of_ping(rpc, url=b) != 200:
                    await asyncio.sleep(0.05)
            await rpc.delete(url=b)
            await until_gone(rpc, url=a)
