import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.seller.buyer import banner
from tests.support.docs import examples
from tests.support.rpc import Rpc
from tests.support.samples import buy_request
from tests.support.worker import Worker, environment

[CATALOGUE] = examples("docs/catalogue.md", "toml")
APPROVING, RUNNING = examples("docs/seller.md", "sh")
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
async def test_a_publisher_runs_a_buy_with_the_commands(tmp_path):
    with Worker(tmp_path, flags=["--timeout-keep-alive", "600"], **SETTINGS) as worker:
        async with Rpc(worker.url, token="secret") as buyer:
            [offered] = (await buyer.call("list_creative_formats"))["formats"]
            packages = [PACKAGE | {"creatives": [banner(format_id=offered["format_id"])]}]
            orders = (buy_request(packages=packages) for _ in range(2))
            ids = [(await buyer.call("create_media_buy", each))["task_id"] for each in orders]
            *waiting, bought = printed(APPROVING, TASK=ids[0], OTHER_TASK=ids[1])
            tasks = [await buyer.call("get_task_status", {"task_id": id}) for id in ids]

            package_id = bought["packages"][0]["package_id"]
            order, _ = printed(RUNNING, BUY=bought["media_buy_id"], PACKAGE=package_id)
            report = await buyer.call("get_media_buy_delivery")
            [buy] = (await buyer.call("get_media_buys"))["media_buys"]

    assert [each["task_id"] for each in waiting] == ids
    assert [task["status"] for task in tasks] == ["completed", "rejected"]
    assert (order["buyer"], order["creatives"][0]["creative_id"]) == ("buyer", "banner")
    assert (report["currency"], report["aggregated_totals"]["spend"]) == ("EUR", 300)
    assert buy["health"] == "impaired"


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
