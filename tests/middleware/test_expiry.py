"""Every kind of stream ends when its token expires."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from starlette.responses import StreamingResponse
from starlette.routing import WebSocketRoute
from websockets.asyncio.client import connect

from tests.support.a2a import A2a, state_of
from tests.support.issuer import Issuer
from tests.support.rpc import Rpc, events, messages, request
from tests.support.samples import products_request
from tests.support.stores import until
from tests.transports.mcp.agent import Gate
from tests.transports.mcp.full_agent import full_agent
from tests.transports.mcp.serving import app_of, legacy_stream, listening, rest_of, search, steps

pytestmark = pytest.mark.slow
SECONDS = 4


async def listening_stream(agent, rpc):
    await rpc.initialize()
    await rpc.result(request("resources/subscribe", {"uri": "rates://a"}))
    async with rpc.stream() as response:
        last_id = [event.id async for event in events(response)][-1]
    rpc.headers |= agent.fresh
    await rpc.call("change", {"uris": ["rates://a"]})
    async with rpc.stream(headers={"last-event-id": last_id}) as response:
        assert (await anext(messages(response)))["params"]["uri"] == "rates://a"


async def reply_in_a_session(agent, rpc):
    await rpc.initialize()
    async with rpc.stream(search(token=1, before=1, gate=agent.gate)) as response:
        last_id = [event.id async for event in events(response)][-1]
    agent.gate.open()
    async with rpc.stream(headers=agent.fresh | {"last-event-id": last_id}) as response:
        assert steps(await rest_of(response)) == ["result"]


async def resumed_stream(agent, rpc):
    await rpc.initialize()
    async with rpc.stream(search(token=1, before=1, gate=agent.gate)) as response:
        first = await anext(events(response))
    async with rpc.stream(headers={"last-event-id": first.id}) as response:
        assert steps(await rest_of(response)) == [0]


async def subscription(agent, rpc):
    listen = request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    async with Rpc(agent.url, headers=agent.fresh) as other, other.stream(listen) as lasting:
        async with rpc.stream(listen) as response:
            acknowledged, end = await rest_of(response)
        assert end["result"]["_meta"] == acknowledged["params"]["_meta"]
        await other.call("change_tools")
        heard = messages(lasting)
        await anext(heard)
        assert (await anext(heard))["method"] == "notifications/tools/list_changed"


async def legacy(agent, rpc):
    async with legacy_stream(rpc, agent.url) as stream:
        assert [event async for event in stream.events] == []


async def a2a_streams(agent, rpc):
    rpc.http.base_url = agent.url
    a2a = A2a(rpc.http, caller=None)
    a2a.headers |= rpc.headers
    message = a2a.message("get_products", products_request(ext={"gate": str(agent.gate)}))
    async with a2a.events("stream", message) as sent:
        _, task = await anext(sent)
        async with a2a.events("subscribe", {"id": task["id"]}) as followed:
            assert [kind async for kind, _ in followed] == ["task"]
        assert [event async for event in sent] == []
    agent.gate.open()
    a2a.headers |= agent.fresh
    assert state_of(await a2a.wait(task)) == "completed"


async def users_websocket(agent, rpc):
    url = f"ws{agent.url[4:]}/ws"
    async with connect(url, additional_headers=rpc.headers, proxy=None) as socket:
        await socket.wait_closed()
    assert socket.close_code == 1008
    await until(lambda: agent.left)


async def users_events(agent, rpc):
    response = await rpc.http.get(f"{agent.url}/feed?type=text/event-stream", headers=rpc.headers)
    assert response.text == "data: first\n\n"


async def users_download(agent, rpc):
    url = f"{agent.url}/feed?type=text/csv"
    async with rpc.http.stream("GET", url, headers=rpc.headers) as response:
        await until(lambda: time.time() > agent.expiry + 0.5)
        agent.gate.open()
        assert (await response.aread()).endswith(b"last\n\n")


@pytest.mark.parametrize(
    "scenario",
    [
        listening_stream,
        reply_in_a_session,
        resumed_stream,
        subscription,
        legacy,
        a2a_streams,
        users_websocket,
        users_events,
        users_download,
    ],
)
async def test_what_is_open_at_expiry(scenario, tmp_path, caplog):
    agent = SimpleNamespace(gate=Gate(tmp_path / "gate"), left=False)

    async def read_all(websocket):
        await websocket.accept()
        async for _ in websocket.iter_text():
            pass
        agent.left = True

    async def feed():
        yield "data: first\n\n"
        await agent.gate.hold()
        yield "data: last\n\n"

    with Issuer() as issuer:
        oauth = {"jwt_issuer": issuer.url, "jwt_audience": "agent", "jwt_leeway_seconds": 0}
        app = app_of(full_agent("memory://"), legacy_sse_enabled=True, **oauth)
        app.routes.append(WebSocketRoute("/ws", read_all))
        app.add_route(
            "/feed", lambda r: StreamingResponse(feed(), media_type=r.query_params["type"])
        )
        agent.fresh = {"authorization": f"Bearer {issuer.token(aud='agent')}"}
        async with listening(app, ws="auto") as agent.url:
            agent.expiry = int(time.time()) + SECONDS
            async with Rpc(agent.url, token=issuer.token(aud="agent", exp=agent.expiry)) as rpc:
                try:
                    await asyncio.wait_for(scenario(agent, rpc), SECONDS + 15)
                finally:
                    agent.gate.open()
            assert time.time() > agent.expiry - 0.1, "it lasted as long as its token"
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
