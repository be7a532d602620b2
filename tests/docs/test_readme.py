import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs import examples
from tests.support.programs import ROOT
from tests.support.rpc import Rpc
from tests.support.samples import buy_request
from tests.support.worker import Worker, environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def command(line):
    program, *arguments = shlex.split(line, comments=True)
    return [Path(sys.executable).with_name(program), *arguments]


async def test_the_short_seller_is_served_and_called_as_shown(tmp_path):
    (source,) = examples("README.md", "python")
    assert len(source.splitlines()) < 20
    Path("seller.py").write_text(source)
    shutil.copy(ROOT / "examples/products.json", ".")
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


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
