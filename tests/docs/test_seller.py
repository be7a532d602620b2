import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs import examples
from tests.support.rpc import Rpc
from tests.support.samples import buy_request
from tests.support.worker import Worker, environment

[CATALOGUE] = examples("docs/catalogue.md", "toml")
[STARTING] = examples("docs/seller.md", "sh")
[AD_SERVER] = examples("docs/billing.md", "python")

SETTINGS = {"MCP_CATALOGUE": "catalogue.toml", "MCP_AUTH_TOKENS": "buyer:secret"}
SETTINGS["MCP_TRUSTED_BUYERS"] = "buyer"
PACKAGE = {"product_id": "home_page", "pricing_option_id": "cpm", "budget": 900}


def shell(script, **variables):
    script = script.replace("python ", f"'{sys.executable}' ")
    env = environment(**SETTINGS, **variables)
    return subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)


def printed(script, **variables):
    ran = shell(script, **variables)
    assert ran.returncode == 0, ran.stderr
    return [json.loads(line) for line in ran.stdout.splitlines()]


@pytest.fixture(autouse=True)
def catalogue(clean_surroundings):
    Path("catalogue.toml").write_text(CATALOGUE)


@pytest.mark.slow
async def test_it_starts_with_a_console_and_commands_work_beside_it(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    worker = Worker(tmp_path, PATH=path)
    worker.command = ["sh", "-ec", f"exec </dev/null\n{STARTING}"]
    worker.environment["MCP_PORT"] = str(worker.port)
    with worker:
        async with Rpc(worker.url, token=Path(".adcp/token").read_text().strip()) as buyer:
            assert "Trail News" in (await buyer.http.get(f"{worker.url}/console/sign-in")).text
            id = (await buyer.call("create_media_buy", buy_request(packages=[PACKAGE])))["task_id"]
            [bought] = printed(f"python -m adcp_http.seller approve {id}")
            [buy] = (
                await buyer.call("get_media_buys", {"media_buy_ids": [bought["media_buy_id"]]})
            )["media_buys"]
    assert (buy["currency"], buy["status"]) == ("EUR", "pending_creatives")


def test_a_wrong_id_gets_one_line():
    shell("python -m adcp_http check")  # makes the store
    ran = shell("python -m adcp_http.seller approve nothing")
    assert (ran.returncode, ran.stderr) == (
        1,
        "adcp-http: There is no task nothing in this store\n",
    )


async def test_an_ad_server_gives_the_figures(tmp_path):
    Path("publisher.py").write_text(AD_SERVER)
    package = {"product_id": "video_preroll", "pricing_option_id": "cpm", "budget": 5000}
    with Worker(tmp_path, MCP_SERVER="publisher:server", MCP_AUTH="none") as worker:
        async with Rpc(worker.url) as buyer:
            bought = await buyer.call("create_media_buy", buy_request(packages=[package]))
            ours = {"media_buy_ids": [bought["media_buy_id"]]}
            report = await buyer.call("get_media_buy_delivery", ours)
    assert report["media_buy_deliveries"][0]["totals"] == {"impressions": 100_000, "spend": 1800}
