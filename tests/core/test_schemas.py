import pytest

from adcp_http import AdcpServer, AuthInfo
from adcp_http.core.protocol import schemas

BUYER = AuthInfo("buyer")


def handler_named(name):
    async def handler(request, ctx):
        return {"errors": [{"code": "UNSUPPORTED_FEATURE", "message": "reached"}]}

    handler.__name__ = name
    return handler


def references(node):
    if isinstance(node, dict):
        if isinstance(node.get("$ref"), str):
            yield node["$ref"]
        node = list(node.values())
    if isinstance(node, list):
        for member in node:
            yield from references(member)


@pytest.mark.parametrize(("release", "count"), [("3.0", 57), ("3.1", 64), ("3.2", 78)])
@pytest.mark.slow
async def test_every_tool_can_be_registered_listed_and_validated(release, count):
    names = schemas.manifest(release)["tools"].keys() - schemas.UNLISTED_TOOLS.keys()
    assert len(names) == count
    server = AdcpServer("all", "1", adcp_version=release, store="memory://")
    for name in names:
        server.tool(handler_named(name))
    hidden = {"comply_test_controller"}
    assert {tool["name"] for tool in server.tool_list()} | hidden >= set(names)

    for name in set(names) - hidden:
        reply = (await server.invoke(name, {"context": 1}, BUYER)).structured_content
        assert reply["adcp_error"]["code"] in ("VALIDATION_ERROR", "UNSUPPORTED_FEATURE"), name
        assert reply["adcp_version"] == release
        contract = schemas.contracts(name)[release]
        assert not contract.response("completed").is_valid([]), name
    schemas.validator.cache_clear()
    schemas.contracts.cache_clear()
    await server.close()


@pytest.mark.parametrize("release", schemas.RELEASES)
def test_every_reference_stays_inside_the_archive(release):
    pending = [
        "/" + path
        for tool in schemas.manifest(release)["tools"].values()
        for path in (tool["request_schema"], tool["response_schema"])
    ]
    seen = set(pending)
    while pending:
        fresh = set(references(schemas.load(release, pending.pop()))) - seen
        seen |= fresh
        pending += fresh
    assert len(seen) > 200
    assert all(reference.startswith("/") and "://" not in reference for reference in seen)


def test_a_field_named_like_prose_survives_packing():
    product = schemas.load("3.2", "/core/product.json")
    assert product["properties"]["description"]["type"] == "string"
    assert "description" not in product
