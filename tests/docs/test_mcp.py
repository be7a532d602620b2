"""The examples of docs/mcp.md make one program."""

import re
import runpy
import sys

import pytest
from mcp import Client, StdioServerParameters

from adcp_http.settings import spelling_of
from adcp_http.transports.options import TransportOptions
from tests.support.docs import examples
from tests.support.programs import ROOT
from tests.support.samples import products_request
from tests.support.worker import environment


@pytest.fixture
def agent(tmp_path):
    path = tmp_path / "agent.py"
    path.write_text("\n".join(examples("docs/mcp.md", "python")))
    return str(path)


@pytest.mark.slow
async def test_the_agent_serves_over_stdio(agent):
    reports = []

    async def report(*fields):
        reports.append(fields)

    command = StdioServerParameters(command=sys.executable, args=[agent], env=environment())
    async with Client(command) as client:
        await client.call_tool("get_products", products_request(), progress_callback=report)
        changed = await client.call_tool("set_rate", {"channel": "video", "cpm": 30})
        read = await client.read_resource("rates://video")
    assert reports == [(1, 2, "Searching")]
    assert (changed.content[0].text, read.contents[0].text) == ("Set by local", "30 USD CPM")


async def test_the_example_test_passes(agent):
    names = runpy.run_path(agent)
    await names["test_search"]()
    await names["server"].close()


def test_the_table_of_limits_gives_the_real_defaults():
    page = (ROOT / "docs/mcp.md").read_text()
    rows = re.findall(r"\| ([\d,]+) \| `(MCP_\w+)` \|", page)
    defaults = {
        spelling_of(field).env: field.default
        for name, field in TransportOptions.model_fields.items()
        if name.startswith("max_") or name.endswith("_seconds")
    }
    elsewhere = re.findall(r"\| `(MCP_\w+)` \|", (ROOT / "docs/security.md").read_text())
    assert {name: int(value.replace(",", "")) for value, name in rows} == {
        name: default for name, default in defaults.items() if name not in elsewhere
    }
