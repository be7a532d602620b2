from datetime import UTC, datetime

import pytest

from adcp_http import AdcpError, AdcpServer, UnknownTool
from adcp_http.core.protocol import schemas
from adcp_http.seller import Seller
from adcp_http.testing import TestClient, build_request


@pytest.mark.slow
@pytest.mark.parametrize("release", schemas.RELEASES)
def test_a_request_built_for_any_tool_reaches_its_handler(release):
    server, reached = AdcpServer("acme", "1"), []
    names = set(schemas.manifest(release)["tools"]) - {"comply_test_controller"}

    def handler_for(name):
        async def handler(request):
            reached.append(name)
            raise AdcpError("INVALID_STATE", "That is as far as it goes")

        handler.__name__ = name
        return handler

    for name in names:
        server.tool(handler_for(name))
    with TestClient(server) as buyer:
        for name in names:
            buyer.call(name, build_request(name, adcp_version=release))
    assert sorted(reached) == sorted(names)


def test_given_fields_stay_and_their_objects_are_completed():
    packages = [{"product_id": "video", "budget": 1000}, {"pricing_option_id": "cpm", "budget": 5}]
    request = build_request(
        "create_media_buy", packages=packages, account={"operator": "a.example"}
    )
    for given, made in zip(packages, request["packages"], strict=True):
        assert given.items() < made.items()
    assert request["account"].keys() == {"operator", "brand"}
    assert packages[0] == {"product_id": "video", "budget": 1000}


def test_each_request_has_a_key_and_objects_of_its_own():
    first = build_request("create_media_buy")
    first["brand"]["domain"] = first["packages"][0]["product_id"] = "changed"
    second = build_request("create_media_buy")
    assert first["idempotency_key"] != second["idempotency_key"]
    assert "changed" not in str(second)


def test_a_flight_ends_after_it_starts():
    request = build_request("create_media_buy", start_time=datetime(2090, 5, 1, tzinfo=UTC))
    assert datetime.fromisoformat(request["end_time"]) == datetime(2090, 5, 31, tzinfo=UTC)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pakages": []}, "has no field pakages in AdCP 3.2: did you mean packages"),
        ({"packages": [{"budget": "much"}]}, r"packages\[0\].budget"),
        ({"adcp_version": "2.5"}, "is in AdCP 3.0, 3.1, 3.2, and not in 2.5"),
    ],
)
@pytest.mark.slow
def test_fields_that_no_request_can_have_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        build_request("create_media_buy", **fields)


def test_an_unknown_tool_is_refused():
    with pytest.raises(UnknownTool):
        build_request("create_buy")


def test_the_reference_seller_books_what_is_built():
    with TestClient(Seller()) as buyer:
        found = buyer.call("get_products", build_request("get_products")).structured_content
        product = found["products"][0]
        option = product["pricing_options"][0]["pricing_option_id"]
        package = {"product_id": product["product_id"], "pricing_option_id": option, "budget": 9000}
        request = build_request(
            "create_media_buy",
            packages=[package],
            push_notification_config={"url": "https://buyer.example/hook"},
        )
        response = buyer.call("create_media_buy", request)
    assert not response.is_error, response
