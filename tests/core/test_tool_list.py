import uuid

import jsonschema_rs
import pytest

from adcp_http import AdcpServer, AuthInfo, seller
from adcp_http import json as jsontext
from adcp_http.core.protocol import schemas
from tests.support.instances import Instances
from tests.support.samples import ACCOUNT, buy_request

NAMES = schemas.manifest("3.2")["tools"].keys() - schemas.UNLISTED_TOOLS.keys()


def agent_with(names, received=None):
    server = AdcpServer("all", "1", store="memory://")
    for name in names:

        async def handler(request, ctx):
            received.append(request)
            return {"errors": [{"code": "UNSUPPORTED_FEATURE", "message": "reached"}]}

        handler.__name__ = name
        server.tool(handler)
    return server


@pytest.fixture(scope="module")
def tools():
    return {tool["name"]: tool for tool in agent_with(NAMES).tool_list()}


def outlines(outline):
    yield outline
    items = [outline["items"]] if "items" in outline else []
    for part in (*outline.get("properties", {}).values(), *outline.get("anyOf", ()), *items):
        yield from outlines(part)


def stripped(value, outline):
    """What the harshest client sends: it keeps only listed fields, wherever any are listed."""
    if "anyOf" in outline:
        arms = (arm for arm in outline["anyOf"] if jsonschema_rs.is_valid(arm, value))
        return stripped(value, next(arms))
    if isinstance(value, list):
        return [stripped(item, outline["items"]) for item in value]
    if not isinstance(value, dict):
        return value
    if "properties" not in outline:
        return value if outline.get("additionalProperties") is True else {}
    listed = outline["properties"]
    return {name: stripped(value[name], listed[name]) for name in value if name in listed}


def test_money_and_targeting_get_through_a_client_that_drops_what_is_not_listed(tools):
    targeted = {"budget": 2000, "targeting_overlay": {"geo_countries": ["US"]}}
    package = buy_request()["packages"][0] | targeted
    change = {"idempotency_key": "k" * 16, "account": ACCOUNT, "media_buy_id": "mb-1"}
    for name, request in [
        ("create_media_buy", buy_request(packages=[package])),
        ("update_media_buy", change | {"packages": [{"package_id": "p0"} | targeted]}),
        ("update_media_buy", change | {"new_packages": [package], "daily_budget_cap": None}),
    ]:
        assert stripped(request, tools[name]["inputSchema"]) == request
        listed = tools[name]["inputSchema"]["properties"]["packages"]["items"]["properties"]
        assert "budget" in listed and "geo_countries" in listed["targeting_overlay"]["properties"]


@pytest.mark.slow
@pytest.mark.parametrize("release", schemas.RELEASES)
async def test_full_requests_for_every_tool_arrive_whole_through_such_a_client(tools, release):
    instances, backwards, received = Instances(release), Instances(release, backwards=True), []
    server = agent_with(NAMES, received)
    for name, tool in tools.items():
        if (contract := schemas.contracts(name).get(release)) is None:
            continue
        path, outline = contract.request_path, tool["inputSchema"]
        full = [instances.full(path), backwards.full(path)]
        for request in (*instances.of_each_arm(path), *full):
            assert jsonschema_rs.is_valid(outline, request), name
            assert stripped(request, outline) == request, name
            # The pipeline has rules of its own for these.
            ours = ("adcp_major_version", "push_notification_config")
            request = {k: v for k, v in request.items() if k not in ours}
            request["adcp_version"] = release
            if "idempotency_key" in request:
                request["idempotency_key"] = str(uuid.uuid4())
            reply = await server.invoke(name, stripped(request, outline), AuthInfo("buyer"))
            if name != "get_adcp_capabilities":
                assert received[-1:] == [request], (name, reply.structured_content)
    await server.close()


def test_outlines_are_open_and_have_no_shape_that_a_model_refuses(tools):
    for name, tool in tools.items():
        for outline in outlines(tool["inputSchema"]):
            assert "const" not in outline, name
            assert isinstance(outline.get("type"), str) != ("anyOf" in outline), name
            assert (outline.get("type") == "array") == ("items" in outline), name
            assert (outline.get("type") == "object") == outline.get("additionalProperties", False)
            assert "properties" not in outline or outline["type"] == "object", name
            assert set(outline.get("required", ())) <= outline.get("properties", {}).keys(), name
            assert all(isinstance(each, str) for each in outline.get("enum", ())), name


def test_a_union_says_how_to_fill_it_in(tools):
    fields = tools["create_media_buy"]["inputSchema"]["properties"]
    assert fields["account"]["description"].endswith("Send account_id, or brand and operator.")
    assert {"type": "string", "enum": ["asap"]} in fields["start_time"]["anyOf"]


@pytest.mark.parametrize(
    ("name", "title", "hints"),
    [
        ("get_adcp_capabilities", "Get AdCP capabilities", {"readOnly", "idempotent"}),
        ("get_products", "Get products", {"readOnly", "idempotent", "openWorld"}),
        ("create_media_buy", "Create media buy", {"destructive", "idempotent", "openWorld"}),
        ("sync_creatives", "Sync creatives", {"destructive", "idempotent", "openWorld"}),
        ("create_property_list", "Create property list", {"idempotent"}),
        ("delete_property_list", "Delete property list", {"destructive", "idempotent"}),
        ("si_terminate_session", "Terminate session (sponsored intelligence)", {"destructive"}),
    ],
)
def test_a_tool_has_a_title_and_every_hint(tools, name, title, hints):
    kinds = ("readOnly", "destructive", "idempotent", "openWorld")
    assert tools[name]["title"] == title
    assert tools[name]["annotations"] == {"title": title} | {f"{k}Hint": k in hints for k in kinds}


def test_the_list_takes_under_5_kb_a_tool(tools):
    smallest = agent_with(["get_products", "create_media_buy"])
    for listed in (list(tools.values()), seller.server.tool_list(), smallest.tool_list()):
        assert len(jsontext.encode(listed)) < 5000 * len(listed)
