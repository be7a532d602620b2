import asyncio
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from adcp_http import AdcpServer
from adcp_http.webhooks.outbox import enqueue
from tests.support.docs import examples
from tests.support.receiver import Receiver
from tests.support.worker import environment

PAGE = "docs/webhooks.md"


def run(line):
    program, *arguments = shlex.split(line)
    command = [Path(sys.executable).with_name(program), *arguments]
    return subprocess.check_output(command, env=environment(), text=True)


@pytest.mark.slow
async def test_the_commands_revive_a_dead_letter_that_the_pages_checker_accepts():
    [config], [commands] = examples(PAGE, "toml"), examples(PAGE, "sh")
    Path("config.toml").write_text(config)
    server = AdcpServer(name="seller", version="1")
    with Receiver(409) as receiver:
        await server.store.commit(enqueue({"url": receiver.url}, {"task_id": "t1"}, owner="acme"))
        await server.webhooks.drain()
        listed, retried, drained, new_key = [
            await asyncio.to_thread(run, line) for line in commands.splitlines()
        ]
    jwks = await server.webhooks.jwks()
    await server.close()

    assert "HTTP 409" in listed
    assert retried.startswith("1 delivered")
    assert drained.startswith("0 delivered")
    old, new = (key["kid"] for key in jwks["keys"])
    assert new_key.strip() == new
    exec(examples(PAGE, "python")[-1], page := {})
    [received] = receiver.accepted
    assert page["checker"](jwks)(received.url, received.headers, received.body).key_id == old
