"""Two processes on each back end, behind strict round robin."""

import asyncio
import itertools
import random
from contextlib import ExitStack

import pytest

from tests.support.rpc import Rpc, events, initialize, notification, request
from tests.support.worker import Worker
from tests.transports.mcp.agent import ALICE, AUTH_TOKENS
from tests.transports.mcp.serving import legacy_stream, rest_of, search, steps

pytestmark = pytest.mark.slow


@pytest.fixture
def workers(tmp_path, store_url):
    settings = {
        "MCP_SERVER": "tests.transports.mcp.agent:server",
        "MCP_AUTH_TOKENS": AUTH_TOKENS,
        "MCP_STORE_URL": store_url,
        "MCP_LEGACY_SSE_ENABLED": "true",
    }
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(tmp_path, **settings)) for _ in range(2)]
        yield workers
    assert not [worker.log for worker in workers if "Traceback" in worker.log]


def pids(results):
    return {result["structuredContent"]["ext"]["pid"] for result in results}


async def streamable_conversation(urls):
    async with Rpc(*urls, token=ALICE) as rpc:
        await rpc.initialize()
        assert (await rpc.post(notification("notifications/initialized"))).status_code == 202
        assert (await rpc.result(request("tools/list")))["tools"]
        results = [await rpc.result(search()), await rpc.result(search(token=0, before=2))]
        assert (await rpc.delete()).status_code == 200
        return pids(results)


async def legacy_conversation(urls):
    turn = itertools.cycle(urls)
    async with Rpc(token=ALICE) as rpc, legacy_stream(rpc, next(turn)) as stream:
        await stream.result(next(turn), initialize("2024-11-05"))
        await stream.post(next(turn), notification("notifications/initialized"))
        assert (await stream.result(next(turn), request("tools/list")))["tools"]
        return pids([await stream.result(next(turn), search()) for _ in range(2)])


async def test_a_hundred_conversations_finish_over_each_transport(workers):
    urls = [worker.url for worker in workers]
    for conversation in (streamable_conversation, legacy_conversation):
        served_by = []
        for _ in range(10):
            served_by += await asyncio.gather(*map(conversation, [urls, urls[::-1]] * 5))
        assert served_by == [{worker.process.pid for worker in workers}] * 100


async def test_a_stream_cut_at_random_points_loses_and_repeats_nothing(workers):
    async def converse(seed):
        chance, found, headers = random.Random(seed), [], {}
        call = search(token=0, before=30, pause=chance.choice([0, 0.002, 0.02]))
        async with Rpc(*(worker.url for worker in workers), token=ALICE) as rpc:
            await rpc.initialize()
            while "result" not in steps(found):
                async with rpc.stream(None if headers else call, headers=headers) as response:
                    assert response.status_code == 200
                    async for event in events(response):
                        headers = {"last-event-id": event.id}
                        found += [event.message] if event.data else []
                        if chance.random() < 0.15:
                            break
        return steps(found)

    assert await asyncio.gather(*map(converse, range(15))) == [[*range(30), "result"]] * 15


async def test_a_session_outlives_the_worker_that_opened_it(workers):
    first, second = workers
    async with Rpc(first.url, token=ALICE) as rpc:
        await rpc.initialize()
        first.kill()
        assert pids([await rpc.result(search(), url=second.url)]) == {second.process.pid}
        first.start()
        assert pids([await rpc.result(search())]) == {first.process.pid}


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_a_resumed_call_whose_worker_died_ends_with_an_error(workers, gate):
    first, second = workers
    async with Rpc(first.url, token=ALICE) as rpc:
        await rpc.initialize()
        async with rpc.stream(call := search(token=0, before=1, gate=gate)) as response:
            priming = await anext(events(response))
        async with rpc.stream(url=second.url, headers={"last-event-id": priming.id}) as response:
            first.kill()
            *_, last = await rest_of(response)
    assert (last["id"], last["error"]["code"]) == (call["id"], -32603)
