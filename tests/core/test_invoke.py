import asyncio
import datetime
import decimal
import json
import threading

import pytest
from pydantic import BaseModel

from adcp_http import AdcpError, AdcpServer, AuthInfo, UnknownTool, create_app
from tests.support.samples import (
    ACCOUNT,
    buy_reply,
    buy_request,
    product,
    products_reply,
    products_request,
)

BUYER = AuthInfo("buyer")
CONTEXT = {"trace": "t1", "x": None, "big": 2**70}


@pytest.fixture
async def server():
    server = AdcpServer("seller", "1", store="memory://")
    yield server
    await server.close()


def answering(server, answer, name="get_products"):
    async def handler(request, ctx):
        return answer(request, ctx)

    handler.__name__ = name
    server.tool(handler)


async def reply_to(server, name="get_products", request=None, **fields):
    request = request or products_request(**fields)
    return (await server.invoke(name, request, BUYER)).structured_content


def raising(error):
    def answer(request, ctx):
        raise error

    return answer


async def test_a_reply_is_flat_with_its_envelope_and_the_same_json_as_text(server):
    answering(server, lambda request, ctx: products_reply())
    response = await server.invoke("get_products", products_request(context=CONTEXT), BUYER)
    envelope = {"status": "completed", "adcp_version": "3.2", "context": CONTEXT}
    assert not response.is_error
    assert response.structured_content == products_reply() | envelope
    assert json.loads(response.content[0]["text"]) == response.structured_content


async def test_the_handlers_own_dict_is_left_alone(server):
    kept = products_reply()
    answering(server, lambda request, ctx: kept)
    await reply_to(server, context=CONTEXT)
    assert kept == products_reply()
    assert "context" not in await reply_to(server)


async def test_an_unregistered_tool_raises(server):
    with pytest.raises(UnknownTool, match="get_signals"):
        await server.invoke("get_signals", {})


async def test_an_unknown_name_fails_at_registration_with_the_nearest_tool(server):
    with pytest.raises(ValueError, match="did you mean get_products"):
        answering(server, None, "get_product")


def test_a_tool_of_a_later_release_says_so():
    with pytest.raises(ValueError, match=r"AdCP 3\.2 and later"):
        answering(AdcpServer("old", "1", adcp_version="3.1"), None, "buy_products")


async def test_a_tool_cannot_be_registered_twice(server):
    answering(server, None)
    with pytest.raises(ValueError, match="already registered"):
        answering(server, None)


def test_only_an_adcp_server_makes_an_app():
    with pytest.raises(TypeError, match="needs an AdcpServer, not dict"):
        create_app({})


@pytest.mark.parametrize(
    ("fields", "served"),
    [
        ({}, "3.2"),
        ({"adcp_version": "3.0"}, "3.0"),
        ({"adcp_version": "3.1", "adcp_major_version": 3}, "3.1"),
        ({"adcp_version": "3.9"}, "3.2"),
        ({"adcp_major_version": 3}, "3.0"),
    ],
)
async def test_the_release_is_negotiated(server, fields, served):
    answering(server, lambda request, ctx: products_reply(ext={"seen": ctx.adcp_version}))
    reply = await reply_to(server, **fields)
    assert (reply["adcp_version"], reply["ext"]["seen"]) == (served, served)


@pytest.mark.parametrize(
    "fields",
    [
        {"adcp_version": "2.5"},
        {"adcp_version": "4.0"},
        {"adcp_version": "3.2-beta.5"},
        {"adcp_major_version": 2},
        {"adcp_version": "3.1", "adcp_major_version": 4},
    ],
)
async def test_an_unserved_version_lists_those_that_are(server, fields):
    answering(server, None)
    error = (await reply_to(server, **fields))["adcp_error"]
    assert error["code"] == "VERSION_UNSUPPORTED"
    assert error["details"]["supported_versions"] == ["3.0", "3.1", "3.2"]


@pytest.mark.parametrize("pin", ["3.1.2", "v3.1", "3", 3.1, [], "3.1\n"])
async def test_a_malformed_version_is_refused(server, pin):
    answering(server, None)
    assert (await reply_to(server, adcp_version=pin))["adcp_error"]["field"] == "adcp_version"


async def test_the_highest_release_is_the_default_and_the_ceiling():
    server = AdcpServer("seller", "1", adcp_version="3.1", store="memory://")
    answering(server, lambda request, ctx: products_reply())
    assert server.get_adcp_version() == "3.1"
    assert (await reply_to(server))["adcp_version"] == "3.1"
    assert (await reply_to(server, adcp_version="3.2"))["adcp_version"] == "3.1"


