import sys

import pytest

from adcp_http import AuthInfo, HttpTransportOptions
from adcp_http import json as jsontext
from adcp_http.core.protocol import schemas
from adcp_http.seller import Seller
from benchmarks import worst_cases
from tests.support.programs import program
from tests.support.shapes import all_shapes


def test_shapes_are_seeded_reach_their_place_and_stay_within_the_limits():
    shapes = all_shapes(7, ["get_products"])
    assert shapes == all_shapes(7, ["get_products"])
    places = {(shape.place.path, shape.place.kind) for shape in shapes}
    assert {("preferred_delivery_types", "unique array"), ("account", "union")} <= places

    accepted = 0
    for shape in shapes[:300]:
        text = shape.arguments(500, 8000)
        assert len(text) <= 8000
        assert not jsontext.has_more_values(text, 500)
        contract = schemas.contracts("get_products")[shape.place.release]
        accepted += contract.request.is_valid(jsontext.decode(text))
    assert 0 < accepted < 300


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_no_shape_makes_the_seller_fail():
    options = {"store_url": "memory://", "new_keys_per_minute": 0, "outbound_loopback_only": True}
    seller, failed = Seller().bind(HttpTransportOptions(**options)), []
    for shape in all_shapes(1, set(seller.tools)):
        request = jsontext.decode(shape.arguments(200, 3000))
        response = await seller.invoke(shape.place.tool, request, AuthInfo("ann"))
        failed += [str(shape)] * (response.outcome == "SERVICE_UNAVAILABLE")
    await seller.close()
    assert not failed


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads a worker's memory from /proc")
def test_the_benchmark_gives_every_row(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "")  # The stage sets it, and this puts it back.
    program("wrk")
    rows = worst_cases.measure(
        search_seconds=4, rate_seconds=0.5, finalists=1, tools=["get_adcp_capabilities"]
    )
    results = {case: result for case, result, _, _ in rows}
    assert len(results) == 7
    assert sum(result.startswith("Accepted") for result in results.values()) == 3
