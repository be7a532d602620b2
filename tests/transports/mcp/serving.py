"""uvicorn on the test's own loop: real sockets, without the start of a process."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext

import uvicorn

from adcp_http import HttpTransportOptions, create_app
from adcp_http.applications import build_stack
from adcp_http.routing import Routes, not_found
from adcp_http.transports.jsonrpc import render_refusal
from adcp_http.transports.mcp.endpoints import McpEndpoints
from tests.support.rpc import events, messages, tool_call
from tests.support.samples import products_request
from tests.support.stores import until
from tests.transports.mcp.agent import AUTH_TOKENS, adcp_agent


def options(**changes):
    return HttpTransportOptions(**{"auth_tokens": AUTH_TOKENS} | changes)


def app_of(server=None, **changes):
    return create_app(server or adcp_agent("memory://"), options(**changes))


@asynccontextmanager
async def serving_endpoints(server, *, serverless=False, **changes):
    """Yields the URL and the endpoints of an app with nothing else behind its edge."""
    settings = options(**changes)
    endpoints = McpEndpoints(server.runtime.dispatcher, settings, serverless=serverless)
    routes = Routes(endpoints.routes, not_found)
    app = build_stack(routes, settings, store=server.store, render_refusal=render_refusal)
    async with listening(app, lifespan="off") as url:
        yield url, endpoints
    for part in (endpoints, app, server):
        await part.close()


@asynccontextmanager
async def listening(app, lifespan="on", ws="none"):
    """Yields the app's URL."""
    config = uvicorn.Config(app, log_config=None, access_log=False, ws=ws, lifespan=lifespan)
    server = uvicorn.Server(config)
    stop = asyncio.Event()
    server.capture_signals, server.main_loop = nullcontext, stop.wait
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        running = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started or running.done())
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            stop.set()
            await running


def serving(server=None, **changes):
    return listening(app_of(server, **changes))


@asynccontextmanager
async def two_workers(store_url, agent=adcp_agent, **changes):
    """Two servers that share nothing but the store."""
    async with serving(agent(store_url), **changes) as a, serving(agent(store_url), **changes) as b:
        yield a, b


def search(*, token=None, **script):
    """A call of get_products that runs `script`, and asks for progress if given a `token`."""
    meta = {} if token is None else {"progressToken": token}
    script = {name: str(value) if name == "gate" else value for name, value in script.items()}
    return tool_call("get_products", products_request(ext=script), **meta)


def steps(found):
    """What a stream's messages say: the number of each report of progress, then "result"."""
    return [each["params"]["progress"] if "method" in each else _outcome(each) for each in found]


def _outcome(response):
    if "error" in response:
        return response["error"]["code"]
    return "failure" if response["result"]["isError"] else "result"


async def rest_of(response):
    return [message async for message in messages(response)]


class LegacyStream:
    """A conversation over HTTP+SSE."""

    def __init__(self, rpc, events, endpoint):
        self.rpc, self.events, self.endpoint = rpc, events, endpoint

    async def post(self, url, message, rpc=None):
        rpc = rpc or self.rpc
        return await rpc.http.post(url + self.endpoint, json=message, headers=rpc.headers)

    async def next(self):
        return (await anext(self.events)).message

    async def result(self, url, message):
        assert (await self.post(url, message)).status_code == 202
        answer = await self.next()
        assert answer["id"] == message["id"], answer
        return answer["result"]


@asynccontextmanager
async def legacy_stream(rpc, url, path="/sse"):
    async with rpc.http.stream("GET", url + path, headers=rpc.headers) as response:
        assert response.status_code == 200, await response.aread()
        stream = events(response)
        first = await anext(stream)
        assert first.name == "endpoint"
        yield LegacyStream(rpc, stream, first.data)