@pytest.mark.parametrize("written", ["status", "media_buy_status"])
async def test_a_buys_status_goes_where_each_release_reads_it(server, written):
    buy = buy_reply()
    buy[written] = buy.pop("media_buy_status")
    answering(server, lambda request, ctx: buy, "create_media_buy")
    old = await reply_to(server, "create_media_buy", buy_request(adcp_major_version=3))
    new = await reply_to(server, "create_media_buy", buy_request())
    assert old["status"] == "pending_creatives"
    assert (new["status"], new["media_buy_status"]) == ("completed", "pending_creatives")


async def test_an_adcp_error_fills_both_layers_and_echoes_the_context(server):
    answering(server, raising(AdcpError("RATE_LIMITED", "Slow down", retry_after=1.2)))
    response = await server.invoke("get_products", products_request(context=CONTEXT), BUYER)
    error = {"code": "RATE_LIMITED", "message": "Slow down", "recovery": "transient"}
    error["retry_after"] = 2
    assert response.is_error
    assert response.structured_content == {
        "status": "failed",
        "adcp_error": error,
        "errors": [error],
        "adcp_version": "3.2",
        "context": CONTEXT,
    }


async def test_errors_alone_are_a_failure_but_beside_a_result_are_warnings(server):
    errors = [{"code": "POLICY_VIOLATION", "message": "a"}, {"code": "OTHER", "message": "b"}]
    answering(server, lambda request, ctx: {"errors": errors, **request["ext"]})
    failed = await server.invoke("get_products", products_request(ext={}), BUYER)
    warned = await server.invoke("get_products", products_request(ext=products_reply()), BUYER)
    assert failed.is_error
    assert [error["message"] for error in failed.structured_content["errors"]] == ["a", "b"]
    assert not warned.is_error
    assert warned.structured_content["errors"] == errors


async def test_an_exception_reaches_the_log_and_not_the_buyer(server, caplog):
    answering(server, raising(RuntimeError("marker-42")))
    reply = await reply_to(server)
    assert reply["adcp_error"]["code"] == "SERVICE_UNAVAILABLE"
    assert "marker-42" not in str(reply)
    assert "marker-42" in caplog.text


@pytest.mark.parametrize(
    ("result", "logged"),
    [
        ({"products": [product()]}, "cache_scope is required"),
        (products_reply(products=[product(price=float("nan"))]), "fixed_price is nan"),
        (products_reply(ext={"score": float("inf")}), "ext.score is inf"),
        (products_reply(ext={"file": object()}), "type object has no JSON form"),
        (None, "must be a dict or a pydantic model, not NoneType"),
        ({"errors": ["oops"]}, "needs a code and a message"),
    ],
)
async def test_an_invalid_reply_is_withheld_and_explained(server, caplog, result, logged):
    answering(server, lambda request, ctx: result)
    reply = await reply_to(server)
    assert reply["adcp_error"]["code"] == "SERVICE_UNAVAILABLE"
    assert "products" not in reply
    assert logged in caplog.text


async def test_dates_and_decimals_go_out_as_json(server):
    expires = datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC)
    offer = product(price=decimal.Decimal("12.50")) | {"expires_at": expires}
    answering(server, lambda request, ctx: products_reply(products=[offer]))
    (sent,) = (await reply_to(server))["products"]
    assert sent["expires_at"] == "2030-01-02T00:00:00Z"
    assert sent["pricing_options"][0]["fixed_price"] == 12.5


class Search(BaseModel):
    brief: str


async def test_a_model_annotation_receives_the_request(server):
    @server.tool
    async def get_products(request: "Search"):
        return products_reply(ext={"brief": request.brief})

    assert (await reply_to(server))["ext"] == {"brief": "video"}
    refused = await reply_to(server, request={"buying_mode": "wholesale"})
    assert refused["adcp_error"]["field"] == "brief"


@pytest.mark.parametrize("release", ["3.0", "3.1", "3.2"])
@pytest.mark.slow
async def test_the_official_models_work_both_ways_and_leave_out_unset_fields(server, release):
    from adcp.types import CreateMediaBuyRequest, GetProductsRequest
    from adcp.types.legacy import LegacyGetProductsResponse

    @server.tool
    async def get_products(request: GetProductsRequest, ctx):
        return LegacyGetProductsResponse.model_validate(products_reply(ext={"b": request.brief}))

    @server.tool
    async def create_media_buy(request: CreateMediaBuyRequest, ctx):
        return buy_reply(ext={"budget": request.packages[0].budget})

    response = await server.invoke("get_products", products_request(adcp_version=release), BUYER)
    assert response.structured_content["ext"] == {"b": "video"}
    assert b"null" not in response.body
    bought = await reply_to(server, "create_media_buy", buy_request(adcp_version=release))
    assert bought["ext"] == {"budget": 1000}


