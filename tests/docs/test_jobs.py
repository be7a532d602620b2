import asyncio
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from adcp_http import AuthInfo
from adcp_http.core.protocol import schemas
from tests.support import samples
from tests.support.docs import examples
from tests.support.receiver import Receiver
from tests.support.worker import environment

PAGE = "docs/jobs.md"


async def run(line):
    program, *arguments = shlex.split(line)
    command = [Path(sys.executable).with_name(program), *arguments]
    how = {"env": environment(), "text": True, "capture_output": True}
    return await asyncio.to_thread(subprocess.run, command, **how)


async def booked(receiver, more=""):
    [script] = examples(PAGE, "python")
    Path("agent.py").write_text(script + more)
    Path("config.toml").write_text("[outbound]\nloopback_only = true\n")
    exec(script, page := {})
    login = {"schemes": ["Bearer"], "credentials": "c" * 32}
    hook = {"url": receiver.url, "authentication": login, "reporting_frequency": "hourly"}
    for request in samples.buy_request(reporting_webhook=hook), samples.buy_request():
        reply = await page["server"].invoke("create_media_buy", request, AuthInfo("acme"))
        assert reply.outcome == "completed"
    return page["server"]


async def test_the_pages_job_sends_valid_reports_that_follow_on():
    with Receiver() as receiver:
        server = await booked(receiver)
        for _ in "12":
            await server.jobs.run("report")
            await server.webhooks.drain()
        await server.close()
    first, second = (request.json for request in receiver.accepted)
    schemas.validator("3.2", "core/mcp-webhook-payload.json").validate(first)
    periods = [report["result"]["reporting_period"] for report in (first, second)]
    assert periods[0]["end"] == periods[1]["start"]


@pytest.mark.slow
async def test_the_commands_run_jobs_and_send_their_webhooks():
    failing = "\n@server.every(seconds=60)\ndef broken(ctx):\n    raise KeyError('rate')\n"
    due, by_name, listing = examples(PAGE, "sh")[0].splitlines()
    with Receiver() as receiver:
        await (await booked(receiver, failing)).close()
        first, again, asked = [await run(line) for line in (due, due, by_name)]
    assert (first.returncode, first.stdout) == (1, "report: completed\nbroken: failed\n")
    assert "KeyError: 'rate'" in first.stderr
    assert (again.returncode, again.stdout) == (0, "No job is due\n")
    assert (asked.returncode, asked.stdout) == (0, "report: completed\n")
    assert len(receiver.accepted) == 2

    listed = json.loads((await run(f"{listing} --json")).stdout)
    assert {job["name"]: job["error"] for job in listed} == {"report": None, "broken": "KeyError"}
    misspelt = await run(by_name.replace("report", "reprot"))
    assert misspelt.returncode == 1 and misspelt.stderr.endswith("did you mean report?\n")
    broken = await run(by_name.replace("report", "broken"))
    assert (broken.returncode, broken.stdout) == (1, "broken: failed\n")
