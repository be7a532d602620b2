"""What an agent says about itself follows from its tools."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from adcp_http import AdcpServer, HttpTransportOptions, create_app
from adcp_http.core.protocol import schemas
from tests.support.programs import require_official_sdk
from tests.support.rpc import Rpc


def agent_with(*tools, **settings):
    server = AdcpServer("agent", "1", store="memory://", **settings)
    for name in tools:

        async def handler(request): ...

        handler.__name__ = name
        server.tool(handler)
    return server


async def experimental_features(server, release="3.2"):
    response = await server.invoke("get_adcp_capabilities", {"adcp_version": release})
    await server.close()
    assert not response.is_error
    return response.structured_content.get("experimental_features")


@pytest.mark.parametrize("release", schemas.RELEASES)
async def test_every_experimental_tool_has_its_feature_declared(release):
    require_official_sdk()
    official = Path(find_spec("adcp").origin).with_name("_schemas")
    experimental = [
        name
        for name, entry in schemas.manifest(release)["tools"].items()
        if "x-status" in json.loads((official / release / entry["request_schema"]).read_text())
    ]
    assert "si_get_offering" in experimental
    for name in experimental:
        assert len(await experimental_features(agent_with(name), release)) == 1, name


async def test_features_that_the_agent_declares_add_to_those_of_its_tools():
    assert await experimental_features(agent_with("get_products")) is None
    own = {"experimental_features": ["creative.evaluator"]}
    features = await experimental_features(agent_with("si_get_offering", capabilities=own))
    assert features == ["creative.evaluator", "sponsored_intelligence.core"]


@pytest.mark.parametrize(
    ("tools", "expected"),
    [
        (["get_products", "sync_creatives", "get_signals"], "sales"),
        (["get_signals"], "signals"),
        (["sync_creatives", "preview_creative"], "creative"),
        (["check_governance"], "governance"),
        (["get_brand_identity", "get_rights"], "brand"),
        (["get_rights"], "rights"),
    ],
)
async def test_brand_json_gives_the_type_of_the_agent(tools, expected):
    server = agent_with(*tools)
    async with Rpc(app=create_app(server, HttpTransportOptions(auth="none"))) as rpc:
        brand = (await rpc.http.get("http://localhost/.well-known/brand.json")).json()
    await server.close()
    assert {agent["type"] for agent in brand["agents"]} == {expected}