async def test_a_plain_function_runs_in_a_thread_and_needs_no_await(server):
    release = threading.Event()

    @server.tool
    def get_products(request, ctx):
        release.wait()
        ctx.store.put("searches", "last", request["brief"])
        return products_reply()

    call = asyncio.create_task(reply_to(server))
    assert (await reply_to(server, "get_adcp_capabilities", {"ext": {}}))["status"] == "completed"
    release.set()
    assert (await call)["status"] == "completed"
    assert await server.store_for("buyer").get("searches", "last") == "video"


async def test_a_call_with_no_caller_has_no_private_store(server):
    answering(server, lambda request, ctx: ctx.store)
    response = await server.invoke("get_products", products_request())
    assert response.structured_content["adcp_error"]["code"] == "AUTH_MISSING"


async def test_without_a_resolver_the_account_is_the_reference(server):
    answering(server, lambda request, ctx: products_reply(ext={"a": ctx.account, "h": ctx.http}))
    assert (await reply_to(server, account=ACCOUNT))["ext"] == {"a": ACCOUNT, "h": None}


async def test_a_resolver_decides_the_account():
    accounts = {"ok": {"account_id": "ok"}, "off": {"account_id": "off", "status": "suspended"}}

    async def resolve(reference, ctx):
        return accounts.get(reference["account_id"])

    server = AdcpServer("seller", "1", resolve_account=resolve, store="memory://")
    answering(server, lambda request, ctx: products_reply(ext=ctx.account))
    ok, off, absent = [
        await reply_to(server, account={"account_id": name}) for name in ("ok", "off", "absent")
    ]
    assert ok["ext"] == accounts["ok"]
    assert off["adcp_error"]["code"] == "ACCOUNT_SUSPENDED"
    assert absent["adcp_error"]["code"] == "ACCOUNT_NOT_FOUND"


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"api_key": "marker-42"}, "api_key"),
        ({"ext": {"a": [{"Meta-Access-Token": "marker-42"}]}}, "ext.a[0].Meta-Access-Token"),
        ({"context": {"authorization": "marker-42"}}, "context.authorization"),
    ],
)
async def test_a_credential_among_the_arguments_is_refused_unrepeated(server, fields, field):
    answering(server, None)
    reply = await reply_to(server, **fields)
    assert (reply["adcp_error"]["code"], reply["adcp_error"]["field"]) == (
        "CREDENTIAL_IN_ARGS",
        field,
    )
    assert "marker-42" not in str(reply)


async def test_a_closed_schema_still_accepts_the_envelope(server):
    answering(server, lambda request, ctx: {"lists": []}, "list_property_lists")
    request = {"adcp_version": "3.0", "context_id": "c", "idempotency_key": "k" * 16}
    assert (await reply_to(server, "list_property_lists", request))["lists"] == []
    refused = await reply_to(server, "list_property_lists", request | {"other": 1})
    assert refused["adcp_error"]["message"] == "other is not allowed here"


async def test_capabilities_follow_the_tools_and_can_be_extended():
    declared = {"account": {"sandbox": True}}
    server = AdcpServer("seller", "1", capabilities=declared, store="memory://")
    answering(server, None, "get_signals")
    answering(server, None, "list_products")
    answering(server, None, "sync_creatives")
    answering(server, lambda request, ctx: {"ext": {"tier": 1}}, "get_adcp_capabilities")
    reply = (await server.invoke("get_adcp_capabilities")).structured_content
    assert reply["supported_protocols"] == ["media_buy", "signals"]
    assert reply["media_buy"]["lifecycle_tools"] == ["list_products"]
    assert reply["account"].items() >= {"supported_billing": ["operator"], "sandbox": True}.items()
    assert reply["adcp"]["idempotency"]["replay_ttl_seconds"] == 86_400
    assert reply["ext"] == {"tier": 1}


async def test_a_test_order_never_reaches_a_live_account():
    def resolve(reference):
        return {"account_id": "live"}

    server = AdcpServer("acme", "1", store="memory://", resolve_account=resolve)

    @server.tool
    async def create_media_buy(request):
        return buy_reply()

    request = buy_request()
    test = request | {"account": request["account"] | {"sandbox": True}}
    for order, outcome in [(test, "ACCOUNT_NOT_FOUND"), (request, "completed")]:
        assert (await server.invoke("create_media_buy", order, AuthInfo("ann"))).outcome == outcome
    await server.close()
