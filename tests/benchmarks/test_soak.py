"""The soak, made too short to say anything of memory: its visits still get right answers."""

import subprocess
import sys

import pytest

from tests.support.programs import ROOT


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_short_soak_has_no_failures():
    command = [sys.executable, "-m", "benchmarks.soak", "--seconds", "5"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "\n0 failures {}, 0 tracebacks\n" in run.stdout, run.stdout + run.stderr
