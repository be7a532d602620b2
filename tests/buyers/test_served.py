"""Changes to buyers, as real workers and open streams meet them."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from starlette.routing import WebSocketRoute
from websockets.asyncio.client import connect

from tests.operations.agent import NAME
from tests.support import gateway
from tests.support.a2a import A2a
from tests.support.issuer import Issuer
from tests.support.operating import adcp_http
from tests.support.rpc import Rpc, messages, request, tool_call
from tests.support.samples import buy_request, products_request
from tests.support.stores import until
from tests.support.worker import Worker, wait_for
from tests.test_aws import Instance
from tests.transports.mcp.agent import Gate
from tests.transports.mcp.full_agent import full_agent
from tests.transports.mcp.serving import app_of, legacy_stream, listening

pytestmark = pytest.mark.slow


async def open_streams(stack, url, token, gate):
    """Opens one of each kind, and gives tasks that end when they do."""

    async def drain(stream):
        async for _ in stream:
            pass

    rpc, plain = [await stack.enter_async_context(Rpc(url, token=token)) for _ in range(2)]
    await rpc.initialize()
    session = await stack.enter_async_context(rpc.stream())
    listen = request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    subscription = await stack.enter_async_context(plain.stream(listen))
    legacy = await stack.enter_async_context(legacy_stream(plain, url))
    plain.http.base_url = url
    a2a = A2a(plain.http, caller=None)
    a2a.headers |= plain.headers
    message = a2a.message("get_products", products_request(ext={"gate": str(gate)}))
    sent = await stack.enter_async_context(a2a.events("stream", message))
    _, task = await anext(sent)
    followed = await stack.enter_async_context(a2a.events("subscribe", {"id": task["id"]}))
    socket = connect(f"ws{url[4:]}/ws", additional_headers=plain.headers, proxy=None)
    streams = [messages(session), messages(subscription), legacy.events, sent, followed]
    assert session.status_code == subscription.status_code == 200
    readers = [asyncio.create_task(drain(stream)) for stream in streams]
    readers.append(asyncio.create_task((await stack.enter_async_context(socket)).wait_closed()))
    stack.callback(lambda: [reader.cancel() for reader in readers])
    return readers


@pytest.mark.parametrize("change", ["revoke", "suspend", "rotate", "suspend a new OAuth caller"])
async def test_a_change_ends_that_buyers_streams_and_no_others(
    change, tmp_path, sqlite_url, caplog
):
    async def stay(websocket):
        await websocket.accept()
        async for _ in websocket.iter_text():
            pass

    gate, operator = Gate(tmp_path / "gate"), full_agent(sqlite_url)
    with Issuer() as issuer:
        oauth = {"jwt_issuer": issuer.url, "jwt_audience": "agent"}
        app = app_of(full_agent(sqlite_url), legacy_sse_enabled=True, **oauth)
        app.routes.append(WebSocketRoute("/ws", stay))
        async with listening(app, ws="auto") as url, AsyncExitStack() as stack:
            if is_oauth := "OAuth" in change:
                name = f"jwt:{issuer.url}#buyer-1"
                tokens = [issuer.token(aud="agent"), issuer.token(aud="agent", sub="other")]
            else:
                tokens = [(await operator.buyers.add(name)).token for name in ("puma", "nike")][
                    ::-1
                ]
                name = "nike"
            theirs, others = [await open_streams(stack, url, token, gate) for token in tokens]
            stack.callback(gate.open)
            assert not any(reader.done() for reader in theirs)
            if is_oauth:
                await operator.buyers.add(name)
            await getattr(operator.buyers, change.split()[0])(name)
            await asyncio.wait_for(asyncio.gather(*theirs), 30)
            assert not any(reader.done() for reader in others)
    await operator.close()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_under_load_a_buyer_comes_and_goes_and_no_other_call_fails(sqlite_url, tmp_path):
    settings = {
        "MCP_SERVER": NAME,
        "MCP_STORE_URL": sqlite_url,
        "MCP_RATE_LIMIT_MAX": 10**6,
    }
    served, stop = Counter(), asyncio.Event()

    async def buyers(*words):
        ran = await asyncio.to_thread(adcp_http, "buyers", *words, "--json", **settings)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    async def load(token):
        async with Rpc(*urls, token=token) as rpc:
            while not stop.is_set():
                for tool, arguments in [
                    *[("get_products", products_request())] * 2,
                    ("create_media_buy", buy_request()),
                ]:
                    assert "adcp_error" not in await rpc.call(tool, arguments)
                    served[token] += 1
                await asyncio.sleep(0.01)

    async def statuses(token, times=2):
        async with Rpc(*urls, token=token) as rpc:
            ask = tool_call("get_products", products_request())
            return [await rpc.post(ask) for _ in range(times)]

    async def until_both(token, condition):
        async with asyncio.timeout(30):
            while not all(map(condition, await statuses(token))):
                await asyncio.sleep(0.1)

    steady = [
        (await buyers("add", "steady"))["token"],
        (await buyers("add", "capped", "--limit", "1000000/hour"))["token"],
    ]
    with Worker(tmp_path, **settings) as one, Worker(tmp_path, **settings) as two:
        urls = one.url, two.url
        async with asyncio.TaskGroup() as group:
            for token in steady * 2:
                group.create_task(load(token))
            await until(lambda: len(served) == 2)
            before = served.copy()

            old = (await buyers("add", "nike"))["token"]
            assert [reply.status_code for reply in await statuses(old)] == [200, 200]

            await buyers("change", "nike", "--limit", "60/hour")
            await until_both(old, lambda reply: reply.headers["ratelimit-limit"] == "60")
            left = int((await statuses(old))[-1].headers["ratelimit-remaining"])
            codes = [reply.status_code for reply in await statuses(old, left + 4)]
            assert codes == [200] * left + [429] * 4
            await buyers("change", "nike", "--no-limit")

            new = (await buyers("rotate", "nike"))["token"]
            for token in old, new:
                await until_both(token, lambda reply: reply.status_code == 200)

            await buyers("revoke", "nike")
            for token in old, new:
                await until_both(token, lambda reply: reply.status_code == 401)
            stop.set()
        assert all(served[token] > before[token] for token in steady)
        assert all(buyer["last_seen_at"] for buyer in await buyers("list"))
        assert not any(token in one.log + two.log for token in (*steady, old, new))


def test_on_lambda_a_stored_buyer_is_auth_enough_and_has_one_limit(tmp_path, redis_url):
    settings = {"MCP_STORE_URL": redis_url, "MCP_AUTH_TOKENS": ""}

    def status(instance, token):
        ask = tool_call("get_products", products_request())
        return instance(gateway.http_api(ask, token=token))["statusCode"]

    with Instance(tmp_path, **settings) as one, Instance(tmp_path, **settings) as two:
        assert status(one, "guess") == 503
        add = "buyers", "add", "nike", "--limit", "3/hour", "--server", NAME
        token = adcp_http(*add, **settings).stdout.strip()
        assert [status(each, token) for each in (one, two, one, two, one)] == [200] * 3 + [429] * 2
        assert adcp_http("buyers", "revoke", "nike", **settings).returncode == 0
        wait_for(lambda: status(one, token) == status(two, token) == 401, "both to hear")
