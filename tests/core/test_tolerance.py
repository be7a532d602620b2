import json

import pytest

from adcp_http import AdcpServer, AuthInfo
from tests.support import a2a, rpc
from tests.support.samples import ACCOUNT, buy_reply, buy_request, products_reply, products_request

BUYER = AuthInfo("buyer")
KEY = "k" * 16
PACKAGE = buy_request()["packages"][0]
CHANGE = {"idempotency_key": KEY, "account": ACCOUNT, "media_buy_id": "mb-1"}
SIGNAL = {
    "idempotency_key": KEY,
    "signal_agent_segment_id": "hikers",
    "destinations": [{"type": "platform", "platform": "dsp"}],
}


@pytest.fixture
def received():
    return []


@pytest.fixture
async def call(received):
    server = AdcpServer("tolerant", "1", store="memory://")
    replies = {"get_products": products_reply, "create_media_buy": buy_reply}
    others = ("update_media_buy", "sync_creatives", "get_media_buys", "activate_signal")
    for name in (*replies, *others, "create_property_list"):

        async def handler(request, ctx, name=name):
            received.append(request)
            refusal = {"errors": [{"code": "UNSUPPORTED_FEATURE", "message": "reached"}]}
            return replies[name]() if name in replies else refusal

        handler.__name__ = name
        server.tool(handler)

    async def call(tool, request):
        return (await server.invoke(tool, request, BUYER)).structured_content

    yield call
    await server.close()


def buy(package=(), **changes):
    return buy_request(KEY, packages=[PACKAGE | dict(package)]) | changes


@pytest.mark.parametrize("pin", [{}, {"adcp_version": "3.0"}, {"adcp_major_version": 3}])
@pytest.mark.parametrize(
    ("tool", "sent", "meant"),
    [
        ("get_products", products_request(filters=None), products_request()),
        (
            "get_products",
            products_request(filters={"channels": None}, brand='{"domain": "buyer.example"}'),
            products_request(filters={}, brand=ACCOUNT["brand"]),
        ),
        ("get_media_buys", {"status_filter": ' ["active"]'}, {"status_filter": ["active"]}),
        (
            "get_media_buys",
            {"account": {"account_id": "a", "brand": None, "operator": None}},
            {"account": {"account_id": "a"}},
        ),
        ("create_media_buy", buy({"creatives": None}, po_number=None, proposal_id=None), buy()),
        ("create_media_buy", buy(packages=json.dumps([PACKAGE | {"pacing": None}])), buy()),
        ("create_media_buy", buy(packages=[json.dumps(PACKAGE)]), buy()),
        (
            "create_media_buy",
            buy({"targeting_overlay": json.dumps({"geo_countries": '["US"]'})}),
            buy({"targeting_overlay": {"geo_countries": ["US"]}}),
        ),
        ("update_media_buy", CHANGE | {"account": json.dumps(ACCOUNT)}, CHANGE),
    ],
)
async def test_a_request_is_taken_as_it_was_meant(call, received, pin, tool, sent, meant):
    before = json.dumps(sent := sent | pin)
    await call(tool, sent)
    assert received == [meant | pin]
    assert json.dumps(sent) == before


async def test_a_retry_in_another_spelling_replays(call, received):
    first = await call("create_media_buy", buy(name=None, brand=json.dumps(ACCOUNT["brand"])))
    for retry in (buy(), json.dumps(buy(po_number=None))):
        assert await call("create_media_buy", retry) == first | {"replayed": True}
    assert len(received) == 1


