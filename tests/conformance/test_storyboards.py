from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance.storyboards import FLOORS, excused, isolated, run_isolated, sdk_folder


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_reference_seller_passes_the_storyboards(tmp_path):
    # Without a network namespace only the universal ones of 3.2 run, which are below its floor.
    floors = FLOORS if isolated([]) else FLOORS | {"3.2": 1}
    sdk_folder()  # Installed once, before all the runs want it.
    # Side by side, since each spends two minutes waiting for webhooks.
    with ThreadPoolExecutor() as pool:
        scores = pool.map(lambda release: run_isolated(release, tmp_path / release), floors)
    for (release, floor), score in zip(floors.items(), scores, strict=True):
        assert score.failed == len(excused(release, score)), (release, score.failures)
        assert score.complete, release
        assert score.passed >= floor, release
