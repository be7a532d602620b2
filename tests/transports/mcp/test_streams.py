"""Streams: progress, keep-alives, resumption, slow readers and shutdown."""

import asyncio

import httpx2
import pytest
from mcp.server.streamable_http import EventMessage, EventStore

from tests.support.nginx import Nginx
from tests.support.rpc import Rpc, events, messages, messages_in, request, tool_call
from tests.support.samples import buy_request
from tests.transports.mcp.agent import ALICE, BOB, adcp_agent
from tests.transports.mcp.full_agent import full_agent
from tests.transports.mcp.serving import (
    legacy_stream,
    rest_of,
    search,
    serving,
    serving_endpoints,
    steps,
    two_workers,
)

LISTEN = request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})


class ListEventStore(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        await asyncio.sleep(0)
        self.events.append((stream_id, message))
        return f"event #{len(self.events)}"

    async def replay_events_after(self, last_event_id, send_callback):
        last = int(last_event_id.removeprefix("event #"))
        stream_id = self.events[last - 1][0]
        for number, (stream, message) in enumerate(self.events[last:], last + 1):
            if stream == stream_id and message is not None:
                await send_callback(EventMessage(message, f"event #{number}"))
        return stream_id


@pytest.fixture(params=["store", "event_store"])
def event_log(request):
    """The options for each place that events can be kept in."""
    return {"event_store": ListEventStore()} if request.param == "event_store" else {}


async def first_events(rpc, count, message=None, **where):
    """Reads the start of a stream, and drops the connection."""
    async with rpc.stream(message, **where) as response:
        stream = events(response)
        return [await anext(stream) for _ in range(count)]


def resume(rpc, event, **where):
    return rpc.stream(headers={"last-event-id": event.id}, **where)


@pytest.mark.parametrize("in_session", [False, True])
async def test_progress_arrives_before_the_handler_resumes(gate, in_session, no_errors_logged):
    async with serving() as url, Rpc(url, token=ALICE) as rpc:
        if in_session:
            await rpc.initialize()
        async with rpc.stream(search(token=0, before=1, gate=gate)) as response:
            stream = messages(response)
            assert steps([await anext(stream)]) == [0]
            gate.open()
            assert steps([each async for each in stream]) == ["result"]


@pytest.mark.parametrize("progress", [0, 1])
async def test_closing_a_modern_request_cancels_it(gate, progress, no_errors_logged):
    async with serving(keep_alive_seconds=60) as url, Rpc(url, token=ALICE) as rpc:
        call = asyncio.create_task(rpc.post(search(token=0, before=progress, gate=gate)))
        await gate.reached("waiting")
        call.cancel()
        await gate.reached("cancelled")


@pytest.mark.parametrize("in_session", [False, True])
async def test_a_booking_outlives_its_connection_and_is_replayed(
    gate, in_session, no_errors_logged
):
    server = adcp_agent("memory://")
    booking = buy_request(ext={"before": 1, "gate": str(gate), "after": 2})
    async with serving(server) as url, Rpc(url, token=ALICE) as rpc:
        if in_session:
            await rpc.initialize()
        await first_events(rpc, 1, tool_call("create_media_buy", booking, progressToken=1))
        await rpc.result(search(sleep=0.05))
        gate.open()
        await gate.reached("passed")
        while "adcp_error" in (replay := await rpc.call("create_media_buy", booking)):
            assert replay["adcp_error"]["code"] == "IDEMPOTENCY_IN_FLIGHT"
        buys = await server.store_for("alice").list("buys")
    assert replay["replayed"] is True
    assert [buy["media_buy_id"] for buy in buys.items] == [replay["media_buy_id"]]


async def test_a_slow_silent_reply_becomes_a_stream_only_for_a_client_that_names_them():
    async with serving(keep_alive_seconds=0.05) as url, Rpc(url, token=ALICE) as rpc:
        accepts = ("text/event-stream, application/json", "*/*")
        kept_alive, plain = [
            await rpc.post(search(sleep=0.4), headers={"accept": accept}) for accept in accepts
        ]
    assert kept_alive.content.startswith(b": keep-alive\n\n")
    assert steps(messages_in(kept_alive)) == steps([plain.json()]) == ["result"]


@pytest.mark.slow
async def test_a_quiet_stream_passes_through_nginx(tmp_path, gate):
    async with serving(keep_alive_seconds=0.5) as url:
        gzip = "gzip on; gzip_min_length 1; gzip_proxied any; gzip_types text/event-stream;"
        proxy = f"location / {{ proxy_pass {url}; proxy_read_timeout 2s; {gzip} }}"
        with Nginx(tmp_path, proxy) as nginx:
            call = search(token=0, before=1, gate=gate, sleep=5)
            async with Rpc(nginx.url, token=ALICE) as rpc, rpc.stream(call) as response:
                stream = messages(response)
                assert steps([await anext(stream)]) == [0]
                gate.open()
                assert steps([each async for each in stream]) == ["result"]


@pytest.mark.parametrize("version", ["2025-06-18", "2025-11-25"])
async def test_a_cut_stream_resumes_on_another_worker_with_only_its_own_events(
    sqlite_url, event_log, gate, version, no_errors_logged
):
    async with two_workers(sqlite_url, **event_log) as (a, b), Rpc(a, token=ALICE) as rpc:
        await rpc.initialize(version)
        seen = await first_events(rpc, 2, search(token="cut", before=4, gate=gate, after=2))
        await rpc.post(search(token="other", before=3))
        async with resume(rpc, seen[-1], url=b) as response:
            gate.open()
            found = [each.message for each in seen if each.data] + await rest_of(response)
    assert (seen[0].data == "") is (version == "2025-11-25")
    assert steps(found) == [0, 1, 2, 3, 4, 5, "result"]
    assert {each["params"]["progressToken"] for each in found[:-1]} == {"cut"}


async def test_another_sessions_event_id_yields_nothing(event_log):
    async with (
        serving(**event_log) as url,
        Rpc(url, token=ALICE) as alice,
        Rpc(url, token=BOB) as bob,
    ):
        await alice.initialize(), await bob.initialize()
        [first] = await first_events(alice, 1, search(token=0, before=2))
        async with resume(bob, first) as response:
            assert response.status_code == 410


async def test_resuming_from_the_end_tells_the_client_to_stop():
    async with serving() as url, Rpc(url, token=ALICE) as rpc:
        await rpc.initialize()
        *_, last = await first_events(rpc, 3, search(token=0, before=1))
        async with resume(rpc, last) as response:
            assert response.status_code == 204
        for nonsense in ("x", "0.x", "0.7", f"0.{'9' * 5000}"):
            async with resume(rpc, last._replace(id=nonsense)) as response:
                assert response.status_code == 410


@pytest.mark.slow
async def test_events_past_their_age_are_gone():
    async with serving(event_seconds=0.05) as url, Rpc(url, token=ALICE) as rpc:
        await rpc.initialize()
        first, *_ = await first_events(rpc, 3, search(token=0, before=1))
        await asyncio.sleep(0.3)
        async with resume(rpc, first) as response:
            assert response.status_code == 410


async def test_a_caller_past_the_size_of_its_events_loses_only_its_own_oldest():
    server = adcp_agent("memory://")
    async with (
        serving(server, max_event_bytes=50_000) as url,
        Rpc(url, token=ALICE) as alice,
        Rpc(url, token=BOB) as bob,
    ):
        await alice.initialize(), await bob.initialize()
        [kept] = await first_events(alice, 1, search(token=0, before=1))
        flood = search(token=0, before=30, padding=10_000, pause=0.01)
        lost, *_ = await first_events(bob, 32, flood)
        async with resume(bob, lost) as response:
            assert response.status_code == 410
        async with resume(alice, kept) as response:
            assert steps(await rest_of(response)) == [0, "result"]
        stored = await server.store.scan(f"mcp/event/{bob.session_id}/", limit=100)
    assert sum(len(value) for _, value in stored) < 200_000


async def test_a_handler_may_close_its_stream_for_the_client_to_poll(gate, no_errors_logged):
    async with serving(full_agent("memory://")) as url, Rpc(url, token=ALICE) as rpc:
        await rpc.initialize()
        async with rpc.stream(tool_call("poll", {"gate": str(gate)})) as response:
            [priming] = [event async for event in events(response)]
        async with resume(rpc, priming) as response:
            gate.open()
            [answer] = await rest_of(response)
    assert answer["result"]["content"][0]["text"] == "polled"


async def test_the_get_stream_resumes_with_what_was_sent_meanwhile(sqlite_url, event_log):
    uris = [f"rates://{number}" for number in range(4)]
    async with (
        two_workers(sqlite_url, full_agent, **event_log) as (a, b),
        Rpc(a, token=ALICE) as rpc,
    ):
        await rpc.initialize()
        for uri in uris:
            await rpc.result(request("resources/subscribe", {"uri": uri}))
        async with rpc.stream() as response:
            await rpc.call("change", {"uris": uris[:2]}, url=b)
            stream = events(response)
            _, first = await anext(stream), await anext(stream)
        await rpc.call("change", {"uris": uris[2:]})
        rest = await first_events(rpc, 3, url=b, headers={"last-event-id": first.id})
    assert [each.message["params"]["uri"] for each in (first, *rest)] == uris


async def test_a_new_get_stream_replaces_one_that_nobody_reads(sqlite_url, gate, no_errors_logged):
    async with (
        two_workers(sqlite_url, keep_alive_seconds=0.1) as (a, b),
        Rpc(a, token=ALICE) as rpc,
    ):
        await rpc.initialize()
        running = asyncio.create_task(rpc.result(search(gate=gate)))
        async with rpc.stream() as dead, rpc.stream(url=b) as live:
            stream = events(live, comments=True)
            assert [(await anext(stream)).name for _ in range(3)][1:] == ["comment"] * 2
            assert await rest_of(dead) == []
        gate.open()
        assert (await running)["isError"] is False


@pytest.mark.slow
async def test_an_open_stream_keeps_its_session_alive():
    async with serving(session_idle_seconds=2) as url, Rpc(url, token=ALICE) as rpc:
        await rpc.initialize()
        async with rpc.stream():
            await asyncio.sleep(3.2)
            assert await rpc.result(request("ping")) == {}


@pytest.mark.slow
async def test_a_client_that_does_not_read_holds_its_handler_until_it_is_cut_off(gate):
    call = search(token=0, before=600, padding=100_000, gate=gate)
    async with (
        serving(stateless=True, slow_reader_seconds=1.5, keep_alive_seconds=0.2) as url,
        Rpc(url, token=ALICE) as rpc,
    ):
        await rpc.initialize()
        async with rpc.stream(call) as response:
            await asyncio.sleep(0.5)
            assert not gate.has("waiting"), "60 MB were taken that nobody had read"
            await gate.reached("waiting")
            gate.open()
            with pytest.raises(httpx2.RemoteProtocolError):
                await response.aread()
            assert response.num_bytes_downloaded < 30_000_000


async def test_a_reader_that_keeps_up_gets_all_of_a_large_stream(no_errors_logged):
    async with serving() as url, Rpc(url, token=ALICE) as rpc:
        await rpc.initialize()
        response = await rpc.post(search(token=0, before=100, padding=50_000))
    assert steps(messages_in(response)) == [*range(100), "result"]


async def test_open_streams_are_capped_for_each_caller_and_in_all():
    async with (
        serving(max_streams_per_caller=1, max_streams=2, legacy_sse_enabled=True) as url,
        Rpc(url, token=ALICE) as alice,
        Rpc(url, token=BOB) as bob,
        Rpc(url) as anyone,
        legacy_stream(alice, url),
        legacy_stream(bob, url),
    ):
        for rpc, status in ((alice, 429), (anyone, 503)):
            async with rpc.stream() as response:
                assert response.status_code == status


async def test_draining_ends_listening_streams_cleanly_and_lets_replies_finish(
    gate, no_errors_logged
):
    async with (
        serving_endpoints(full_agent("memory://"), legacy_sse_enabled=True) as (url, endpoints),
        Rpc(url, token=ALICE) as rpc,
        Rpc(url, token=ALICE) as sessionless,
    ):
        await rpc.initialize()
        async with (
            rpc.stream() as idle,
            rpc.stream(search(token=0, before=1, gate=gate)) as reply,
            sessionless.stream(LISTEN) as subscription,
            legacy_stream(sessionless, url) as legacy,
        ):
            await legacy.post(url, search(token=0, before=1, gate=gate))
            assert steps([await legacy.next()]) == [0]
            endpoints.drain()
            assert [event.id async for event in events(idle)] == ["0.0"]
            assert (await rest_of(subscription))[-1]["result"]["resultType"] == "complete"
            async with rpc.stream() as late:
                assert late.status_code == 503
            gate.open()
            assert steps(await rest_of(reply)) == [0, "result"]
            assert steps([each.message async for each in legacy.events]) == ["result"]
    assert len(endpoints.streams) == 0


async def test_on_a_serverless_host_listening_is_neither_offered_nor_held():
    async with (
        serving_endpoints(full_agent("memory://"), serverless=True) as (url, _),
        Rpc(url, token=ALICE) as rpc,
    ):
        offer = await rpc.result(request("server/discover"))
        assert offer["capabilities"]["tools"] == {"listChanged": False}
        assert (await rpc.post(LISTEN)).json()["error"]["code"] == -32601
        await rpc.initialize()
        async with rpc.stream() as response:
            assert response.status_code == 405


@pytest.mark.parametrize("position", ["nonsense", "999"])
async def test_an_id_that_the_users_event_store_chokes_on_is_gone(position, no_errors_logged):
    async with serving(event_store=ListEventStore()) as url, Rpc(url) as rpc:
        await rpc.initialize()
        async with rpc.stream(headers={"last-event-id": f"0.{position}"}) as response:
            assert response.status_code == 410


@pytest.mark.parametrize("headers", [{}, {"last-event-id": "0.1"}])
async def test_an_outage_of_the_users_event_store_is_retryable(headers):
    class Down(EventStore):
        async def store_event(self, *_):
            raise ConnectionError

        replay_events_after = store_event

    async with serving(event_store=Down()) as url, Rpc(url) as rpc:
        await rpc.initialize()
        async with rpc.stream(headers=headers) as response:
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")


async def test_a_legacy_client_that_does_not_read_cannot_pile_up_replies():
    arguments = {"context": {"padding": "x" * 400_000}}  # echoed twice in each reply
    async with (
        serving(legacy_sse_enabled=True, slow_reader_seconds=2, keep_alive_seconds=0.2) as url,
        Rpc(token=ALICE) as rpc,
        legacy_stream(rpc, url) as stream,
    ):
        for _ in range(40):
            response = await stream.post(url, tool_call("get_adcp_capabilities", arguments))
            if response.status_code != 202:
                break
        assert response.status_code == 404