@pytest.mark.parametrize(
    ("tool", "sent", "field"),
    [
        *(
            ("create_media_buy", buy(**{name: None}), name)
            for name in ("daily_budget_cap", "total_budget", "frequency_cap", "paused", "plan_id")
        ),
        *(
            ("create_media_buy", buy({name: None}), f"packages[0].{name}")
            for name in ("budget", "targeting_overlay", "impressions", "bid_price", "end_time")
        ),
        (
            "create_media_buy",
            buy({"targeting_overlay": '{"language": null}'}, adcp_version="3.1"),
            "packages[0].targeting_overlay.language",
        ),
        ("create_media_buy", buy(account=ACCOUNT | {"sandbox": None}), "account.sandbox"),
        ("get_media_buys", {"account": ACCOUNT | {"sandbox": None}}, "account.sandbox"),
        ("get_media_buys", {"media_buy_ids": [None]}, "media_buy_ids[0]"),
        ("activate_signal", SIGNAL | {"action": None}, "action"),
        ("create_property_list", {"idempotency_key": KEY, "name": "a", "filters": None}, "filters"),
        ("update_media_buy", CHANGE | {"reporting_webhook": None}, "reporting_webhook"),
        ("sync_creatives", CHANGE | {"dry_run": None}, "dry_run"),
        ("get_products", products_request(context='{"a": 1}'), "context"),
        ("create_media_buy", buy({"ext": None}), "packages[0].ext"),
        ("get_products", products_request(ext='{"a": 1}'), "ext"),
        ("get_products", products_request(brand='{"domain": '), "brand"),
        ("get_products", products_request(brand='{"domain": 1}'), "brand.domain"),
        ("get_products", products_request(brand='["buyer.example"]'), "brand"),
    ],
)
async def test_nothing_is_guessed(call, received, tool, sent, field):
    error = (await call(tool, sent))["adcp_error"]
    assert error["code"] == "VALIDATION_ERROR" and not received
    assert any(issue["message"].startswith(f"{field} ") for issue in error["issues"])


async def test_what_the_schema_allows_is_left_alone(call, received):
    free = {"unset": None, "text": '{"a": 1}'}
    package = {"context": free, "targeting_overlay": {"geo_countries": None}}
    meant = buy(package, context=free, ext=free, name='["Spring"]', unknown=None)
    reply = await call("create_media_buy", meant | {"po_number": None})
    assert received == [meant] and reply["context"] == free


@pytest.mark.parametrize("field", ["context", "ext"])
@pytest.mark.parametrize(
    ("tool", "meant"),
    [
        ("get_products", products_request()),
        ("create_media_buy", buy()),
        ("update_media_buy", CHANGE),
    ],
)
async def test_a_null_context_or_ext_of_the_request_is_absent(call, received, tool, meant, field):
    meant = {name: value for name, value in meant.items() if name not in ("context", "ext")}
    meant["ext" if field == "context" else "context"] = {"context": None, "ext": None}
    reply = await call(tool, meant | {field: None})
    assert received == [meant] and reply.get("context") == meant.get("context")


async def test_decoded_text_is_scanned_for_credentials(call):
    reply = await call("get_products", products_request(filters='{"api\\u005fkey": "s3cret"}'))
    error = reply["adcp_error"]
    assert (error["code"], error["field"]) == ("CREDENTIAL_IN_ARGS", "filters.api_key")


def filters_with(value):
    return f'{{"ext": {{"a": {value}}}}}'


@pytest.mark.parametrize(
    ("sent", "setting"),
    [
        (products_request(filters=filters_with("[" * 60 + "]" * 60)), "MCP_MAX_NESTING"),
        (products_request(filters=filters_with("[" * 900 + "]" * 900)), "MCP_MAX_NESTING"),
        (products_request(refine=[filters_with([0] * 600)] * 2), "MCP_MAX_VALUES"),
        (products_request(filters=filters_with("9" * 2000)), "MCP_MAX_VALUES"),
        (json.dumps(products_request(context={"a": "a" * 200})), "MCP_MAX_CONTEXT_BYTES"),
    ],
    ids=["deep", "very deep", "values", "digits", "context"],
)
async def test_decoded_text_has_the_limits_of_the_whole_request(call, monkeypatch, sent, setting):
    monkeypatch.setenv("MCP_MAX_VALUES", "1000")
    monkeypatch.setenv("MCP_MAX_CONTEXT_BYTES", "100")
    assert setting in (await call("get_products", sent))["adcp_error"]["message"]


async def test_the_whole_arguments_may_be_text_on_each_transport():
    server = AdcpServer("tolerant", "1")

    @server.tool(rerunnable=True)
    async def create_media_buy(request):
        return buy_reply()

    text = json.dumps(buy(brand=json.dumps(ACCOUNT["brand"]), name=None))
    async with a2a.serving(server, stateless=True) as http:
        headers = {"Authorization": "Bearer ann-token"}
        posted = await http.post(
            "/mcp", json=rpc.tool_call("create_media_buy", text), headers=headers
        )
        booked = posted.json()["result"]["structuredContent"]
        buyer = a2a.A2a(http)
        sent = await buyer.result("send", buyer.message("create_media_buy", text))
    assert a2a.data_of(sent["task"]) == booked | {"replayed": True}
