"""The official MCP clients, over every transport."""

import json
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import httpx2
import mcp_types as types
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from tests.support.programs import npm_packages, program
from tests.support.rpc import MODERN
from tests.support.samples import buy_request, products_request
from tests.support.worker import Worker, environment
from tests.transports.mcp.agent import ALICE, AUTH_TOKENS

STDIO = [sys.executable, "-m", "tests.transports.mcp.stdio_agent"]
SEARCH = products_request(ext={"before": 2, "sleep": 0.2})
HEADERS = {"authorization": f"Bearer {ALICE}"}
WAYS = [
    ("streamable", "auto", MODERN),
    ("streamable", "legacy", "2025-11-25"),
    ("stateless", "legacy", "2025-11-25"),
    ("sse", "legacy", "2025-11-25"),
    ("stdio", "auto", MODERN),
    ("stdio", "legacy", "2025-11-25"),
]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with (
        Worker(
            folder,
            MCP_SERVER="tests.transports.mcp.full_agent:server",
            MCP_AUTH_TOKENS=AUTH_TOKENS,
            MCP_LEGACY_SSE_ENABLED="true",
        ) as stateful,
        Worker(
            folder,
            MCP_SERVER="tests.transports.mcp.agent:server",
            MCP_AUTH_TOKENS=AUTH_TOKENS,
            MCP_STATELESS="true",
        ) as stateless,
    ):
        yield {"streamable": stateful.url, "sse": stateful.url, "stateless": stateless.url}
    assert "Traceback" not in stateful.log + stateless.log


async def open_transport(stack, transport, urls):
    if transport == "stdio":
        return StdioServerParameters(command=STDIO[0], args=STDIO[1:], env=environment())
    if transport == "sse":
        return sse_client(f"{urls[transport]}/sse", headers=HEADERS)
    http = await stack.enter_async_context(httpx2.AsyncClient(headers=HEADERS, timeout=60))
    return streamable_http_client(f"{urls[transport]}/mcp", http_client=http)


async def give_name(context, params):
    return types.ElicitResult(action="accept", content={"name": "Ada"})


@pytest.mark.parametrize(("transport", "era", "version"), WAYS)
@pytest.mark.slow
async def test_the_python_client_finds_products_and_buys(urls, transport, era, version):
    progress = []

    async def report(done, total, message):
        progress.append(done)

    async with AsyncExitStack() as stack:
        target = await open_transport(stack, transport, urls)
        client = Client(target, mode=era, elicitation_callback=give_name)
        await stack.enter_async_context(client)
        assert client.protocol_version == version
        assert "get_products" in [tool.name for tool in (await client.list_tools()).tools]
        found = await client.call_tool("get_products", SEARCH, progress_callback=report)
        bought = await client.call_tool("create_media_buy", buy_request())
        ids = [bought.structured_content["media_buy_id"]]
        read = await client.call_tool("get_media_buys", {"media_buy_ids": ids})
        if transport != "stateless" and version != MODERN:
            assert (await client.call_tool("greet")).content[0].text == "Hello, Ada"

    assert progress == [0, 1]
    assert found.structured_content["ext"]["caller"] == (
        "local" if transport == "stdio" else "alice"
    )
    assert [buy["media_buy_id"] for buy in read.structured_content["media_buys"]] == ids


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "era", "version"), WAYS)
def test_the_typescript_client_finds_products_and_buys(urls, tmp_path, transport, era, version):
    packages = npm_packages("mcp-client", "@modelcontextprotocol/client@2.6.0")
    (tmp_path / "node_modules").symlink_to(packages / "node_modules")
    script = shutil.copy(Path(__file__).with_name("client.mjs"), tmp_path)
    job = {
        "transport": transport.replace("stateless", "streamable"),
        "era": era,
        "url": urls.get(transport),
        "token": ALICE,
        "command": STDIO,
        "search": SEARCH,
        "booking": buy_request(),
    }
    command = [program("node"), script, json.dumps(job)]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    seen = json.loads(run.stdout)
    assert (seen["version"], seen["progress"]) == (version, [0, 1])
    assert "get_products" in seen["tools"]
    assert seen["found"]["products"][0]["product_id"] == "video"
    assert seen["bought"]["media_buy_id"].startswith("mb_")
