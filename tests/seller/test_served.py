"""The seller as `uvicorn adcp_http:app` serves it."""

import asyncio
import json

import pytest

from adcp_http import AdcpServer, create_app
from tests.seller.buyer import DISPLAY, GUARANTEED
from tests.support.official_client import official_client, typescript_client
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import ACCOUNT, buy_request, product, products_request
from tests.support.worker import Worker

TOKENS = "ann:ann-token,bob:bob-token"
# The SDKs block for seconds on their schemas, and then miss that an idle connection was closed.
PATIENT = ["--timeout-keep-alive", "600"]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Worker(tmp_path_factory.mktemp("seller"), flags=PATIENT, MCP_AUTH_TOKENS=TOKENS) as worker:
        yield worker


@pytest.fixture
async def ann(worker):
    async with Rpc(worker.url, token="ann-token") as rpc:
        yield rpc


@pytest.mark.parametrize("release", ["3.0", "3.1", "3.2"])
async def test_version_fields_and_unknown_fields_are_accepted(ann, release):
    request = products_request(adcp_major_version=3, adcp_version=release, future_field=1)
    reply = await ann.call("get_products", request)
    assert (reply["adcp_version"], reply["products"][0]["product_id"]) == (release, "video_preroll")


async def test_context_returns_on_success_and_on_both_kinds_of_failure(ann):
    context = {"trace": "t1", "x": None}
    replies = [
        await ann.call("get_products", products_request(context=context)),
        await ann.call("get_products", products_request(context=context, brief=7)),
        await ann.call("create_media_buy", buy_request(context=context)),
    ]
    codes = [reply.get("adcp_error", {}).get("code") for reply in replies]
    assert codes == [None, "VALIDATION_ERROR", "PRODUCT_NOT_FOUND"]
    assert [reply["context"] for reply in replies] == [context] * 3


async def test_a_business_error_is_a_tool_result_with_its_code(ann):
    update = {"idempotency_key": "k" * 16, "account": ACCOUNT, "media_buy_id": "x", "paused": True}
    result = await ann.result(tool_call("update_media_buy", update))
    assert result["isError"]
    assert result["structuredContent"]["adcp_error"]["code"] == "MEDIA_BUY_NOT_FOUND"


async def test_the_rate_limit_is_an_adcp_error_that_says_when_to_retry(seller, monkeypatch):
    monkeypatch.setenv("MCP_AUTH", "none")
    monkeypatch.setenv("MCP_RATE_LIMIT_MAX", "1")
    async with Rpc(app=create_app(seller)) as rpc:
        responses = [await rpc.post(tool_call("get_adcp_capabilities")) for _ in range(3)]
    error = responses[-1].json()["error"]["data"]["adcp_error"]
    assert error["code"] == "RATE_LIMITED" and error["retry_after"] >= 1


@pytest.mark.slow
async def test_unset_fields_of_an_official_model_are_left_out(monkeypatch):
    from adcp.types import Product

    monkeypatch.setenv("MCP_AUTH", "none")
    server = AdcpServer("models", "1", store="memory://")
    offer = product() | {"format_options": [{"format_kind": "video_hosted", "params": {}}]}
    del offer["format_ids"]

    @server.tool
    async def get_products(request):
        return {"products": [Product.model_validate(offer)], "cache_scope": "public"}

    async with Rpc(app=create_app(server)) as rpc:
        result = await rpc.result(tool_call("get_products", products_request()))
    await server.close()
    text = result["content"][0]["text"]
    assert json.loads(text) == result["structuredContent"]
    assert "null" not in text and "forecast" not in result["structuredContent"]["products"][0]


async def test_two_workers_share_keys_and_tasks_outlive_the_one_that_took_them(worker, ann):
    order = buy_request(packages=[DISPLAY], po_number="shared")
    with Worker(worker.folder, MCP_AUTH_TOKENS=TOKENS) as other:
        async with Rpc(worker.url, other.url, token="ann-token") as both:
            replies = await asyncio.gather(
                *(both.call("create_media_buy", order) for _ in range(10))
            )
            retry = await both.call("create_media_buy", order)
            changed = await both.call(
                "create_media_buy", order | {"packages": [DISPLAY | {"budget": 2}]}
            )
            task = await both.call(
                "create_media_buy", buy_request(packages=[GUARANTEED]), url=other.url
            )
    outcomes = {reply.get("media_buy_id") or reply["adcp_error"]["code"] for reply in replies}
    assert outcomes - {"IDEMPOTENCY_IN_FLIGHT"} == {retry["media_buy_id"]} and retry["replayed"]
    assert changed["adcp_error"]["code"] == "IDEMPOTENCY_CONFLICT"

    poll = {"task_id": task["task_id"]}
    assert (await ann.call("get_task_status", poll))["status"] == "submitted"
    async with Rpc(worker.url, token="bob-token") as bob:
        hidden = await bob.call("get_task_status", poll)
        assert hidden == await bob.call("get_task_status", {"task_id": "task_unknown"})
    assert hidden["adcp_error"]["code"] == "REFERENCE_NOT_FOUND"


async def buy_and_report(call):
    found = (await call("get_products", products_request()))["products"][0]
    price = found["pricing_options"][0]["pricing_option_id"]
    package = {"product_id": found["product_id"], "pricing_option_id": price, "budget": 5000}
    bought = await call("create_media_buy", buy_request(packages=[package]))
    ours = {"account": ACCOUNT, "media_buy_ids": [bought["media_buy_id"]]}
    [buy] = (await call("get_media_buys", ours))["media_buys"]
    [delivery] = (await call("get_media_buy_delivery", ours))["media_buy_deliveries"]
    assert (buy["total_budget"], buy["packages"][0]["product_id"]) == (5000, "video_preroll")
    assert delivery["by_package"][0]["rate"] == 18


@pytest.mark.slow
@pytest.mark.parametrize("release", ["3.0", "3.1", "3.2"])
async def test_the_official_python_client_goes_from_discovery_to_delivery(worker, release):
    agent = f"{worker.url}/mcp", "mcp", "ann-token"
    async with official_client(*agent, adcp_version=release) as (client, call):
        assert "create_media_buy" in await client.list_tools()
        await buy_and_report(call)


@pytest.mark.slow
async def test_the_official_typescript_client_goes_from_discovery_to_delivery(worker):
    with typescript_client(f"{worker.url}/mcp", "ann-token", "3.1") as call:
        await buy_and_report(call)
