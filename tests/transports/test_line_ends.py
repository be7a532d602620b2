"""Some clients cut a line at any Unicode line end, so none may go out raw on a stream."""

import json
import subprocess

import pytest

from tests.operations.agent import NAME
from tests.support.a2a import A2a, serving
from tests.support.a2a_agent import build
from tests.support.operating import COMMAND
from tests.support.rpc import Rpc, messages_in, tool_call
from tests.support.samples import products_request
from tests.support.worker import environment
from tests.transports.mcp.agent import ALICE, adcp_agent
from tests.transports.mcp.serving import app_of

CONTEXT = {"text": "a\u2028b\u2029c\x85d\\\u2028é…"}
CALL = tool_call("get_products", products_request(context=CONTEXT))


def test_stdio_escapes_line_ends():
    command, line = [*COMMAND, "serve", "--stdio", NAME], json.dumps(CALL).encode()
    ran = subprocess.run(command, input=line, env=environment(), capture_output=True)
    [reply] = ran.stdout.decode().splitlines()
    assert json.loads(reply)["result"]["structuredContent"]["context"] == CONTEXT


@pytest.mark.parametrize("in_session", [False, True])
async def test_an_mcp_stream_escapes_line_ends(in_session):
    server = adcp_agent("memory://")
    async with Rpc(app=app_of(server), token=ALICE) as rpc:
        if in_session:
            await rpc.initialize()
        response = await rpc.post(CALL, headers={"accept": "text/event-stream"})
    await server.close()
    assert len(response.text.splitlines()) == response.text.count("\n")
    assert messages_in(response)[-1]["result"]["structuredContent"]["context"] == CONTEXT


async def test_an_a2a_stream_escapes_line_ends():
    async with serving(build()) as http:
        ann = A2a(http)
        message = ann.message("get_products", products_request(context=CONTEXT))
        response = await ann.post("SendStreamingMessage", message)
    assert response.headers["content-type"] == "text/event-stream"
    assert len(response.text.splitlines()) == response.text.count("\n")
    assert r"a\u2028b\u2029c\u0085d" in response.text
