import sys

import pytest

from adcp_http import json as jsontext
from adcp_http.core.protocol import schemas
from benchmarks import worst_cases, worst_shapes
from tests.support.programs import program


def test_shapes_are_seeded_reach_their_place_and_stay_within_the_limits():
    shapes = worst_shapes.shapes(7, ["get_products"])
    assert shapes == worst_shapes.shapes(7, ["get_products"])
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
@pytest.mark.skipif(sys.platform != "linux", reason="It reads a worker's memory from /proc")
def test_the_benchmark_gives_every_row():
    program("wrk")
    rows = worst_cases.measure(
        search_seconds=4, rate_seconds=0.5, finalists=1, tools=["get_adcp_capabilities"]
    )
    results = {case: result for case, result, _, _ in rows}
    assert len(results) == 5
    assert sum(result.startswith("Accepted") for result in results.values()) == 2
