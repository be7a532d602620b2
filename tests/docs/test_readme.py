import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs import examples
from tests.support.official_client import official_client, typescript_client
from tests.support.programs import ROOT
from tests.support.rpc import Rpc
from tests.support.samples import buy_request, product
from tests.support.worker import Worker, environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def command(line):
    program, *arguments = shlex.split(line, comments=True)
    return [Path(sys.executable).with_name(program), *arguments]


def save_the_seller(folder):
    (source,) = examples("README.md", "python")
    folder.mkdir(exist_ok=True)
    (folder / "seller.py").write_text(source)
    shutil.copy(ROOT / "examples/products.json", folder)
    return source


def served_from_elsewhere(folder, products=None, **settings):
    save_the_seller(folder / "app")
    if products:
        (folder / "app/products.json").write_text(json.dumps(products), encoding="utf-8-sig")
    paths = {"PYTHONPATH": str(folder / "app"), "MCP_SERVER": "seller:server"}
    # The SDKs block for seconds on their schemas, and then miss that an idle connection was closed.
    patient = ["--timeout-keep-alive", "600"]
    return Worker(folder, flags=patient, MCP_AUTH_TOKENS="ann:ann-token", **paths, **settings)


async def test_the_short_seller_is_served_and_called_as_shown(tmp_path):
    assert sum(map(bool, save_the_seller(tmp_path).splitlines())) <= 20
    serve, call = examples("README.md", "sh")[1].splitlines()

    worker = Worker(tmp_path)
    worker.command = command(serve)
    worker.environment["MCP_PORT"] = str(worker.port)
    with worker:
        call = command(call.replace("8000", str(worker.port)))
        listed = subprocess.run(call, env=environment(), capture_output=True, text=True)
        async with Rpc(worker.url, token=Path(".adcp/token").read_text().strip()) as buyer:
            request = buy_request()
            first, second = [await buyer.call("create_media_buy", request) for _ in range(2)]
    assert listed.returncode == 0, listed.stderr
    assert "Pre-roll" in listed.stdout
    assert second == first | {"replayed": True}


async def test_it_runs_from_any_folder_and_asks_for_packages(tmp_path):
    bare = {name: value for name, value in buy_request().items() if name != "packages"}
    proposal = {"proposal_id": "p1", "total_budget": {"amount": 1000, "currency": "USD"}}
    with served_from_elsewhere(tmp_path) as worker:
        async with Rpc(worker.url, token="ann-token") as buyer:
            for more in (proposal, {"adcp_version": "3.1"}):
                error = (await buyer.call("create_media_buy", bare | more))["adcp_error"]
                assert (error["field"], error["recovery"]) == ("packages", "correctable")


async def find_and_buy(call):
    (found,) = (await call("get_products", {"buying_mode": "wholesale"}))["products"]
    assert found["format_options"][0]["format_kind"] == "video_hosted"
    price = found["pricing_options"][0]["pricing_option_id"]
    package = {"product_id": found["product_id"], "pricing_option_id": price, "budget": 5000}
    bought = await call("create_media_buy", buy_request(packages=[package]))
    assert bought["media_buy_id"].startswith("mb")
    assert bought["packages"][0].items() >= package.items()


EACH_CATALOGUE = pytest.mark.parametrize("products", [None, [product()]], ids=["shown", "ids-only"])


@pytest.mark.slow
@EACH_CATALOGUE
async def test_the_official_python_client_finds_a_product_and_buys_it(tmp_path, products):
    with served_from_elsewhere(tmp_path, products) as worker:
        for url, protocol in [(f"{worker.url}/mcp", "mcp"), (worker.url, "a2a")]:
            for pin in ({}, {"adcp_version": "3.1"}, {"adcp_version": "3.0"}):
                async with official_client(url, protocol, "ann-token", **pin) as (_, call):
                    await find_and_buy(call)


@pytest.mark.slow
@EACH_CATALOGUE
async def test_the_official_typescript_client_finds_a_product_and_buys_it(tmp_path, products):
    (pin,) = re.findall(r"`MCP_PRERELEASES=(.*?)`", PAGES[0].read_text())
    with served_from_elsewhere(tmp_path, products, MCP_PRERELEASES=pin) as worker:
        for release in ("", "3.1"):
            with typescript_client(f"{worker.url}/mcp", "ann-token", release) as call:
                await find_and_buy(call)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
