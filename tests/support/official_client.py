"""The official AdCP clients."""

import json
import os
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from tests.conformance.storyboards import sdk_folder
from tests.support.programs import program, require_official_sdk


@asynccontextmanager
async def official_client(url, protocol, token, **settings):
    """Yields the client, and `call(tool, request)`, which takes and gives plain JSON."""
    require_official_sdk()
    import adcp

    async def call(tool, request):
        model = getattr(adcp.types, tool.title().replace("_", "") + "Request")
        result = await getattr(client, tool)(model.model_validate(request))
        assert result.success, result.error
        return result.data.model_dump(mode="json", exclude_none=True)

    agent = adcp.AgentConfig(
        id="seller",
        agent_uri=url,
        protocol=protocol,
        auth_token=token,
        auth_type="bearer",
        auth_header="Authorization",
        timeout=60,
    )
    async with adcp.ADCPClient(agent, account_policy="off", **settings) as client:
        yield client, call


@contextmanager
def typescript_client(url, token, release=""):
    """Yields `call(tool, request)`. Without a release, the client pins its own."""

    async def call(tool, request):
        print(json.dumps([tool, request]), file=node.stdin, flush=True)
        result = json.loads(node.stdout.readline())
        assert result["success"], result
        return result["data"]

    script = Path(__file__).with_name("buyer.cjs")
    command = [program("node"), script, sdk_folder(), url, token, release]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={"PATH": os.environ["PATH"]}, **pipes) as node:
        yield call
