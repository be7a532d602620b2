"""Streams, and tasks that pass between real workers."""

import signal
from contextlib import asynccontextmanager

import httpx2
import pytest

from tests.support.a2a import TOKENS, A2a, data_of, serving, state_of
from tests.support.a2a_agent import build
from tests.support.samples import buy_request, products_request
from tests.support.stores import until
from tests.support.worker import Worker


@asynccontextmanager
async def client_of(worker, version="1.0", **how):
    async with httpx2.AsyncClient(base_url=worker.url, timeout=60, trust_env=False) as http:
        yield A2a(http, version, **how)


def start(folder, **settings):
    agent = "tests.support.a2a_agent:server"
    return Worker(folder, MCP_SERVER=agent, MCP_AUTH_TOKENS=TOKENS, **settings)


@pytest.fixture(scope="module")
def other(worker):
    with start(worker.folder) as other:
        yield other


@pytest.mark.parametrize("caller", ["ann", None])
async def test_progress_is_streamed_as_it_happens(worker, version, gate, caller):
    async with client_of(worker, version, caller=caller) as client:
        params = client.message("get_products", products_request(context=gate.context))
        async with client.events("stream", params) as events:
            early = [await anext(events), await anext(events)]
            gate.open()
            kinds, (task, progress, artifact, end) = zip(
                *early, *[e async for e in events], strict=True
            )
    assert kinds == ("task", "statusUpdate", "artifactUpdate", "statusUpdate")
    assert [state_of(each) for each in (task, progress, end)] == ["working", "working", "completed"]
    assert progress["status"]["message"]["parts"][0]["data"]["percentage"] == 25
    assert artifact["artifact"]["parts"][0]["data"]["products"]
    assert client.is_new or (progress["final"], end["final"]) == (False, True)


async def test_a_stream_that_is_dropped_is_taken_up_at_another_worker(worker, other, version, gate):
    async with client_of(worker, version) as first, client_of(other, version) as second:
        params = first.message("create_media_buy", buy_request(context=gate.context))
        async with first.events("stream", params) as events:
            _, task = await anext(events)
        async with second.events("subscribe", {"id": task["id"]}) as events:
            _, resumed = await anext(events)
            gate.open()
            *_, (_, artifact), (_, end) = [event async for event in events]
    assert (state_of(resumed), state_of(end)) == ("working", "completed")
    assert artifact["artifact"]["parts"][0]["data"]["media_buy_id"]


async def test_a_read_is_cancelled_from_another_worker(worker, other, gate):
    async with client_of(worker) as first, client_of(other) as second:
        params = first.message("get_products", products_request(context=gate.context))
        async with first.events("stream", params) as events:
            _, task = await anext(events)
            await second.result("cancel", {"id": task["id"]})
            *_, (_, end) = [event async for event in events]
    assert state_of(end) == "canceled"


async def test_a_strangers_read_stops_when_its_stream_is_dropped(worker, gate):
    async with client_of(worker, caller=None) as stranger:
        params = stranger.message("get_products", products_request(context=gate.context))
        async with stranger.events("stream", params) as events:
            await anext(events)
            await anext(events)
    await until(lambda: gate.saw("cancellation"))


@pytest.mark.slow
async def test_tasks_outlive_their_worker(tmp_path, gate):
    url, request = f"sqlite:///{tmp_path}/store.db", buy_request(context=gate.context)
    with start(tmp_path, MCP_STORE_URL=url, MCP_LEASE_SECONDS=2) as doomed:
        async with client_of(doomed) as ann:
            ended = await ann.send("create_media_buy", buy_request())
            running = await ann.send("create_media_buy", request, at_once=True)
            await until(lambda: gate.saw("arrival"))
    gate.open()
    async with serving(build(), store_url=url) as http:
        ann = A2a(http)
        assert await ann.get(ended) == ended
        lost = await ann.wait(running)
        again = await ann.send("create_media_buy", request)
    assert (state_of(lost), data_of(lost)["adcp_error"]["recovery"]) == ("failed", "transient")
    assert data_of(again)["media_buy_id"]


async def test_a_stopping_worker_ends_subscriptions_and_finishes_its_calls(worker, gate):
    with start(worker.folder) as leaving:
        async with client_of(leaving) as ann:
            request = buy_request(context=gate.context)
            task = await ann.send("create_media_buy", request, at_once=True)
            async with ann.events("subscribe", {"id": task["id"]}) as events:
                await anext(events)
                leaving.process.send_signal(signal.SIGTERM)
                assert all([state_of(event) == "working" async for _, event in events])
        gate.open()
        await until(lambda: leaving.process.poll() is not None)
    async with client_of(worker) as ann:
        assert data_of(await ann.get(task))["media_buy_id"]
