import pytest

from benchmarks.crashes import STORES
from benchmarks.store_scale import CASES, measure, summary
from tests.support.programs import program


@pytest.mark.slow
@pytest.mark.parametrize("store", STORES)
def test_the_scale_benchmark_fills_a_store_and_sees_expired_records_go(store):
    program("wrk")
    pairs, held, _ = measure(store, records=2000, seconds=0.3, rounds=2)

    assert 2000 < held < 2100
    assert [len(pairs[name]) for name in CASES] == [2] * len(CASES)
    assert all("µs a call" in summary(pairs[name]) for name in CASES)
