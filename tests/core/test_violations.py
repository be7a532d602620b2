import pytest

from adcp_http import AdcpServer, AuthInfo
from adcp_http import json as jsontext
from tests.support.samples import buy_reply, buy_request, product, products_reply, products_request

BUYER = AuthInfo("buyer")


@pytest.fixture
async def server():
    server = AdcpServer("seller", "1", store="memory://")

    @server.tool
    async def create_media_buy(request, ctx):
        return buy_reply()

    @server.tool
    async def get_products(request, ctx):
        return products_reply(products=[product() | request["ext"]])

    yield server
    await server.close()


async def error_of(server, tool, request):
    response = await server.invoke(tool, request, BUYER)
    assert response.is_error
    return response.structured_content["adcp_error"]


@pytest.mark.parametrize("release", ["3.0", "3.1", "3.2"])
@pytest.mark.parametrize(
    ("changes", "field", "advice"),
    [
        ({"budget": -1}, "packages[0].budget", "minimum of 0"),
        ({"budget": "lots"}, "packages[0].budget", "must be of type number"),
        ({"end_time": "tomorrow"}, "end_time", "such as 2030-01-31T00:00:00Z"),
        ({"start_time": "soon"}, "start_time", '"asap", or must be a valid date-time'),
        ({"key": "short"}, "idempotency_key", "16"),
        ({"packages": [{"budget": 1}]}, "packages[0].product_id", "is required"),
        ({"account": {"account_id": 7}}, "account.account_id", "must be of type string"),
        ({"account": {"brand": {"domain": "b.example"}}}, "account.operator", "is required"),
        (
            {"account": {"brand": {"domain": 5}, "operator": "a.example"}},
            "account.brand.domain",
            "must be of type string",
        ),
    ],
)
async def test_an_error_names_the_field_and_the_fix(server, release, changes, field, advice):
    request = buy_request(adcp_version=release, **changes)
    error = await error_of(server, "create_media_buy", request)
    assert (error["code"], error["recovery"]) == ("VALIDATION_ERROR", "correctable")
    assert error["field"] == field
    assert advice in error["message"]
    pointer = "/" + field.replace("[", ".").replace("]", "").replace(".", "/")
    assert error["issues"][0]["pointer"] == pointer


async def test_an_enum_lists_its_values(server):
    error = await error_of(server, "get_products", products_request(buying_mode="browse"))
    assert error["message"] == 'buying_mode must be one of "brief", "wholesale", "refine"'


@pytest.mark.parametrize(
    ("option", "logged"),
    [
        ({"pricing_model": "cpx"}, 'pricing_options[0].pricing_model must be one of "cpm", '),
        ({"currency": "usd"}, "pricing_options[0].currency must match the pattern"),
    ],
)
async def test_a_union_is_explained_by_the_arm_that_its_tag_names(server, caplog, option, logged):
    pricing = [product()["pricing_options"][0] | option]
    request = products_request(ext={"pricing_options": pricing})
    error = await error_of(server, "get_products", request)
    assert error["code"] == "SERVICE_UNAVAILABLE"
    assert "pricing" not in str(error)
    assert f"products[0].{logged}" in caplog.text


@pytest.mark.parametrize("count", [50, 20_000])
async def test_an_error_stays_small_however_wrong_the_request(server, count):
    account = {"account_id": "a", **{"x" * 500 + str(n): n for n in range(20)}}
    request = buy_request(packages=[{"budget": "y" * 100}] * count, account=account)
    error = await error_of(server, "create_media_buy", request)
    assert len(jsontext.encode(error)) < 4096


async def test_a_rejected_value_is_not_repeated(server):
    authentication = {"schemes": ["Bearer"], "credentials": "marker-42"}
    config = {"url": "https://buyer.example/hook", "authentication": authentication}
    error = await error_of(server, "create_media_buy", buy_request(push_notification_config=config))
    assert error["field"] == "push_notification_config.authentication.credentials"
    assert "marker-42" not in str(error)


@pytest.mark.parametrize("count", [3, 40])
async def test_a_repeated_item_in_a_reply_is_found_however_long_the_array(server, caplog, count):
    actions = [
        {"action": "pause", "modes": ["self_serve"], "terms_ref": f"t{n}"} for n in range(count)
    ]
    request = products_request(adcp_version="3.2", ext={"allowed_actions": actions})
    assert not (await server.invoke("get_products", request, BUYER)).is_error

    actions.append(actions[0])
    assert (await error_of(server, "get_products", request))["code"] == "SERVICE_UNAVAILABLE"
    assert "products[0].allowed_actions has non-unique elements" in caplog.text


async def test_fields_that_rule_each_other_out_are_named(server):
    @server.tool
    async def request_proposals(request, ctx):
        raise AssertionError("It ran")

    booking = buy_request()
    request = {name: booking[name] for name in ("idempotency_key", "account", "brand")}
    error = await error_of(server, "request_proposals", request | {"brief": "Video"})
    assert error["message"].endswith(
        "must not have account.brand and account.operator beside brand"
    )
