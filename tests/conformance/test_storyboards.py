from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance.storyboards import FLOORS, excuses, run_isolated, sdk_folder


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_reference_seller_passes_the_storyboards(tmp_path):
    releases = ("3.0", "3.1")
    sdk_folder()  # Installed once, before both runs want it.
    # Side by side, since the runner spends most of its time waiting for webhooks.
    with ThreadPoolExecutor() as pool:
        scores = pool.map(lambda release: run_isolated(release, tmp_path / release), releases)
    for release, score in zip(releases, scores, strict=True):
        excused = score.failures.keys() & excuses(release)
        assert score.failed == len(excused), (release, score.failures)
        assert score.complete, release
        assert score.passed >= FLOORS[release], release
