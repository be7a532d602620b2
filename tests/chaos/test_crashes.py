"""The crash trial of trial.py, made small."""

import pytest

from tests.chaos.trial import STORES, trial

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SMALL = {"keys": 120, "kills": 3, "seed": 1}


@pytest.mark.parametrize(
    ("store", "kind"), [*((store, "rerunnable") for store in STORES), ("postgresql", "reconciling")]
)
async def test_every_key_books_once_whatever_is_killed(store, kind):
    tally = await trial(store, kind, **SMALL)
    assert tally.holds and tally.bookings == SMALL["keys"], tally
    assert tally.setbacks["cut off"], "no fault met a call"


async def test_the_trial_fails_if_documents_and_reply_are_committed_apart():
    tally = await trial("sqlite", "rerunnable", module="tests.chaos.split_commit", **SMALL)
    assert not tally.holds
    assert tally.doubled and tally.bookings > SMALL["keys"], tally
