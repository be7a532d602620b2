"""A job on real workers, which are killed and stopped."""

from pathlib import Path

import pytest

from tests.support.operating import stop
from tests.support.worker import Worker, wait_for


def events(kind=None):
    lines = Path("runs").read_text().splitlines() if Path("runs").exists() else []
    found = [(event, int(pid), float(at)) for event, pid, at in map(str.split, lines)]
    return [each for each in found if kind in (None, each[0])]


def wait_for_runs(count):
    enough = len(events("ended")) + count
    wait_for(lambda: len(events("ended")) >= enough, f"{count} more runs")


@pytest.mark.slow
def test_a_job_neither_stops_nor_doubles_when_its_worker_is_killed(tmp_path, store_url):
    settings = {
        "MCP_SERVER": "tests.chaos.scheduled:server",
        "MCP_STORE_URL": store_url,
        "MCP_AUTH": "none",
        "MCP_LEASE_SECONDS": 3,
    }
    with Worker(tmp_path, **settings) as one, Worker(tmp_path, **settings) as two:
        wait_for_runs(5)
        Path("hang").touch()
        [(_, pid, _)] = wait_for(lambda: events("hangs"), "a run that hangs")
        killed, survivor = (one, two) if pid == one.process.pid else (two, one)
        killed.kill()
        wait_for_runs(2)
        killed.start()
        wait_for_runs(3)
        stop(survivor)
        wait_for_runs(2)
        stop(killed)
    assert "Traceback" not in one.log + two.log

    noted, began = events(), events("began")
    # Each run ended, or hung and was killed, before the next began.
    assert noted[::2] == began
    assert [pid for _, pid, _ in noted[1::2]] == [pid for _, pid, _ in began]
    # However slow the machine, no stretch of time holds more runs than it touches periods.
    times = [at for _, _, at in began]
    assert len(times) <= times[-1] - times[0] + 2
    assert times[4] - times[0] + 2 >= 5
