"""The soak and the features, made too short to measure anything: they still get right answers."""

import subprocess
import sys
from contextlib import AsyncExitStack
from functools import partial

import pytest

from benchmarks.features import agent_features, meter, shop_features
from benchmarks.stage import Stage
from tests.support.programs import ROOT


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_short_soak_has_no_failures():
    command = [sys.executable, "-m", "benchmarks.soak", "--seconds", "5"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "\n0 failures {}, 0 tracebacks\n" in run.stdout, run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_every_feature_can_be_timed(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "")  # The stage sets it, and this puts it back.
    with Stage() as stage:
        async with AsyncExitStack() as stack:
            for prepare in agent_features, partial(shop_features, "SQLite"):
                for group in (await prepare(stack, stage, 1)).values():
                    for feature in group.values():
                        meter.seconds = None
                        await feature()
                        assert meter.seconds > 0
