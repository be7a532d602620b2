import pytest

from tests.conformance.storyboards import FLOORS, run_isolated


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_reference_seller_passes_the_storyboards(tmp_path):
    score = run_isolated("3.1", tmp_path)
    assert score.failed == 0, score.failures
    assert score.complete
    assert score.passed >= FLOORS["3.1"]
