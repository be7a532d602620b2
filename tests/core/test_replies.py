"""What a handler returns reaches the buyer, in the form that its release and client need."""

import uuid

import pytest

from adcp_http import AdcpServer, AuthInfo
from adcp_http.core.protocol import dialects as formats
from adcp_http.core.protocol import schemas
from tests.support.instances import Instances
from tests.support.samples import product, products_reply, products_request

BUYER = AuthInfo("buyer")


def answering(name, reply):
    async def handler(request, ctx):
        is_hand_off = reply.get("status") == "submitted" and "task_type" not in reply
        if is_hand_off and schemas.contracts(name)[ctx.adcp_version].can_hand_off:
            reply.update(await ctx.submit())  # for the id of a real task
        return reply

    handler.__name__ = name
    server = AdcpServer("one", "1", store="memory://")
    server.tool(handler)
    return server


@pytest.mark.parametrize("status", [{}, {"status": "completed"}])
async def test_declined_proposals_reach_the_buyer_and_are_replayed(status):
    result = {"results": [{"proposal_id": "p1", "outcome": "declined"}]}
    server = answering("decline_proposals", result | status)
    request = {"idempotency_key": "k" * 16, "declines": [{"proposal_id": "p1", "reason": "price"}]}
    for more in ({}, {"replayed": True}):
        reply = await server.invoke("decline_proposals", request, BUYER)
        assert reply.structured_content == result | more


def least_replies(instances, entry):
    """Each arm with its schema's path, and without the `status` that the framework would add."""
    for reply in instances.of_each_arm(path := entry["response_schema"]):
        yield path, reply
        if reply.get("status") == "completed" and "task_id" not in reply:
            yield path, {name: value for name, value in reply.items() if name != "status"}
    for path in entry.get("async_response_schemas", ()):
        status = path.removesuffix(".json").rpartition("-response-")[2]
        yield from ((path, {"status": status} | reply) for reply in instances.of_each_arm(path))


@pytest.mark.slow
@pytest.mark.parametrize("release", schemas.RELEASES)
async def test_the_least_reply_of_every_arm_of_every_tool_reaches_the_buyer(release):
    instances = Instances(release)
    for name, entry in schemas.manifest(release)["tools"].items():
        if name in ("get_adcp_capabilities", "comply_test_controller"):
            continue  # Their replies are the framework's own.
        least = instances.of_each_arm(entry["request_schema"])[0]
        for path, reply in least_replies(instances, entry):
            server = answering(name, reply)
            envelope = {"adcp_version": release, "idempotency_key": str(uuid.uuid4())}
            for _ in ("first", "retry"):
                got = await server.invoke(name, least | envelope | {"context": {"n": 1}}, BUYER)
                body = got.structured_content
                assert body["context"] == {"n": 1}, path
                if got.is_error:
                    assert "errors" in reply, (path, reply, body)
                    assert body["errors"][0].items() >= reply["errors"][0].items(), path
                    assert body.keys() >= reply.keys(), path
                else:
                    assert body.items() >= reply.items(), path
                    assert schemas.validator(release, path).is_valid(body), path
            await server.close()


async def served(release, sold):
    server = answering("get_products", products_reply(products=[sold]))
    reply = await server.invoke("get_products", products_request(adcp_version=release), BUYER)
    assert (
        schemas.contracts("get_products")[release]
        .response("completed")
        .is_valid(reply.structured_content)
    )
    return reply.structured_content["products"][0]


def format_id(id, **size):
    return {"agent_url": "https://creative.example", "id": id, **size}


@pytest.mark.parametrize("release", schemas.RELEASES)
async def test_format_options_are_derived_from_the_registry(release):
    ids = [format_id("video_30s"), format_id("display_image", width=300, height=250)]
    sold = product() | {"format_ids": ids}
    assert (await served(release, sold))["format_options"] == [
        {
            "format_kind": "video_hosted",
            "params": {"duration_ms_exact": 30000},
            "v1_format_ref": ids[:1],
        },
        {"format_kind": "image", "params": {"width": 300, "height": 250}, "v1_format_ref": ids[1:]},
    ]
    assert "format_options" not in sold
    every = product() | {"format_ids": [format_id(id) for id in formats._registry()]}
    assert len((await served(release, every))["format_options"]) > 30


async def test_derived_options_do_not_hide_which_number_json_cannot_carry(caplog):
    sold = product() | {"format_ids": [format_id("video_30s")], "ext": {"score": float("nan")}}
    server = answering("get_products", products_reply(products=[sold]))
    reply = await server.invoke("get_products", products_request(adcp_version="3.2"), BUYER)
    assert reply.outcome == "SERVICE_UNAVAILABLE"
    assert "products[0].ext.score is nan" in caplog.text


@pytest.mark.parametrize("odd", [format_id("takeover"), format_id("video_30s", duration_ms=6000)])
async def test_options_that_cannot_be_derived_are_asked_for_once(odd, caplog):
    sold = product(str(uuid.uuid4())) | {"format_ids": [format_id("video_15s"), odd]}
    assert await served("3.2", sold) == await served("3.1", sold) == sold
    assert caplog.text.count(f"Product '{sold['product_id']}' has no format_options") == 1


async def test_a_3_0_buyer_gets_the_format_ids_that_the_options_refer_to():
    sold = product()
    ids = sold.pop("format_ids")
    sold["format_options"] = [{"format_kind": "video_hosted", "params": {}, "v1_format_ref": ids}]
    assert await served("3.0", sold) == sold | {"format_ids": ids}


async def test_the_log_names_the_setting_that_lets_a_pre_release_in(caplog):
    server = answering("get_products", products_reply())
    for _ in range(2):
        request = products_request(adcp_version="3.2-beta.5")
        assert (await server.invoke("get_products", request)).outcome == "VERSION_UNSUPPORTED"
    assert caplog.text.count("set MCP_PRERELEASES=3.2-beta.5") == 1
