import pytest

from benchmarks.crashes import STORES
from benchmarks.store_scale import measure


@pytest.mark.slow
@pytest.mark.parametrize("store", STORES)
async def test_the_scale_benchmark_fills_a_store_and_sees_expired_records_go(store):
    medians, kept, expired = await measure(store, records=2000, calls=32, rounds=1)
    # Each booking leaves a reply, a spent key, a document and its index row.
    assert (kept, expired) == (2000 + 4 * (16 + 32), 100)
    assert len(medians) == 6 and min(medians["booking time"]) > 0
