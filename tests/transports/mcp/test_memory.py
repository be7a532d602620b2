"""What sessions and streams cost a worker."""

import pytest

from benchmarks.session_memory import measure


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("count", "streams", "most_kib"), [(10_000, False, 2), (2_000, True, 60)])
def test_they_are_small_and_their_memory_is_freed(count, streams, most_kib):
    cost = measure(count, streams=streams)
    assert 0 < cost.kib_each < most_kib
    assert cost.blocks_left < 0.02
    assert cost.kib_each_again < most_kib / 4
